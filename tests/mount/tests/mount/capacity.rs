//! Running out of room.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use tierline_proto::Medium;

use crate::harness::*;

fn try_write(path: &Path, len: u64) -> io::Result<()> {
    let mut file = File::create(path)?;
    for start in (0..len).step_by(MIB as usize) {
        file.write_all(&noise(2, start..len.min(start + MIB)))?;
    }
    file.sync_all()?;
    try_close(file)
}

/// Writes `too_much`, and checks what must still work on a full volume and after it.
fn fill_and_recover(mount: &Path, too_much: u64, when_full: impl FnOnce()) {
    write_noise(mount.join("earlier"), 1, 5 * MIB);
    assert_eq!(errno(try_write(&mount.join("flood"), too_much)), Errno::NOSPC);
    when_full();

    assert_eq!(names_in(mount), ["earlier", "flood"]);
    assert_noise(mount.join("earlier"), 1, 5 * MIB);
    let kept = fs::read(mount.join("flood")).unwrap();
    assert_same(&kept, &noise(2, 0..kept.len() as u64));

    fs::remove_file(mount.join("flood")).unwrap();
    try_write(&mount.join("later"), 16 * MIB).unwrap();
    assert_noise(mount.join("later"), 2, 16 * MIB);
}

/// One node, whose NVMe tier is on a small disk of its own.
fn on_a_disk(options: &str, test: impl FnOnce(&Cluster, &Path)) {
    sandbox(|root| {
        let cluster = Cluster::new(root, 1, "--dram 32MiB --nvme 512MiB");
        cluster.start();
        cluster.stop();
        let disk = cluster.tier(0, Medium::Nvme);
        mount_tmpfs(&disk, options);
        cluster.start();
        test(&cluster, &disk);
        cluster.stop();
    });
}

fn nvme_problem(cluster: &Cluster) -> Option<String> {
    cluster.report(0).tiers.into_iter().find(|tier| tier.medium == Medium::Nvme).unwrap().problem
}

#[test]
fn s19_a_volume_stops_at_its_quota_until_files_are_deleted() {
    on_two_nodes(|cluster, _, _| {
        let small = cluster.root().join("small");
        let mut mount = tierline();
        mount.arg("mount").arg(&small).arg("--state").arg(cluster.state(Part::Node(0)));
        mount.args(["--volume", "small", "--create", "32MiB"]);
        let mut keeper = logged(&mut mount, &cluster.root().join("mount.log"));
        let stat = || rustix::fs::statvfs(&small);
        eventually("it is mounted", || stat().is_ok_and(|s| s.f_blocks * s.f_frsize == 32 * MIB));

        fill_and_recover(&small, 28 * MIB, || assert!(stat().unwrap().f_bavail * 4 * KIB < MIB));
        assert_eq!(errno(try_write(&small.join("again"), 12 * MIB)), Errno::NOSPC);
        signal(keeper.id(), libc::SIGTERM);
        assert!(keeper.wait().unwrap().success());
        assert!(names_in(&small).is_empty());
    });
}

#[test]
fn s19_a_full_cluster_refuses_writes_until_files_are_deleted() {
    Cluster::run(2, "--dram 32MiB --nvme 64MiB --replicas 2", |cluster| {
        fill_and_recover(&cluster.mounts[0], 400 * MIB, || {
            assert_noise(cluster.mounts[1].join("earlier"), 1, 5 * MIB);
        });
    });
}

#[test]
fn s19_a_full_disk_refuses_writes_until_files_are_deleted() {
    on_a_disk("size=600m", |cluster, disk| {
        // Something else takes the room that the tier was counting on.
        let other = File::create(disk.join("other")).unwrap();
        rustix::fs::fallocate(&other, rustix::fs::FallocateFlags::empty(), 0, 450 * MIB).unwrap();
        fill_and_recover(&cluster.mounts[0], 400 * MIB, || {
            assert!(nvme_problem(cluster).is_some_and(|why| why.contains("full")));
        });
    });
}

#[test]
fn s19_a_writer_goes_on_in_the_same_file_once_others_are_deleted() {
    Cluster::run(1, "--dram 32MiB --nvme 64MiB", |cluster| {
        let (a, mut written) = (&cluster.mounts[0], 0);
        write_noise(a.join("ballast"), 1, 40 * MIB);
        let file = open_rw(a.join("file"));
        let write = |start| file.write_all_at(&noise(2, start..start + MIB), start);
        while write(written).is_ok() {
            written += MIB;
        }
        assert!(written < 48 * MIB, "{written} bytes were taken");
        fs::remove_file(a.join("ballast")).unwrap();
        eventually("there is room again", || write(written).is_ok());
        (written..48 * MIB).step_by(MIB as usize).for_each(|start| write(start).unwrap());
        file.sync_all().unwrap();
        assert_noise(a.join("file"), 2, 48 * MIB);
    });
}

#[test]
fn s20_a_disk_without_free_inodes_counts_as_full_and_says_so() {
    on_a_disk("size=1g,nr_inodes=2000", |cluster, disk| {
        let mount = &cluster.mounts[0];
        try_write(&mount.join("earlier"), MIB).unwrap();
        fs::create_dir(disk.join("other")).unwrap();
        (0..).map(|n| File::create(disk.join(format!("other/{n}")))).find(Result::is_err);

        eventually("status says why", || {
            nvme_problem(cluster).is_some_and(|p| p.contains("inode"))
        });
        assert_eq!(errno(try_write(&mount.join("refused"), MIB)), Errno::NOSPC);
        assert_noise(mount.join("earlier"), 2, MIB);

        fs::remove_dir_all(disk.join("other")).unwrap();
        try_write(&mount.join("later"), MIB).unwrap();
        assert_eq!(nvme_problem(cluster), None);
    });
}

#[test]
fn s20_a_disk_that_counts_no_inodes_is_not_taken_for_full() {
    on_a_disk("size=1g,nr_inodes=0", |cluster, disk| {
        assert_eq!(rustix::fs::statvfs(disk).unwrap().f_files, 0);
        try_write(&cluster.mounts[0].join("file"), 48 * MIB).unwrap();
        assert!(cluster.stored(0, Medium::Nvme) >= 48 * MIB);
        assert_eq!(nvme_problem(cluster), None);
    });
}
