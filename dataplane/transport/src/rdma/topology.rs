//! Where a GPU sits on the PCI bus, and which ports are nearest to it.

use std::fs;
use std::path::{Path, PathBuf};

use crate::limits::SMALLEST_BAR1_BYTES;

pub struct Gpu {
    /// Its folder under /sys/devices, if this machine shows one.
    pub place: Option<PathBuf>,
    /// How much of its memory a NIC can reach at once.
    pub bar1_bytes: u64,
}

impl Gpu {
    /// `bus_id` comes from a client, and is as CUDA writes it.
    pub fn find(bus_id: &str) -> Self {
        let link = sysfs_name(bus_id).map(|name| Path::new("/sys/bus/pci/devices").join(name));
        let place = link.and_then(|link| link.canonicalize().ok());
        let resources = place.as_ref().and_then(|at| fs::read_to_string(at.join("resource")).ok());
        let bar1_bytes = resources.as_deref().and_then(bar1_bytes).unwrap_or(SMALLEST_BAR1_BYTES);
        Self { place, bar1_bytes }
    }
}

/// `None` for a device that is on no bus, such as Soft-RoCE's.
pub fn place_of_port(device: &str) -> Option<PathBuf> {
    Path::new("/sys/class/infiniband").join(device).join("device").canonicalize().ok()
}

fn sysfs_name(bus_id: &str) -> Option<String> {
    let numbers = bus_id.split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok());
    match numbers.collect::<Option<Vec<_>>>()?[..] {
        [domain, bus, device, function] => {
            Some(format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}"))
        }
        _ => None,
    }
}

/// The `resource` file has a line for each BAR: first address, last address and flags.
fn bar1_bytes(resources: &str) -> Option<u64> {
    let mut words = resources.lines().nth(1)?.split_whitespace();
    let mut address = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
    let (first, last) = (address()?, address()?);
    (first < last).then(|| (last - first).saturating_add(1))
}

/// The ports that share the most bridges with the GPU, or else those whose place is unknown.
/// A port under another root complex is never chosen: its writes may not arrive.
pub fn nearest(gpu: Option<&Path>, ports: &[Option<PathBuf>]) -> Vec<usize> {
    let shared = |port: &Option<PathBuf>| {
        let (gpu, port) = (route(gpu?)?, route(port.as_ref()?)?);
        Some(gpu.iter().zip(port).take_while(|(ours, theirs)| **ours == *theirs).count())
    };
    let best = ports.iter().filter_map(shared).max().filter(|hops| *hops > 0);
    (0..ports.len()).filter(|&at| shared(&ports[at]) == best).collect()
}

/// The root complex, the bridges below it, and the device.
fn route(place: &Path) -> Option<Vec<&str>> {
    let hops = place.to_str()?.split('/').skip_while(|hop| !hop.starts_with("pci"));
    Some(hops.collect::<Vec<_>>()).filter(|hops| !hops.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ports_nearest_the_gpu_are_chosen() {
        const GPU: &str = "pci0000:16/0000:16:02.0/0000:17:00.0/0000:18:00.0/0000:19:00.0";
        const SWITCH: &str = "pci0000:16/0000:16:02.0/0000:17:00.0/0000:18:01.0/0000:1a:00.0";
        const ROOT: &str = "pci0000:16/0000:16:04.0/0000:20:00.0";
        const FAR: &str = "pci0000:97/0000:97:02.0/0000:98:00.0";
        const VIRTUAL: &str = "virtual/net/rail0";
        let place = |hops: &&str| (!hops.is_empty()).then(|| Path::new("/sys/devices").join(hops));
        for (gpu, ports, expected) in [
            (GPU, &[FAR, ROOT, SWITCH][..], &[2][..]),
            (GPU, &[SWITCH, FAR, SWITCH], &[0, 2]),
            (GPU, &[FAR, "", ROOT], &[2]),
            (GPU, &[FAR, VIRTUAL, ""], &[1, 2]),
            (GPU, &[FAR], &[]),
            ("", &[FAR, SWITCH], &[0, 1]),
        ] {
            let places: Vec<_> = ports.iter().map(place).collect();
            assert_eq!(nearest(place(&gpu).as_deref(), &places), expected, "{gpu}: {ports:?}");
        }
    }

    #[test]
    fn a_bus_id_names_a_pci_device_or_nothing() {
        assert_eq!(sysfs_name("00000000:3B:00.0").as_deref(), Some("0000:3b:00.0"));
        for nonsense in ["", "3b:00.0", "../../../etc", "0:0:0.0/.."] {
            assert_eq!(sysfs_name(nonsense), None);
        }
    }

    #[test]
    fn bar1_is_the_second_resource() {
        let first = "0x00000000b8000000 0x00000000b8ffffff 0x0000000000040200\n";
        let second = "0x0000038000000000 0x000003800fffffff 0x000000000014220c\n";
        assert_eq!(bar1_bytes(&format!("{first}{second}")), Some(256 << 20));
        assert_eq!(bar1_bytes(&format!("{first}0x0 0x0 0x0\n")), None);
    }
}
