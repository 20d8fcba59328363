//! The RDMA ports that this node uses.

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use tierline_memory::{Pool, View};
use tierline_proto::ByteSize;

use super::choice::{PortChoice, choose_gid};
use super::lanes::probe_pattern;
use super::registry::Registry;
use super::tenant::Windows;
use super::topology::place_of_port;
use super::verbs::{self, Device};
use crate::limits::{LOCKED_HEADROOM, MAX_PORTS, REGISTERED_BYTES};
use crate::wire::{LinkLayer, PortAddress};

pub struct Fabric {
    pub(super) ports: Vec<Port>,
    /// What a test transfer sends.
    pub(super) probe: View,
    /// Where each port sits on the PCI bus.
    pub(super) places: Vec<Option<PathBuf>>,
    /// How much each device may keep registered beside the pool.
    pub(super) budget: u64,
    pub windows: Windows,
}

pub(super) struct Port {
    pub registry: Arc<Registry>,
    pub setting: Setting,
}

/// A port, and how its address is to be chosen.
pub(super) struct Setting {
    device: Arc<Device>,
    number: u8,
    node: IpAddr,
    gid_index: Option<u8>,
}

/// What a queue pair needs to know of its own port.
#[derive(Clone, Copy)]
pub struct Source {
    pub number: u8,
    pub gid_index: u8,
    pub address: PortAddress,
    roce_v2: bool,
}

impl Setting {
    fn name(&self) -> String {
        format!("{}:{}", self.device.name(), self.number)
    }

    /// Asks the device each time, since a table's entries move when addresses come and go.
    pub fn resolve(&self) -> io::Result<Source> {
        let named = |reason| io::Error::other(format!("{}: {reason}", self.name()));
        let facts = self.device.port(self.number).map_err(|error| named(error.to_string()))?;
        let gid = choose_gid(&facts, self.node, self.gid_index).map_err(named)?;
        let (layer, lid, mtu) = (facts.layer, facts.lid, facts.mtu);
        let address = PortAddress { layer, lid, gid: gid.address.octets(), mtu };
        Ok(Source { number: self.number, gid_index: gid.index, address, roce_v2: gid.roce_v2 })
    }

    fn describe(&self, source: &Source) -> String {
        let kind = match source.address.layer {
            LinkLayer::InfiniBand => "InfiniBand",
            LinkLayer::Ethernet if source.roce_v2 => "RoCE v2",
            LinkLayer::Ethernet => "RoCE v1",
        };
        format!("{} ({kind}, GID {})", self.name(), source.gid_index)
    }
}

impl Fabric {
    /// The error says why this node cannot use RDMA, with the remedy.
    pub fn open(choices: &[PortChoice], node: IpAddr, pool: &Pool) -> Result<Self, String> {
        let settings = usable_ports(choices, node)?;
        let mut devices: Vec<_> = settings.iter().map(|(setting, _)| &setting.device).collect();
        devices.dedup_by_key(|device| device.name());
        let locked = LockedMemory::now(pool.region().len() as u64, devices.len() as u64);
        let budget = locked.cache_budget()?;

        let mut ports: Vec<Port> = Vec::new();
        for (setting, source) in settings {
            let device = &setting.device;
            let registry = match ports.last() {
                Some(last) if Arc::ptr_eq(&last.setting.device, device) => last.registry.clone(),
                _ => Registry::new(device.clone(), pool.region(), budget)
                    .map(Arc::new)
                    .map_err(|error| locked.explain(device.name(), &error))?,
            };
            let address = std::net::Ipv6Addr::from(source.address.gid).to_canonical();
            tracing::info!("using the RDMA port {} at {address}", setting.describe(&source));
            ports.push(Port { registry, setting });
        }
        let probe = View::anonymous_copy(&probe_pattern().collect::<Vec<_>>())
            .map_err(|error| format!("there is no memory for a test transfer: {error}"))?;
        let places = ports.iter().map(|port| place_of_port(port.setting.device.name())).collect();
        Ok(Self { ports, probe, places, budget, windows: Windows::default() })
    }

