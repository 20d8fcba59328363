//! Extents in file order, where a later one hides what it overlaps.

use std::{collections::BTreeMap, ops::Range};

use tierline_proto::Extent;

#[derive(Default)]
pub struct ExtentMap {
    by_offset: BTreeMap<u64, Extent>,
    bytes: u64,
}

impl ExtentMap {
    pub fn len(&self) -> usize {
        self.by_offset.len()
    }

    /// The bytes that the extents cover.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Where the last extent ends.
    pub fn end(&self) -> Option<u64> {
        self.by_offset.values().next_back().map(Extent::end)
    }

    pub fn iter(&self) -> impl Iterator<Item = Extent> {
        self.by_offset.values().copied()
    }

    fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = Extent> {
        let before = self.by_offset.range(..range.start).next_back();
        let reaching = before.filter(|(_, extent)| extent.end() > range.start);
        reaching.into_iter().chain(self.by_offset.range(range)).map(|(_, extent)| *extent)
    }

    /// The extents within `range`, cut to it.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = Extent> {
        self.overlapping(range.clone()).filter_map(move |extent| extent.clip(range.clone()))
    }

    pub fn insert(&mut self, mut extent: Extent) {
        self.remove(extent.offset..extent.end());
        if let Some(before) = self.by_offset.range(..extent.offset).next_back().map(|(_, e)| *e)
            && continues(&before, &extent)
        {
            self.take(before);
            extent = Extent { len: before.len + extent.len, ..before };
        }
        if let Some(after) = self.by_offset.get(&extent.end()).copied()
            && continues(&extent, &after)
        {
            self.take(after);
            extent.len += after.len;
        }
        self.put(extent);
    }

    pub fn remove(&mut self, range: Range<u64>) {
        for extent in self.overlapping(range.clone()).collect::<Vec<_>>() {
            self.take(extent);
            let rest = [extent.clip(0..range.start), extent.clip(range.end..u64::MAX)];
            rest.into_iter().flatten().for_each(|part| self.put(part));
        }
    }

    fn put(&mut self, extent: Extent) {
        self.bytes += u64::from(extent.len);
        self.by_offset.insert(extent.offset, extent);
    }

    fn take(&mut self, extent: Extent) {
        self.bytes -= u64::from(extent.len);
        self.by_offset.remove(&extent.offset);
    }
}

fn continues(first: &Extent, second: &Extent) -> bool {
    first.block == second.block
        && first.end() == second.offset
        && first.block_range().end == second.start
}

#[cfg(test)]
mod tests {
    use tierline_proto::{BlockId, SegmentId, VolumeId};

    use super::*;

    fn extent(range: Range<u64>, segment: u128) -> Extent {
        let block = BlockId { volume: VolumeId(1), segment: SegmentId(segment), index: 0 };
        let len = (range.end - range.start) as u32;
        Extent { offset: range.start, len, block, start: range.start as u32 }
    }

    #[test]
    fn adjacent_writes_to_one_block_become_one_extent() {
        let mut map = ExtentMap::default();
        for range in [0..10, 20..30, 10..20] {
            map.insert(extent(range, 1));
        }
        assert_eq!(map.iter().collect::<Vec<_>>(), [extent(0..30, 1)]);
    }

    #[test]
    fn random_edits_agree_with_a_plain_array() {
        let mut rng = fastrand::Rng::with_seed(2);
        let (mut map, mut model) = (ExtentMap::default(), [None; 200]);
        for step in 0..5000 {
            let start = rng.usize(..199);
            let range = start..rng.usize(start + 1..=200.min(start + 40));
            let offsets = range.start as u64..range.end as u64;
            let mut seen = vec![None; range.len()];
            for found in map.within(offsets.clone()) {
                assert_eq!(u64::from(found.start), found.offset, "step {step}");
                seen[found.offset as usize - start..][..found.len as usize]
                    .fill(Some(found.block.segment.0));
            }
            assert_eq!(seen, model[range.clone()], "step {step}");
            let segment = (rng.u8(..4) > 0).then(|| rng.u128(..3));
            match segment {
                Some(segment) => map.insert(extent(offsets, segment)),
                None => map.remove(offsets),
            }
            model[range].fill(segment);
            assert_eq!(map.bytes(), model.iter().flatten().count() as u64, "step {step}");
        }
    }
}
