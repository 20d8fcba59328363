//! Reads many files by name, with no help from the kernel.
//!
//! Only the plainest case is served: directories that the client's user may search, leading to a
//! regular file that it may read. The client opens anything else itself, and so learns what is wrong.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use tierline_node::Volume;
use tierline_pod_proto::limits::{BATCH_ALIGNMENT, MAX_BATCHED_FILE_BYTES};
use tierline_pod_proto::{Fetched, SharedMemory};
use tierline_proto::{Attr, FileKind, Name};

use crate::credentials::{Credentials, Right};

/// The kernel's limit on a path.
const MAX_PATH_BYTES: usize = libc::PATH_MAX as usize;

pub struct Batch<'a> {
    pub volume: &'a Volume,
    pub client: &'a Credentials,
    pub directory: Attr,
    pub memory: &'a SharedMemory,
    pub used: AtomicUsize,
    /// Those found so far, by path. Like `directory`, each is looked at once for the whole batch.
    pub folders: Mutex<HashMap<&'a [u8], Attr>>,
}

impl<'a> Batch<'a> {
    pub fn fetch(&self, path: &'a [u8]) -> Fetched {
        // An open of a file that looks empty also asks its writers to commit.
        let Some(file) = self.resolve(path).filter(|file| file.size > 0) else {
            return Fetched::Unusual;
        };
        if file.size > MAX_BATCHED_FILE_BYTES {
            return Fetched::TooLarge;
        }
        let len = file.size as u32;
        let Some(start) = self.allot(len as usize) else { return Fetched::NoRoom { len } };
        // SAFETY: the range is mapped and allotted to this file alone. It is only written, so a
        // client that races with this spoils nothing but its own bytes.
        let place = unsafe {
            std::slice::from_raw_parts_mut(self.memory.as_ptr().add(start), len as usize)
        };
        match self.volume.read_unopened(&file, place) {
            Ok(true) => Fetched::At { start: start as u32, len },
            Ok(false) | Err(_) => Fetched::Unusual,
        }
    }

    fn resolve(&self, path: &'a [u8]) -> Option<Attr> {
        if path.len() >= MAX_PATH_BYTES {
            return None;
        }
        let (folder, name) = match path.iter().rposition(|byte| *byte == b'/') {
            Some(slash) => (self.folder(&path[..slash])?, &path[slash + 1..]),
            None => (self.directory, path),
        };
        self.child(&folder, name)
            .filter(|file| file.kind == FileKind::File && self.client.may(Right::Read, file))
    }

    fn folder(&self, path: &'a [u8]) -> Option<Attr> {
        if let Some(known) = self.folders.lock().get(path) {
            return Some(*known);
        }
        let mut names = path.split(|byte| *byte == b'/');
        let folder = names.try_fold(self.directory, |at, name| self.child(&at, name))?;
        self.folders.lock().insert(path, folder);
        Some(folder)
    }

    fn child(&self, folder: &Attr, name: &[u8]) -> Option<Attr> {
        if folder.kind != FileKind::Directory || !self.client.may(Right::Search, folder) {
            return None;
        }
        // A `Name` is never empty, `.` or `..`.
        Some(self.volume.lookup(folder.ino, &Name::new(name).ok()?).ok()?.attr)
    }

    fn allot(&self, len: usize) -> Option<usize> {
        let after = |used: usize| {
            (used + len <= self.memory.len())
                .then(|| (used + len).next_multiple_of(BATCH_ALIGNMENT))
        };
        self.used.try_update(Relaxed, Relaxed, after).ok()
    }
}
