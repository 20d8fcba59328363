//! State that a fork does not inherit.

use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

static HANDLERS_SET: AtomicBool = AtomicBool::new(false);
static FORKS: AtomicU64 = AtomicU64::new(0);
static ANCESTORS: AtomicU64 = AtomicU64::new(0);

/// Differs after a fork, even if a pid is reused or is that of a new PID namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32, u64);

impl Process {
    pub fn current() -> Process {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, SeqCst);
        }
        extern "C" fn count_ancestor() {
            ANCESTORS.fetch_add(1, SeqCst);
        }
        // Not a `Once`, which a fork could leave locked. Counting twice does no harm.
        if !HANDLERS_SET.load(SeqCst) {
            // SAFETY: the handlers only add to counters.
            let status = unsafe {
                libc::pthread_atfork(Some(count_fork), Some(count_fork), Some(count_ancestor))
            };
            HANDLERS_SET.store(status == 0, SeqCst);
        }
        Process(std::process::id(), ANCESTORS.load(SeqCst))
    }
}

/// Changes just before and just after this process forks.
pub fn forks() -> u64 {
    FORKS.load(SeqCst)
}

/// A value for each process. A child leaks its parent's, whose lock may be held for ever.
pub struct PerProcess<T>(AtomicPtr<(Process, Mutex<T>)>);

impl<T: Default + Send> PerProcess<T> {
    pub const fn new() -> Self {
        PerProcess(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn lock(&'static self) -> MutexGuard<'static, T> {
        let process = Process::current();
        loop {
            let current = self.0.load(SeqCst);
            // SAFETY: what is stored here is never freed.
            let stored = unsafe { current.as_ref() };
            if let Some((_, value)) = stored.filter(|(owner, _)| *owner == process) {
                return value.lock().unwrap_or_else(PoisonError::into_inner);
            }
            let fresh = Box::into_raw(Box::new((process, Mutex::default())));
            if self.0.compare_exchange(current, fresh, SeqCst, SeqCst).is_err() {
                // SAFETY: it was made above, and no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
