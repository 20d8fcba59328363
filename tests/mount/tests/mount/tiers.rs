//! Where the bytes lie, and what they cost in memory.

use std::fs::{self, File};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use rustix::fs::statvfs;
use tierline_proto::Medium;

use crate::harness::*;

fn used_bytes(path: &std::path::Path) -> u64 {
    let stat = statvfs(path).unwrap();
    (stat.f_blocks - stat.f_bfree) * stat.f_frsize
}

/// All that the agent has in memory but the pages of its DRAM tier: its heap, its buffers, its
/// code, and its journals and spool.
fn own_memory(cluster: &Cluster, node: usize) -> u64 {
    let (state, mut counts, mut kib) = (cluster.state(Part::Node(node)), true, 0);
    for line in text(format!("/proc/{}/smaps", cluster.pid(Part::Node(node)))).lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Rss:", size, _] if counts => kib += size.parse::<u64>().unwrap(),
            [key, ..] if key.ends_with(':') => {}
            _ => counts = !line.contains(state.to_str().unwrap()),
        }
    }
    kib * KIB + used_bytes(&state.join("run"))
}

fn within_memory_budgets(cluster: &Cluster, dram: u64, work: impl FnOnce()) {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                for node in 0..cluster.mounts.len() {
                    let tier = used_bytes(&cluster.tier(node, Medium::Dram));
                    assert!(tier <= dram, "node {node} has {tier} bytes in its DRAM tier");
                    let own = own_memory(cluster, node);
                    assert!(own < 256 * MIB, "node {node} has {own} bytes of its own");
                }
                thread::sleep(Duration::from_millis(100));
            }
        });
        work();
        done.store(true, Ordering::Relaxed);
    });
}

#[test]
fn s18_a_gibibyte_passes_through_128_mib_of_dram_and_outlives_a_restart() {
    Cluster::run(2, "--dram 128MiB --nvme 2GiB", |cluster| {
        let len = 1024 * MIB;
        let read_on_both = || {
            in_parallel(&cluster.mounts, |mount| assert_noise(mount.join("file"), 1, len));
        };
        within_memory_budgets(cluster, 128 * MIB, || {
            write_noise(cluster.mounts[0].join("file"), 1, len);
            read_on_both();
        });
        cluster.stop();
        cluster.start();
        within_memory_budgets(cluster, 128 * MIB, read_on_both);
    });
}

#[test]
fn s18_many_writers_at_once_share_a_small_tier_and_a_fixed_budget() {
    Cluster::run(2, "--dram 32MiB --nvme 1GiB", |cluster| {
        within_memory_budgets(cluster, 32 * MIB, || {
            let path =
                |node: u64, seed: u64| cluster.mounts[node as usize % 2].join(seed.to_string());
            in_parallel(0..40, |seed| write_noise(path(seed, seed), seed, 6 * MIB));
            in_parallel(0..40, |seed| assert_noise(path(seed + 1, seed), seed, 6 * MIB));
        });
    });
}

#[test]
fn a_file_may_be_larger_than_any_node() {
    Cluster::run(3, "--dram 32MiB --nvme 96MiB --replicas 1", |cluster| {
        write_noise(cluster.mounts[0].join("file"), 1, 220 * MIB);
        File::open(cluster.mounts[0].join("file")).unwrap().sync_all().unwrap();
        for (node, mount) in cluster.mounts.iter().enumerate() {
            assert_noise(mount.join("file"), 1, 220 * MIB);
            assert!(cluster.stored(node, Medium::Nvme) <= 96 * MIB);
        }
    });
}

#[test]
fn as_many_nodes_as_asked_hold_a_synced_file_on_nvme() {
    sandbox(|root| {
        for replicas in 1..=3 {
            let (root, len) = (root.join(replicas.to_string()), 24 * MIB);
            fs::create_dir(&root).unwrap();
            let options = format!("--dram 64MiB --nvme 256MiB --replicas {replicas}");
            let cluster = Cluster::new(&root, 3, &options);
            cluster.start();
            write_noise(cluster.mounts[0].join("file"), 1, len);
            File::open(cluster.mounts[0].join("file")).unwrap().sync_all().unwrap();
            let stored = [0, 1, 2].map(|node| cluster.stored(node, Medium::Nvme));
            assert_eq!(stored[0] / len, 1, "the writer's node has a copy: {stored:?}");
            assert_eq!(stored.iter().sum::<u64>() / len, replicas, "{stored:?}");
            cluster.stop();
        }
    });
}

#[test]
fn a_closed_file_is_read_from_its_second_copy_while_the_writer_is_frozen() {
    on_two_nodes(|cluster, a, b| {
        write_noise(a.join("file"), 1, 10 * MIB);
        signal(cluster.pid(Part::Node(0)), libc::SIGSTOP);
        assert_noise(b.join("file"), 1, 10 * MIB);
        signal(cluster.pid(Part::Node(0)), libc::SIGCONT);
    });
}

#[test]
fn deleting_and_truncating_free_the_space_that_statfs_shows() {
    on_two_nodes(|cluster, a, b| {
        assert_eq!((used_bytes(b), statvfs(b).unwrap().f_namemax), (0, 255));
        for name in ["deleted", "truncated"] {
            write_noise(a.join(name), 1, 20 * MIB);
            assert_noise(a.join(name), 1, 20 * MIB);
            File::open(a.join(name)).unwrap().sync_all().unwrap();
        }
        assert_eq!([a, b].map(used_bytes), [40 * MIB; 2]);
        assert!(cluster.stored_everywhere() >= 4 * 40 * MIB);

        fs::remove_file(b.join("deleted")).unwrap();
        File::create(b.join("truncated")).unwrap();
        assert_eq!([a, b].map(used_bytes), [0; 2]);
        cluster.await_empty_tiers();
    });
}
