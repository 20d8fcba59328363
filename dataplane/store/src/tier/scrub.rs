//! Checks a DRAM tier's blocks in the background, since its reads check nothing.

use std::{sync::Arc, time::Instant};

use tierline_memory::{Unverified, View};
use tierline_proto::{BlockId, SegmentId, VolumeId, limits::BLOCK_BYTES};

use super::{BlockRecord, Tier};
use crate::{
    error::{IoContext, Result, StoreError},
    limits::{SCRUB_BLOCKS_PER_STEP, SCRUB_REST},
};

const FIRST: BlockId = BlockId { volume: VolumeId(0), segment: SegmentId(0), index: 0 };

/// One tier's passes.
pub(crate) struct Scrub {
    tier: Arc<Tier>,
    next: BlockId,
    due: Instant,
}

impl Scrub {
    pub fn new(tier: Arc<Tier>) -> Self {
        Self { tier, next: FIRST, due: Instant::now() + SCRUB_REST }
    }

    /// Checks about one whole block's bytes, unless it is resting between two passes.
    pub fn step(&mut self) {
        let mut bytes = 0;
        for _ in 0..SCRUB_BLOCKS_PER_STEP {
            if bytes >= BLOCK_BYTES as usize || Instant::now() < self.due {
                return;
            }
            let next = self.tier.catalog.lock().starting_at(self.next).next().map(|(id, _)| id);
            let Some(block) = next else {
                (self.next, self.due) = (FIRST, Instant::now() + SCRUB_REST);
                return;
            };
            self.next = BlockId { index: block.index.saturating_add(1), ..block };
            match self.check(block) {
                Ok(len) => bytes += len,
                Err(StoreError::Missing | StoreError::Damaged) => {}
                Err(error) => tracing::warn!(%block, %error, "cannot check a block"),
            }
        }
    }

    fn check(&self, block: BlockId) -> Result<usize> {
        let (tier, dir) = (&self.tier, &self.tier.config.dir);
        let (_pin, BlockRecord { span, checksums, .. }) = tier.sealed(block)?;
        let (file, len) = (tier.files.reader(block).at(dir)?, span.len());
        let bytes = View::map_file(&file.file, file.offset(span.start), len).at(dir)?;
        let checked = Unverified::new(span, bytes, checksums).verify();
        checked.map(|_| len).map_err(|damage| tier.damaged(block, &damage.to_string()))
    }
}
