//! The keeper and the agent's socket, on real FUSE connections. They need root.
#![cfg(test)]

mod host;
mod rig;

use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::{env, fs, thread};

use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use tierline_keeper::{AgentSocket, Error, Keeper, ask_status, ask_volume, detach};
use tierline_proto::VolumeSpec;

use crate::host::{BLOCKS, Host, UNKNOWN_VOLUME};
use crate::rig::{GENEROUS, Rig, SHORT, VOLUME, blocks, eventually, is_dead};

#[test]
fn mounting_and_unmounting_are_safe_to_repeat() {
    let rig = Rig::new();
    let (agent, keeper) = rig.mounted();
    symlink(&rig.mountpoint, rig.root.join("link")).unwrap();
    keeper.mount(VOLUME, &rig.root.join("link/."), GENEROUS).unwrap();

    let ([mount], [record]) = (&rig.mounts()[..], &keeper.mounts()[..]) else { panic!() };
    assert_eq!((mount.volume(), mount.minor), (Some(VOLUME), record.minor));
    assert!(["nosuid", "nodev", "noatime"].iter().all(|option| mount.has_option(option)));
    assert_eq!(blocks(&rig.mountpoint, GENEROUS).unwrap(), BLOCKS);
    let read_ahead = format!("/sys/class/bdi/0:{}/read_ahead_kb", mount.minor);
    assert_eq!(fs::read_to_string(read_ahead).unwrap(), "4096\n");

    for _ in 0..2 {
        keeper.unmount(&rig.mountpoint, GENEROUS).unwrap();
        assert_eq!(*agent.host.retired.lock(), [record.id]);
        assert!(rig.mounts().is_empty() && keeper.mounts().is_empty());
    }
}

#[test]
fn an_agent_counts_as_a_holder_only_from_its_first_hand_over() {
    let rig = Rig::new();
    let handed_over = || ask_status(&rig.state).unwrap().handed_over;
    let _agent = rig.agent();
    assert!(!handed_over());
    let keeper = rig.keeper();
    eventually(handed_over);
    drop(keeper);
    eventually(|| ask_status(&rig.state).unwrap().keepers.is_empty());
    assert!(handed_over());
}

#[test]
fn s1_a_mount_survives_the_loss_of_the_agent_and_of_the_keeper_in_turn() {
    let rig = Rig::new();
    let (mut agent, mut keeper) = rig.mounted();
    let records = keeper.mounts();
    for _ in 0..3 {
        drop(agent);
        eventually(|| !keeper.is_connected());
        agent = thread::scope(|scope| {
            let paused = scope.spawn(|| blocks(&rig.mountpoint, GENEROUS));
            let agent = rig.agent();
            assert_eq!(paused.join().unwrap().unwrap(), BLOCKS);
            agent
        });

        drop(keeper);
        eventually(|| !ask_status(&rig.state).unwrap().shared);
        assert_eq!(blocks(&rig.mountpoint, GENEROUS).unwrap(), BLOCKS);
        keeper = rig.keeper();
        eventually(|| keeper.is_connected());
        assert_eq!(keeper.mounts(), records);
        let status = ask_status(&rig.state).unwrap();
        assert!(status.shared && status.mounts == records);
    }
}

#[test]
fn a_resume_that_fails_is_tried_again() {
    let rig = Rig::new();
    let (agent, _keeper) = rig.mounted();
    drop(agent);
    let host = Host::default();
    host.refusing.store(true, SeqCst);
    let agent = rig.agent_with(host);
    eventually(|| ask_status(&rig.state).unwrap().mounts.len() == 1);
    assert_eq!(blocks(&rig.mountpoint, SHORT).unwrap_err().kind(), ErrorKind::TimedOut);
    agent.host.refusing.store(false, SeqCst);
    assert_eq!(blocks(&rig.mountpoint, GENEROUS).unwrap(), BLOCKS);
}

