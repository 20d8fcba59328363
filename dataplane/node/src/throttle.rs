//! Keeps a fault that repeats from flooding the log.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const QUIET_FOR: Duration = Duration::from_secs(5);

/// One for each message, as a `static`.
#[derive(Default)]
pub struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    pub fn admits(&self) -> bool {
        let mut last = self.0.lock();
        last.take_if(|at| at.elapsed() >= QUIET_FOR);
        last.is_none() && last.replace(Instant::now()).is_none()
    }
}
