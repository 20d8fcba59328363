//! One node: a meta server, an agent and the plugin, as real processes.
//!
//! The test's thread gets a mount namespace of its own, which stands for the host's. The plugin
//! runs in yet another, and shares only the kubelet's folder with it, as its container does.

use std::fs::{self, File, Permissions};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_bind, mount_change, unmount};
use rustix::process::Signal;
use rustix::thread::{UnshareFlags, gettid, unshare_unsafe};
use tempfile::TempDir;
use tierline_control::MetaClient;
use tierline_keeper::{Mount, ask_status, mount_table};
use tierline_proto::ClusterKey;

use crate::kubelet::Kubelet;
use crate::pod::Pod;
use crate::processes::{Processes, eventually};

pub const META: &str = "meta";
pub const AGENT: &str = "agent";
pub const PLUGIN: &str = "plugin";
pub const NODE_NAME: &str = "node-a";
const KEY: &str = "a key for tests alone";

pub struct Rig {
    pub kubelet: Kubelet,
    pub processes: Processes,
    pub meta: MetaClient,
    meta_address: SocketAddr,
    root: TempDir,
}

impl Rig {
    pub fn start() -> Self {
        enter_a_mount_namespace();
        let root = TempDir::new().unwrap();
        fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
        fs::write(root.path().join("key"), KEY).unwrap();
        let kubelet_dir = root.path().canonicalize().unwrap().join("kubelet");
        fs::create_dir(&kubelet_dir).unwrap();
        mount_bind(&kubelet_dir, &kubelet_dir).unwrap();
        mount_change(&kubelet_dir, MountPropagationFlags::SHARED).unwrap();

        // A loopback address for this thread alone, so that no other test can take its port.
        let ip = Ipv4Addr::from_bits(0x7f40_0000 | gettid().as_raw_pid().unsigned_abs());
        let meta_address = TcpListener::bind((ip, 0)).unwrap().local_addr().unwrap();
        let key = ClusterKey::new(KEY.as_bytes()).unwrap();
        let meta = MetaClient::new(meta_address.to_string(), key, None);
        let (kubelet, processes) = (Kubelet { dir: kubelet_dir }, Processes::new());
        let rig = Self { kubelet, processes, meta, meta_address, root };
        rig.start_meta();
        rig.start_agent();
        rig.start_plugin();
        rig
    }

    pub fn start_meta(&self) {
        let mut meta = Command::new(tierline());
        meta.arg("meta").arg("--state").arg(self.path(META));
        self.launch(META, meta.args(["--listen", &self.meta_address.to_string()]));
        eventually(|| self.meta.nodes().is_ok());
    }

    pub fn start_agent(&self) {
        let disk = format!("name=nvme,medium=NVMe,capacity=256Mi,path={}", self.path("").display());
        let mut agent = Command::new(tierline());
        agent.args(["node", "--name", NODE_NAME, "--state"]).arg(self.path(AGENT));
        agent.args(["--meta", &self.meta_address.to_string(), "--listen", "127.0.0.1:0"]);
        agent.args(["--tier", "name=dram,medium=DRAM,capacity=64Mi", "--tier", &disk]);
        self.launch(AGENT, agent.args(["--rdma", "off"]));
        eventually(|| ask_status(&self.path(AGENT)).is_ok());
        eventually(|| self.meta.nodes().unwrap().iter().any(|node| node.up));
    }

    pub fn start_plugin(&self) {
        self.launch_plugin();
        eventually(|| self.plugin_is_ready());
    }

    pub fn launch_plugin(&self) {
        let mut plugin = Command::new("unshare");
        plugin.args(["--mount", "--propagation", "unchanged", env!("CARGO_BIN_EXE_tierline-csi")]);
        plugin.args(["--node-name", NODE_NAME, "--meta", &self.meta_address.to_string()]);
        self.launch(PLUGIN, self.name_folders(&mut plugin));
    }

    pub fn plugin_is_ready(&self) -> bool {
        let mut probe = Command::new(env!("CARGO_BIN_EXE_tierline-csi"));
        self.name_folders(probe.arg("probe")).output().unwrap().status.success()
    }

    pub fn kill(&self, name: &str) {
        self.processes.end(name, Signal::KILL);
    }

    /// A pod that runs as root.
    pub fn pod(&self, volume: &Path) -> Pod {
        Pod::start(&self.processes, volume, 0)
    }

    /// The host's mounts under the kubelet's folder.
    pub fn mounts(&self) -> Vec<Mount> {
        let dir = &self.kubelet.dir;
        let below = |mount: &Mount| mount.mountpoint.starts_with(dir) && mount.mountpoint != *dir;
        mount_table().unwrap().into_iter().filter(below).collect()
    }

    pub fn agent_mounts(&self) -> usize {
        ask_status(&self.path(AGENT)).unwrap().mounts.len()
    }

    fn name_folders<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command
            .arg("--kubelet-dir")
            .arg(&self.kubelet.dir)
            .arg("--agent-state")
            .arg(self.path(AGENT))
    }

    fn launch(&self, name: &str, command: &mut Command) {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        command.arg("--key-file").arg(self.path("key"));
        self.processes.start(name, command.stdout(log.try_clone().unwrap()).stderr(log), |_| ());
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.processes.end_all();
        if thread::panicking() {
            eprintln!("{}", fs::read_to_string(self.path("log")).unwrap_or_default());
        }
        let root = self.kubelet.dir.parent().unwrap();
        detach_all(|mount| mount.mountpoint.starts_with(root));
    }
}

fn tierline() -> PathBuf {
    let built = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/debug/tierline");
    let program = env::var_os("TIERLINE_BIN").map_or(built, PathBuf::from);
    assert!(program.exists(), "no {program:?}: run `cargo build -p tierline`, or set TIERLINE_BIN");
    program
}

fn enter_a_mount_namespace() {
    // SAFETY: the descriptor table stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.expect("these tests need root");
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
    // These copies would keep other programs' mounts alive.
    detach_all(|mount| mount.volume().is_some());
}

fn detach_all(chosen: impl Fn(&Mount) -> bool) {
    for mount in mount_table().unwrap().iter().rev().filter(|mount| chosen(mount)) {
        if let Err(error) = unmount(&mount.mountpoint, UnmountFlags::DETACH) {
            eprintln!("cannot unmount {:?}: {error}", mount.mountpoint);
        }
    }
}
