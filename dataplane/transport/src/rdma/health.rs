//! Which of this node's ports have failed to reach one peer, and when to try them again.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::limits::{FIRST_REST, LONGEST_REST};

pub struct Health {
    peer: SocketAddr,
    failing: Mutex<BTreeMap<u8, Failure>>,
}

struct Failure {
    problem: String,
    rest: Duration,
    next_try: Instant,
}

impl Health {
    pub fn new(peer: SocketAddr) -> Self {
        Self { peer, failing: Mutex::default() }
    }

    pub fn is_failing(&self, lane: u8) -> bool {
        self.failing.lock().contains_key(&lane)
    }

    /// Whether the caller should test this lane now. After each rest, only one caller is told so.
    pub fn claim_try(&self, lane: u8) -> bool {
        let mut failing = self.failing.lock();
        let Some(failure) = failing.get_mut(&lane) else { return true };
        let now = Instant::now();
        let due = now >= failure.next_try;
        if due {
            failure.rest = LONGEST_REST.min(2 * failure.rest);
            failure.next_try = now + failure.rest;
        }
        due
    }

    pub fn passed(&self, lane: u8) {
        if self.failing.lock().remove(&lane).is_some() {
            tracing::info!("RDMA from {} works again", self.peer);
        }
    }

    pub fn failed(&self, lane: u8, port: &str, reason: &str) {
        let problem = format!("no RDMA from {} to {port}: {reason}", self.peer);
        let mut failing = self.failing.lock();
        let rest = failing.get(&lane).map(|failure| failure.rest).unwrap_or_else(|| {
            tracing::warn!("{problem}");
            FIRST_REST
        });
        failing.insert(lane, Failure { problem, rest, next_try: Instant::now() + rest });
    }

    pub fn problems(&self) -> Vec<String> {
        self.failing.lock().values().map(|failure| failure.problem.clone()).collect()
    }
}
