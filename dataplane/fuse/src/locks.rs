//! flock and fcntl locks. The meta server never waits, so a blocked request is parked and retried.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use fuser::{Errno, ReplyEmpty};
use parking_lot::{Condvar, Mutex};
use tierline_node::Error;
use tierline_proto::{Ino, Lock, LockFamily, LockMode, MetaError};

use crate::failure::{Failure, Result};
use crate::mount::Mount;
use crate::node::Node;
use crate::table::{Locker, Mode, Record};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
/// The longest that a lock stays free after another node let go of it.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
/// More waiting requests than this on one mount get ENOLCK.
const MAX_WAITERS: usize = 4096;
/// How the kernel writes "to the end of the file".
pub const LAST_OFFSET: u64 = i64::MAX as u64;

/// `kind` is `F_RDLCK`, `F_WRLCK` or `F_UNLCK`, and `last` is inclusive.
pub fn lock_of(locker: Locker, kind: i32, (start, last): (u64, u64), pid: u32) -> Lock {
    let mode = if kind == libc::F_RDLCK { LockMode::Shared } else { LockMode::Exclusive };
    let end = if last >= LAST_OFFSET { u64::MAX } else { last + 1 };
    Lock { family: locker.family, owner: locker.owner, mode, range: start..end, pid }
}

pub struct Attempt {
    pub node: Node,
    pub locker: Locker,
    pub lock: Lock,
}

struct Waiter {
    unique: u64,
    attempt: Attempt,
    reply: ReplyEmpty,
    due: Instant,
    pause: Duration,
}

#[derive(Default)]
pub struct Waiters {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    waiting: Vec<Waiter>,
    /// Whether a thread is retrying. It ends when nobody waits.
    attended: bool,
}

impl Waiters {
    /// False if the request is not parked at this moment.
    pub fn interrupt(&self, unique: u64) -> bool {
        let mut queue = self.queue.lock();
        let found = queue.waiting.iter().position(|waiter| waiter.unique == unique);
        found.map(|index| queue.waiting.remove(index).reply.error(Errno::EINTR)).is_some()
    }

    pub fn interrupt_all(&self) {
        self.queue.lock().waiting.drain(..).for_each(|waiter| waiter.reply.error(Errno::EINTR));
    }

    fn wake(&self, ino: Ino) {
        let mut queue = self.queue.lock();
        for waiter in queue.waiting.iter_mut().filter(|waiter| waiter.attempt.node.ino() == ino) {
            waiter.due = Instant::now();
            self.changed.notify_one();
        }
    }

    fn next_due(&self) -> Option<Waiter> {
        let mut queue = self.queue.lock();
        loop {
            let dues = queue.waiting.iter().map(|waiter| waiter.due).zip(0..);
            let Some((due, index)) = dues.min() else {
                queue.attended = false;
                return None;
            };
            if due <= Instant::now() {
                return Some(queue.waiting.remove(index));
            }
            self.changed.wait_until(&mut queue, due);
        }
    }
}

impl Mount {
    pub fn lock(self: &Arc<Self>, unique: u64, attempt: Attempt, wait: bool, reply: ReplyEmpty) {
        if !wait {
            self.handles.wait_for_closing_lockers(attempt.node.ino(), attempt.locker.fh);
        }
        match self.first_try(&attempt) {
            Ok(true) => self.grant(attempt, reply),
            Ok(false) if wait => {
                let (due, pause) = (Instant::now() + FIRST_PAUSE, FIRST_PAUSE);
                self.park(Waiter { unique, attempt, reply, due, pause });
            }
            Ok(false) => reply.error(Errno::EAGAIN),
            Err(failure) => reply.error(failure.into()),
        }
    }

    fn park(self: &Arc<Self>, waiter: Waiter) {
        let mut queue = self.waiters.queue.lock();
        if !queue.attended {
            let mount = Arc::clone(self);
            match thread::Builder::new().name("fuse-locks".into()).spawn(move || mount.retry()) {
                Ok(_) => queue.attended = true,
                Err(error) => tracing::warn!(%error, "cannot start a thread to wait for locks"),
            }
        }
        if queue.attended && queue.waiting.len() < MAX_WAITERS {
            queue.waiting.push(waiter);
            self.waiters.changed.notify_one();
        } else {
            waiter.reply.error(Errno::ENOLCK);
        }
    }

