//! Follows directories that other nodes move.
//!
//! The kernel keeps a directory at one place. When a lookup finds it in another parent, the kernel
//! moves it, unless a rename between directories is under way, its own caller's included: then the
//! call fails with ESTALE. So the old name is dropped before such a lookup is answered.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use hashlink::LruCache;
use parking_lot::Mutex;
use tierline_proto::{Attr, FileKind, Ino, Place};

use crate::mount::Mount;

/// About 6 MiB. Those that were looked up least lately are left to the kernel.
const MAX_FOLDERS: usize = 50_000;
/// The caller may itself hold the old parent's lock. It lets go before the kernel's second try.
const DROP_WAIT: Duration = Duration::from_millis(200);

/// Where the kernel has each directory.
pub struct Folders(Mutex<LruCache<Ino, Place>>);

impl Default for Folders {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_FOLDERS)))
    }
}

impl Folders {
    pub fn put(&self, attr: &Attr, at: &Place) {
        if attr.kind == FileKind::Directory {
            self.0.lock().insert(attr.ino, at.clone());
        }
    }

    pub fn forget(&self, ino: Ino) {
        self.0.lock().remove(&ino);
    }

    fn place(&self, ino: Ino) -> Option<Place> {
        self.0.lock().get(&ino).cloned()
    }
}

impl Mount {
    /// Call this before telling the kernel what `at` leads to.
    pub fn follow_move(&self, attr: &Attr, at: &Place) {
        if attr.kind != FileKind::Directory {
            return;
        }
        match self.folders.place(attr.ino) {
            Some(old) if old == *at => {}
            Some(old) if old.parent != at.parent && !self.has_successor(&old) => {
                if self.drop_name_in_time(old) {
                    self.folders.put(attr, at);
                }
            }
            _ => self.folders.put(attr, at),
        }
    }

    /// Whether the kernel has since put another directory at this name.
    fn has_successor(&self, at: &Place) -> bool {
        let found = self.volume.lookup(at.parent, &at.name);
        found.is_ok_and(|found| self.folders.place(found.attr.ino).as_ref() == Some(at))
    }

    fn drop_name_in_time(&self, name: Place) -> bool {
        let (device, (done, awaited)) = (Arc::clone(&self.device), mpsc::channel());
        let started = thread::Builder::new().name("fuse-move".into()).spawn(move || {
            if let Err(error) = device.drop_name(&name) {
                tracing::debug!(%error, "a moved directory keeps its old name for now");
            } else if done.send(()).is_err() {
                tracing::debug!("a moved directory lost its old name after the lookup");
            }
        });
        started
            .inspect_err(|error| tracing::warn!(%error, "cannot drop a directory's old name"))
            .is_ok()
            && awaited.recv_timeout(DROP_WAIT).is_ok()
    }
}
