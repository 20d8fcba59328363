//! How a file's bytes map onto blocks.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::limits::{BLOCK_BYTES, MAX_FILE_BYTES};
use crate::{BlockId, NodeId};

/// A run of a file's bytes that lies in one block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// In the file.
    pub offset: u64,
    pub len: u32,
    pub block: BlockId,
    /// Where the run starts in its block.
    pub start: u32,
}

impl Extent {
    /// The other methods assume this, so check it on whatever a peer sends.
    pub fn is_valid(&self) -> bool {
        self.len > 0
            && self.start.checked_add(self.len).is_some_and(|end| end <= BLOCK_BYTES)
            && self.offset <= MAX_FILE_BYTES - u64::from(self.len)
    }

    /// The file offset just past the run.
    pub fn end(&self) -> u64 {
        self.offset + u64::from(self.len)
    }

    pub fn block_range(&self) -> Range<u32> {
        self.start..self.start + self.len
    }

    /// The part that lies in a range of the file, if any does.
    pub fn clip(&self, range: Range<u64>) -> Option<Self> {
        let (offset, end) = (self.offset.max(range.start), self.end().min(range.end));
        (offset < end).then(|| Self {
            offset,
            len: (end - offset) as u32,
            block: self.block,
            start: self.start + (offset - self.offset) as u32,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockInfo {
    pub id: BlockId,
    /// The part of the block that was written.
    pub span: Range<u32>,
    /// The nodes that hold a replica.
    pub holders: Vec<NodeId>,
}

/// One page of a file's extent map. What no extent covers is a hole.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub data_version: u64,
    /// Every extent that overlaps this range is listed. The last page ends at `u64::MAX`.
    pub covers: Range<u64>,
    /// In file order, with no overlap.
    pub extents: Vec<Extent>,
    /// Each block that they name, once.
    pub blocks: Vec<BlockInfo>,
}
