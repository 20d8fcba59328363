//! What this node keeps for each peer: its idle connections, and what has lately gone wrong.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::TransferError;
use crate::limits::{COMMAND_LINKS_PER_PEER, FETCH_LINKS_PER_PEER, LINK_IDLE, REPORTED_PROBLEMS};
use crate::link::Link;
use crate::rdma::Health;

/// A peer is forgotten once it has been idle for a while.
#[derive(Default)]
pub struct Peers(Mutex<HashMap<SocketAddr, (Arc<Peer>, Instant)>>);

impl Peers {
    pub fn get(&self, address: SocketAddr) -> Arc<Peer> {
        let now = Instant::now();
        let mut peers = self.0.lock();
        let (peer, used) = peers.entry(address).or_insert_with(|| (Peer::new(address), now));
        *used = now;
        peer.clone()
    }

    fn all(&self) -> Vec<Arc<Peer>> {
        self.0.lock().values().map(|(peer, _)| peer.clone()).collect()
    }

    pub fn close_idle(&self) {
        for peer in self.all() {
            peer.fetches.close_idle();
            peer.commands.close_idle();
        }
        let is_wanted = |peer: &Arc<Peer>, used: &Instant| {
            Arc::strong_count(peer) > 1 || used.elapsed() < 2 * LINK_IDLE
        };
        self.0.lock().retain(|_, (peer, used)| is_wanted(peer, used));
    }

    pub fn problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        for peer in self.all() {
            let unreachable = peer.fetches.state.lock().failure.clone();
            problems.extend(unreachable.map(|failure| failure.to_string()));
            problems.extend(peer.rdma.problems());
        }
        problems.sort();
        problems.truncate(REPORTED_PROBLEMS);
        problems
    }
}

pub struct Peer {
    pub address: SocketAddr,
    pub fetches: Links,
    /// Apart from the fetches, which a command may be waiting for.
    pub commands: Links,
    pub rdma: Health,
}

impl Peer {
    fn new(address: SocketAddr) -> Arc<Self> {
        Arc::new(Self {
            address,
            fetches: Links::new(FETCH_LINKS_PER_PEER),
            commands: Links::new(COMMAND_LINKS_PER_PEER),
            rdma: Health::new(address),
        })
    }
}

/// A bounded set of connections, each used by one caller at a time.
pub struct Links {
    limit: usize,
    state: Mutex<State>,
    freed: Condvar,
}

#[derive(Default)]
struct State {
    /// The one used last is at the end, with the widest congestion window.
    idle: Vec<(Link, Instant)>,
    taken: usize,
    /// How the last call ended, if the peer was unreachable, and how many calls have ended so.
    failure: Option<TransferError>,
    failures: u64,
}

/// The right to one connection. What is left in `link` is kept for the next caller.
pub struct Turn<'a> {
    links: &'a Links,
    pub link: Option<Link>,
}

impl Links {
    fn new(limit: usize) -> Self {
        Self { limit, state: Mutex::default(), freed: Condvar::new() }
    }

    /// Callers who queue behind one that finds the peer unreachable share its fate at once.
    pub fn take(&self, wait: Duration) -> Result<Turn<'_>, TransferError> {
        let deadline = Instant::now() + wait;
        let mut state = self.state.lock();
        let failures = state.failures;
        while state.taken >= self.limit {
            if self.freed.wait_until(&mut state, deadline).timed_out() {
                return Err(TransferError::Busy);
            }
            if let Some(failure) = state.failure.as_ref().filter(|_| state.failures != failures) {
                return Err(failure.clone());
            }
        }
        state.taken += 1;
        Ok(Turn { links: self, link: state.idle.pop().map(|(link, _)| link) })
    }

    pub fn note_unreachable(&self, failure: TransferError) {
        let mut state = self.state.lock();
        state.failure = Some(failure);
        state.failures += 1;
        let _closed = std::mem::take(&mut state.idle);
        drop(state);
        self.freed.notify_all();
    }

    fn close_idle(&self) {
        let mut state = self.state.lock();
        let expired = state.idle.partition_point(|(_, since)| since.elapsed() > LINK_IDLE);
        let _closed: Vec<_> = state.idle.drain(..expired).collect();
        drop(state);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = self.links.state.lock();
        state.taken -= 1;
        if let Some(link) = self.link.take() {
            state.idle.push((link, Instant::now()));
            state.failure = None;
        }
        drop(state);
        self.links.freed.notify_one();
    }
}
