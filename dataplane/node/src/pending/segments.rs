//! Chooses the segment for each new block of one file.
//!
//! The first block at each index goes to the first segment, the second to the second, and so on.
//! So a file that is written once, in any order, is one segment, and can be lent.

use std::collections::HashMap;
use std::io;

use tierline_proto::SegmentId;

/// Past these, the choice starts afresh, so that a file that is never closed takes bounded memory.
const MAX_SEGMENTS: usize = 1024;
const MAX_INDEXES: usize = 1 << 16;

#[derive(Default)]
pub struct Segments {
    ids: Vec<SegmentId>,
    /// How many segments have a block at each index.
    depths: HashMap<u32, usize>,
}

impl Segments {
    /// A segment that has never had a block at `index`.
    pub fn unused_at(&mut self, index: u32) -> io::Result<SegmentId> {
        if self.ids.len() >= MAX_SEGMENTS || self.depths.len() >= MAX_INDEXES {
            *self = Self::default();
        }
        let depth = self.depths.entry(index).or_default();
        if *depth == self.ids.len() {
            self.ids.push(SegmentId::random()?);
        }
        *depth += 1;
        Ok(self.ids[*depth - 1])
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_file_written_once_is_one_segment() {
        let mut segments = Segments::default();
        let used: HashSet<_> = [3, 0, 2, 1].map(|index| segments.unused_at(index).unwrap()).into();
        assert_eq!(used.len(), 1);
    }

    #[test]
    fn no_block_is_given_out_twice() {
        let (mut segments, mut seen) = (Segments::default(), HashSet::new());
        for turn in 0..4 * MAX_SEGMENTS as u32 {
            assert!(seen.insert((segments.unused_at(turn % 3).unwrap(), turn % 3)));
            assert!(segments.ids.len() <= MAX_SEGMENTS);
        }
    }
}
