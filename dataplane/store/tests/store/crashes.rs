//! Dropping a store is kill -9. Losing its memory too is a reboot.

use std::{fs, process::Command};

use tierline_store::{Kept, Role, StoreError};

use crate::harness::*;

#[test]
fn an_open_block_is_resumed_after_a_crash_wherever_it_lies() {
    for (dram, nvme, kept) in
        [(16, 16, Kept::Replica), (0, 16, Kept::Replica), (0, 0, Kept::Spooled)]
    {
        let node = Node::new(dram, nvme);
        let (named, forgotten) = (block(1, 3), block(2, 0));
        let store = node.open();
        store.begin(named, DURABLE).unwrap().write(70_000, b"before").unwrap();
        store.begin(forgotten, DURABLE).unwrap().write(0, b"never journaled").unwrap();
        drop(store);

        let store = node.open();
        let mut open = store.resume(named).unwrap().unwrap();
        assert!(matches!(store.resume(named), Err(StoreError::Busy)));
        store.discard_unresumed().unwrap();
        assert!(store.resume(forgotten).unwrap().is_none());
        open.write(70_008, b"after").unwrap();
        let mut found = [1; 16];
        open.read(70_000, &mut found).unwrap();
        assert_eq!(&found, b"before\0\0after\0\0\0");
        assert_eq!(open.seal(69_999..70_015).unwrap(), kept);
        drop(store);

        let store = node.open();
        assert!(store.resume(named).unwrap().is_none());
        assert_eq!(store.holding(named).unwrap().kept, Some(kept));
        assert_reads(&store, named, 69_999, b"\0before\0\0after\0\0");
    }
}

#[test]
fn a_block_sealed_before_a_crash_is_written_back_unasked_and_survives_a_reboot() {
    let node = Node::new(32, 32);
    write(&node.open(), block(1, 0), WHOLE);
    let store = node.open();
    write(&store, block(2, 0), SMALL);
    eventually(|| store.report().iter().all(|tier| tier.dirty == 0));
    drop(store);
    node.lose_memory();

    let store = node.open();
    assert!(!in_memory(&store, block(1, 0)));
    assert_holds(&store, block(1, 0), WHOLE);
    assert_holds(&store, block(2, 0), SMALL);
}

#[test]
fn persisted_blocks_survive_a_reboot_and_removed_ones_stay_removed() {
    let node = Node::new(32, 32);
    let store = node.open();
    let blocks: Vec<_> = (0..40).map(|segment| block(segment, 0)).collect();
    blocks.iter().for_each(|block| write(&store, *block, SMALL));
    store.persist(&blocks).unwrap();
    store.remove(&blocks[..1]).unwrap();
    assert!(matches!(store.persist(&blocks), Err(StoreError::Missing)));
    drop(store);
    node.lose_memory();

    let store = node.open();
    assert_eq!(store.holding(blocks[0]), None);
    blocks[1..].iter().for_each(|block| assert_holds(&store, *block, SMALL));
}

#[test]
fn a_record_that_outran_its_bytes_in_a_power_cut_is_dropped() {
    let node = Node::new(0, 32);
    let store = node.open();
    let [synced, torn, lucky] = [0, 1, 2].map(|index| block(1, index));
    write(&store, synced, WHOLE);
    store.persist(&[synced]).unwrap();
    // No write-back from here on, however slow this machine is.
    store.close().unwrap();
    write(&store, torn, WHOLE);
    write(&store, lucky, SMALL);
    drop(store);
    flip_bit(&node.nvme_file(torn), torn.segment_offset() + 9);

    let store = node.open();
    assert_eq!(store.holding(torn), None);
    assert_holds(&store, synced, WHOLE);
    assert_holds(&store, lucky, SMALL);
    assert!(node.allocated("disk/nvme") < 5 * MIB);
}

#[test]
fn a_crash_in_the_middle_of_write_back_loses_nothing() {
    let node = Node::new(16, 16);
    let store = node.open();
    store.close().unwrap();
    write(&store, block(1, 0), WHOLE);
    let dram_index = node.path("state/tiers/dram/index");
    let while_dirty = fs::read(&dram_index).unwrap();
    store.persist_all().unwrap();
    drop(store);
    fs::write(&dram_index, while_dirty).unwrap();

    let store = node.open();
    assert_eq!(store.report()[0].dirty, 4 * MIB);
    store.close().unwrap();
    assert_eq!(store.report()[0].dirty, 0);
    drop(store);
    node.lose_memory();
    assert_holds(&node.open(), block(1, 0), WHOLE);
}

#[test]
fn room_that_a_crash_left_taken_is_freed() {
    let node = Node::new(16, 16);
    let store = node.open();
    for index in 0..2 {
        store.put(block(1, index), &pieces(block(1, index), WHOLE), Role::Cached, DURABLE).unwrap();
    }
    let still_read = store.read(block(1, 0), WHOLE).unwrap();
    store.remove(&[block(1, 0)]).unwrap();
    drop(store);
    drop(still_read);
    fs::write(node.nvme_file(block(9, 0)), "bytes whose record was lost").unwrap();
    assert!(node.allocated("state/tiers/dram") > 8 * MIB);

    let store = node.open();
    assert!(node.allocated("state/tiers/dram") < 5 * MIB);
    assert!(!node.nvme_file(block(9, 0)).exists());
    assert_holds(&store, block(1, 1), WHOLE);
}

/// The image has only what the kernel sent to the disk, so a copy of it is what a power cut leaves.
#[test]
fn persisted_blocks_survive_a_power_cut_on_ext4() {
    needs_root!();
    let before = Node::new(16, 64);
    let image = before.path("image");
    fs::File::create(&image).unwrap().set_len(128 * MIB).unwrap();
    run(Command::new("mkfs.ext4").args(["-q", "-E", "lazy_itable_init=0"]).arg(&image));
    let before = before.with_disk_image(&image);
    let store = before.open();
    // No background writes while the image is copied.
    store.close().unwrap();
    let many: Vec<_> = (10..50).map(|segment| block(segment, 0)).collect();
    let [large, small, removed] = [1, 2, 3].map(|segment| block(segment, 0));
    many.iter().chain(&[small, removed]).for_each(|id| write(&store, *id, SMALL));
    write(&store, large, WHOLE);
    let cut_power = || {
        let after = Node::new(16, 64);
        fs::copy(&image, after.path("image")).unwrap();
        let image = after.path("image");
        after.with_disk_image(&image)
    };

    store.persist(&[large, small, removed]).unwrap();
    let after = cut_power();
    assert_holds(&after.open(), large, WHOLE);
    assert_holds(&after.open(), small, SMALL);

    store.persist(&many).unwrap();
    store.remove(&[removed]).unwrap();
    let after = cut_power();
    let store = after.open();
    many.iter().for_each(|id| assert_holds(&store, *id, SMALL));
    assert_eq!((store.holding(removed), store.damaged_blocks()), (None, 0));
}
