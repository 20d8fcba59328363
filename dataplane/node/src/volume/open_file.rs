//! What this node keeps for a file that is open, or has writes pending.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use tierline_proto::limits::EXTENTS_PER_COMMIT;
use tierline_proto::{BlockInfo, Ino};

use super::read_ahead::ReadAhead;
use crate::pending::{Pending, Unpublished};

/// No file has these versions.
const UNKNOWN: u64 = u64::MAX;
const ABANDONED: u64 = u64::MAX - 1;

pub struct OpenFile {
    pub ino: Ino,
    /// Held throughout a write or a commit. Reach it through `Volume::with_pending`.
    pub pending: Mutex<Pending>,
    /// A summary of `pending`, so that `stat` and reads need not wait for its lock.
    pub unpublished: Mutex<Option<Unpublished>>,
    pub unsynced: Mutex<Unsynced>,
    /// The windows that commits have touched since the file was last compacted.
    pub untidy: Mutex<BTreeSet<u32>>,
    pub pattern: Mutex<ReadAhead>,
    /// The data version whose bytes the kernel may have cached.
    cached_version: AtomicU64,
    /// Held while the kernel drops those bytes.
    pub refreshing: Mutex<()>,
    /// The lease on the file was revoked, so another node may have written to it.
    pub revoked: AtomicBool,
    /// The pending writes cannot wait for `close`: another node is looking at the file, or their
    /// commit may have been applied, and must be repeated while the meta server remembers it.
    pub commit_due: AtomicBool,
    pub chore_queued: AtomicBool,
}

impl OpenFile {
    pub fn new(ino: Ino, pending: Pending) -> Self {
        Self {
            ino,
            pending: Mutex::new(pending),
            unpublished: Mutex::new(None),
            unsynced: Mutex::default(),
            untidy: Mutex::default(),
            pattern: Mutex::default(),
            cached_version: AtomicU64::new(UNKNOWN),
            refreshing: Mutex::new(()),
            revoked: AtomicBool::new(false),
            commit_due: AtomicBool::new(false),
            chore_queued: AtomicBool::new(false),
        }
    }

    pub fn has_unpublished(&self) -> bool {
        self.unpublished.lock().is_some()
    }

    pub fn is_untidy(&self) -> bool {
        !self.untidy.lock().is_empty()
    }

    pub fn first_opened_at(&self, data_version: u64) {
        self.advance_cached(UNKNOWN, data_version);
    }

    /// The kernel saw the bytes of this node's own commit being written, so its cache is as good
    /// as it was.
    pub fn committed(&self, data_version: u64, blocks: &[BlockInfo]) {
        self.advance_cached(data_version.wrapping_sub(1), data_version);
        self.unsynced.lock().add(data_version, blocks);
    }

    fn advance_cached(&self, from: u64, to: u64) {
        // Losing the exchange leaves the version outdated, which only drops the cache once more.
        let _ = self.cached_version.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire);
    }

    pub fn is_cached_at(&self, data_version: u64) -> bool {
        self.cached_version.load(Ordering::Acquire) == data_version
    }

    /// The kernel may have bytes that no version has.
    pub fn distrust_cache(&self) {
        self.move_cache_to(ABANDONED);
    }

    /// The kernel has dropped all that it had cached before this version.
    pub fn move_cache_to(&self, data_version: u64) {
        self.cached_version.store(data_version, Ordering::Release);
    }
}

/// The blocks committed since the last fsync, so that the next need not go through the whole file.
#[derive(Default)]
pub struct Unsynced(Option<(u64, Vec<BlockInfo>)>);

impl Unsynced {
    pub fn synced_at(&mut self, data_version: u64) {
        self.0 = Some((data_version, Vec::new()));
    }

    /// `None` if the file has changed in ways that this node did not follow.
    pub fn at(&self, data_version: u64) -> Option<Vec<BlockInfo>> {
        self.0
            .as_ref()
            .filter(|(known, _)| *known == data_version)
            .map(|(_, blocks)| blocks.clone())
    }

    fn add(&mut self, data_version: u64, new: &[BlockInfo]) {
        self.0 = self.0.take().and_then(|(known, mut blocks)| {
            blocks.extend_from_slice(new);
            let followed = known.wrapping_add(1) == data_version;
            (followed && blocks.len() <= EXTENTS_PER_COMMIT).then_some((data_version, blocks))
        });
    }
}
