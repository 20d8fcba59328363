//! The keeper sends, for the agent, the kernel notifications that can block.
//!
//! Such a notification waits in the kernel for requests that are in flight, and no signal ends the
//! wait. An agent that was killed there would neither answer those requests nor finish dying, so no
//! other could take its place. The keeper can wait: the next agent answers them.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::io::Errno;

use crate::channel::{Channel, await_input};
use crate::link::Link;
use crate::protocol::{PROMPT, Request};
use crate::{Error, MountId, client};

/// The notifications that one keeper can have blocked at once. Further ones queue.
pub const LANES: usize = 4;
/// A keeper that has just linked opens its lanes at once.
const FIRST_LANE_WAIT: Duration = Duration::from_secs(1);
/// Longer than a read waits for a peer, and so than a notification waits for a read.
const REPLY_WAIT: Duration = Duration::from_secs(240);
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// The agent's ends of one keeper's lanes.
pub struct Relay {
    since: Instant,
    lanes: Mutex<Lanes>,
    changed: Condvar,
}

#[derive(Default)]
struct Lanes {
    idle: Vec<Channel>,
    busy: usize,
}

impl Default for Relay {
    fn default() -> Self {
        Self { since: Instant::now(), lanes: Mutex::default(), changed: Condvar::new() }
    }
}

impl std::fmt::Debug for Relay {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Relay").finish_non_exhaustive()
    }
}

impl Relay {
    pub fn add(&self, lane: Channel) {
        let mut lanes = self.lanes.lock();
        // An idle lane can be read only if its keeper has gone.
        lanes.idle.retain(|idle| matches!(await_input(idle.stream(), Duration::ZERO), Ok(false)));
        lanes.idle.push(lane);
        self.changed.notify_all();
    }

    /// The kernel's answer, or `None` if no keeper that holds the mount is there to ask.
    pub fn send(&self, mount: MountId, message: &[u8]) -> Option<Result<(), Errno>> {
        loop {
            let mut lane = self.take()?;
            lane.allow(REPLY_WAIT);
            let answer = lane.send(&(mount, message)).and_then(|()| lane.receive::<Option<i32>>());
            let mut lanes = self.lanes.lock();
            lanes.busy -= 1;
            self.changed.notify_all();
            match answer {
                Ok(errno) => {
                    lanes.idle.push(lane);
                    return errno.map(|errno| match errno {
                        1..4096 => Err(Errno::from_raw_os_error(errno)),
                        _ => Ok(()),
                    });
                }
                Err(error) => tracing::debug!(%error, "a lane to the keeper has ended"),
            }
        }
    }

    fn take(&self) -> Option<Channel> {
        let mut lanes = self.lanes.lock();
        let none_idle = |lanes: &mut Lanes| lanes.idle.is_empty();
        self.changed.wait_while_until(&mut lanes, none_idle, self.since + FIRST_LANE_WAIT);
        self.changed.wait_while(&mut lanes, |lanes| none_idle(lanes) && lanes.busy > 0);
        let lane = lanes.idle.pop()?;
        lanes.busy += 1;
        Some(lane)
    }
}

/// The keeper's end of one lane. Runs until the link is stopped.
pub fn run_lane(link: &Link) {
    while link.await_agent_or_stop() {
        if let Err(error) = serve(link) {
            tracing::debug!(%error, "a lane to the agent has ended");
        }
    }
}

fn serve(link: &Link) -> Result<(), Error> {
    let request = Request::Relay { keeper: link.name.clone() };
    let mut lane = client::call(&link.agent_state, &request, Instant::now() + PROMPT)?;
    while !link.is_stopped() {
        if !await_input(lane.stream(), STOP_CHECK_INTERVAL).map_err(Error::NoAnswer)? {
            continue;
        }
        lane.allow(PROMPT);
        let (mount, message): (MountId, Vec<u8>) = lane.receive()?;
        let errno = link.connection(mount).map(|connection| {
            rustix::io::write(&connection.device, &message).map_or_else(Errno::raw_os_error, |_| 0)
        });
        lane.allow(PROMPT);
        lane.send(&errno)?;
    }
    Ok(())
}
