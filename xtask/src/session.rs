//! Process sessions. Each step is one, so that all it started can be found and ended, even what
//! has moved to another process group, as anything under `timeout` does.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Steps do not get the terminal's Ctrl-C, so we must live to end them and clean up.
pub fn catch_interrupts() {
    extern "C" fn note(_: libc::c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler only stores to an atomic, which is async-signal-safe.
        unsafe { libc::signal(signal, note as *const () as libc::sighandler_t) };
    }
}

pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

pub fn is_root() -> bool {
    // SAFETY: geteuid has no preconditions.
    unsafe { libc::geteuid() == 0 }
}

/// Starts `command` as a session's leader, with default signal handling and none of our other
/// descriptors. As root it also gets its own mount namespace, so that its mounts end with it.
pub fn spawn(command: &mut Command) -> io::Result<Child> {
    let detach = || {
        // SAFETY: these are plain system calls, which are safe between fork and exec. The only
        // pointers are a static string and nulls, which `mount` allows for a propagation change.
        unsafe {
            if libc::setsid() < 0 {
                return Err(io::Error::last_os_error());
            }
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            libc::signal(libc::SIGQUIT, libc::SIG_DFL);
            // The next two only add protection, so an old kernel or a plain user does without.
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            if libc::unshare(libc::CLONE_NEWNS) == 0 {
                let null = std::ptr::null();
                libc::mount(null, c"/".as_ptr(), null, libc::MS_REC | libc::MS_SLAVE, null.cast());
            }
        }
        Ok(())
    };
    // SAFETY: `detach` allocates nothing and takes no lock.
    unsafe { command.pre_exec(detach) }.spawn()
}

/// The ids of the session's threads that have not ended. Threads, since a process whose first
/// thread has ended looks dead while another is stuck.
pub fn live_threads(session: u32) -> Vec<i32> {
    let processes =
        ids_in("/proc").filter(|process| status(*process).is_some_and(|s| s.0 == session));
    processes
        .flat_map(|process| ids_in(&format!("/proc/{process}/task")))
        .filter(|thread| status(*thread).is_some_and(|(_, ended)| !ended))
        .collect()
}

/// Kills the thread's whole process. One that has ended meanwhile needs nothing.
pub fn kill(thread: i32) {
    // SAFETY: kill takes no pointers.
    unsafe { libc::kill(thread, libc::SIGKILL) };
}

/// Entries vanish as processes end, so a failed read means only that.
fn ids_in(folder: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// A thread's session, and whether it has ended.
fn status(thread: i32) -> Option<(u32, bool)> {
    let stat = fs::read(format!("/proc/{thread}/task/{thread}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    let ended = matches!(fields.next()?, "Z" | "X");
    Some((fields.nth(2)?.parse().ok()?, ended))
}
