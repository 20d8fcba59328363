//! Writes between `write` and their commit: their journals, and what they count against.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::thread;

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

#[test]
fn a_node_sees_its_own_append_after_another_nodes() {
    on_two_nodes(|_, a, b| {
        fs::write(a.join("log"), "0").unwrap();
        let mut log = open_append(a.join("log"));
        log.write_all(b"a").unwrap();
        open_append(b.join("log")).write_all(b"bbb").unwrap();
        assert_eq!(fs::metadata(a.join("log")).unwrap().len(), 5);
        assert!(["0bbba", "0abbb"].contains(&&*text(a.join("log"))));
    });
}

#[test]
fn a_node_sees_the_size_of_its_own_append_after_another_nodes_truncate() {
    on_two_nodes(|_, a, b| {
        fs::write(a.join("log"), [b'x'; 1000]).unwrap();
        let (mut log, rotator) = (open_append(a.join("log")), open_rw(b.join("log")));
        log.write_all(b"0123456789").unwrap();
        rotator.set_len(0).unwrap();
        let size = log.metadata().unwrap().len();
        close(log);
        assert_eq!(size, text(b.join("log")).len() as u64);
    });
}

#[test]
fn an_append_that_finds_no_room_fails_its_writer_and_no_reader() {
    Cluster::run(2, &format!("{SMALL} --replicas 2"), |cluster| {
        let (a, b) = (&cluster.mounts[0], &cluster.mounts[1]);
        write_noise(a.join("log"), 1, 8 * MIB);
        write_noise(b.join("ballast"), 2, 8 * MIB);
        let mut log = open_append(a.join("log"));
        log.write_all(&noise(1, 8 * MIB..9 * MIB)).unwrap();
        // Copies take quota and no room, and the other node knows nothing of the append.
        for copy in 0..6 {
            fs::copy(b.join("ballast"), b.join(copy.to_string())).unwrap();
        }
        assert_eq!(errno(log.sync_all()), Errno::NOSPC);

        assert_noise(a.join("log"), 1, 9 * MIB);
        close(File::open(a.join("log")).unwrap());
        fs::remove_file(b.join("0")).unwrap();
        close(log);
        assert_noise(b.join("log"), 1, 9 * MIB);
    });
}

#[test]
fn a_commit_is_repeated_even_if_its_bytes_have_been_overwritten_since() {
    Cluster::run(3, &format!("{SMALL} --replicas 1"), |cluster| {
        let [a, b, c] = [0, 1, 2].map(|node| cluster.mounts[node].join("file"));
        let mut file = File::create(&a).unwrap();
        // The third node's lease holds the reply back, once the commit has been applied.
        fs::metadata(&c).unwrap();
        signal(cluster.pid(Part::Node(2)), libc::SIGSTOP);
        file.write_all(b"first").unwrap();
        thread::scope(|scope| {
            scope.spawn(|| close(file));
            eventually("the commit is applied", || fs::metadata(&b).unwrap().len() == 5);
            signal(cluster.pid(Part::Node(0)), libc::SIGSTOP);
            let other = open_rw(&b);
            other.write_all_at(b"later", 0).unwrap();
            other.sync_all().unwrap();
            cluster.restart(Part::Node(0), libc::SIGKILL);
        });
        signal(cluster.pid(Part::Node(2)), libc::SIGCONT);
        assert_eq!(text(&a), "later");
    });
}

#[test]
fn a_power_cut_after_a_rename_over_a_synced_file_leaves_a_whole_version() {
    Cluster::run(1, SMALL, |cluster| {
        let [path, next] = ["checkpoint", "next"].map(|name| cluster.mounts[0].join(name));
        write_noise(&path, 1, 5 * MIB);
        File::open(&path).unwrap().sync_all().unwrap();
        write_noise(&next, 2, 5 * MIB);
        fs::rename(&next, &path).unwrap();
        cluster.kill_everything();
        cluster.lose_memory();
        cluster.start();
        assert_noise(&path, 2, 5 * MIB);
    });
}
