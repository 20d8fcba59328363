//! CRC32C over the pieces of a block.
//!
//! Pieces are cut at multiples of [`PIECE_BYTES`] from the block's start, and then to the block's
//! span. So only a span's first and last pieces can be short.

use std::ops::Range;

use crate::limits::PIECE_BYTES;

pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Iscsi, bytes) as u32
}

/// The pieces that make up `range`, in order.
pub fn pieces(range: Range<u32>) -> impl Iterator<Item = Range<u32>> {
    let mut start = range.start;
    std::iter::from_fn(move || {
        let boundary = (start - start % PIECE_BYTES).saturating_add(PIECE_BYTES);
        let piece = start..boundary.min(range.end);
        start = piece.end.max(start);
        (!piece.is_empty()).then_some(piece)
    })
}

/// The whole pieces of `span` that hold `wanted`; `None` if they have no byte in common.
pub fn widen(wanted: Range<u32>, span: &Range<u32>) -> Option<Range<u32>> {
    if wanted.start.max(span.start) >= wanted.end.min(span.end) {
        return None;
    }
    let start = wanted.start - wanted.start % PIECE_BYTES;
    let end = wanted.end.checked_next_multiple_of(PIECE_BYTES).unwrap_or(u32::MAX);
    Some(start.max(span.start)..end.min(span.end))
}

/// One checksum for each piece of `bytes`, which lie at `start` in their block.
pub fn of_pieces(start: u32, bytes: &[u8]) -> Vec<u32> {
    let first = (PIECE_BYTES - start % PIECE_BYTES) as usize;
    let (head, rest) = bytes.split_at(first.min(bytes.len()));
    let head = (!head.is_empty()).then_some(head);
    head.into_iter().chain(rest.chunks(PIECE_BYTES as usize)).map(crc32c).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const P: u32 = PIECE_BYTES;

    #[test]
    fn the_checksum_is_crc32c() {
        assert_eq!(crc32c(b"123456789"), 0xe306_9283);
    }

    #[test]
    fn checksums_follow_the_cuts_between_pieces() {
        let span = 100..2 * P + 5;
        let cuts: Vec<_> = pieces(span.clone()).collect();
        assert_eq!(cuts, [100..P, P..2 * P, 2 * P..2 * P + 5]);
        let block: Vec<u8> = (0..span.end).map(|i| (i % 251) as u8).collect();
        let each = cuts.iter().map(|cut| crc32c(&block[cut.start as usize..cut.end as usize]));
        assert_eq!(of_pieces(100, &block[100..]), each.collect::<Vec<_>>());
    }

    #[test]
    fn a_read_widens_to_whole_pieces_within_the_span() {
        let span = 100..2 * P + 5;
        assert_eq!(widen(200..201, &span), Some(100..P));
        assert_eq!(widen(P + 1..u32::MAX, &span), Some(P..2 * P + 5));
        assert_eq!(widen(0..100, &span), None);
    }
}
