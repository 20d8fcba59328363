//! Where blocks go, and what they take.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use tierline_proto::{BlockId, Medium, VolumeId};
use tierline_store::{Kept, Policy, Role, StoreError};

use crate::harness::*;

#[test]
fn a_file_larger_than_dram_is_kept_within_both_capacities() {
    let node = Node::new(16, 66);
    let store = node.open();
    for index in 0..16 {
        write(&store, block(1, index), WHOLE);
        assert!(in_memory(&store, block(1, index)), "a new write got no room in DRAM");
        assert!(store.report().iter().all(|tier| tier.used <= tier.capacity));
    }
    assert_eq!(try_write(&store, block(1, 16), WHOLE, DURABLE).unwrap(), Kept::Spooled);
    store.persist_all().unwrap();
    assert!(node.allocated("disk/nvme") <= 66 * MIB);
    (0..17).for_each(|index| assert_holds(&store, block(1, index), WHOLE));

    store.remove_volume(VOLUME).unwrap();
    node.assert_empty("state/tiers/dram");
    node.assert_empty("disk/nvme");
    assert!(store.report().iter().all(|tier| tier.available > tier.capacity - MIB));
}

#[test]
fn scratch_replicas_are_never_evicted_and_cached_copies_make_way_for_them() {
    let node = Node::new(14, 0);
    let store = node.open();
    let put = |id, role| store.put(id, &pieces(id, WHOLE), role, SCRATCH);
    (0..3).for_each(|index| put(block(1, index), Role::Cached).unwrap());
    put(block(1, 0), Role::Replica).unwrap();
    (0..2).for_each(|index| put(block(2, index), Role::Replica).unwrap());
    for role in [Role::Replica, Role::Cached] {
        assert!(matches!(put(block(3, 0), role), Err(StoreError::NoRoom)));
    }
    let replicas = [block(1, 0), block(2, 0), block(2, 1)];
    store.forget_cached(&replicas).unwrap();
    store.persist(&replicas).unwrap();
    replicas.into_iter().for_each(|id| assert_holds(&store, id, WHOLE));
}

#[test]
fn a_block_goes_only_to_the_tiers_that_its_policy_names() {
    let mut node = Node::new(16, 16);
    node.tiers.push(node.tier("slow", Medium::Nvme, 16));
    let store = node.open();
    let only = |name: &str| Policy { tiers: vec![name.parse().unwrap()], durable: true };
    assert_eq!(try_write(&store, block(1, 0), WHOLE, &only("slow")).unwrap(), Kept::Replica);
    assert_eq!(try_write(&store, block(2, 0), WHOLE, &only("elsewhere")).unwrap(), Kept::Spooled);
    assert_holds(&store, block(1, 0), WHOLE);
    assert_eq!(store.report().iter().map(|tier| tier.used / MIB).collect::<Vec<_>>(), [0, 0, 4]);
}

#[test]
fn the_spool_takes_many_small_open_blocks_and_no_more_than_its_size() {
    let node = Node::new(0, 0);
    let store = node.open();
    let mut open: Vec<_> = (0..400).map(|it| store.begin(block(it, 5), DURABLE).unwrap()).collect();
    open.iter_mut().for_each(|open| open.write(3 << 20, b"appended").unwrap());
    let outcomes: Vec<_> =
        (0..16).map(|it| try_write(&store, block(999, it), WHOLE, DURABLE)).collect();
    assert!(matches!(outcomes[14..], [Ok(Kept::Spooled), Err(StoreError::NoRoom)]), "{outcomes:?}");
    assert!(node.allocated("state/run/spool") <= 64 * MIB);
    for open in open {
        let id = open.id();
        open.seal(3 << 20..(3 << 20) + 8).unwrap();
        assert_reads(&store, id, 3 << 20, b"appended");
    }
}

