//! Bad settings, changed settings and missing privileges.

use std::fs;

use rustix::process::Uid;
use tierline_proto::{ByteSize, Medium, SegmentId};
use tierline_store::{Kept, NotLent, Role, StoreError, release_memory};

use crate::harness::*;

#[test]
fn a_state_folder_in_use_is_refused() {
    let node = Node::new(8, 8);
    let store = node.open();
    write(&store, block(1, 0), SMALL);
    assert!(matches!(node.try_open(), Err(StoreError::InUse(_))));
    assert!(matches!(release_memory(&node.path("state")), Err(StoreError::InUse(_))));
    assert_holds(&store, block(1, 0), SMALL);
}

#[test]
fn a_newer_state_folder_is_refused_by_name() {
    let node = Node::new(8, 8);
    fs::create_dir(node.path("state")).unwrap();
    fs::write(node.path("state/format"), "tierline state 7\n").unwrap();
    assert!(node.try_open().err().unwrap().to_string().contains("has format 7"));
    assert_eq!(fs::read_dir(node.path("state")).unwrap().count(), 1);
    fs::remove_file(node.path("state/format")).unwrap();
}

#[test]
fn a_tier_whose_index_is_newer_or_gone_is_reported_and_keeps_its_data() {
    let node = Node::new(0, 8);
    write(&node.open(), block(1, 0), SMALL);
    let problem = || node.open().report().remove(0).problem.unwrap();
    fs::write(node.path("disk/nvme/index"), "tierline index 2\n").unwrap();
    assert!(problem().contains("has format 2"));
    fs::remove_file(node.path("disk/nvme/index")).unwrap();
    assert!(problem().contains("restore it"));
    assert!(node.nvme_file(block(1, 0)).exists());
}

#[test]
fn an_unusable_tier_names_its_field_and_the_others_work() {
    let mut node = Node::new(8, 8);
    fs::write(node.path("file"), "").unwrap();
    let mut bad = ["a", "b", "c"].map(|name| node.tier(name, Medium::Nvme, 8));
    bad[0].capacity = ByteSize(0);
    bad[1].path = None;
    bad[2].path = Some(node.path("file"));
    node.tiers.extend(bad);
    let store = node.open();
    for (tier, field) in store.report()[2..].iter().zip(["capacity", "path", "path"]) {
        assert!(tier.available == 0 && tier.problem.as_ref().unwrap().contains(field), "{tier:?}");
    }
    write(&store, block(1, 0), SMALL);
    store.persist_all().unwrap();
}

#[test]
fn two_agents_cannot_share_a_tier_and_two_tiers_cannot_share_a_name() {
    let (first, mut second) = (Node::new(0, 8), Node::new(0, 0));
    let _store = first.open();
    second.tiers = first.tiers.clone();
    assert!(second.open().report()[0].problem.as_ref().unwrap().contains("in use"));
    second.tiers.push(second.tier("nvme", Medium::Dram, 8));
    assert!(second.try_open().err().unwrap().to_string().contains("rename"));
}

#[test]
fn a_dram_tier_grows_shrinks_and_goes_without_losing_a_dirty_block() {
    needs_root!();
    let mut node = Node::new(16, 64);
    let dram = node.path("state/tiers/dram");
    let size = || rustix::fs::statvfs(&dram).map(|it| it.f_blocks * it.f_frsize).unwrap();
    drop(node.open());
    node.resize(64, 64);
    let store = node.open();
    assert_eq!(size(), 64 * MIB);
    (0..6).for_each(|index| write(&store, block(1, index), WHOLE));
    drop(store);

    node.resize(10, 64);
    let store = node.open();
    eventually(|| size() == 10 * MIB);
    write(&store, block(1, 6), WHOLE);
    drop(store);

    node.resize(0, 64);
    let store = node.open();
    eventually(|| !dram.exists());
    (0..7).for_each(|index| assert_holds(&store, block(1, index), WHOLE));
}

#[test]
fn a_dirty_block_whose_nvme_tier_was_dropped_waits_for_another() {
    let mut node = Node::new(16, 16);
    let store = node.open();
    store.close().unwrap();
    write(&store, block(1, 0), SMALL);
    drop(store);
    node.resize(16, 0);
    assert!(matches!(node.open().persist(&[block(1, 0)]), Err(StoreError::NoRoom)));
    node.tiers.push(node.tier("other", Medium::Nvme, 16));
    node.open().close().unwrap();
    node.lose_memory();
    assert_holds(&node.open(), block(1, 0), SMALL);
}

#[test]
fn without_root_dram_is_a_private_folder_with_a_hard_capacity() {
    let as_a_user = std::thread::spawn(|| {
        if rustix::process::geteuid().is_root() {
            rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
        }
        let node = Node::new(10, 0);
        let store = node.open();
        let kept =
            [0, 1, 2].map(|index| try_write(&store, block(1, index), WHOLE, SCRATCH).unwrap());
        assert_eq!(kept, [Kept::Replica, Kept::Replica, Kept::Spooled]);
        assert!(node.allocated("state/tiers/dram") <= 10 * MIB);
        assert!(matches!(store.lend(VOLUME, SegmentId(1), 8 * MIB), Err(NotLent::SharedMemory)));
        drop(store);

        assert_holds(&node.open(), block(1, 1), WHOLE);
        let folder = fs::read_link(node.path("state/tiers/dram")).unwrap();
        assert!(folder.starts_with("/dev/shm"));
        node.lose_memory();
        assert!(!folder.exists());
    });
    as_a_user.join().unwrap();
}

#[test]
fn a_call_that_makes_no_sense_is_refused_and_harms_nothing() {
    let node = Node::new(16, 16);
    let (store, id) = (node.open(), block(1, 0));
    let is_invalid = |error: Option<StoreError>| matches!(error, Some(StoreError::Invalid(_)));
    let mut open = store.begin(id, DURABLE).unwrap();
    open.write(0, &bytes(id, &SMALL)).unwrap();
    assert!(is_invalid(open.write(WHOLE.end - 1, b"ab").err()));
    assert!(is_invalid(open.write(u32::MAX, b"ab").err()));
    assert!(is_invalid(open.seal(5..5).err()));
    store.resume(id).unwrap().unwrap().seal(SMALL).unwrap();
    assert!(is_invalid(store.begin(id, DURABLE).err()));
    assert!(is_invalid(store.put(id, &pieces(id, 0..10), Role::Replica, DURABLE).err()));
    assert_holds(&store, id, SMALL);
}