    fn retry(self: &Arc<Self>) {
        while let Some(mut waiter) = self.waiters.next_due() {
            match self.try_lock(&waiter.attempt) {
                Ok(true) => self.grant(waiter.attempt, waiter.reply),
                Ok(false) => {
                    waiter.pause = LONGEST_PAUSE.min(2 * waiter.pause);
                    waiter.due = Instant::now() + waiter.pause;
                    self.waiters.queue.lock().waiting.push(waiter);
                }
                Err(failure) => waiter.reply.error(failure.into()),
            }
        }
    }

    /// As on a local disk, a flock that cannot be converted is given up, or two readers that both
    /// want to write would wait for each other.
    fn first_try(&self, attempt: &Attempt) -> Result<bool> {
        let (ino, locker) = (attempt.node.ino(), attempt.locker);
        let converts =
            locker.family == LockFamily::Flock && self.handles.lock().table.has_locker(ino, locker);
        let locked = self.try_lock(attempt)?;
        if converts && !locked {
            self.unlock(ino, attempt.lock.clone())?;
        }
        Ok(locked)
    }

    fn try_lock(&self, Attempt { node, locker, lock }: &Attempt) -> Result<bool> {
        let ino = node.ino();
        let turn = self.turns.take(ino, locker.owner);
        let mode = self.note_locker(ino, *locker)?;
        if !self.volume.try_lock(self.fresh_id(), ino, lock.clone())? {
            return Ok(false);
        }
        drop(turn);
        let current = self.check_current(ino, mode);
        if current.is_err() {
            self.unlock(ino, lock.clone())?;
        } else if lock.mode == LockMode::Shared {
            self.waiters.wake(ino); // It may have been an exclusive one.
        }
        current.map(|()| true)
    }

    /// Returns the mode of the locker's handle.
    fn note_locker(&self, ino: Ino, locker: Locker) -> Result<Mode> {
        let mut ledger = self.handles.lock();
        if !ledger.table.has_locker(ino, locker) {
            ledger.record(Record::Locking(locker))?;
        }
        Ok(ledger.table.get(locker.fh).ok_or(Failure(libc::EBADF))?.mode)
    }

    /// A lock's holder must see what the last one wrote, which a passthrough handle cannot.
    fn check_current(&self, ino: Ino, mode: Mode) -> Result<()> {
        let Mode::Passthrough(backing) = mode else { return Ok(()) };
        let current = self.volume.attr(ino)?.attr.data_version == backing.data_version;
        if current { Ok(()) } else { Err(Failure(libc::ESTALE)) }
    }

    /// Free for an owner that has never asked for a lock on the file.
    pub fn unlock(&self, ino: Ino, lock: Lock) -> Result<()> {
        let owns = |locker: Locker| (locker.family, locker.owner) == (lock.family, lock.owner);
        if !self.handles.lock().table.lockers(ino).any(owns) {
            return Ok(());
        }
        let unlocked = self.volume.unlock(self.fresh_id(), ino, lock);
        if matches!(unlocked, Err(Error::Meta(MetaError::LockLapsed))) {
            self.handles.note_writes_dropped(ino);
        }
        self.waiters.wake(ino);
        Ok(unlocked?)
    }

    /// Closing any descriptor of a file ends its process's record locks there.
    pub fn unlock_owner(&self, ino: Ino, owner: u64) -> Result<()> {
        self.unlock_each(ino, |locker| (locker.family, locker.owner) == (LockFamily::Record, owner))
    }

    /// Processes have flushed by now, so the owners that remain are the open file itself.
    pub fn unlock_handle(&self, ino: Ino, fh: u64) -> Result<()> {
        self.unlock_each(ino, |locker| locker.fh == fh)
    }

    fn unlock_each(&self, ino: Ino, ends: impl Fn(&Locker) -> bool) -> Result<()> {
        let lockers: Vec<_> = self.handles.lock().table.lockers(ino).filter(ends).collect();
        let end = |locker: Locker| {
            let _turn = self.turns.take(ino, locker.owner);
            self.unlock(ino, lock_of(locker, libc::F_UNLCK, (0, LAST_OFFSET), 0))?;
            Ok(self.handles.lock().record(Record::Unlocked(locker))?)
        };
        // One's failure to publish must not leave the others locked.
        lockers.into_iter().map(end).fold(Ok(()), Result::and)
    }
}
