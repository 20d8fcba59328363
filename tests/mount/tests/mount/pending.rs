//! Writes between `write` and their commit: their journals, and what they count against.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use crate::harness::*;

/// One node, whose volume's quota is 64 MiB.
const SMALL: &str = "--dram 64MiB --nvme 64MiB";

fn journals(cluster: &Cluster) -> Vec<PathBuf> {
    files_under(&cluster.state(Part::Node(0)).join("run/writes"))
}

#[test]
fn a_log_that_stays_open_keeps_a_short_journal_and_outlives_its_agent() {
    on_two_nodes(|cluster, a, b| {
        let (mut log, bytes) = (File::create(a.join("log")).unwrap(), noise(1, 0..30_000));
        bytes.chunks(10).for_each(|line| log.write_all(line).unwrap());
        let sizes: Vec<_> =
            journals(cluster).iter().map(|it| it.metadata().unwrap().len()).collect();
        assert!(matches!(sizes[..], [size] if size < 32 * KIB), "{sizes:?}");

        cluster.restart(Part::Node(0), libc::SIGKILL);
        // The meta server remembers a commit for only so long, so it cannot wait for the close.
        eventually("the recovered writes are committed", || journals(cluster).is_empty());
        assert_same(&fs::read(b.join("log")).unwrap(), &bytes);
        close(log);
    });
}

#[test]
fn an_unsynced_append_does_not_endanger_the_synced_bytes_in_its_page() {
    Cluster::run(1, SMALL, |cluster| {
        let path = cluster.mounts[0].join("log");
        let mut log = open_append(&path);
        log.write_all(b"synced ").unwrap();
        log.sync_all().unwrap();
        log.write_all(b"closed").unwrap();
        close(log);
        cluster.kill_everything();
        cluster.lose_memory();
        cluster.start();
        assert!(text(&path).starts_with("synced "));
    });
}

#[test]
fn a_file_with_no_name_stops_at_the_quota() {
    // With a second copy that may be skipped, the tiers have room for more than the quota.
    Cluster::run(2, &format!("{SMALL} --replicas 2"), |cluster| {
        let path = cluster.mounts[0].join("scratch");
        let (mut file, chunk) = (open_rw(&path), noise(2, 0..MIB));
        fs::remove_file(&path).unwrap();
        write_noise(cluster.mounts[0].join("named"), 3, 40 * MIB);
        let written = (0..200).take_while(|_| file.write_all(&chunk).is_ok()).count() as u64;
        assert_eq!(written * MIB, cluster.status(0).volume.spec.capacity - 40 * MIB);
        drop(file);
    });
}

#[test]
fn pending_overwrites_of_one_file_leave_room_for_another() {
    Cluster::run(1, SMALL, |cluster| {
        let (old, new) = (cluster.mounts[0].join("old"), cluster.mounts[0].join("new"));
        // Copied ranges share their blocks, so these fill the quota and not the tiers.
        write_noise(&old, 4, 8 * MIB);
        for copy in 0..5 {
            fs::copy(&old, cluster.mounts[0].join(format!("copy{copy}"))).unwrap();
        }
        let file = open_rw(&old);
        file.write_all_at(&noise(5, 0..8 * MIB), 0).unwrap();
        write_noise(&new, 6, 12 * MIB);
        close(file);
        assert_noise(&old, 5, 8 * MIB);
        assert_noise(&new, 6, 12 * MIB);
    });
}
