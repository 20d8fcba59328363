//! A notification that is blocked in the kernel, and the way out once its keeper has died.
//!
//! The thread that writes one cannot be killed, and keeps the connection open. If the keeper dies
//! and no agent holds the connection, nobody can ever answer the request that the thread waits for.
//! Only another process can end that, by aborting the connection.
//!
//! So each write is marked by two read locks on the agent's state folder, at offsets that name the
//! mount. The thread holds one in a descriptor table of its own, for as long as it is in the
//! kernel. The rest of the keeper holds the other, for as long as it lives.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::{io, thread};

use crate::fusectl::AbortSwitch;
use crate::{Connection, touch};

/// Every minor device number.
const MINORS: Range<u32> = 0..1 << 20;

#[derive(Clone, Copy)]
enum Mark {
    Writing,
    KeeperAlive,
}

impl Mark {
    /// Lasts until the file is closed.
    fn set(self, state: &Path, minor: u32) -> io::Result<File> {
        let folder = File::open(state)?;
        self.control(&folder, &(minor..minor + 1), libc::F_OFD_SETLK, libc::F_RDLCK)?;
        Ok(folder)
    }

    fn is_set(self, folder: &File, minor: u32) -> io::Result<bool> {
        Ok(self.any_of(folder, &(minor..minor + 1))?.is_some())
    }

    fn any_of(self, folder: &File, minors: &Range<u32>) -> io::Result<Option<u32>> {
        let found = self.control(folder, minors, libc::F_OFD_GETLK, libc::F_WRLCK)?;
        let minor = u32::try_from(found.l_start - self.offset()).ok();
        Ok(minor.filter(|minor| i32::from(found.l_type) != libc::F_UNLCK && minors.contains(minor)))
    }

    fn offset(self) -> i64 {
        self as i64 * i64::from(MINORS.end)
    }

    fn control(
        self,
        folder: &File,
        minors: &Range<u32>,
        command: i32,
        kind: i32,
    ) -> io::Result<libc::flock> {
        let (l_start, l_len) = (self.offset() + i64::from(minors.start), minors.len() as i64);
        let mut lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start, l_len, l_pid: 0 };
        // SAFETY: both commands take a pointer to one `flock`, which outlives the call.
        match unsafe { libc::fcntl(folder.as_raw_fd(), command, &raw mut lock) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(lock),
        }
    }
}

/// Writes a notification from a thread that keeps none of the keeper's sockets and locks open.
pub fn write(state: &Path, connection: &Connection, message: &[u8]) -> io::Result<()> {
    let minor = connection.record.minor;
    let _alive = Mark::KeeperAlive.set(state, minor)?;
    let write = || {
        if let Err(error) = touch::shed_descriptors(Some(connection.device.as_raw_fd())) {
            tracing::debug!(%error, "if the keeper dies in this write, it will pass for alive");
        }
        let _writing = Mark::Writing.set(state, minor)?;
        Ok(rustix::io::write(&connection.device, message).map(drop)?)
    };
    thread::scope(|scope| {
        let writer = thread::Builder::new().name("notify".into()).spawn_scoped(scope, write)?;
        writer.join().map_err(|_| io::Error::other("a notification's thread panicked"))?
    })
}

pub fn is_blocked(state: &Path, minor: u32) -> bool {
    File::open(state).and_then(|folder| Mark::Writing.is_set(&folder, minor)).unwrap_or(false)
}

/// Aborts the connection, if a notification is still blocked on it.
pub fn abort(state: &Path, minor: u32) {
    // Opened before the check: while the write lasts, no other mount has this number.
    let switch = AbortSwitch::open(minor);
    if is_blocked(state, minor) {
        match switch.and_then(AbortSwitch::pull) {
            Ok(()) => tracing::warn!(minor, "aborted a mount that lost its agent and its keeper"),
            Err(error) => tracing::warn!(%error, minor, "cannot abort a mount that has no server"),
        }
    }
}

/// Lets the dead keepers of this agent finish dying, which leaves their mounts dead. A mount whose
/// device number `is_served` needs no help.
pub fn free_dead_keepers(agent_state: &Path, is_served: impl Fn(u32) -> bool) -> io::Result<()> {
    let folder = File::open(agent_state)?;
    let mut unsearched = vec![MINORS];
    while let Some(minors) = unsearched.pop() {
        let Some(minor) = Mark::Writing.any_of(&folder, &minors)? else { continue };
        if !Mark::KeeperAlive.is_set(&folder, minor)? && !is_served(minor) {
            abort(agent_state, minor);
        }
        let sides = [minors.start..minor, minor + 1..minors.end];
        unsearched.extend(sides.into_iter().filter(|side| !side.is_empty()));
    }
    Ok(())
}