#[test]
fn a_dead_mount_left_by_a_crash_is_cleared() {
    let rig = Rig::new();
    drop(rig.mounted());
    eventually(|| is_dead(&rig.mountpoint));
    let running = rig.mounted();
    assert_eq!(rig.mounts().len(), 1);
    assert_eq!(blocks(&rig.mountpoint, GENEROUS).unwrap(), BLOCKS);

    drop(running);
    eventually(|| is_dead(&rig.mountpoint));
    rig.keeper().unmount(&rig.mountpoint, GENEROUS).unwrap();
    assert!(rig.mounts().is_empty());
}

#[test]
fn a_live_mount_of_another_is_neither_covered_nor_removed() {
    let rig = Rig::new();
    let _running = rig.mounted();
    let other = Keeper::start(&rig.state, "other");
    let mounted = other.mount(VOLUME, &rig.mountpoint, GENEROUS);
    let unmounted = other.unmount(&rig.mountpoint, GENEROUS);
    assert!(matches!(mounted, Err(Error::Occupied { .. })), "{mounted:?}");
    assert!(matches!(unmounted, Err(Error::Occupied { .. })), "{unmounted:?}");
    assert!(other.mounts().is_empty());
    assert_eq!(blocks(&rig.mountpoint, GENEROUS).unwrap(), BLOCKS);
}

#[test]
fn a_mount_that_fails_says_why_and_leaves_nothing() {
    let rig = Rig::new();
    let keeper = rig.keeper();
    let failure = |volume, path, deadline| {
        let error = keeper.mount(volume, path, deadline).unwrap_err();
        assert!(rig.mounts().is_empty() && keeper.mounts().is_empty());
        error
    };
    let file = rig.root.join("file");
    fs::write(&file, "kept").unwrap();
    assert!(matches!(failure(VOLUME, &file, GENEROUS), Error::NotADirectory(_)));
    assert_eq!(fs::read_to_string(&file).unwrap(), "kept");
    eventually(|| matches!(failure(VOLUME, &rig.mountpoint, SHORT), Error::NoAgent { .. }));

    let agent = rig.agent();
    assert_eq!(failure(UNKNOWN_VOLUME, &rig.mountpoint, GENEROUS).to_string(), "no such volume");
    agent.host.frozen.store(true, SeqCst);
    assert!(matches!(failure(VOLUME, &rig.mountpoint, SHORT), Error::NoAnswer(_)));
}

#[test]
fn s4_unmounting_frees_the_callers_of_a_frozen_or_dead_agent() {
    for frozen in [true, false] {
        let rig = Rig::new();
        let (agent, keeper) = rig.mounted();
        let bound = rig.bind();
        agent.host.frozen.store(frozen, SeqCst);
        let _agent = frozen.then_some(agent);
        eventually(|| blocks(&bound, SHORT).is_err_and(|e| e.kind() == ErrorKind::TimedOut));

        keeper.unmount(&rig.mountpoint, SHORT).unwrap();
        eventually(|| is_dead(&bound));
        assert_eq!(rig.mounts().len(), 1);
        assert!(keeper.mounts().is_empty());
    }
}

#[test]
fn a_frozen_mount_collects_a_bounded_number_of_threads() {
    let rig = Rig::new();
    let (agent, _keeper) = rig.mounted();
    drop(agent);
    for _ in 0..4 {
        assert!(blocks(&rig.mountpoint, SHORT).is_err());
    }
    let harmless = || tierline_keeper::touch(&rig.mountpoint, GENEROUS, |_| Ok(()));
    assert_eq!(harmless().unwrap_err().kind(), ErrorKind::TimedOut);
    let _agent = rig.agent();
    eventually(|| harmless().is_ok());
}

#[test]
fn a_mount_that_someone_else_unmounted_is_dropped_by_both_sides() {
    let rig = Rig::new();
    let (agent, keeper) = rig.mounted();
    detach(&rig.mountpoint, GENEROUS).unwrap();
    eventually(|| keeper.mounts().is_empty() && ask_status(&rig.state).unwrap().mounts.is_empty());
    assert_eq!((agent.host.serving(), agent.host.retired.lock().len()), (0, 1));
}

