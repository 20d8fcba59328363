//! A planned stop: every request is either answered by this agent or left whole for the next.

use std::fs::{self, File};
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use crate::host::Served;

/// How long a stopping agent waits for the requests that it has begun.
pub const DRAIN_WAIT: Duration = Duration::from_secs(5);
/// Nothing else in the process uses it, and by default it is ignored.
const NUDGE: libc::c_int = libc::SIGURG;
const NUDGE_INTERVAL: Duration = Duration::from_millis(1);

pub fn hand_over(all: &[&Served]) -> io::Result<()> {
    // Replies vanish in it, and a thread that reads it leaves fuser's loop.
    let void = File::options().read(true).write(true).open("/dev/null")?;
    drain(all, true);
    all.iter().try_for_each(|served| served.slot.point_at(&void))?;
    if all.iter().all(|served| served.mount.device.resends()) {
        return Ok(());
    }
    // This kernel fails a request that was read and not answered. So first nobody may read any
    // more, and then those that were read meanwhile are served.
    let ended = end_readers(all);
    all.iter().try_for_each(|served| served.slot.point_at(&*served.mount.device))?;
    drain(all, false);
    all.iter().for_each(|served| served.mount.waiters.interrupt_all());
    ended
}

fn drain(all: &[&Served], hold: bool) {
    all.iter().for_each(|served| served.mount.crew.stop(hold));
    let deadline = Instant::now() + DRAIN_WAIT;
    if !all.iter().all(|served| served.mount.crew.wait_until_idle(deadline)) {
        tracing::warn!("stopping with file calls unanswered");
    }
}

/// A signal makes a blocked read start again, on whatever its descriptor is by then.
fn end_readers(all: &[&Served]) -> io::Result<()> {
    extern "C" fn do_nothing(_: libc::c_int) {}
    // SAFETY: zeros are a valid `sigaction`, and the handler is safe to run anywhere.
    let installed = unsafe {
        let mut action = MaybeUninit::<libc::sigaction>::zeroed().assume_init();
        action.sa_sigaction = do_nothing as extern "C" fn(libc::c_int) as libc::sighandler_t;
        action.sa_flags = libc::SA_RESTART;
        libc::sigaction(NUDGE, &raw const action, ptr::null_mut())
    };
    if installed == -1 {
        return Err(io::Error::last_os_error());
    }
    let deadline = Instant::now() + DRAIN_WAIT;
    while Instant::now() < deadline {
        let threads = serving_threads()?;
        if threads.len() <= all.iter().map(|served| served.mount.crew.not_reading()).sum() {
            return Ok(());
        }
        for id in threads {
            // SAFETY: the call reaches only this process, and fails if the thread has ended.
            unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), id, NUDGE) };
        }
        thread::sleep(NUDGE_INTERVAL);
    }
    Err(io::Error::other("the serving threads did not stop reading"))
}

/// fuser shows its threads only by their names: `fuser-0`, `fuser-1` and so on.
fn serving_threads() -> io::Result<Vec<libc::pid_t>> {
    let serving = |task: fs::DirEntry| {
        let name = fs::read_to_string(task.path().join("comm")).ok()?;
        name.trim_end().strip_prefix("fuser-")?.parse::<usize>().ok()?;
        task.file_name().to_str()?.parse().ok()
    };
    Ok(fs::read_dir("/proc/self/task")?.flatten().filter_map(serving).collect())
}
