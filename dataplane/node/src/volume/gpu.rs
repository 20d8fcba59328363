//! Brings files into this node's GPU tiers, and finds them there.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tierline_device::Uuid;
use tierline_gpu_tier::{self as gpu, Chunk, Claim, FileCopy, FileVersion, GpuTiers, Shelf};
use tierline_proto::{GpuReport, Ino, Medium, TierName};

use super::{ReadBytes, Volume};
use crate::Result;

/// How long a fill that use has started keeps a client's own from taking a turn.
const BACKGROUND_TURN: Duration = Duration::from_millis(200);

/// The calls that name a file need it open.
impl Volume {
    pub fn gpu_tiers(&self) -> &GpuTiers {
        &self.blocks().gpu_tiers
    }

    /// Of this node's tier with that name.
    pub fn medium_of(&self, tier: &TierName) -> Option<Medium> {
        let tiers = self.blocks().tier_reports();
        tiers.iter().find(|report| report.name == *tier).map(|report| report.medium)
    }

    /// Changes what this node reports of its clients' GPUs.
    pub fn gpu_traffic(&self, count: impl FnOnce(&mut GpuReport)) {
        count(&mut self.blocks().counters.gpu.lock());
    }

    /// The copy of the file as it is now on that GPU, complete or not.
    pub fn find_on_gpu(&self, ino: Ino, gpu: Uuid) -> Result<Option<Arc<FileCopy>>> {
        let shelves = self.gpu_tiers().on_gpu(&self.quota().spec(), gpu)?;
        let file = self.settled_version(ino)?;
        Ok(shelves.iter().find_map(|shelf| shelf.find(file)))
    }

    /// The shelf's copy of the file as it is now, which may still need [`Self::fill_gpu_copy`].
    pub fn admit_to_gpu(&self, ino: Ino, shelf: &Shelf) -> Result<Arc<FileCopy>> {
        self.flush(ino)?;
        self.admit(shelf, self.settled_version(ino)?, Claim::Any)
    }

    /// No freed block tells of a file that is all holes, and such news can be lost. So before a
    /// pin keeps another file out, its own is looked up.
    fn admit(&self, shelf: &Shelf, file: FileVersion, claim: Claim) -> Result<Arc<FileCopy>> {
        match shelf.admit(file, claim) {
            Err(gpu::Error::Full { .. }) => {}
            outcome => return Ok(outcome?),
        }
        for pinned in shelf.pinned() {
            let attr = self.attr_anywhere((pinned.volume, pinned.ino))?;
            if attr.is_none_or(|it| it.nlink == 0 || it.data_version != pinned.data_version) {
                shelf.make_obsolete(|copy| copy.file() == pinned);
            }
        }
        Ok(shelf.admit(file, claim)?)
    }

    pub fn fill_gpu_copy(&self, copy: &FileCopy, until: Instant) -> Result<()> {
        copy.fill(until, |range| self.chunk(copy.file(), range))
    }

    /// Counts bytes that reached a GPU from outside its tier, and starts a copy once they add up.
    pub fn note_gpu_miss(&self, ino: Ino, gpu: Uuid, bytes: u64) -> Result<()> {
        let shelves = self.gpu_tiers().on_gpu(&self.quota().spec(), gpu)?;
        let file = self.settled_version(ino)?;
        let begun = shelves.iter().position(|shelf| shelf.find(file).is_some());
        let Some(shelf) = shelves.into_iter().nth(begun.unwrap_or(0)) else { return Ok(()) };
        if let Some(claim) = shelf.note_miss(file, bytes) {
            let volume = self.clone();
            self.blocks().gpu_worker.offer(move || {
                if let Err(error) = volume.fill_by_use(&shelf, file, claim) {
                    tracing::debug!(ino = ino.0, "not copied to the GPU tier: {error}");
                }
            });
        }
        Ok(())
    }

    fn fill_by_use(&self, shelf: &Shelf, file: FileVersion, claim: Claim) -> Result<()> {
        self.open(file.ino, false)?;
        let fill = || {
            let copy = self.admit(shelf, file, claim)?;
            while !copy.is_complete() {
                self.fill_gpu_copy(&copy, Instant::now() + BACKGROUND_TURN)?;
            }
            Ok(())
        };
        fill().and(self.release(file.ino, false))
    }

    /// A file with writes that are not yet committed has no version.
    fn settled_version(&self, ino: Ino) -> Result<FileVersion> {
        if self.file(ino)?.has_unpublished() {
            return Err(gpu::Error::Changed.into());
        }
        let attr = self.committed_attr(ino)?;
        Ok(FileVersion { volume: self.id(), ino, data_version: attr.data_version, size: attr.size })
    }

    fn chunk(&self, file: FileVersion, range: Range<u64>) -> Result<Chunk<ReadBytes>> {
        let bytes = self.read(file.ino, range.start, (range.end - range.start) as u32)?;
        let mut extents = Vec::new();
        self.walk(file.ino, range, |extent, block| {
            extents.push((extent, block.span.clone()));
            Ok(true)
        })?;
        if self.settled_version(file.ino)? != file {
            return Err(gpu::Error::Changed.into());
        }
        Ok(Chunk { bytes, extents })
    }
}