#[test]
fn s3_a_lost_mountpoint_is_restored_without_cutting_off_its_users() {
    let rig = Rig::new();
    let (_agent, keeper) = rig.mounted();
    let (bound, records) = (rig.bind(), keeper.mounts());
    detach(&rig.mountpoint, GENEROUS).unwrap();
    keeper.mount(VOLUME, &rig.mountpoint, GENEROUS).unwrap();
    assert_eq!(keeper.mounts(), records);
    for path in [&bound, &rig.mountpoint] {
        assert_eq!(blocks(path, GENEROUS).unwrap(), BLOCKS);
    }
}

/// mount(2) then fails on this thread as it does for a user, and a set-uid helper still works.
fn give_up_the_right_to_mount() {
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::SYS_ADMIN);
    set_capabilities(None, sets).unwrap();
}

#[test]
fn without_the_right_to_mount_fusermount3_does_it() {
    let rig = Rig::new();
    let unprivileged = || {
        give_up_the_right_to_mount();
        let (_agent, keeper) = rig.mounted();
        assert_eq!(rig.mounts()[0].volume(), Some(VOLUME));
        assert_eq!(blocks(&rig.mountpoint, GENEROUS).unwrap(), BLOCKS);
        keeper.unmount(&rig.mountpoint, GENEROUS).unwrap();
    };
    thread::scope(|scope| scope.spawn(unprivileged).join().unwrap());
    assert!(rig.mounts().is_empty());
}

#[test]
fn a_missing_fusermount3_is_named_with_the_command_that_installs_it() {
    // PATH belongs to the whole process, so this test runs itself again without one.
    if env::var_os("PATH").is_none_or(|path| path != "/nonexistent") {
        let name = "a_missing_fusermount3_is_named_with_the_command_that_installs_it";
        let mut again = Command::new(env::current_exe().unwrap());
        let output = again.args(["--exact", name]).env("PATH", "/nonexistent").output().unwrap();
        let output = String::from_utf8_lossy(&output.stdout);
        return assert!(output.contains("1 passed"), "{output}");
    }
    let rig = Rig::new();
    let _agent = rig.agent();
    give_up_the_right_to_mount();
    let error = rig.keeper().mount(VOLUME, &rig.mountpoint, GENEROUS).unwrap_err();
    assert!(error.to_string().contains("apt-get install fuse3"), "{error}");
}

#[test]
fn the_socket_is_private_has_one_owner_and_outlasts_garbage() {
    let rig = Rig::new();
    assert!(matches!(ask_status(&rig.state), Err(Error::NoAgent { .. })));
    let _agent = rig.agent();
    let second = AgentSocket::listen(&rig.state, Arc::new(Host::default()));
    assert!(matches!(second, Err(Error::SocketInUse { .. })));

    symlink(&rig.state, rig.root.join("short")).unwrap();
    let socket = rig.root.join("short/agent.sock");
    assert_eq!(fs::metadata(&socket).unwrap().permissions().mode() & 0o777, 0o600);
    let mut stranger = UnixStream::connect(&socket).unwrap();
    stranger.set_read_timeout(Some(GENEROUS)).unwrap();
    stranger.write_all(b"GET / HT").unwrap();
    stranger.read_to_end(&mut Vec::new()).unwrap();

    assert_eq!(ask_status(&rig.state).unwrap().report.damaged_blocks, 7);
    let spec = VolumeSpec::new("data", 1 << 30);
    assert_eq!(ask_volume(&rig.state, "data", Some(spec.clone())).unwrap().spec, spec);
    let refusal = ask_volume(&rig.state, "data", None).unwrap_err();
    assert_eq!(refusal.to_string(), "no volume is named data");
}
