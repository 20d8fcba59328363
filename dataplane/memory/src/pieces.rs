//! Part of a block with its checksums, before and after the check.

use std::ops::Range;

use tierline_proto::checksum;

use crate::View;

/// Bytes that are known to be good, cut as [`tierline_proto::checksum`] says.
#[derive(Clone, Debug)]
pub struct Pieces {
    /// Within the block.
    pub range: Range<u32>,
    pub bytes: View,
    /// One for each piece of `range`.
    pub checksums: Vec<u32>,
}

impl Pieces {
    /// Checksums a writer's own bytes, which lie at `start` in their block.
    pub fn checksummed(start: u32, bytes: View) -> Self {
        let checksums = checksum::of_pieces(start, &bytes);
        Self { range: start..start + bytes.len() as u32, bytes, checksums }
    }

    /// The bytes at `wanted` in the block, if all of them are here.
    pub fn slice(&self, wanted: Range<u32>) -> Option<&[u8]> {
        let start = wanted.start.checked_sub(self.range.start)?;
        let end = wanted.end.checked_sub(self.range.start)?;
        self.bytes.get(start as usize..end as usize)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("bytes {range:?} of a block do not match their checksums")]
pub struct Damaged {
    pub range: Range<u32>,
}

/// Bytes from a disk or a wire. [`Unverified::verify`] is the only way to them.
#[derive(Debug)]
pub struct Unverified(Pieces);

impl Unverified {
    pub fn new(range: Range<u32>, bytes: View, checksums: Vec<u32>) -> Self {
        Self(Pieces { range, bytes, checksums })
    }

    pub fn verify(self) -> Result<Pieces, Damaged> {
        let Pieces { range, bytes, checksums } = &self.0;
        let cuts = || checksum::pieces(range.clone());
        if bytes.len() != range.len() || checksums.len() != cuts().count() {
            return Err(Damaged { range: range.clone() });
        }
        for (piece, expected) in cuts().zip(checksums) {
            if self.0.slice(piece.clone()).map(checksum::crc32c) != Some(*expected) {
                return Err(Damaged { range: piece });
            }
        }
        Ok(self.0)
    }
}

#[cfg(test)]
mod tests {
    use tierline_proto::limits::PIECE_BYTES;

    use super::*;

    #[test]
    fn only_bytes_that_match_all_their_checksums_get_out() {
        let mut bytes = vec![7; 100_000];
        let good = Pieces::checksummed(10, View::anonymous_copy(&bytes).unwrap());
        let verify = |bytes: &[u8], checksums: &[u32]| {
            let bytes = View::anonymous_copy(bytes).unwrap();
            Unverified::new(good.range.clone(), bytes, checksums.to_vec()).verify()
        };
        let passed = verify(&bytes, &good.checksums).unwrap();
        assert_eq!(passed.slice(10..12), Some(&[7, 7][..]));
        assert_eq!(passed.slice(9..12), None);
        assert!(verify(&bytes, &good.checksums[..1]).is_err());
        assert!(verify(&bytes[1..], &good.checksums).is_err());
        bytes[70_000] ^= 1;
        assert_eq!(verify(&bytes, &good.checksums).unwrap_err().range, PIECE_BYTES..100_010);
    }
}
