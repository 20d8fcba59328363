//! A fixed set of threads behind a bounded queue.

use std::{io, thread};

use crossbeam_channel::Sender;

type Job = Box<dyn FnOnce() + Send>;

/// The threads end when this is dropped and the queue is empty.
pub struct Workers(Sender<Job>);

impl Workers {
    pub fn start(name: &str, threads: usize, queue: usize) -> io::Result<Self> {
        let (sender, receiver) = crossbeam_channel::bounded::<Job>(queue);
        for _ in 0..threads {
            let jobs = receiver.clone();
            thread::Builder::new()
                .name(name.into())
                .spawn(move || jobs.iter().for_each(|job| job()))?;
        }
        Ok(Self(sender))
    }

    /// Does the job on this thread if the queue is full, which slows its producer down.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        if let Err(refused) = self.0.try_send(Box::new(job)) {
            refused.into_inner()();
        }
    }

    /// For work that may be skipped. Returns whether it was queued.
    pub fn offer(&self, job: impl FnOnce() + Send + 'static) -> bool {
        self.0.try_send(Box::new(job)).is_ok()
    }
}
