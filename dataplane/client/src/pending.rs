//! A read that goes on while the caller does something else.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use crate::process::{PerProcess, Process};
use crate::{Error, ErrorKind, Result, Transfer};

/// Each has a thread. One more is done before it is returned, which slows its caller down.
const MAX_IN_FLIGHT: usize = 64;

/// Each read in flight holds a reference.
static IN_FLIGHT: PerProcess<Arc<()>> = PerProcess::new();

/// Dropping it waits, since the buffer is in use until the read ends.
#[derive(Debug)]
pub struct PendingRead(Option<State>);

#[derive(Debug)]
enum State {
    Running(JoinHandle<Result<Transfer>>, Process),
    Done(Result<Transfer>),
}

impl PendingRead {
    pub(crate) fn start(
        read: impl FnOnce() -> Result<Transfer> + Clone + Send + 'static,
    ) -> PendingRead {
        let (place, in_thread) = (Arc::clone(&IN_FLIGHT.lock()), read.clone());
        let has_room = Arc::strong_count(&place) <= MAX_IN_FLIGHT + 1;
        let run = move || {
            let _place = place;
            in_thread()
        };
        PendingRead(Some(match has_room.then(|| thread::Builder::new().spawn(run)) {
            Some(Ok(thread)) => State::Running(thread, Process::current()),
            _ => State::Done(read()),
        }))
    }

    /// Whether [`PendingRead::wait`] would return at once.
    pub fn is_done(&self) -> bool {
        match &self.0 {
            Some(State::Running(thread, owner)) => {
                *owner != Process::current() || thread.is_finished()
            }
            _ => true,
        }
    }

    pub fn wait(mut self) -> Result<Transfer> {
        self.finish().unwrap_or_else(|| {
            Err(Error::new(ErrorKind::Io(libc::EIO), "the read ended in a panic"))
        })
    }

    fn finish(&mut self) -> Option<Result<Transfer>> {
        match self.0.take()? {
            State::Done(outcome) => Some(outcome),
            State::Running(thread, owner) if owner == Process::current() => thread.join().ok(),
            State::Running(thread, _) => {
                // The thread is the parent's: it can be neither joined nor detached here.
                std::mem::forget(thread);
                Some(Err(Error::new(
                    ErrorKind::Forked,
                    "the read was started before a fork; start it again",
                )))
            }
        }
    }
}

impl Drop for PendingRead {
    fn drop(&mut self) {
        self.finish();
    }
}
