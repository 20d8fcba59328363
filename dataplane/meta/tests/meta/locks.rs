use tierline_proto::limits::{PLANNED_STOP_TIMEOUT, SESSION_TIMEOUT};
use tierline_proto::*;

use crate::{harness::*, requests::*};

fn lock(rig: &mut Rig, ticket: Ticket, lock: Lock) -> Result<(), MetaError> {
    rig.change_as(ticket, Change::Lock { ino: ROOT, lock }).map(drop)
}

fn own(rig: &mut Rig) -> Vec<(u64, u64, LockMode)> {
    let locks = inside!(Reply::Locks, rig.query(Query::OwnLocks).unwrap()).into_iter();
    let mut own: Vec<_> =
        locks.map(|(_, lock)| (lock.range.start, lock.range.end, lock.mode)).collect();
    own.sort_by_key(|(start, ..)| *start);
    own
}

#[test]
fn one_owners_ranges_split_and_merge() {
    use LockMode::{Exclusive, Shared};
    let mut rig = Rig::new();
    let a = rig.a;
    lock(&mut rig, a, write_lock(1, 0..100)).unwrap();
    lock(&mut rig, a, Lock { mode: Shared, ..write_lock(1, 40..60) }).unwrap();
    assert_eq!(own(&mut rig), [(0, 40, Exclusive), (40, 60, Shared), (60, 100, Exclusive)]);
    lock(&mut rig, a, write_lock(1, 30..60)).unwrap();
    assert_eq!(own(&mut rig), [(0, 100, Exclusive)]);
    rig.change(Change::Unlock { ino: ROOT, lock: write_lock(1, 10..20), unpublished: true })
        .unwrap();
    rig.change(Change::Unlock { ino: ROOT, lock: write_lock(2, 0..u64::MAX), unpublished: false })
        .unwrap();
    assert_eq!(own(&mut rig), [(0, 10, Exclusive), (20, 100, Exclusive)]);
}

#[test]
fn locks_conflict_by_owner_node_family_range_and_mode() {
    let mut rig = Rig::new();
    let (a, b) = (rig.a, rig.b);
    let held = Lock { mode: LockMode::Shared, ..write_lock(1, 10..20) };
    lock(&mut rig, a, held.clone()).unwrap();
    assert_eq!(lock(&mut rig, b, write_lock(1, 19..30)), Err(MetaError::WouldBlock));
    assert_eq!(lock(&mut rig, a, write_lock(2, 0..11)), Err(MetaError::WouldBlock));
    let test = Query::TestLock { ino: ROOT, lock: write_lock(2, 0..u64::MAX) };
    assert_eq!(rig.query_as(a, test.clone()), Ok(Reply::Conflict(Some(held.clone()))));
    assert_eq!(rig.query_as(b, test), Ok(Reply::Conflict(Some(Lock { pid: 0, ..held.clone() }))));
    lock(&mut rig, b, held).unwrap();
    lock(&mut rig, b, write_lock(1, 20..30)).unwrap();
    lock(&mut rig, b, Lock { family: LockFamily::Flock, ..write_lock(1, 0..u64::MAX) }).unwrap();
}

#[test]
fn a_file_takes_a_bounded_number_of_locks() {
    let mut rig = Rig::new();
    let a = rig.a;
    let refused =
        (0..10_000).find_map(|at| lock(&mut rig, a, write_lock(1, 2 * at..2 * at + 1)).err());
    assert_eq!(refused, Some(MetaError::TooManyLocks));
    lock(&mut rig, a, write_lock(1, 0..u64::MAX)).unwrap();
    assert_eq!(own(&mut rig).len(), 1);
}

#[test]
fn locks_outlive_restarts_and_end_with_their_session() {
    for (planned, timeout) in [(false, SESSION_TIMEOUT), (true, PLANNED_STOP_TIMEOUT)] {
        let mut rig = Rig::new();
        let a = rig.a;
        lock(&mut rig, a, write_lock(1, 0..1)).unwrap();
        let resumed = rig.join("a");
        assert!(resumed.resumed);
        if planned {
            rig.call(Request::Leave(resumed.ticket)).unwrap();
        }
        // Time for which the server is down does not count.
        rig.now.instant += 2 * timeout;
        rig.restart();
        rig.wait(timeout - timeout / 20);
        let b = rig.join("b").ticket;
        assert_eq!(lock(&mut rig, b, write_lock(1, 0..1)), Err(MetaError::WouldBlock));
        rig.wait(timeout / 20);
        lock(&mut rig, b, write_lock(1, 0..1)).unwrap();
        let again = rig.join("a");
        rig.a = again.ticket;
        assert_eq!((again.resumed, again.ticket.node), (false, a.node));
        assert_eq!(rig.change(set_size(ROOT, 0)).map(drop), Err(MetaError::LockLapsed));
        assert_eq!(lock(&mut rig, again.ticket, write_lock(1, 5..6)), Err(MetaError::LockLapsed));
        let unlock =
            |unpublished| Change::Unlock { ino: ROOT, lock: write_lock(1, 0..1), unpublished };
        assert_eq!(rig.change(unlock(true)).map(drop), Err(MetaError::LockLapsed));
        rig.change(unlock(false)).unwrap();
        assert_eq!(own(&mut rig), []);
    }
}
