//! Advisory locks. Releasing one publishes this node's writes, and taking one shows the others'.
//!
//! Who holds what is known to the meta server and to the mount, and is not kept here.

use std::sync::atomic::Ordering;

use tierline_proto::{Change, Ino, Lock, MetaError, Query, RequestId};

use super::Volume;
use crate::session::answer;
use crate::{Error, Result};

impl Volume {
    pub(super) fn load_locks(&self) -> Result<()> {
        self.0.has_locked.fetch_or(!self.own_locks()?.is_empty(), Ordering::AcqRel);
        Ok(())
    }

    fn own_locks(&self) -> Result<Vec<(Ino, Lock)>> {
        answer!(self.query(&Query::OwnLocks)?.1, Locks)
    }

    /// The lock that an unlock left behind can be told from others only once its file is closed.
    pub(super) fn retry_unlocks(&self) -> Result<()> {
        self.release_unheld_locks()?;
        self.0.unlock_failed.fetch_or(!self.own_locks()?.is_empty(), Ordering::AcqRel);
        Ok(())
    }

    /// Releases the locks on files that are not open: they belonged to a mount that is gone.
    pub(super) fn release_unheld_locks(&self) -> Result<()> {
        if !self.0.has_locked.load(Ordering::Acquire) {
            return Ok(());
        }
        let held = match self.own_locks() {
            Err(Error::Meta(MetaError::NoVolume)) => return Ok(()),
            held => held?,
        };
        // One file's failure to publish must not leave the others locked.
        let unheld = held.into_iter().filter(|(ino, _)| !self.is_open(*ino));
        let release = |(ino, lock)| self.unlock(self.session().next_request(), ino, lock);
        unheld.map(release).fold(Ok(()), Result::and)
    }

    /// Returns false if another owner's lock stands in the way. Before the new holder hears of its
    /// lock, the kernel's cache must be current: see [`Self::is_cache_current`].
    pub fn try_lock(&self, id: RequestId, ino: Ino, lock: Lock) -> Result<bool> {
        // This may turn an exclusive lock into a shared one, and so let others read.
        self.flush(ino)?;
        self.0.has_locked.store(true, Ordering::Release);
        match self.plain_change(id, &Change::Lock { ino, lock }) {
            Err(Error::Meta(MetaError::WouldBlock)) => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    /// Whether the kernel has none of the open file's bytes that another node has changed.
    pub fn is_cache_current(&self, ino: Ino) -> Result<bool> {
        Ok(self.file(ino)?.is_cached_at(self.committed_attr(ino)?.data_version))
    }

    /// Makes it so. This waits for the file's reads, so a thread that serves them must not call it.
    pub fn refresh_cache(&self, ino: Ino) -> Result<()> {
        self.refresh(&*self.file(ino)?)
    }

    /// The lock is released even if the writes under it cannot be published. After
    /// [`MetaError::LockLapsed`] they are gone, whichever handle made them.
    pub fn unlock(&self, id: RequestId, ino: Ino, lock: Lock) -> Result<()> {
        let unlock = |id, unpublished| {
            self.plain_change(id, &Change::Unlock { ino, lock: lock.clone(), unpublished })
        };
        let mut flushed = self.flush(ino);
        let mut unlocked = unlock(id, flushed.is_err());
        if matches!(unlocked, Err(Error::Meta(MetaError::LockLapsed))) {
            flushed = Err(MetaError::LockLapsed.into());
            unlocked = self
                .abandon_writes(ino)
                .and_then(|()| unlock(self.session().next_request(), false));
        }
        match unlocked {
            Ok(_) | Err(Error::Meta(MetaError::Stale | MetaError::NoVolume)) => flushed,
            Err(error) => {
                self.0.unlock_failed.store(true, Ordering::Release);
                Err(error)
            }
        }
    }

    /// Without the lapsed lock to stop them, they would land on what its next holder wrote.
    fn abandon_writes(&self, ino: Ino) -> Result<()> {
        let file = self.file(ino)?;
        self.after_commit(ino, Some(0), || Ok(()))?;
        file.distrust_cache();
        self.revoke(ino);
        Ok(())
    }

    pub fn test_lock(&self, ino: Ino, lock: Lock) -> Result<Option<Lock>> {
        answer!(self.query(&Query::TestLock { ino, lock })?.1, Conflict)
    }
}
