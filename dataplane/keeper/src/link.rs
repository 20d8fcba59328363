//! The keeper's connections, and the thread that keeps them level with the agent's.

use std::collections::BTreeMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::channel::{Channel, await_input};
use crate::protocol::{PROMPT, Request};
use crate::{Connection, Error, MountId, client};

/// A restarted agent serves nothing until its keeper is back, so this adds to every pause.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(20);
/// After an error that a restart of the agent does not explain.
const REFUSED_INTERVAL: Duration = Duration::from_secs(1);
/// Rounds repeat, to mend what a call that was cut short has left on one side only.
const ROUND_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Contact {
    /// The agent may hold connections that the keeper has not got back.
    #[default]
    Unknown,
    Absent,
    Connected,
}

#[derive(Default)]
struct State {
    held: BTreeMap<MountId, Arc<Connection>>,
    /// Being retired: neither offered to the agent nor taken back from it.
    leaving: Vec<MountId>,
    contact: Contact,
    stream: Option<Arc<UnixStream>>,
    stopped: bool,
}

pub struct Link {
    pub agent_state: PathBuf,
    pub name: String,
    state: Mutex<State>,
    changed: Condvar,
}

impl Link {
    pub fn new(agent_state: PathBuf, name: String) -> Self {
        Self { agent_state, name, state: Mutex::default(), changed: Condvar::new() }
    }

    /// The connections that have not ended. The others are let go.
    pub fn connections(&self) -> Vec<Arc<Connection>> {
        let mut state = self.state.lock();
        state.held.retain(|_, connection| !connection.has_ended());
        state.held.values().cloned().collect()
    }

    pub fn connection(&self, id: MountId) -> Option<Arc<Connection>> {
        self.state.lock().held.get(&id).cloned()
    }

    pub fn hold(&self, connection: Arc<Connection>) {
        let mut state = self.state.lock();
        if !state.leaving.contains(&connection.record.id) {
            state.held.entry(connection.record.id).or_insert(connection);
        }
    }

    /// Lets go of a connection, and has the agent flush it and do the same.
    pub fn retire(&self, id: MountId, deadline: Instant) -> Result<(), Error> {
        {
            let mut state = self.state.lock();
            state.held.remove(&id);
            state.leaving.push(id);
        }
        let outcome = client::retire(&self.agent_state, id, deadline);
        self.state.lock().leaving.retain(|leaving| *leaving != id);
        outcome
    }

    pub fn contact(&self) -> Contact {
        self.state.lock().contact
    }

    /// Waits until `enough` accepts the contact, or the deadline passes.
    pub fn await_contact(&self, deadline: Instant, enough: impl Fn(Contact) -> bool) -> Contact {
        let mut state = self.state.lock();
        self.changed.wait_while_until(&mut state, |state| !enough(state.contact), deadline);
        state.contact
    }

    pub fn is_stopped(&self) -> bool {
        self.state.lock().stopped
    }

    /// Pauses as between two tries, and until the agent is there. False once stopped.
    pub fn await_agent_or_stop(&self) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |state| !state.stopped, RECONNECT_INTERVAL);
        self.changed.wait_while(&mut state, |s| !s.stopped && s.contact != Contact::Connected);
        !state.stopped
    }

    pub fn stop(&self) {
        let mut state = self.state.lock();
        state.stopped = true;
        state.held.clear();
        if let Some(Err(error)) = state.stream.take().map(|stream| stream.shutdown(Shutdown::Both))
        {
            tracing::debug!(%error, "the link to the agent was already closed");
        }
        self.changed.notify_all();
    }

    /// Runs until [`Self::stop`].
    pub fn run(&self) {
        let mut last_reason = String::new();
        loop {
            let ended = self.stay_linked();
            let absent = matches!(ended, Err(Error::NoAgent { .. }));
            self.set_contact(if absent { Contact::Absent } else { Contact::Unknown });
            drop(self.connections());
            let mut pause = RECONNECT_INTERVAL;
            if let Err(error) = ended.or_else(|error| if absent { Ok(()) } else { Err(error) }) {
                if !error.is_transient() {
                    pause = REFUSED_INTERVAL;
                }
                let reason = error.to_string();
                if reason != last_reason && !self.state.lock().stopped {
                    tracing::warn!(%error, "cannot share mounts with the agent; retrying");
                    last_reason = reason;
                }
            }
            let mut state = self.state.lock();
            state.stream = None;
            self.changed.wait_while_for(&mut state, |state| !state.stopped, pause);
            if state.stopped {
                return;
            }
        }
    }

    /// Returns when the agent closes the link.
    fn stay_linked(&self) -> Result<(), Error> {
        let request = Request::Link { keeper: self.name.clone() };
        let mut channel = client::call(&self.agent_state, &request, Instant::now() + PROMPT)?;
        self.state.lock().stream = Some(channel.stream().clone());
        while !self.state.lock().stopped {
            self.exchange(&mut channel)?;
            self.set_contact(Contact::Connected);
            if await_input(channel.stream(), ROUND_INTERVAL).map_err(Error::NoAnswer)? {
                break;
            }
        }
        Ok(())
    }

    fn exchange(&self, channel: &mut Channel) -> Result<(), Error> {
        channel.allow(PROMPT);
        channel.send(&self.connections().iter().map(|held| held.record.id).collect::<Vec<_>>())?;
        let wanted: Vec<MountId> = channel.receive()?;
        channel.receive_connections(|connection| self.hold(Arc::new(connection)))?;
        let mut offered = self.connections();
        offered.retain(|connection| wanted.contains(&connection.record.id));
        channel.send_connections(&offered)?;
        channel.receive()
    }

    fn set_contact(&self, contact: Contact) {
        if std::mem::replace(&mut self.state.lock().contact, contact) != contact {
            tracing::debug!(keeper = self.name, ?contact, "contact with the agent changed");
            self.changed.notify_all();
        }
    }
}
