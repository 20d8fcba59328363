//! Guesses from one file's reads what its readers will want next.

use std::collections::VecDeque;
use std::ops::Range;

use tierline_proto::limits::{BLOCK_BYTES, PIECE_BYTES};

use crate::blocks::Appetite;

const BLOCK: u64 = BLOCK_BYTES as u64;
/// The most blocks loaded ahead of one stream of reads.
const MAX_BLOCKS_AHEAD: u64 = 4;
/// Enough for several readers of one file, each in its own place.
const TRACKED_BLOCKS: usize = 64;
/// A block of which this much was read, counting whole pieces, is worth loading whole.
const WHOLE_AFTER_BYTES: u64 = 4 * PIECE_BYTES as u64;

/// The bytes lately read from each block, most recent last. Reads that the kernel makes ahead come
/// in any order, so this looks at how much of a block is read rather than where the last one ended.
#[derive(Default)]
pub struct ReadAhead(VecDeque<(u64, u64)>);

#[derive(Debug, PartialEq, Eq)]
pub struct Advice {
    pub appetite: Appetite,
    /// The part of the file to start loading.
    pub ahead: Range<u64>,
}

impl ReadAhead {
    pub fn observe(&mut self, read: &Range<u64>) -> Advice {
        let index = read.start / BLOCK;
        let position = self.0.iter().position(|(tracked, _)| *tracked == index);
        let before =
            position.and_then(|position| self.0.remove(position)).map_or(0, |(_, bytes)| bytes);
        let bytes = before + (read.end - read.start).max(PIECE_BYTES.into());
        if self.0.len() == TRACKED_BLOCKS {
            self.0.pop_front();
        }
        self.0.push_back((index, bytes));

        let mostly_read =
            |index| self.0.iter().any(|&(at, bytes)| at == index && bytes >= BLOCK / 2);
        let streak =
            (0..=index).rev().skip(1).take(2).take_while(|&index| mostly_read(index)).count();
        let blocks_ahead = match streak {
            0 => u64::from(bytes >= BLOCK / 2),
            1 => MAX_BLOCKS_AHEAD / 2,
            _ => MAX_BLOCKS_AHEAD,
        };
        let whole = streak > 0 || bytes >= WHOLE_AFTER_BYTES;
        let next = (index + 1) * BLOCK;
        Advice {
            appetite: if whole { Appetite::Whole } else { Appetite::Part },
            ahead: next..next + blocks_ahead * BLOCK,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn s16_interleaved_streams_each_get_full_read_ahead() {
        let mut pattern = ReadAhead::default();
        for step in 0..20 {
            for base in [0, 100 * BLOCK, 200 * BLOCK] {
                let start = base + step * MIB;
                let advice = pattern.observe(&(start..start + MIB));
                assert_eq!(advice.appetite, Appetite::Whole);
                if step >= 8 {
                    assert_eq!(advice.ahead.end - advice.ahead.start, MAX_BLOCKS_AHEAD * BLOCK);
                }
            }
        }
    }

    #[test]
    fn scattered_small_reads_load_nothing_more() {
        let mut pattern = ReadAhead::default();
        for step in 0..1000 {
            let start = (step * 7919 % 1000) * BLOCK + 4096;
            let advice = pattern.observe(&(start..start + 4096));
            assert!(advice.appetite == Appetite::Part && advice.ahead.is_empty(), "{advice:?}");
        }
    }
}
