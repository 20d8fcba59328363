//! Disks that rot, fill up and fail.

use std::fs;

use rustix::mount::{MountFlags, mount_remount};
use tierline_store::{Kept, Role, StoreError};

use crate::harness::*;

#[test]
fn a_damaged_piece_is_not_served_is_counted_once_and_is_mended_by_a_good_copy() {
    let node = Node::new(16, 16);
    let id = block(1, 1);
    let store = node.open();
    write(&store, id, WHOLE);
    store.persist(&[id]).unwrap();
    store.forget_cached(&[id]).unwrap();
    flip_bit(&node.nvme_file(id), id.segment_offset() + 3 * MIB);

    assert!(matches!(store.read(id, WHOLE), Err(StoreError::Damaged)));
    assert!(matches!(store.read(id, 3 << 20..(3 << 20) + 1), Err(StoreError::Damaged)));
    assert!(matches!(store.persist(&[id]), Err(StoreError::Damaged)));
    assert!(*store.read(id, 0..1 << 20).unwrap().bytes == bytes(id, &WHOLE)[..1 << 20]);
    assert!(!in_memory(&store, id));
    assert_eq!(store.damaged_blocks(), 1);

    store.put(id, &pieces(id, WHOLE), Role::Cached, DURABLE).unwrap();
    drop(store);
    node.lose_memory();
    assert_holds(&node.open(), id, WHOLE);
}

#[test]
fn a_file_that_is_cut_short_or_gone_is_damage() {
    let node = Node::new(0, 16);
    let store = node.open();
    (1..=2).for_each(|segment| write(&store, block(segment, 0), SMALL));
    store.persist_all().unwrap();
    fs::write(node.nvme_file(block(1, 0)), "short").unwrap();
    fs::remove_file(node.nvme_file(block(2, 0))).unwrap();
    for segment in 1..=2 {
        assert!(matches!(store.read(block(segment, 0), SMALL), Err(StoreError::Damaged)));
    }
    store.remove_volume(VOLUME).unwrap();
    assert_eq!(store.volumes(), []);
}

#[test]
fn a_damaged_record_costs_only_its_own_block() {
    let node = Node::new(0, 16);
    let store = node.open();
    (1..=2).for_each(|segment| write(&store, block(segment, 0), SMALL));
    store.close().unwrap();
    drop(store);
    flip_bit(&node.path("disk/nvme/index"), 4096 + 10);

    let store = node.open();
    assert_eq!((store.holding(block(1, 0)), store.damaged_blocks()), (None, 1));
    assert_holds(&store, block(2, 0), SMALL);
}

#[test]
fn s19_a_full_disk_refuses_replicas_says_why_and_takes_them_again_once_space_is_freed() {
    needs_root!();
    let node = Node::new(16, 1000).with_small_disk("size=32m");
    let store = node.open();
    let put =
        |index| store.put(block(1, index), &pieces(block(1, index), WHOLE), Role::Replica, DURABLE);
    let taken = (0..20).take_while(|index| put(*index).is_ok()).count() as u32;
    assert_eq!(taken, 6, "17% of the disk stays free");
    assert!(matches!(put(taken), Err(StoreError::NoRoom)));
    assert_eq!(try_write(&store, block(2, 0), WHOLE, DURABLE).unwrap(), Kept::Spooled);
    store.persist_all().unwrap();
    assert!(store.report()[1].problem.as_ref().unwrap().contains("is full"));
    (0..taken).for_each(|index| assert_holds(&store, block(1, index), WHOLE));

    store.remove(&[block(1, 0)]).unwrap();
    assert_eq!(store.report()[1].problem, None);
    put(taken).unwrap();
}

#[test]
fn s19_a_block_stays_in_dram_while_someone_else_has_filled_the_disk() {
    needs_root!();
    let node = Node::new(16, 1000).with_small_disk("size=16m");
    let store = node.open();
    store.close().unwrap();
    write(&store, block(1, 0), WHOLE);
    fs::write(node.path("disk/other"), vec![1; 15 << 20]).unwrap();
    assert!(matches!(store.persist(&[block(1, 0)]), Err(StoreError::NoRoom)));
    assert_holds(&store, block(1, 0), WHOLE);

    fs::remove_file(node.path("disk/other")).unwrap();
    store.persist(&[block(1, 0)]).unwrap();
    drop(store);
    node.lose_memory();
    assert_holds(&node.open(), block(1, 0), WHOLE);
}

#[test]
fn s20_a_disk_without_inodes_is_full_and_one_that_counts_none_is_not() {
    needs_root!();
    for (inodes, is_full) in [(100, true), (0, false)] {
        let node = Node::new(0, 32).with_small_disk(&format!("size=64m,nr_inodes={inodes}"));
        let store = node.open();
        let kept =
            (0..150).map(|segment| try_write(&store, block(segment, 0), SMALL, DURABLE).unwrap());
        assert_eq!(kept.filter(|kept| *kept == Kept::Spooled).count() > 0, is_full);
        assert_eq!(
            store.report()[0].problem.as_ref().is_some_and(|it| it.contains("inodes")),
            is_full
        );
    }
}

#[test]
fn a_read_only_disk_is_reported() {
    needs_root!();
    let node = Node::new(16, 16).with_small_disk("size=64m");
    mount_remount(node.path("disk"), MountFlags::RDONLY, "").unwrap();
    let problem = node.open().report().remove(1).problem.unwrap();
    assert!(problem.contains("Read-only") && problem.contains("set path"), "{problem}");
}
