//! SIGINT, SIGTERM and SIGHUP, as a request to stop.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::Duration;
use std::{io, ptr, thread};

use anyhow::{Result, anyhow};
use parking_lot::{Condvar, Mutex};

const JOB_POLL_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Clone, Default)]
pub struct Stop(Arc<(Mutex<bool>, Condvar)>);

impl Stop {
    /// Call this before any thread starts: they must all inherit the blocked signals.
    pub fn on_signal() -> io::Result<Self> {
        let signals = block_signals()?;
        let stop = Self::default();
        let requested = stop.clone();
        thread::Builder::new().name("signals".into()).spawn(move || {
            let mut signal = 0;
            // SAFETY: both pointers are to live values of the right types.
            unsafe { libc::sigwait(&raw const signals, &raw mut signal) };
            tracing::info!(signal, "stopping");
            *requested.0.0.lock() = true;
            requested.0.1.notify_all();
        })?;
        Ok(stop)
    }

    pub fn wait(&self) {
        self.0.1.wait_while(&mut self.0.0.lock(), |requested| !*requested);
    }

    /// Whether a stop is requested within this time.
    pub fn comes_within(&self, time: Duration) -> bool {
        let mut requested = self.0.0.lock();
        self.0.1.wait_while_for(&mut requested, |requested| !*requested, time);
        *requested
    }

    /// Runs a job that may wait for ever. If a stop comes first, the job is left behind.
    pub fn race<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Option<T>> {
        let job = thread::Builder::new().name("start".into()).spawn(job)?;
        while !job.is_finished() {
            if self.comes_within(JOB_POLL_INTERVAL) && !job.is_finished() {
                return Ok(None);
            }
        }
        job.join().map(Some).map_err(|_| anyhow!("the start panicked"))
    }
}

/// Linux queues a blocked signal even if it is ignored, as SIGINT is in a script's background job.
/// An ignored SIGHUP is meant, by `nohup`, and stays so.
fn block_signals() -> io::Result<libc::sigset_t> {
    let mut signals = MaybeUninit::<libc::sigset_t>::zeroed();
    let mut hangup = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: zeros are valid for both types, and each call gets pointers to live values or null.
    unsafe {
        libc::sigemptyset(signals.as_mut_ptr());
        libc::sigaddset(signals.as_mut_ptr(), libc::SIGINT);
        libc::sigaddset(signals.as_mut_ptr(), libc::SIGTERM);
        libc::sigaction(libc::SIGHUP, ptr::null(), hangup.as_mut_ptr());
        if hangup.assume_init().sa_sigaction != libc::SIG_IGN {
            libc::sigaddset(signals.as_mut_ptr(), libc::SIGHUP);
        }
        match libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), ptr::null_mut()) {
            0 => Ok(signals.assume_init()),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }
}
