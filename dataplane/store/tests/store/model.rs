//! Random calls, crashes and reboots, held against a plain map.

use std::{collections::BTreeMap, fs::File, ops::Range, os::unix::fs::FileExt};

use fastrand::Rng;
use tierline_proto::BlockId;
use tierline_store::{Kept, Role, Store, StoreError};

use crate::harness::*;

struct Expected {
    start: u32,
    bytes: Vec<u8>,
    persisted: bool,
}

/// One client of a store, with segments of its own.
struct Client {
    rng: Rng,
    segments: Range<u128>,
    replicas: BTreeMap<BlockId, Expected>,
    lent: Vec<(File, Vec<u8>)>,
}

impl Client {
    fn new(seed: u64) -> Self {
        println!("seed {seed}");
        let segments = u128::from(seed) * 100..u128::from(seed) * 100 + 8;
        Self { rng: Rng::with_seed(seed), segments, replicas: BTreeMap::new(), lent: Vec::new() }
    }

    fn span(&mut self) -> Range<u32> {
        let start = if self.rng.u8(..4) == 0 { self.rng.u32(WHOLE) } else { 0 };
        let longest = [5000, 300_000, 2 * WHOLE.end][self.rng.usize(..3)];
        start..(start + self.rng.u32(1..longest)).min(WHOLE.end)
    }

    fn step(&mut self, store: &Store) {
        let id = block(self.rng.u128(self.segments.clone()), self.rng.u32(..3));
        match (self.rng.u8(..8), self.replicas.get_mut(&id)) {
            (0..4, None) => self.write(store, id),
            (4..6, None) => self.put(store, id, Role::Replica),
            (_, None) => self.put(store, id, Role::Cached),
            (0..3, Some(_)) => {
                store.remove(&[id]).unwrap();
                self.replicas.remove(&id);
                assert_eq!(store.holding(id), None);
            }
            (3, Some(expected)) => {
                store.persist(&[id]).unwrap();
                expected.persisted = true;
            }
            (4, Some(_)) => store.forget_cached(&[id]).unwrap(),
            (5, Some(expected)) if id.index == 0 => {
                if let Ok(file) = store.lend(VOLUME, id.segment, expected.bytes.len() as u64) {
                    self.lent.insert(0, (file, expected.bytes.clone()));
                    self.check_lent();
                    self.lent.truncate(2);
                }
            }
            (_, Some(expected)) => assert_reads(store, id, expected.start, &expected.bytes),
        }
        assert!(store.report().iter().all(|tier| tier.used <= tier.capacity));
    }

    /// Writes in any order, with gaps and overlaps, and sometimes past the span.
    fn write(&mut self, store: &Store, id: BlockId) {
        store.remove(&[id]).unwrap();
        let mut open = store.begin(id, DURABLE).unwrap();
        let mut image = vec![0; WHOLE.len()];
        let spans: Vec<_> = (0..self.rng.u8(1..4)).map(|_| self.span()).collect();
        for span in &spans {
            let part = &mut image[span.start as usize..span.end as usize];
            self.rng.fill(part);
            open.write(span.start, part).unwrap();
        }
        let span = if self.rng.bool() { spans[0].clone() } else { self.span() };
        let bytes = image[span.start as usize..span.end as usize].to_vec();
        let kept = open.seal(span.clone()).unwrap();
        assert_reads(store, id, span.start, &bytes);
        match kept {
            Kept::Spooled => store.remove(&[id]).unwrap(),
            Kept::Replica => self.expect(id, span.start, bytes),
        }
    }

    fn put(&mut self, store: &Store, id: BlockId, role: Role) {
        let span = store.holding(id).map_or_else(|| self.span(), |cached| cached.span);
        match store.put(id, &pieces(id, span.clone()), role, DURABLE) {
            Ok(()) if role == Role::Replica => self.expect(id, span.start, bytes(id, &span)),
            Ok(()) | Err(StoreError::NoRoom) => {}
            Err(error) => panic!("{error}"),
        }
    }

    fn expect(&mut self, id: BlockId, start: u32, bytes: Vec<u8>) {
        self.replicas.insert(id, Expected { start, bytes, persisted: false });
    }

    fn check_lent(&self) {
        for (file, expected) in &self.lent {
            let mut found = vec![0; file.metadata().unwrap().len() as usize];
            file.read_exact_at(&mut found, 0).unwrap();
            assert!(found == *expected, "a lent file changed");
        }
    }

    fn check(&self, store: &Store) {
        self.check_lent();
        for (id, expected) in &self.replicas {
            assert_eq!(store.holding(*id).unwrap().kept, Some(Kept::Replica));
            assert_reads(store, *id, expected.start, &expected.bytes);
        }
    }
}

#[test]
fn no_replica_is_lost_or_changed_through_crashes_and_reboots() {
    for (seed, dram, nvme) in [(1, 12, 100), (2, 3, 12), (3, 0, 20)] {
        let (node, mut client) = (Node::new(dram, nvme), Client::new(seed));
        for round in 0..8 {
            let is_reboot = round % 3 == 2;
            if is_reboot {
                node.lose_memory();
            }
            let store = node.open();
            client
                .replicas
                .retain(|id, it| !is_reboot || it.persisted || store.holding(*id).is_some());
            client.check(&store);
            (0..60).for_each(|_| client.step(&store));
            assert_eq!(store.damaged_blocks(), 0);
            assert!(node.allocated("disk/nvme") <= nvme * MIB);
        }
        node.open().remove_volume(VOLUME).unwrap();
        node.assert_empty("disk/nvme");
    }
}

#[test]
fn clients_that_compete_for_a_small_tier_lose_nothing() {
    let node = Node::new(16, 400);
    let store = node.open();
    std::thread::scope(|scope| {
        for seed in 10..14 {
            let store = &store;
            scope.spawn(move || {
                let mut client = Client::new(seed);
                (0..250).for_each(|_| client.step(store));
                client.check(store);
            });
        }
    });
    store.remove_volume(VOLUME).unwrap();
    node.assert_empty("state/tiers/dram");
    node.assert_empty("disk/nvme");
    assert_eq!(store.damaged_blocks(), 0);
}
