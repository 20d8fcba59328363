//! Files that lose their last name while they are open.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use crate::harness::*;

const LEN: u64 = 8 * MIB;

/// Returns once the cluster has freed a file that was deleted after all earlier ones.
pub fn await_a_later_deletion(cluster: &Cluster, mount: &Path) {
    let tiers = || files_under(&cluster.root().join("state"));
    let before = tiers();
    write_noise(mount.join("bait"), 99, 5 * MIB);
    let is_bait = |file: &Path| file.metadata().is_ok_and(|file| file.len() == 5 * MIB);
    let bait: Vec<_> = tiers().into_iter().filter(|f| !before.contains(f) && is_bait(f)).collect();
    assert!(!bait.is_empty());
    fs::remove_file(mount.join("bait")).unwrap();
    eventually("a deleted file is freed", || bait.iter().all(|file| !file.exists()));
}

#[track_caller]
pub fn assert_holds(file: &File, seed: u64, len: u64) {
    let mut found = vec![0; len as usize];
    file.read_exact_at(&mut found, 0).unwrap();
    assert_same(&found, &noise(seed, 0..len));
}

#[test]
fn a_file_unlinked_on_another_node_stays_usable_and_is_freed_on_its_last_close() {
    on_two_nodes(|cluster, a, b| {
        write_noise(a.join("file"), 1, LEN);
        let (here, there) = (File::open(a.join("file")).unwrap(), open_rw(b.join("file")));
        fs::remove_file(a.join("file")).unwrap();
        assert!(names_in(a).is_empty() && names_in(b).is_empty());
        drop(here);
        await_a_later_deletion(cluster, a);

        assert_eq!(there.metadata().unwrap().nlink(), 0);
        there.write_all_at(&noise(1, LEN..LEN + MIB), LEN).unwrap();
        there.sync_all().unwrap();
        assert_holds(&there, 1, LEN + MIB);
        close(there);
        cluster.await_empty_tiers();
    });
}

#[test]
fn a_file_renamed_over_on_another_node_keeps_its_bytes_for_a_mapping() {
    on_two_nodes(|cluster, a, b| {
        write_noise(a.join("model"), 1, LEN);
        let old = Mapping::read_only(&File::open(b.join("model")).unwrap());
        write_noise(a.join("new"), 2, KIB);
        fs::rename(a.join("new"), a.join("model")).unwrap();
        assert_noise(b.join("model"), 2, KIB);
        assert_eq!(names_in(b), ["model"]);
        await_a_later_deletion(cluster, a);

        assert_same(old.bytes(), &noise(1, 0..LEN));
        drop(old);
        cluster.await_empty_tiers();
    });
}

#[test]
fn a_folder_removed_on_another_node_is_empty_and_takes_no_files() {
    on_two_nodes(|_, a, b| {
        fs::create_dir(a.join("d")).unwrap();
        let folder = File::open(b.join("d")).unwrap();
        fs::remove_dir(a.join("d")).unwrap();
        let made = rustix::fs::mkdirat(&folder, "inner", rustix::fs::Mode::RWXU);
        assert_eq!(made, Err(Errno::NOENT));
        assert!(names_in(b).is_empty());
    });
}
