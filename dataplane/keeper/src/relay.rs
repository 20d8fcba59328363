//! The keeper sends, for the agent, the kernel notifications that can block.
//!
//! Such a notification waits in the kernel for requests that are in flight, and no signal ends the
//! wait. An agent that was killed there would neither answer those requests nor finish dying, so no
//! other could take its place. The keeper can wait: the next agent answers them.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::channel::{Channel, await_input};
use crate::link::Link;
use crate::protocol::{PROMPT, Request};
use crate::{Error, MountId, blocked, client};

/// The notifications that one keeper can have blocked at once. Further ones queue.
pub const LANES: usize = 4;
/// Long enough for a plugin's pod to be replaced. After that, nobody waits until a keeper is back.
const KEEPER_WAIT: Duration = Duration::from_secs(60);
/// Longer than a read waits for a peer, and so than a notification waits for a read.
const REPLY_WAIT: Duration = Duration::from_secs(240);
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// The agent's ends of one keeper's lanes.
#[derive(Default)]
pub struct Relay {
    lanes: Mutex<Lanes>,
    changed: Condvar,
}

#[derive(Default)]
struct Lanes {
    idle: Vec<Channel>,
    busy: usize,
    /// When a caller first found no lane at all.
    missed_since: Option<Instant>,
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
        lanes.missed_since = None;
        self.changed.notify_all();
    }

    /// The kernel's answer. Gives up if no lane has taken the message within `patience`.
    pub fn send(&self, mount: MountId, message: &[u8], patience: Duration) -> io::Result<()> {
        let deadline = Instant::now() + patience;
        loop {
            let mut lane = self.take(deadline)?;
            lane.allow(REPLY_WAIT);
            let answer = lane.send(&(mount, message)).and_then(|()| lane.receive::<Option<i32>>());
            let mut lanes = self.lanes.lock();
            lanes.busy -= 1;
            self.changed.notify_all();
            match answer {
                Ok(errno) => {
                    lanes.idle.push(lane);
                    return match errno {
                        Some(0) => Ok(()),
                        Some(errno) => Err(io::Error::from_raw_os_error(errno)),
                        None => Err(io::Error::other("the keeper has let go of the mount")),
                    };
                }
                Err(error) if Instant::now() >= deadline => return Err(io::Error::other(error)),
                Err(error) => tracing::debug!(%error, "a lane to the keeper has ended"),
            }
        }
    }

    fn take(&self, deadline: Instant) -> io::Result<Channel> {
        let mut lanes = self.lanes.lock();
        loop {
            if let Some(lane) = lanes.idle.pop() {
                lanes.busy += 1;
                return Ok(lane);
            }
            let (until, why) = if lanes.busy > 0 {
                (deadline, "the kernel has not finished earlier notifications")
            } else {
                let since = *lanes.missed_since.get_or_insert_with(Instant::now);
                let why = "the mount's keeper is away; start the CSI plugin or `tierline mount`";
                (deadline.min(since + KEEPER_WAIT), why)
            };
            if Instant::now() >= until {
                return Err(io::Error::new(ErrorKind::TimedOut, why));
            }
            self.changed.wait_until(&mut lanes, until);
        }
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
            let written = blocked::write(&link.agent_state, &connection, &message);
            written.map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0)
        });
        lane.allow(PROMPT);
        lane.send(&errno)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_keeper_the_caller_fails_at_its_deadline_or_at_once_after_a_long_absence() {
        let relay = Relay::default();
        let error = relay.send(MountId(1), b"", Duration::from_millis(20)).unwrap_err();
        assert!(error.to_string().contains("keeper is away"), "{error}");

        let start = Instant::now();
        relay.lanes.lock().missed_since = Some(start - KEEPER_WAIT);
        assert!(relay.send(MountId(1), b"", REPLY_WAIT).is_err());
        assert!(start.elapsed() < KEEPER_WAIT);
    }
}
