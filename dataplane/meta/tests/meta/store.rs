use std::{fs, path::Path};

use tierline_meta::store::{Batch, Scan, Sqlite, Store};

use crate::memory_store::MemoryStore;

/// What kill -9 would leave of an idle store: its files, never closed.
pub fn copy_files(from: &Path) -> tempfile::TempDir {
    let to = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), to.path().join(entry.file_name())).unwrap();
    }
    to
}

#[test]
fn sqlite_matches_an_ordered_map_through_crashes() {
    let mut rng = fastrand::Rng::with_seed(1);
    let key = |rng: &mut fastrand::Rng| -> Vec<u8> {
        (0..rng.usize(1..5)).map(|_| [0, 1, 127, 255][rng.usize(..4)]).collect()
    };
    let mut folder = tempfile::tempdir().unwrap();
    let (mut store, mut model) = (Sqlite::open(folder.path()).unwrap(), MemoryStore::default());
    for step in 1..=3000 {
        let mut batches = [Batch::default(), Batch::default()];
        for _ in 0..rng.usize(..6) {
            let (key, value) = (key(&mut rng), vec![rng.u8(..); rng.usize(..3) * 400]);
            let deletes = rng.bool();
            for batch in &mut batches {
                if deletes {
                    batch.delete(key.clone())
                } else {
                    batch.put(key.clone(), value.clone())
                }
            }
        }
        let [one, other] = batches;
        store.commit(one).unwrap();
        model.commit(other).unwrap();
        if step % 700 == 0 {
            let copy = copy_files(folder.path());
            store = Sqlite::open(copy.path()).unwrap();
            folder = copy;
        }
        let (from, to) = (key(&mut rng), key(&mut rng));
        let scan = Scan { from: &from, to: &to, limit: rng.usize(..40), backwards: rng.bool() };
        assert_eq!(store.scan(scan).unwrap(), model.scan(scan).unwrap(), "step {step}");
        assert_eq!(store.get(&from).unwrap(), model.get(&from).unwrap(), "step {step}");
    }
}

#[test]
fn a_store_that_was_closed_opens_whole_and_can_sync() {
    let folder = tempfile::tempdir().unwrap();
    for round in 0..3 {
        let mut store = Sqlite::open(folder.path()).unwrap();
        assert_eq!(store.get(b"key").unwrap(), (round > 0).then(|| vec![round - 1]));
        let mut batch = Batch::default();
        batch.put(b"key".into(), vec![round]);
        store.commit(batch).unwrap();
        store.syncer().sync().unwrap();
    }
}
