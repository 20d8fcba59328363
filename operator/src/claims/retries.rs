//! Back-off for each object.
//!
//! A failed attempt may itself change its object, which would wake the reconciler at once. So the
//! wait is kept here, and holds whatever wakes it.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use crate::backoff::{Backoff, LONGEST_DELAY};

/// An entry that is this far overdue belongs to an object that has gone.
const FORGET_AFTER: Duration = LONGEST_DELAY.saturating_mul(4);

#[derive(Default)]
pub struct Retries(HashMap<String, (Backoff, Instant)>);

impl Retries {
    /// How long until `work` may be tried again.
    pub fn wait(&self, work: &str, now: Instant) -> Option<Duration> {
        self.0.get(work).and_then(|(_, due)| due.checked_duration_since(now))
    }

    pub fn failed(&mut self, work: String, now: Instant) -> Duration {
        self.0.retain(|_, (_, due)| now < *due + FORGET_AFTER);
        let (backoff, due) = self.0.entry(work).or_insert((Backoff::default(), now));
        let delay = backoff.fail();
        *due = now + delay;
        delay
    }

    pub fn succeeded(&mut self, work: &str) {
        self.0.remove(work);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_object_backs_off_alone_and_is_forgotten() {
        let (mut retries, now) = (Retries::default(), Instant::now());
        let first = retries.failed("a".into(), now);
        assert_eq!(retries.wait("a", now), Some(first));
        assert_eq!(retries.wait("b", now), None);
        assert_eq!(retries.wait("a", now + first * 2), None);
        assert_eq!(retries.failed("a".into(), now), first * 2);

        retries.failed("b".into(), now + FORGET_AFTER * 2);
        retries.succeeded("b");
        assert!(retries.0.is_empty());
    }
}
