use tierline_meta::MAX_LEASES_PER_NODE;
use tierline_proto::limits::LEASE_TERM;
use tierline_proto::*;

use crate::{harness::*, requests::*};

/// A file that node b has looked at.
fn leased() -> (Rig, Ino) {
    let mut rig = Rig::new();
    let ino = rig.file(ROOT, "f");
    rig.query_as(rig.b, Query::Attr(ino)).unwrap();
    (rig, ino)
}

#[test]
fn a_change_waits_for_the_other_holders_acknowledgement() {
    let (mut rig, ino) = leased();
    let unrelated = rig.barrier_of(rig.a, touch(ROOT));
    let locking = rig.barrier_of(rig.a, Change::Lock { ino, lock: write_lock(1, 0..1) });
    assert!(!rig.is_blocked(&unrelated) && !rig.is_blocked(&locking));
    let barrier = rig.barrier_of(rig.a, touch(ino));
    let events = Events { events: vec![Event::Revoke(rig.volume, ino)], through: 1 };
    assert_eq!((rig.poll(rig.b, 0), rig.poll(rig.a, 0)), (events, Events::default()));
    assert!(rig.is_blocked(&barrier));
    assert_invalid(rig.call(Request::Poll { ticket: rig.b, acknowledged: 2 }));
    assert_eq!(rig.poll(rig.b, 1), Events { events: vec![], through: 1 });
    let next = rig.barrier_of(rig.a, touch(ino));
    assert!(!rig.is_blocked(&barrier) && !rig.is_blocked(&next));
}

#[test]
fn absences_and_listed_attributes_are_under_lease() {
    let mut rig = Rig::new();
    let [listed, probed, searched] = ["l", "p", "s"].map(|name| rig.dir(ROOT, name));
    let entry = rig.file(listed, "f");
    rig.query_as(rig.b, Query::List { dir: listed, after: 0 }).unwrap();
    rig.query_as(rig.b, Query::Xattr { ino: probed, name: b"user.a".into() }).unwrap_err();
    rig.query_as(rig.b, Query::Lookup { parent: searched, name: name("new") }).unwrap();
    for change in [touch(entry), touch(probed), create(searched, "new", FileKind::File)] {
        let barrier = rig.barrier_of(rig.a, change);
        assert!(rig.is_blocked(&barrier));
    }
}

#[test]
fn a_second_change_and_a_repeat_wait_for_an_earlier_revocation() {
    let (mut rig, ino) = leased();
    let request = rig.request(rig.a, touch(ino));
    let barriers =
        [rig.barrier(&request), rig.barrier(&request), rig.barrier_of(rig.a, touch(ino))];
    assert!(barriers.iter().all(|barrier| rig.is_blocked(barrier)));
    assert_eq!(rig.poll(rig.b, 0).through, 1);
    rig.poll(rig.b, 1);
    assert!(!barriers.iter().any(|barrier| rig.is_blocked(barrier)));
}

#[test]
fn a_lease_granted_after_a_revocation_was_queued_is_a_new_one() {
    let (mut rig, ino) = leased();
    rig.change(touch(ino)).unwrap();
    rig.query_as(rig.b, Query::Attr(ino)).unwrap();
    rig.poll(rig.b, 1);
    let barrier = rig.barrier_of(rig.a, touch(ino));
    assert_eq!(rig.poll(rig.b, 1).through, 2);
    assert!(rig.is_blocked(&barrier));
}

#[test]
fn a_silent_holder_delays_a_change_by_one_term_and_then_forgets_everything() {
    let (mut rig, ino) = leased();
    rig.wait(LEASE_TERM / 2);
    rig.poll(rig.b, 0);
    let barrier = rig.barrier_of(rig.a, touch(ino));
    assert_eq!(rig.machine.blocked_until(&barrier, rig.now), Some(rig.now.instant + LEASE_TERM));
    rig.now.instant += LEASE_TERM;
    assert!(!rig.is_blocked(&barrier));
    assert_eq!(rig.poll(rig.b, 0), Events { events: vec![Event::RevokeAll], through: 2 });
    assert!(!rig.is_blocked(&barrier));
}

#[test]
fn leaving_or_joining_again_ends_leases_at_once() {
    for leaves in [true, false] {
        let (mut rig, ino) = leased();
        let barrier = rig.barrier_of(rig.a, touch(ino));
        rig.call(if leaves { Request::Leave(rig.b) } else { Request::Join(join("b")) }).unwrap();
        assert!(!rig.is_blocked(&barrier));
        assert_eq!(rig.query_as(rig.b, Query::Attr(ino)), Err(MetaError::Rejoin));
    }
}

#[test]
fn too_many_leases_are_revoked_together_and_changes_wait_for_that() {
    let (mut rig, ino) = leased();
    for other in 0..MAX_LEASES_PER_NODE as u64 {
        rig.query_as(rig.b, Query::WrittenElsewhere(Ino(1 << 40 | other))).unwrap();
    }
    let barrier = rig.barrier_of(rig.a, touch(ino));
    assert_eq!(rig.poll(rig.b, 0).events, [Event::RevokeAll]);
    assert!(rig.is_blocked(&barrier));
    rig.poll(rig.b, 1);
    assert!(!rig.is_blocked(&barrier));
}

#[test]
fn after_a_start_changes_wait_for_nodes_that_may_hold_old_leases() {
    let mut rig = Rig::new();
    let restart = |rig: &mut Rig| {
        rig.restart();
        rig.a = rig.join("a").ticket;
        rig.barrier_of(rig.a, touch(ROOT))
    };
    let barrier = restart(&mut rig);
    assert!(rig.is_blocked(&barrier));
    rig.wait(LEASE_TERM);
    assert!(!rig.is_blocked(&barrier));

    let barrier = restart(&mut rig);
    let b = rig.join("b").ticket;
    assert!(!rig.is_blocked(&barrier));

    rig.call(Request::Leave(b)).unwrap();
    let barrier = restart(&mut rig);
    assert!(!rig.is_blocked(&barrier));
}

#[test]
fn a_writer_learns_that_another_node_is_watching() {
    let (mut rig, ino) = leased();
    let unwatched = rig.file(ROOT, "g");
    assert_eq!(rig.beat(rig.a, &[ino, unwatched]).watched, [(rig.volume, ino)]);
    assert_eq!(rig.query_as(rig.b, Query::WrittenElsewhere(ino)), Ok(Reply::Flag(true)));
    assert_eq!(rig.query_as(rig.a, Query::WrittenElsewhere(ino)), Ok(Reply::Flag(false)));
}