    pub fn has_port(&self, port: u8) -> bool {
        usize::from(port) < self.ports.len()
    }

    pub fn port_name(&self, port: u8) -> String {
        self.ports.get(usize::from(port)).map(|port| port.setting.name()).unwrap_or_default()
    }

    pub fn describe_ports(&self) -> Vec<String> {
        let describe = |Port { setting, .. }: &Port| {
            setting.resolve().map_or_else(|error| error.to_string(), |at| setting.describe(&at))
        };
        self.ports.iter().map(describe).collect()
    }
}

/// In the order of their names, so that like machines number their ports alike.
fn usable_ports(choices: &[PortChoice], node: IpAddr) -> Result<Vec<(Setting, Source)>, String> {
    let mut problems = Vec::new();
    let mut usable = Vec::new();
    let mut unmatched: Vec<_> = choices.iter().collect();
    let is_chosen = |name: &str| choices.is_empty() || choices.iter().any(|c| c.device == name);
    for device in verbs::open_devices(is_chosen)? {
        let Ok(device) = device.map_err(|problem| problems.push(problem)) else { continue };
        for number in 1..=device.port_count() {
            let matches = |choice: &&PortChoice| {
                choice.device == device.name() && choice.port.is_none_or(|port| port == number)
            };
            unmatched.retain(|choice| !matches(choice));
            let gid_index = match choices.iter().find(matches) {
                Some(choice) => choice.gid_index,
                None if choices.is_empty() => None,
                None => continue,
            };
            let setting = Setting { device: device.clone(), number, node, gid_index };
            match setting.resolve() {
                Ok(source) => usable.push((setting, source)),
                Err(problem) => problems.push(problem.to_string()),
            }
        }
    }
    problems.extend(unmatched.iter().map(|choice| {
        format!("{choice}: there is no such port; `rdma link` lists those for --rdma-port")
    }));
    if usable.is_empty() {
        return Err(format!("no RDMA port is usable ({})", problems.join(". ")));
    }
    problems.iter().for_each(|problem| tracing::warn!("not using the RDMA port {problem}"));
    usable.sort_by_key(|(setting, _)| (setting.device.name().to_owned(), setting.number));
    usable.truncate(MAX_PORTS);
    Ok(usable)
}

/// Registered memory counts against RLIMIT_MEMLOCK, once for each device.
struct LockedMemory {
    limit: Option<u64>,
    /// CAP_IPC_LOCK lifts the limit, though not inside a user namespace.
    exempt: bool,
    pool: u64,
    devices: u64,
}

impl LockedMemory {
    fn now(pool: u64, devices: u64) -> Self {
        let exempt =
            capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
        Self { limit: getrlimit(Resource::Memlock).current, exempt, pool, devices }
    }

    fn need(&self) -> u64 {
        (self.pool + LOCKED_HEADROOM) * self.devices
    }

    /// How much each device may keep registered beside the pool.
    fn cache_budget(&self) -> Result<u64, String> {
        match self.limit.filter(|_| !self.exempt) {
            None => Ok(REGISTERED_BYTES),
            Some(limit) if limit < self.need() => Err(self.too_small(limit)),
            Some(limit) => Ok(REGISTERED_BYTES.min((limit / self.devices - self.pool) / 2)),
        }
    }

    fn too_small(&self, limit: u64) -> String {
        format!(
            "the locked-memory limit is {}, and RDMA needs {}; raise it (ulimit -l unlimited, or \
             LimitMEMLOCK=infinity for the container runtime), or grant CAP_IPC_LOCK",
            ByteSize(limit),
            ByteSize(self.need()),
        )
    }

    fn explain(&self, device: &str, error: &io::Error) -> String {
        use io::ErrorKind::{OutOfMemory, PermissionDenied};
        match (self.limit, error.kind()) {
            (Some(limit), OutOfMemory | PermissionDenied) if limit < self.need() => {
                self.too_small(limit)
            }
            _ => format!("{device} cannot register {} of buffers: {error}", ByteSize(self.pool)),
        }
    }
}
