//! A state folder, a mountpoint and an agent, cleaned up whatever becomes of the test.
//!
//! Mounts are entered only through `touch`, so no test can hang on one.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use tempfile::TempDir;
use tierline_keeper::{AgentSocket, Keeper, Mount, detach, mount_table, touch};
use tierline_proto::VolumeId;

use crate::host::Host;

pub const VOLUME: VolumeId = VolumeId(0xabc);
pub const GENEROUS: Duration = Duration::from_secs(30);
/// For calls that are meant to run out of time.
pub const SHORT: Duration = Duration::from_millis(400);

pub struct Rig {
    pub root: PathBuf,
    pub state: PathBuf,
    pub mountpoint: PathBuf,
    _folder: TempDir,
}

pub struct Agent {
    pub host: Arc<Host>,
    _socket: AgentSocket,
}

impl Rig {
    pub fn new() -> Self {
        assert!(rustix::process::geteuid().is_root(), "these tests mount: run `cargo xtask test`");
        let folder = TempDir::new().unwrap();
        let root = folder.path().canonicalize().unwrap();
        // Too long for `sun_path`.
        let state = root.join("state".repeat(30));
        fs::create_dir(&state).unwrap();
        Self { state, mountpoint: root.join("my data"), root, _folder: folder }
    }

    pub fn agent(&self) -> Agent {
        self.agent_with(Host::default())
    }

    pub fn agent_with(&self, host: Host) -> Agent {
        let host = Arc::new(host);
        Agent { _socket: AgentSocket::listen(&self.state, host.clone()).unwrap(), host }
    }

    pub fn keeper(&self) -> Keeper {
        Keeper::start(&self.state, "test")
    }

    pub fn mounted(&self) -> (Agent, Keeper) {
        let (agent, keeper) = (self.agent(), self.keeper());
        keeper.mount(VOLUME, &self.mountpoint, GENEROUS).unwrap();
        (agent, keeper)
    }

    pub fn mounts(&self) -> Vec<Mount> {
        let table = mount_table().unwrap().into_iter();
        table.filter(|mount| mount.mountpoint.starts_with(&self.root)).collect()
    }

    /// A second user of the mount, as a pod would be.
    pub fn bind(&self) -> PathBuf {
        let target = self.root.join("bound");
        fs::create_dir(&target).unwrap();
        rustix::mount::mount_bind(&self.mountpoint, &target).unwrap();
        target
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        for mount in self.mounts().iter().rev() {
            if let Err(error) = detach(&mount.mountpoint, GENEROUS) {
                eprintln!("{error}");
            }
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.host.stop();
    }
}

pub fn blocks(path: &Path, deadline: Duration) -> io::Result<u64> {
    touch(path, deadline, |path| Ok(rustix::fs::statfs(path)?.f_blocks))
}

pub fn is_dead(path: &Path) -> bool {
    blocks(path, SHORT).is_err_and(|error| error.kind() == io::ErrorKind::NotConnected)
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + GENEROUS;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never held");
        thread::sleep(Duration::from_millis(10));
    }
}
