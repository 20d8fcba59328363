use std::fs;

use tierline_store::{Journal, StoreError};

fn open(path: &std::path::Path) -> (Journal<String>, Vec<String>) {
    Journal::open(path).unwrap()
}

#[test]
fn a_tail_torn_at_any_byte_is_dropped_and_appending_goes_on() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("journal");
    let (mut journal, _) = open(&path);
    journal.append(&"kept".into()).unwrap();
    let kept = journal.len_bytes() as usize;
    journal.append(&"a longer record that is torn".into()).unwrap();
    let whole = fs::read(&path).unwrap();
    for len in kept..whole.len() {
        fs::write(&path, &whole[..len]).unwrap();
        open(&path).0.append(&"next".into()).unwrap();
        assert_eq!(open(&path).1, ["kept", "next"], "cut at {len}");
    }
}

#[test]
fn a_rewrite_replaces_all_records() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("journal");
    let (mut journal, _) = open(&path);
    journal.append(&"old".into()).unwrap();
    journal.rewrite(["new".into()]).unwrap();
    journal.append(&"newer".into()).unwrap();
    assert_eq!(journal.len_bytes(), fs::metadata(&path).unwrap().len());
    assert_eq!(open(&path).1, ["new", "newer"]);
    journal.remove().unwrap();
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[test]
fn a_newer_or_damaged_journal_is_refused_and_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("journal");
    open(&path).0.rewrite(["first".into(), "second".into()]).unwrap();
    let len = fs::metadata(&path).unwrap().len();
    crate::harness::flip_bit(&path, "tierline journal 1\n".len() as u64 + 10);
    assert!(matches!(Journal::<String>::open(&path), Err(StoreError::Unreadable(_))));
    assert_eq!(fs::metadata(&path).unwrap().len(), len);

    fs::write(&path, "tierline journal 2\n").unwrap();
    assert!(matches!(
        Journal::<String>::open(&path),
        Err(StoreError::NewerFormat { found: 2, .. })
    ));
}
