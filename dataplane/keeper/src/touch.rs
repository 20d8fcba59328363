//! Entering a mount that may never answer.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

/// Bounds the threads that a frozen mount can collect. They end when it thaws or is unmounted.
const THREADS_PER_PATH: usize = 4;

static RUNNING: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Runs `job` on a thread that is left behind if it overruns; the error is then `TimedOut`.
///
/// The thread has none of the process's descriptors, which is why `job` and its result are `Copy`.
pub fn touch<T: Copy + Send + 'static>(
    path: &Path,
    deadline: Duration,
    job: impl FnOnce(&Path) -> io::Result<T> + Copy + Send + 'static,
) -> io::Result<T> {
    run(path, deadline, THREADS_PER_PATH, None, job)
}

/// As [`touch`], but the thread has `kept` too, under the same number.
/// `path` is a name in the mount's root.
pub fn keeping(
    kept: BorrowedFd<'_>,
    path: &Path,
    deadline: Duration,
    job: impl FnOnce(&Path) -> io::Result<()> + Copy + Send + 'static,
) -> io::Result<()> {
    run(path, deadline, THREADS_PER_PATH, Some(kept), job)
}

/// For the job that frees the others, which they must not crowd out.
pub fn unbounded(
    path: &Path,
    deadline: Duration,
    job: fn(&Path) -> io::Result<()>,
) -> io::Result<()> {
    run(path, deadline, usize::MAX, None, job)
}

fn run<T: Copy + Send + 'static>(
    path: &Path,
    deadline: Duration,
    limit: usize,
    kept: Option<BorrowedFd<'_>>,
    job: impl FnOnce(&Path) -> io::Result<T> + Copy + Send + 'static,
) -> io::Result<T> {
    let silent = || io::Error::new(ErrorKind::TimedOut, "the mount does not answer");
    let mount = path.parent().filter(|_| kept.is_some()).unwrap_or(path);
    let (slot, path) = (Slot::take(mount, limit).ok_or_else(silent)?, path.to_owned());
    let (sender, receiver) = mpsc::sync_channel(1);
    let (starting, started) = mpsc::sync_channel::<()>(0);
    let kept = kept.map(|kept| kept.as_raw_fd());
    thread::Builder::new().name("touch".into()).spawn(move || {
        let shed = shed_descriptors(kept);
        drop(starting);
        let outcome = match shed {
            // In a shared table, the number could come to mean another file.
            Err(error) if kept.is_some() => Err(error),
            _ => job(&path),
        };
        drop(slot);
        if sender.send(outcome).is_err() {
            tracing::debug!("a mount answered after its deadline");
        }
    })?;
    // `kept` must stay open until the thread has its own copy, which waits for nothing.
    started.iter().for_each(drop);
    receiver.recv_timeout(deadline).map_err(|_| silent())?
}

/// A thread whose request a dead server had read cannot be killed. If it shared the process's
/// descriptors, it would keep open the very connection whose end alone can free it.
pub fn shed_descriptors(kept: Option<RawFd>) -> io::Result<()> {
    let kept = kept.map_or(2, |kept| kept.max(2).cast_unsigned());
    for (first, last) in [(kept + 1, u32::MAX), (3, kept - 1)] {
        let flags = libc::CLOSE_RANGE_UNSHARE;
        // SAFETY: the flag gives this thread a table of its own first, so other threads lose
        // nothing, and what runs here afterwards uses no descriptor that this closes.
        if first <= last && unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) } != 0
        {
            let error = io::Error::last_os_error();
            tracing::debug!(%error, "close_range needs Linux 5.9");
            return Err(error);
        }
    }
    Ok(())
}

struct Slot(PathBuf);

impl Slot {
    fn take(path: &Path, limit: usize) -> Option<Self> {
        let mut running = RUNNING.lock();
        (running.iter().filter(|other| *other == path).count() < limit).then(|| {
            running.push(path.into());
            Self(path.into())
        })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut running = RUNNING.lock();
        if let Some(index) = running.iter().position(|path| *path == self.0) {
            running.swap_remove(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn the_thread_keeps_none_of_the_processs_descriptors_open() {
        let file = tempfile::tempfile().unwrap();
        let entry = PathBuf::from(format!("/proc/thread-self/fd/{}", file.as_raw_fd()));
        assert!(!touch(&entry, Duration::from_secs(30), Path::try_exists).unwrap());
        assert!(entry.exists());
    }
}
