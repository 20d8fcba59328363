//! Large local files, which the kernel reads without the agent.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::harness::*;
use crate::locks::Kind;
use crate::unlinked::assert_holds;

const LEN: u64 = 20 * MIB;

#[test]
fn a_large_local_file_is_read_without_the_agent() {
    on_two_nodes(|cluster, a, _| {
        write_noise(a.join("large"), 1, LEN);
        write_noise(a.join("small"), 2, MIB);
        assert_noise(a.join("small"), 2, MIB);
        let file = File::open(a.join("large")).unwrap();
        let report = cluster.report(0).passthrough;
        assert_eq!((report.opens, report.file_bytes, report.off), (1, LEN, None));

        signal(cluster.pid(Part::Node(0)), libc::SIGSTOP);
        assert_holds(&file, 1, LEN);
        signal(cluster.pid(Part::Node(0)), libc::SIGCONT);
    });
}

#[test]
fn a_passthrough_handle_keeps_its_version_and_then_cannot_lock() {
    on_two_nodes(|_, a, b| {
        for (name, writer) in [("near", a), ("far", b)] {
            write_noise(a.join(name), 1, LEN);
            let old = File::open(a.join(name)).unwrap();
            open_rw(writer.join(name)).write_all_at(&noise(2, 0..LEN), 0).unwrap();

            assert_noise(a.join(name), 2, LEN);
            assert_eq!(a.join(name).metadata().unwrap().ino(), old.metadata().unwrap().ino());
            assert_holds(&old, 1, LEN);
            assert_eq!(errno(Kind::Flock.take(&old, libc::F_RDLCK)), Errno::STALE);
        }
    });
}

#[test]
fn a_mapped_and_closed_file_still_reads_right_after_the_tier_overflows() {
    Cluster::run(1, "--dram 64MiB --nvme 1GiB", |cluster| {
        let a = &cluster.mounts[0];
        write_noise(a.join("kept"), 1, LEN);
        write_noise(a.join("deleted"), 2, LEN);
        let map = |name| Mapping::read_only(&File::open(a.join(name)).unwrap());
        let (kept, deleted) = (map("kept"), map("deleted"));
        assert_eq!(cluster.report(0).passthrough.opens, 2);
        fs::remove_file(a.join("deleted")).unwrap();

        write_noise(a.join("flood"), 3, 200 * MIB);
        assert_noise(a.join("flood"), 3, 200 * MIB);
        assert_same(kept.bytes(), &noise(1, 0..LEN));
        assert_same(deleted.bytes(), &noise(2, 0..LEN));
        assert_noise(a.join("kept"), 1, LEN);
    });
}

#[test]
fn s17_opens_in_every_mode_succeed_while_the_file_changes_tier() {
    Cluster::run(1, "--dram 64MiB --nvme 1GiB", |cluster| {
        let (a, done) = (&cluster.mounts[0], AtomicBool::new(false));
        let path = a.join("file");
        write_noise(&path, 1, LEN);
        let first = File::open(&path).unwrap();
        assert_eq!(cluster.report(0).passthrough.opens, 1);
        in_parallel(0..5, |worker| {
            if worker == 0 {
                for seed in 0..4 {
                    write_noise(a.join("flood"), seed, 80 * MIB);
                    assert_noise(&path, 1, LEN);
                }
                return done.store(true, Ordering::Relaxed);
            }
            let mut random = fastrand::Rng::with_seed(worker);
            while !done.load(Ordering::Relaxed) {
                let (mode, start) = (random.u8(..12), random.u64(..LEN - KIB));
                let mut options = File::options();
                let file = options.read(true).write(mode == 0).append(mode == 1).open(&path);
                let (file, mut found) = (file.unwrap(), [0; KIB as usize]);
                if mode == 2 {
                    let mapping = Mapping::read_only(&file);
                    found.copy_from_slice(&mapping.bytes()[start as usize..][..KIB as usize]);
                } else {
                    file.read_exact_at(&mut found, start).unwrap();
                }
                assert_same(&found, &noise(1, start..start + KIB));
                std::thread::sleep(std::time::Duration::from_millis(random.u64(..4)));
            }
        });
        assert_holds(&first, 1, LEN);
    });
}

#[test]
fn without_root_it_works_without_passthrough_and_says_why() {
    sandbox(|root| {
        // Distributions let everyone open /dev/fuse, but a machine without udev may not.
        let (own, device) = (root.join("own"), root.join("own/fuse"));
        mount_tmpfs(&own, "mode=755");
        let number = fs::metadata("/dev/fuse").unwrap().rdev();
        mknodat(CWD, &device, FileType::CharacterDevice, Mode::empty(), number).unwrap();
        rustix::mount::mount_bind(&device, "/dev/fuse").unwrap();
        // The checkout may be closed to other users, and their DRAM tiers go to /dev/shm.
        fs::copy(tierline().get_program(), own.join("tierline")).unwrap();
        mount_tmpfs("/dev/shm".as_ref(), "mode=1777");
        chown(root, Some(NOBODY), Some(NOBODY)).unwrap();
        let tierline = || {
            let mut command = Command::new(own.join("tierline"));
            command.uid(NOBODY).gid(NOBODY).current_dir(root).env_clear();
            command.env("PATH", "/usr/bin:/bin");
            command
        };

        let said = refusal(tierline().args(["up", "early", "--state", "early-state"]));
        assert!(said.contains("chmod a+rw /dev/fuse"), "{said}");
        fs::set_permissions(&device, PermissionsExt::from_mode(0o666)).unwrap();

        let cluster = Cluster::new(root, 2, "--dram 64MiB --nvme 1GiB");
        let (a, b) = (&cluster.mounts[0], &cluster.mounts[1]);
        cluster.start_with(tierline());
        as_nobody(|| {
            write_noise(a.join("file"), 1, 100 * MIB);
            assert_noise(b.join("file"), 1, 100 * MIB);
        });
        let status = tierline().arg("status").arg(a).output().unwrap();
        let status = String::from_utf8(status.stdout).unwrap();
        let says_why =
            |line: &str| line.to_lowercase().contains("passthrough") && line.contains("root");
        assert!(status.lines().any(says_why), "{status}");

        cluster.kill_everything();
        cluster.start_with(tierline());
        as_nobody(|| assert_noise(a.join("file"), 1, 100 * MIB));
        cluster.stop();
    });
}
