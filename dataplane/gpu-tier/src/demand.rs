//! Which absent files have been read enough to deserve a copy.

use hashlink::LruCache;

use crate::limits::{MAX_WANTED_FILES, MIN_BYTES_BY_USE};
use crate::{Claim, FileVersion};

#[derive(Default)]
struct Wanted {
    bytes: u64,
    /// When the last pass over the file was counted.
    passed_at: u64,
}

pub struct Demand(LruCache<FileVersion, Wanted>);

impl Demand {
    pub fn new() -> Self {
        Self(LruCache::new(MAX_WANTED_FILES))
    }

    /// Counts a pass when it is half done, so a rank that reads only its slice brings nothing in.
    ///
    /// The claim displaces only copies that lay unused since the pass before. So an epoch over
    /// more files than fit keeps hitting those that are there, where LRU would hit none.
    pub fn note(&mut self, file: FileVersion, bytes: u64, now: u64) -> Option<Claim> {
        if file.size < MIN_BYTES_BY_USE {
            return None;
        }
        let mut wanted = self.0.remove(&file).unwrap_or_default();
        let passes = |bytes: u64| bytes.saturating_add(file.size / 2) / file.size;
        let before = passes(wanted.bytes);
        wanted.bytes = wanted.bytes.saturating_add(bytes);
        let claim = (passes(wanted.bytes) > before)
            .then(|| Claim::UnusedSince(std::mem::replace(&mut wanted.passed_at, now)));
        self.0.insert(file, wanted);
        claim
    }
}

#[cfg(test)]
mod tests {
    use tierline_proto::{Ino, VolumeId};

    use super::*;

    #[test]
    fn each_pass_claims_once_and_only_what_lay_idle_since_the_last() {
        let file = FileVersion { volume: VolumeId(1), ino: Ino(2), data_version: 1, size: 4 << 20 };
        let mut demand = Demand::new();
        let claims = (1..=8).filter_map(|now| Some((now, demand.note(file, 1 << 20, now)?)));
        assert_eq!(
            claims.collect::<Vec<_>>(),
            [(2, Claim::UnusedSince(0)), (6, Claim::UnusedSince(2))]
        );
        assert_eq!(demand.note(FileVersion { size: 4096, ..file }, 4096, 9), None);
    }
}
