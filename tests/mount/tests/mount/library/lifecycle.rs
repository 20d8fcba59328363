//! Forks, restarts, namespaces and unmounts.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};
use rustix::process::{Pid, WaitOptions, waitpid};
use tierline_client::{ErrorKind, File, Route, read_batch};
use tierline_pod_proto::SOCKET_NAME;

use super::*;

/// Runs `work` in a forked child. A panic there fails the sandbox.
fn fork(work: impl FnOnce()) -> Pid {
    // SAFETY: the child uses only the library, which is under test, and glibc's fork-safe malloc.
    match unsafe { libc::fork() } {
        0 => {
            work();
            // SAFETY: it ends the child without running the parent's destructors.
            unsafe { libc::_exit(0) }
        }
        child => Pid::from_raw(child).unwrap(),
    }
}

#[track_caller]
fn assert_succeeds(child: Pid) {
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
}

#[test]
fn s22_workers_forked_amid_reads_read_correctly_and_leave_the_parent_unharmed() {
    on_one_node(|_, a| {
        write_noise(a.join("f"), 1, LEN);
        let (file, paths) = (File::open(a.join("f")).unwrap(), write_samples(a, 0, 12, 32 * KIB));
        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    assert_samples(&read_batch(&paths).unwrap(), 0, 32 * KIB);
                }
            });
            let worker = |first: usize| {
                fork(|| {
                    assert_samples(&read_batch(&paths[first..]).unwrap(), first as u64, 32 * KIB);
                    assert_eq!(
                        file.read_at(0, &mut vec![0; MIB as usize]).unwrap().route,
                        Route::Shared
                    );
                    assert_same(file.map().unwrap().as_slice(), &noise(1, 0..LEN));
                })
            };
            Vec::from_iter((0..8).map(worker)).into_iter().for_each(assert_succeeds);
            done.store(true, Ordering::Relaxed);
        });
        assert_shared(&file, 1);
    });
}

#[test]
fn s22_a_child_keeps_an_inherited_batch_and_is_told_of_an_inherited_read() {
    on_one_node(|_, a| {
        let paths = write_samples(a, 0, 8, 32 * KIB);
        let (batch, mut byte) = (read_batch(&paths[..4]).unwrap(), 0);
        // SAFETY: the byte outlives the read.
        let mut pending =
            Some(unsafe { File::open(&paths[0]).unwrap().read_raw_async(0, &raw mut byte, 1) });
        let (mut ours, mut theirs) = UnixStream::pair().unwrap();
        let child = fork(|| {
            assert_eq!(pending.take().unwrap().wait().unwrap_err().kind(), ErrorKind::Forked);
            theirs.read_exact(&mut [0]).unwrap();
            assert_samples(&batch, 0, 32 * KIB);
        });
        drop(batch);
        assert_samples(&read_batch(&paths[4..]).unwrap(), 4, 32 * KIB);
        ours.write_all(&[0]).unwrap();
        assert_succeeds(child);
        assert_eq!(pending.unwrap().wait().unwrap().bytes, 1);
    });
}

#[test]
fn readers_go_on_through_an_agents_kill_and_its_planned_stop() {
    on_one_node(|cluster, a| {
        write_noise(a.join("f"), 1, LEN);
        let (file, paths) = (File::open(a.join("f")).unwrap(), write_samples(a, 0, 6, 32 * KIB));
        let (mapping, expected) = (file.map().unwrap(), noise(1, 0..LEN));
        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut buffer = vec![0; LEN as usize];
                while !done.load(Ordering::Relaxed) {
                    buffer.fill(0);
                    file.read_at(0, &mut buffer).unwrap();
                    assert_same(&buffer, &expected);
                }
            });
            for signal in [libc::SIGKILL, libc::SIGTERM, libc::SIGKILL] {
                cluster.restart(Part::Node(0), signal);
                assert_shared(&file, 1);
                assert_samples(&read_batch(&paths).unwrap(), 0, 32 * KIB);
            }
            done.store(true, Ordering::Relaxed);
        });
        assert_same(mapping.as_slice(), &expected);
    });
}

#[test]
fn an_unprivileged_pod_with_a_read_only_subpath_and_its_own_network_reaches_the_agent() {
    on_one_node(|cluster, a| {
        let paths = write_samples(&a.join("sub"), 0, 6, 32 * KIB);
        write_noise(a.join("sub/f"), 1, LEN);
        let (pod, single) = (cluster.root().join("pod"), cluster.root().join("single"));
        fs::create_dir(&pod).unwrap();
        fs::write(&single, "").unwrap();
        assert_succeeds(fork(|| {
            let namespaces = libc::CLONE_NEWNS | libc::CLONE_NEWNET | libc::CLONE_NEWIPC;
            // SAFETY: no descriptor table is unshared.
            assert_eq!(unsafe { libc::unshare(namespaces) }, 0);
            mount_bind(a.join("sub"), &pod).unwrap();
            mount_bind(a.join("sub/f"), &single).unwrap();
            mount_remount(&pod, MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
            unmount(a, UnmountFlags::DETACH).unwrap();
            std::env::set_current_dir(&pod).unwrap();
            as_nobody(|| {
                let alone =
                    File::open(&single).unwrap().read_at(0, &mut vec![0; MIB as usize]).unwrap();
                assert_eq!((alone.route, alone.bytes), (Route::Ordinary, MIB as usize));
                assert!(alone.slower_because.unwrap().contains("mount a directory"));

                let file = File::open("f").unwrap();
                assert_shared(&file, 1);
                eventually("the file is lent", || file.map().unwrap().route() == Route::Lent);
                let relative = Vec::from_iter(
                    paths.iter().map(|path| path.strip_prefix(a.join("sub")).unwrap()),
                );
                assert_samples(&read_batch(&relative).unwrap(), 0, 32 * KIB);
            });
        }));
    });
}

#[test]
fn the_hidden_name_is_everywhere_unlisted_and_cannot_be_taken() {
    on_one_node(|_, a| {
        fs::create_dir(a.join("sub")).unwrap();
        fs::write(a.join("f"), "").unwrap();
        tierline_client::node_name(a.join("sub")).unwrap().unwrap();
        let hidden = a.join("sub").join(SOCKET_NAME);
        assert!(hidden.metadata().unwrap().file_type().is_socket());
        assert_eq!(names_in(a), ["f", "sub"]);
        assert_eq!(errno(fs::remove_file(&hidden)), Errno::PERM);
        assert_eq!(errno(fs::rename(a.join("f"), &hidden)), Errno::PERM);
        assert_eq!(errno(std::os::unix::net::UnixListener::bind(&hidden)), Errno::ADDRINUSE);
        let guessed = a.join(format!("{SOCKET_NAME}.0"));
        assert_eq!(errno(std::os::unix::net::UnixListener::bind(guessed)), Errno::PERM);
        fs::remove_dir(a.join("sub")).unwrap();
    });
}

#[test]
fn a_client_with_a_channel_and_a_loan_does_not_keep_the_mount_busy() {
    on_two_nodes(|_, a, _| {
        write_noise(a.join("f"), 1, LEN);
        let mapping = File::open(a.join("f")).unwrap().map().unwrap();
        eventually("a plain unmount succeeds", || unmount(a, UnmountFlags::empty()).is_ok());
        assert_same(mapping.as_slice(), &noise(1, 0..LEN));
    });
}
