//! Advisory locks. Releasing one publishes this node's writes, and taking one shows the others'.

use std::collections::{HashMap, HashSet};

use tierline_proto::{Change, Ino, Lock, LockFamily, LockMode, MetaError, Query, RequestId};

use super::Volume;
use crate::session::answer;
use crate::{Error, Result};

/// Who on this node may hold a lock, so that closing a file with none costs no round trip.
#[derive(Default)]
pub struct LockOwners(HashMap<Ino, HashSet<(LockFamily, u64)>>);

impl LockOwners {
    fn add(&mut self, ino: Ino, lock: &Lock) {
        self.0.entry(ino).or_default().insert((lock.family, lock.owner));
    }

    fn has(&self, ino: Ino, lock: &Lock) -> bool {
        self.0.get(&ino).is_some_and(|owners| owners.contains(&(lock.family, lock.owner)))
    }

    fn remove(&mut self, ino: Ino, lock: &Lock) {
        if let Some(owners) = self.0.get_mut(&ino) {
            owners.remove(&(lock.family, lock.owner));
            if owners.is_empty() {
                self.0.remove(&ino);
            }
        }
    }
}

impl Volume {
    pub(super) fn load_locks(&self) -> Result<()> {
        let held = answer!(self.query(&Query::OwnLocks)?.1, Locks)?;
        let mut owners = self.0.locks.lock();
        held.iter().for_each(|(ino, lock)| owners.add(*ino, lock));
        Ok(())
    }

    /// Releases the locks on files that are not open: they belonged to a mount that is gone.
    pub(super) fn release_unheld_locks(&self) -> Result<()> {
        let owners = self.0.locks.lock().0.clone();
        for (ino, owners) in owners.into_iter().filter(|(ino, _)| self.file(*ino).is_err()) {
            for (family, owner) in owners {
                let lock =
                    Lock { family, owner, mode: LockMode::Shared, range: 0..u64::MAX, pid: 0 };
                self.unlock(self.session().next_request(), ino, lock)?;
            }
        }
        Ok(())
    }

    /// Returns false if another owner's lock stands in the way.
    pub fn try_lock(&self, id: RequestId, ino: Ino, lock: Lock) -> Result<bool> {
        // This may turn an exclusive lock into a shared one, and so let others read.
        self.flush(ino)?;
        self.0.locks.lock().add(ino, &lock);
        match self.plain_change(id, &Change::Lock { ino, lock }) {
            Err(Error::Meta(MetaError::WouldBlock)) => return Ok(false),
            outcome => outcome?,
        };
        self.refresh(&*self.file(ino)?)?;
        Ok(true)
    }

    /// The lock is released even if the writes under it cannot be published.
    pub fn unlock(&self, id: RequestId, ino: Ino, lock: Lock) -> Result<()> {
        if !self.0.locks.lock().has(ino, &lock) {
            return Ok(());
        }
        let flushed = self.flush(ino);
        match self.plain_change(id, &Change::Unlock { ino, lock: lock.clone() }) {
            Ok(_) | Err(Error::Meta(MetaError::Stale | MetaError::NoVolume)) => {}
            Err(error) => return Err(error),
        }
        if lock.range == (0..u64::MAX) {
            self.0.locks.lock().remove(ino, &lock);
        }
        flushed
    }

    pub fn test_lock(&self, ino: Ino, lock: Lock) -> Result<Option<Lock>> {
        answer!(self.query(&Query::TestLock { ino, lock })?.1, Conflict)
    }
}
