//! A byte goes bad in a tier.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use tierline_proto::Medium;

use crate::harness::*;

const LEN: u64 = 9 * MIB;
const BAD_BYTE: u64 = 4 * MIB + 70_000;

/// Writes a file on the first node, and flips one bit of that node's copy on NVMe.
fn start_with_damage(cluster: &Cluster) {
    write_noise(cluster.mounts[0].join("file"), 1, LEN);
    cluster.stop();
    flip_bit(&cluster.tier(0, Medium::Nvme));
    cluster.start();
}

fn flip_bit(tier: &Path) {
    let is_copy = |path: &&std::path::PathBuf| path.metadata().unwrap().len() >= LEN;
    let copy = open_rw(files_under(tier).iter().find(is_copy).unwrap());
    let mut byte = [0];
    copy.read_exact_at(&mut byte, BAD_BYTE).unwrap();
    assert_eq!(byte[..], noise(1, BAD_BYTE..BAD_BYTE + 1));
    copy.write_all_at(&[byte[0] ^ 1], BAD_BYTE).unwrap();
}

fn read_around(mount: &Path, offset: u64) -> io::Result<()> {
    let mut found = [0; 11];
    File::open(mount.join("file"))?.read_exact_at(&mut found, offset - 3)?;
    assert_same(&found, &noise(1, offset - 3..offset + 8));
    Ok(())
}

#[test]
fn s12_a_byte_damaged_on_disk_is_read_from_the_other_copy_and_counted() {
    on_two_nodes(|cluster, a, _| {
        start_with_damage(cluster);
        read_around(a, BAD_BYTE).unwrap();
        assert_noise(a.join("file"), 1, LEN);
        assert_eq!(cluster.report(0).damaged_blocks, 1);
    });
}

#[test]
fn s12_a_byte_damaged_in_the_only_copy_gives_eio_on_every_node() {
    Cluster::run(2, "--dram 64MiB --nvme 256MiB --replicas 1", |cluster| {
        start_with_damage(cluster);
        for mount in cluster.mounts.iter().rev() {
            assert_eq!(errno(read_around(mount, BAD_BYTE)), Errno::IO);
            read_around(mount, 100).unwrap();
            read_around(mount, LEN - 100).unwrap();
        }
        assert!(cluster.report(0).damaged_blocks >= 1);
    });
}

#[test]
fn s12_a_byte_damaged_in_dram_does_not_cross_to_another_node() {
    Cluster::run(2, "--dram 64MiB --nvme 256MiB --replicas 1", |cluster| {
        write_noise(cluster.mounts[0].join("file"), 1, LEN);
        File::open(cluster.mounts[0].join("file")).unwrap().sync_all().unwrap();
        flip_bit(&cluster.tier(0, Medium::Dram));
        if let outcome @ Err(_) = read_around(&cluster.mounts[1], BAD_BYTE) {
            assert_eq!(errno(outcome), Errno::IO);
        }
        assert!(cluster.report(0).damaged_blocks + cluster.report(1).damaged_blocks >= 1);
    });
}

#[test]
fn s12_a_byte_damaged_in_dram_is_found_by_the_scrub_and_then_read_from_nvme() {
    Cluster::run(1, "--dram 64MiB --nvme 256MiB", |cluster| {
        let a = &cluster.mounts[0];
        write_noise(a.join("file"), 1, LEN);
        File::open(a.join("file")).unwrap().sync_all().unwrap();
        flip_bit(&cluster.tier(0, Medium::Dram));
        eventually("the scrub finds it", || cluster.report(0).damaged_blocks == 1);
        // A copy shares the blocks, but not the page cache.
        fs::copy(a.join("file"), a.join("copy")).unwrap();
        assert_noise(a.join("copy"), 1, LEN);
        assert!(cluster.report(0).reads.dram_bytes > 0);
    });
}
