//! Dropping a file's pages waits, unkillably, for its reads. Nothing may hang for good on that.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use rustix::mount::{UnmountFlags, unmount};
use tierline_keeper::Keeper;

use crate::harness::*;
use crate::locks::Kind;

const READER: Part = Part::Node(0);
const HOLDER: Part = Part::Node(1);
const LEN: u64 = 8 * MIB;

/// Runs `test` on a mount whose `file` has its only copy on another node.
fn with_remote_file(test: impl FnOnce(&Cluster, &Path)) {
    Cluster::run(2, "--dram 64MiB --nvme 256MiB --replicas 1", |cluster| {
        write_noise(cluster.mounts[1].join("file"), 1, LEN);
        test(cluster, &cluster.mounts[0]);
    });
}

/// Counts the threads, of any process in the sandbox, that sleep at such a place in the kernel.
fn sleepers(chosen: impl Fn(&str, &str) -> bool) -> usize {
    let entries = |path: &Path| fs::read_dir(path).into_iter().flatten().flatten();
    let read = |thread: &Path, name| fs::read_to_string(thread.join(name)).unwrap_or_default();
    let processes = entries(Path::new("/proc")).filter(|entry| !entry.path().is_symlink());
    let threads = processes.flat_map(|process| entries(&process.path().join("task")));
    let threads = threads.map(|thread| thread.path());
    threads.filter(|thread| chosen(read(thread, "comm").trim(), &read(thread, "wchan"))).count()
}

fn is_page_wait(place: &str) -> bool {
    place.contains("folio") || place.contains("_page")
}

fn is_invalidating() -> bool {
    sleepers(|name, place| name != "cat" && is_page_wait(place)) > 0
}

/// Returns a reader that waits for the frozen holder, once an invalidation waits for that reader.
fn block_an_invalidation(cluster: &Cluster, mount: &Path) -> Child {
    signal(cluster.pid(HOLDER), libc::SIGSTOP);
    let mut cat = Command::new("cat");
    let copy = File::create(cluster.root().join("copy")).unwrap();
    let reader = cat.arg(mount.join("file")).stdout(copy).stderr(Stdio::null()).spawn().unwrap();
    eventually("the read waits", || {
        sleepers(|name, place| name == "cat" && is_page_wait(place)) > 0
    });
    // A new agent does not know what the kernel has cached of the open files, and drops it all.
    cluster.restart(READER, libc::SIGKILL);
    eventually("an invalidation waits for the read", is_invalidating);
    reader
}

fn finish_read(cluster: &Cluster, mut reader: Child) {
    assert_eq!(reader.try_wait().unwrap(), None, "the read gave up before its holder was thawed");
    signal(cluster.pid(HOLDER), libc::SIGCONT);
    assert!(reader.wait().unwrap().success());
    assert_noise(cluster.root().join("copy"), 1, LEN);
}

#[test]
fn an_agent_that_is_ended_during_an_invalidation_is_replaced() {
    with_remote_file(|cluster, mount| {
        let reader = block_an_invalidation(cluster, mount);
        cluster.restart(READER, libc::SIGKILL);
        fs::create_dir(mount.join("served")).unwrap();
        cluster.restart(READER, libc::SIGTERM);
        finish_read(cluster, reader);
    });
}

#[test]
fn the_next_up_clears_a_run_that_was_killed_during_an_invalidation() {
    with_remote_file(|cluster, mount| {
        let mut reader = block_an_invalidation(cluster, mount);
        let (mut up, agents) = (cluster.take_up(), [READER, HOLDER].map(|part| cluster.pid(part)));
        signal(agents[0], libc::SIGSTOP);
        up.kill().unwrap();
        for pid in agents.into_iter().chain([cluster.pid(Part::Meta)]) {
            await_end(pid);
        }
        assert!(up.try_wait().unwrap().is_none() && is_invalidating(), "nothing is stuck");

        cluster.start();
        up.wait().unwrap();
        assert!(!reader.wait().unwrap().success());
        assert_noise(mount.join("file"), 1, LEN);
    });
}

#[test]
fn the_next_agent_frees_a_keeper_that_was_killed_with_its_agent() {
    with_remote_file(|cluster, mount| {
        unmount(mount, UnmountFlags::empty()).unwrap();
        let (mut command, log) = (tierline(), cluster.root().join("keeper.log"));
        command.arg("mount").arg(mount).args(["--volume", "local", "--state"]);
        command.arg(cluster.state(READER));
        let mut keeper = logged(&mut command, &log);
        eventually("it is mounted", || text(&log).contains("ready"));
        let mut reader = block_an_invalidation(cluster, mount);
        signal(cluster.pid(READER), libc::SIGSTOP);
        keeper.kill().unwrap();
        cluster.restart(READER, libc::SIGKILL);
        eventually("the keeper has ended", || keeper.try_wait().unwrap().is_some());
        assert!(!reader.wait().unwrap().success());

        signal(cluster.pid(HOLDER), libc::SIGCONT);
        let mut keeper = logged(&mut command, &log);
        eventually("it is mounted again", || text(&log).matches("ready").count() == 2);
        assert_noise(mount.join("file"), 1, LEN);
        signal(keeper.id(), libc::SIGTERM);
        assert!(keeper.wait().unwrap().success());
    });
}

#[test]
fn a_keeper_that_stops_with_no_agent_leaves_no_thread_blocked() {
    with_remote_file(|cluster, mount| {
        let volume = cluster.status(0).volume.id;
        unmount(mount, UnmountFlags::empty()).unwrap();
        let keeper = Keeper::start(&cluster.state(READER), "test");
        keeper.mount(volume, mount, Duration::from_secs(60)).unwrap();
        let mut reader = block_an_invalidation(cluster, mount);
        // Frozen, `up` starts no other agent.
        signal(cluster.up_pid(), libc::SIGSTOP);
        signal(cluster.pid(READER), libc::SIGKILL);
        await_end(cluster.pid(READER));
        assert!(is_invalidating());

        drop(keeper);
        eventually("no thread is blocked", || !is_invalidating());
        assert!(!reader.wait().unwrap().success());
        unmount(mount, UnmountFlags::DETACH).unwrap();
        for pid in [cluster.up_pid(), cluster.pid(HOLDER)] {
            signal(pid, libc::SIGCONT);
        }
    });
}

/// Until its last thread has ended, and with it all its locks.
fn await_end(pid: u32) {
    eventually("a process has ended", || {
        let status = fs::read_to_string(format!("/proc/{pid}/status"));
        status
            .map_or(true, |status| status.contains("(zombie)") && status.contains("Threads:\t1\n"))
    });
}

#[test]
fn locks_that_wait_for_an_invalidation_leave_the_mount_served() {
    /// More than a mount has serving threads.
    const LOCKERS: usize = 40;
    with_remote_file(|cluster, mount| {
        let files: Vec<_> = (0..LOCKERS).map(|_| open_rw(mount.join("file"))).collect();
        let reader = block_an_invalidation(cluster, mount);
        thread::scope(|scope| {
            for file in &files {
                let lock = || Kind::Flock.take(file, libc::F_RDLCK).unwrap();
                thread::Builder::new().name("locker".into()).spawn_scoped(scope, lock).unwrap();
            }
            let waiting = || sleepers(|name, place| name == "locker" && place.contains("request"));
            eventually("every locker waits", || waiting() == LOCKERS);
            fs::create_dir(mount.join("served")).unwrap();
            assert_eq!(waiting(), LOCKERS, "a lock was granted over old pages");
            finish_read(cluster, reader);
        });
    });
}
