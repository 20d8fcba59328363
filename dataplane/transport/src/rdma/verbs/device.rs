//! Devices and their ports.

use std::ffi::{CStr, c_int};
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::{io, mem, slice};

use rdma_sys as sys;

use super::{Owned, check, doing};
use crate::rdma::choice::{Gid, PortFacts};
use crate::wire::LinkLayer;

/// From <infiniband/verbs.h>, where these have no name that rdma-sys would bind.
const LINK_LAYER_ETHERNET: u8 = 2;
const GID_TYPE_ROCE_V2: u32 = 2;

#[repr(C, align(8))]
#[derive(Clone, Copy, Default)]
struct GidEntry {
    gid: [u8; 16],
    gid_index: u32,
    port_num: u32,
    gid_type: u32,
    ndev_ifindex: u32,
}

unsafe extern "C" {
    fn _ibv_query_gid_ex(
        context: *mut sys::ibv_context,
        port_num: u32,
        gid_index: u32,
        entry: *mut GidEntry,
        flags: u32,
        entry_size: usize,
    ) -> c_int;
}

/// An open device with its one protection domain.
pub struct Device {
    // Fields drop in this order.
    pub(super) domain: Owned<sys::ibv_pd>,
    pub(super) context: Owned<sys::ibv_context>,
    name: String,
    port_count: u8,
}

/// Opens the devices whose names are wanted. Each error has its remedy.
pub fn open_devices(
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Vec<Result<Arc<Device>, String>>, String> {
    const NONE: &str = "no RDMA device was found; on a machine that has one, load its driver, \
                        install ibverbs-providers and allow access to /dev/infiniband";
    let mut count = 0;
    // SAFETY: `count` is writable.
    let list = unsafe { sys::ibv_get_device_list(&mut count) };
    if list.is_null() {
        return Err(NONE.to_owned());
    }
    // SAFETY: the list holds `count` devices until it is freed below.
    let devices = unsafe { slice::from_raw_parts(list, count as usize) };
    let opened = devices.iter().filter_map(|&device| {
        // SAFETY: a listed device has a terminated name.
        let name = unsafe { CStr::from_ptr(sys::ibv_get_device_name(device)) }.to_string_lossy();
        // SAFETY: `device` is from a list that is still held.
        let opened = is_wanted(&name).then(|| unsafe { Device::open(device, &name) })?;
        Some(opened.map_err(|error| format!("{name}: {error}; allow access to /dev/infiniband")))
    });
    let opened = opened.collect();
    // SAFETY: open devices stay valid without the list, and the others are not used again.
    unsafe { sys::ibv_free_device_list(list) };
    if count == 0 { Err(NONE.to_owned()) } else { Ok(opened) }
}

impl Device {
    /// # Safety
    /// `device` is from a list that has not been freed.
    unsafe fn open(device: *mut sys::ibv_device, name: &str) -> io::Result<Arc<Self>> {
        // SAFETY: the domain is released before its context, here and in the struct. The
        // attributes are plain integers.
        unsafe {
            let context = Owned::new(sys::ibv_open_device(device), sys::ibv_close_device)?;
            let domain = Owned::new(sys::ibv_alloc_pd(context.as_ptr()), sys::ibv_dealloc_pd)?;
            let mut attributes: sys::ibv_device_attr = mem::zeroed();
            check(sys::ibv_query_device(context.as_ptr(), &mut attributes))?;
            let (name, port_count) = (name.to_owned(), attributes.phys_port_cnt);
            Ok(Arc::new(Self { domain, context, name, port_count }))
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Ports are numbered from 1.
    pub fn port_count(&self) -> u8 {
        self.port_count
    }

    /// Fails if the port is down.
    pub fn port(&self, number: u8) -> io::Result<PortFacts> {
        // SAFETY: the attributes are plain integers, and the context is open.
        let port = unsafe {
            let mut port: sys::ibv_port_attr = mem::zeroed();
            check(sys::___ibv_query_port(self.context.as_ptr(), number, &mut port))
                .map_err(doing("query the port"))?;
            port
        };
        if port.state != sys::ibv_port_state::IBV_PORT_ACTIVE {
            return Err(io::Error::other("the port is down; check its cable and its interface"));
        }
        let layer = match port.link_layer {
            LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
            _ => LinkLayer::InfiniBand,
        };
        // A queue pair can name only the first 256 entries.
        let indexes = (0..=u8::MAX).take(port.gid_tbl_len as usize);
        let gids = indexes.filter_map(|index| self.gid(number, index).transpose());
        let gids = gids.collect::<io::Result<_>>().map_err(doing("read the GID table"))?;
        Ok(PortFacts { layer, lid: port.lid, mtu: port.active_mtu as u8, gids })
    }

    /// `None` for a hole in the table.
    fn gid(&self, port: u8, index: u8) -> io::Result<Option<Gid>> {
        let mut entry = GidEntry::default();
        let (context, size) = (self.context.as_ptr(), size_of::<GidEntry>());
        // SAFETY: the context is open, and `entry` is laid out as `struct ibv_gid_entry`.
        let errno =
            unsafe { _ibv_query_gid_ex(context, port.into(), index.into(), &mut entry, 0, size) };
        if errno == rustix::io::Errno::NODATA.raw_os_error() {
            return Ok(None);
        }
        check(errno)?;
        let roce_v2 = entry.gid_type == GID_TYPE_ROCE_V2;
        Ok(Some(Gid { index, address: Ipv6Addr::from(entry.gid), roce_v2 }))
    }
}
