//! At most one call at a time on one thing, as CSI asks: a second is refused, not queued.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tonic::Status;

#[derive(Clone, Default)]
pub struct InFlight(Arc<Mutex<HashSet<String>>>);

/// Held by the work and not by the call, which ends early if its caller hangs up.
pub struct Claim {
    subject: String,
    all: InFlight,
}

impl InFlight {
    /// `subject` completes "another call on ...".
    pub fn claim(&self, subject: String) -> Result<Claim, Status> {
        if !self.0.lock().insert(subject.clone()) {
            return Err(Status::aborted(format!("another call on {subject} is running; retry")));
        }
        Ok(Claim { subject, all: self.clone() })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.all.0.lock().remove(&self.subject);
    }
}