#[test]
fn small_files_take_small_pages_and_large_ones_huge_pages() {
    needs_root!();
    let node = Node::new(64, 64);
    let store = node.open();
    (0..100).for_each(|segment| write(&store, block(segment, 0), SMALL));
    write(&store, block(100, 0), 0..(1 << 20) + 1);
    eventually(|| store.report()[0].used < 5 * MIB);

    let before = store.report()[0].used;
    let mut open = store.begin(block(101, 0), DURABLE).unwrap();
    open.write(0, &vec![1; 1 << 20]).unwrap();
    assert_eq!(node.dram_file(open.id()).metadata().unwrap().len(), 4 * MIB, "huge pages need it");
    open.discard().unwrap();
    assert_eq!(store.report()[0].used, before);
}

#[test]
fn a_view_keeps_its_bytes_and_its_region_is_let_go_before_they_are_freed() {
    let node = Node::new(16, 16);
    let (store, id) = (node.open(), block(1, 0));
    (0..2).for_each(|index| write(&store, block(1, index), WHOLE));
    let region = store.read(id, 0..1).unwrap().bytes.region().id();
    let read = store.read(id, 70_000..70_001).unwrap();
    assert_eq!((read.bytes.region().id(), read.range.clone()), (region, 65_536..131_072));

    let (file, was_whole) = (node.dram_file(id), Arc::new(AtomicBool::new(false)));
    let (seen, expected) = (was_whole.clone(), bytes(id, &WHOLE));
    let deregister =
        move || seen.store(std::fs::read(file).unwrap().starts_with(&expected), SeqCst);
    read.bytes.region().on_unmap(Box::new(deregister));
    store.remove(&[id]).unwrap();
    assert!(matches!(store.read(id, WHOLE), Err(StoreError::Missing)));
    assert!(*read.bytes == bytes(id, &WHOLE)[65_536..131_072]);
    drop(read);
    assert!(was_whole.load(SeqCst));
    assert!(node.allocated("state/tiers/dram") < 5 * MIB);
}

#[test]
fn a_pass_over_a_block_promotes_it_and_one_small_read_does_not() {
    let node = Node::new(16, 16);
    let store = node.open();
    let [scanned, probed] = [block(1, 0), block(2, 0)];
    [scanned, probed].into_iter().for_each(|id| write(&store, id, WHOLE));
    store.persist_all().unwrap();
    store.forget_cached(&[scanned, probed]).unwrap();
    store.read(scanned, 0..1 << 20).unwrap();
    store.read(probed, 0..4096).unwrap();
    assert_eq!((in_memory(&store, scanned), in_memory(&store, probed)), (true, false));
    (0..16).for_each(|piece| drop(store.read(probed, piece << 16..(piece << 16) + 1).unwrap()));
    assert!(in_memory(&store, probed));
}

#[test]
fn shuffled_epochs_over_twice_the_dram_tier_hit_nearly_half() {
    let node = Node::new(8, 32);
    let store = node.open();
    let mut files: Vec<_> = (0..512).map(|segment| block(segment, 0)).collect();
    files.iter().for_each(|id| write(&store, *id, SMALL));
    store.persist_all().unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    for epoch in 0..5 {
        rng.shuffle(&mut files);
        let before = store.report()[0].read_bytes;
        files.iter().for_each(|id| assert_holds(&store, *id, SMALL));
        let ratio = (store.report()[0].read_bytes - before) as f64 / (16 * MIB) as f64;
        assert!(epoch == 0 || ratio >= 0.45, "epoch {epoch} hit {ratio}");
    }
}

#[test]
fn removing_a_volume_leaves_the_others() {
    let node = Node::new(16, 16);
    let store = node.open();
    let volumes = [0, 5, u64::MAX].map(VolumeId);
    volumes.into_iter().for_each(|volume| write(&store, BlockId { volume, ..block(1, 0) }, SMALL));
    assert_eq!(store.volumes(), volumes);
    store.remove_volume(volumes[1]).unwrap();
    assert_eq!(store.volumes(), [volumes[0], volumes[2]]);
}
