//! A limit that is shared out, and comes back by itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Clone)]
pub struct Budget(Arc<AtomicUsize>);

pub struct Share {
    budget: Budget,
    amount: usize,
}

impl Budget {
    pub fn new(total: usize) -> Self {
        Self(Arc::new(total.into()))
    }

    pub fn take(&self, amount: usize) -> Option<Share> {
        self.0.try_update(Relaxed, Relaxed, |left| left.checked_sub(amount)).ok()?;
        Some(Share { budget: self.clone(), amount })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.0.fetch_add(self.amount, Relaxed);
    }
}
