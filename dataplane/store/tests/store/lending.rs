//! Files that the kernel reads by itself.

use std::{fs::File, io::Read};

use tierline_memory::View;
use tierline_proto::SegmentId;
use tierline_store::{NotLent, Store};

use crate::harness::*;

const TAIL: std::ops::Range<u32> = 0..1000;
const LEN: u64 = 8 * MIB + 1000;

/// Writes a file of [`LEN`] bytes, and returns them.
fn write_file(store: &Store, segment: u128) -> Vec<u8> {
    let blocks = (0..).map(|index| block(segment, index)).zip([WHOLE, WHOLE, TAIL]);
    let written = blocks.map(|(id, span)| {
        write(store, id, span.clone());
        bytes(id, &span)
    });
    written.collect::<Vec<_>>().concat()
}

fn lend(store: &Store, segment: u128) -> Result<File, NotLent> {
    store.lend(VOLUME, SegmentId(segment), LEN)
}

fn contents(mut file: &File) -> Vec<u8> {
    let mut found = Vec::new();
    file.read_to_end(&mut found).unwrap();
    found
}

#[test]
fn only_a_whole_sealed_file_is_lent() {
    needs_root!();
    let node = Node::new(32, 32);
    let store = node.open();
    let written = write_file(&store, 1);
    for len in [0, 8 * MIB, LEN + 1] {
        assert!(matches!(store.lend(VOLUME, SegmentId(1), len), Err(NotLent::NotInMemory)));
    }
    let mut more = store.begin(block(1, 3), DURABLE).unwrap();
    more.write(0, b"more").unwrap();
    assert!(matches!(lend(&store, 1), Err(NotLent::NotInMemory)));
    more.discard().unwrap();
    let lent = lend(&store, 1).unwrap();
    assert!(contents(&lent) == written);
    assert!(lent.set_len(0).is_err());
}

#[test]
fn a_lent_file_never_changes_even_after_a_restart_and_counts_until_it_is_unmapped() {
    needs_root!();
    let node = Node::new(24, 128);
    let store = node.open();
    let written = write_file(&store, 1);
    drop(lend(&store, 1).unwrap());
    // As with passthrough, the mapping holds the file but not the descriptor that was lent.
    let mapped =
        View::map_file(&File::open(node.dram_file(block(1, 0))).unwrap(), 0, LEN as usize).unwrap();
    drop(store);

    let store = node.open();
    store.remove(&[block(1, 1)]).unwrap();
    write(&store, block(1, 3), SMALL);
    assert_eq!(node.dram_file(block(1, 0)).metadata().unwrap().len(), LEN);
    (0..16).for_each(|index| write(&store, block(2, index), WHOLE));
    assert!(!node.dram_file(block(1, 0)).exists());
    assert_holds(&store, block(1, 0), WHOLE);
    store.remove_volume(VOLUME).unwrap();
    assert!(*mapped == *written);
    assert!(store.report()[0].used > LEN);
    drop(mapped);
    eventually(|| store.report()[0].used < MIB);
}

#[test]
fn lending_stops_at_three_quarters_until_an_idle_file_makes_way() {
    needs_root!();
    let node = Node::new(30, 128);
    let store = node.open();
    let written = [1, 2, 3].map(|segment| write_file(&store, segment));
    store.persist_all().unwrap();
    let [first, second] = [1, 2].map(|segment| lend(&store, segment).unwrap());
    assert!(matches!(lend(&store, 3), Err(NotLent::TooMuchLent)));
    drop(second);
    assert!(contents(&lend(&store, 3).unwrap()) == written[2]);
    assert!(!in_memory(&store, block(2, 0)));

    (0..16).for_each(|index| write(&store, block(4, index), WHOLE));
    assert!(in_memory(&store, block(1, 0)), "a file in use was evicted");
    assert!(contents(&first) == written[0]);
}

#[test]
fn writes_go_to_nvme_while_lent_files_leave_dram_no_room() {
    needs_root!();
    let node = Node::new(11, 32);
    let store = node.open();
    (0..2).for_each(|index| write(&store, block(1, index), WHOLE));
    let _lent = store.lend(VOLUME, SegmentId(1), 8 * MIB).unwrap();
    write(&store, block(2, 0), WHOLE);
    assert!(!in_memory(&store, block(2, 0)));
    assert_holds(&store, block(2, 0), WHOLE);
}
