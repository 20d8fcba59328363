//! What open files need done that no call asks for.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tierline_proto::Ino;
use tierline_proto::limits::SESSION_TIMEOUT;

use super::open_file::OpenFile;
use super::{Mount, Volume};
use crate::Result;

impl Volume {
    /// Another node is changing the inode, and waits for this to return.
    pub(crate) fn revoke(&self, ino: Ino) {
        if let Some(kernel) = self.kernel() {
            kernel.drop_attributes(ino);
        }
        if let Ok(file) = self.file(ino) {
            file.revoked.store(true, Ordering::Release);
            self.queue_chore(file);
        }
    }

    /// Every path is looked up afresh, so only inodes that are reached without one need this.
    pub(crate) fn revoke_all(&self) {
        self.revoke(Ino::ROOT);
        self.open_files(|_| true).iter().for_each(|file| self.revoke(file.ino));
    }

    pub(crate) fn publish_soon(&self, ino: Ino) {
        if let Ok(file) = self.file(ino)
            && file.has_unpublished()
        {
            file.watched.store(true, Ordering::Release);
        }
    }

    /// Called after each heartbeat, so that whatever failed or found no room is tried again.
    pub(crate) fn start_chores(&self) {
        let mut mount = self.0.mount.write();
        match *mount {
            Mount::Awaited { since } if since.elapsed() >= SESSION_TIMEOUT => {
                *mount = Mount::Absent;
                drop(mount);
                if let Err(error) = self.release_unheld_locks() {
                    tracing::warn!(volume = %self.id(), "cannot release a lost mount's locks: {error}");
                }
            }
            Mount::Awaited { .. } | Mount::Resuming(_) => return,
            Mount::Serving(_) | Mount::Absent => drop(mount),
        }
        let due = self.open_files(|handles| {
            let OpenFile { revoked, watched, .. } = &*handles.file;
            handles.is_unfinished()
                || handles.file.is_untidy()
                || revoked.load(Ordering::Acquire)
                || watched.load(Ordering::Acquire)
        });
        due.into_iter().for_each(|file| self.queue_chore(file));
    }

    fn queue_chore(&self, file: Arc<OpenFile>) {
        if !matches!(*self.0.mount.read(), Mount::Serving(_) | Mount::Absent)
            || file.chore_queued.swap(true, Ordering::AcqRel)
        {
            return;
        }
        let (volume, queued) = (self.clone(), file.clone());
        let chore = move || {
            if let Err(error) = volume.tend(&queued) {
                tracing::warn!(volume = %volume.id(), ino = queued.ino.0, "{error}");
            }
            queued.chore_queued.store(false, Ordering::Release);
        };
        if !self.0.services.chores.offer(chore) {
            file.chore_queued.store(false, Ordering::Release);
        }
    }

    fn tend(&self, file: &OpenFile) -> Result<()> {
        let watched = file.watched.swap(false, Ordering::AcqRel);
        let revoked = file.revoked.swap(false, Ordering::AcqRel);
        if !self.has_writers(file.ino) {
            self.finish(file)?;
        } else if watched {
            self.flush(file.ino)?;
        }
        if revoked && self.file(file.ino).is_ok() {
            self.refresh(file)?;
        }
        self.compact(file)
    }

    /// Has the kernel drop the file's bytes if another node has changed them.
    pub(super) fn refresh(&self, file: &OpenFile) -> Result<()> {
        let _one_at_a_time = file.refreshing.lock();
        let attr = self.committed_attr(file.ino)?;
        if file.move_cache_to(attr.data_version)
            && let Some(kernel) = self.kernel()
        {
            kernel.drop_data(file.ino);
        }
        Ok(())
    }
}
