//! A read that goes on while the caller does something else.

use std::thread::{self, JoinHandle};

use crate::{Error, ErrorKind, Result, Transfer};

/// Dropping it waits, since the buffer is in use until the read ends.
#[derive(Debug)]
pub struct PendingRead {
    thread: Option<std::io::Result<JoinHandle<Result<Transfer>>>>,
    process: u32,
}

impl PendingRead {
    pub(crate) fn start(read: impl FnOnce() -> Result<Transfer> + Send + 'static) -> PendingRead {
        PendingRead {
            thread: Some(thread::Builder::new().spawn(read)),
            process: std::process::id(),
        }
    }

    pub fn is_done(&self) -> bool {
        self.process != std::process::id()
            || !matches!(&self.thread, Some(Ok(thread)) if !thread.is_finished())
    }

    pub fn wait(mut self) -> Result<Transfer> {
        self.finish()
    }

    fn finish(&mut self) -> Result<Transfer> {
        if self.process != std::process::id() {
            std::mem::forget(self.thread.take());
            return Err(Error::new(
                ErrorKind::Forked,
                "the read was started before a fork; start it again",
            ));
        }
        match self.thread.take().and_then(|thread| thread.ok()?.join().ok()) {
            Some(outcome) => outcome,
            None => {
                Err(Error::new(ErrorKind::Io(libc::EAGAIN), "cannot run a thread for the read"))
            }
        }
    }
}

impl Drop for PendingRead {
    fn drop(&mut self) {
        drop(self.finish());
    }
}
