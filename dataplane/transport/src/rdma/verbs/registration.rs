//! The memory that is registered with a device.

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::{io, ptr};

use rdma_sys as sys;
use tierline_memory::Region;

use super::{Device, Owned, doing};
use crate::rdma::Access;

unsafe extern "C" {
    fn ibv_reg_dmabuf_mr(
        domain: *mut sys::ibv_pd,
        offset: u64,
        length: usize,
        iova: u64,
        fd: c_int,
        access: c_int,
    ) -> *mut sys::ibv_mr;
}

/// Pages that are pinned for one device. The pins are safe to outlive the mapping.
pub struct Registration {
    region: Owned<sys::ibv_mr>,
    pub(super) addresses: Range<u64>,
    pub(super) local_key: u32,
    device: Arc<Device>,
}

fn flags(access: Access) -> c_int {
    use sys::ibv_access_flags as Flags;
    match access {
        Access::Receive => (Flags::IBV_ACCESS_LOCAL_WRITE | Flags::IBV_ACCESS_REMOTE_WRITE).0 as _,
        Access::Send => 0,
    }
}

fn addresses(start: u64, len: u64) -> io::Result<Range<u64>> {
    let end = start.checked_add(len).filter(|_| len > 0).ok_or(io::ErrorKind::InvalidInput)?;
    Ok(start..end)
}

impl Registration {
    /// A peer that is given the remote key can write here, through any queue pair of the device.
    pub fn for_receiving(device: &Arc<Device>, region: &Region) -> io::Result<Self> {
        Self::of_region(device, region, Access::Receive)
    }

    /// Only this node's NIC can read it, and nothing can write.
    pub fn for_sending(device: &Arc<Device>, region: &Region) -> io::Result<Self> {
        Self::of_region(device, region, Access::Send)
            .map_err(doing("register a block (is ulimit -l too low?)"))
    }

    fn of_region(device: &Arc<Device>, region: &Region, access: Access) -> io::Result<Self> {
        let start = region.as_ptr().expose_provenance() as u64;
        // SAFETY: the region is mapped while it is borrowed, and its buffers rule who reads it.
        unsafe { Self::of_addresses(device, start, region.len() as u64, access) }
    }

    /// # Safety
    /// The bytes are mapped, and no reference covers them while a peer may write.
    pub unsafe fn of_addresses(
        device: &Arc<Device>,
        start: u64,
        len: u64,
        access: Access,
    ) -> io::Result<Self> {
        let addresses = addresses(start, len)?;
        let (domain, start) =
            (device.domain.as_ptr(), ptr::with_exposed_provenance_mut(start as _));
        // SAFETY: the domain is alive, and the caller answers for the bytes.
        unsafe {
            Self::own(device, sys::ibv_reg_mr(domain, start, len as _, flags(access)), addresses)
        }
    }

    /// The registration holds the dma-buf, so `file` may be closed.
    pub fn of_dma_buf(
        device: &Arc<Device>,
        file: BorrowedFd,
        offset: u64,
        len: u64,
        access: Access,
    ) -> io::Result<Self> {
        // An address and its offset must be equal within a page, so the offset is the address.
        let addresses = addresses(offset, len)?;
        let (domain, file) = (device.domain.as_ptr(), file.as_raw_fd());
        // SAFETY: the domain is alive, and the kernel checks the descriptor and the range.
        unsafe {
            let raw = ibv_reg_dmabuf_mr(domain, offset, len as _, offset, file, flags(access));
            Self::own(device, raw, addresses)
        }
    }

    /// # Safety
    /// A verb has just returned `raw` for the domain of `device`.
    unsafe fn own(
        device: &Arc<Device>,
        raw: *mut sys::ibv_mr,
        addresses: Range<u64>,
    ) -> io::Result<Self> {
        // SAFETY: the result holds the device, and `raw` is read only once it is known not null.
        let (region, local_key) = unsafe { (Owned::new(raw, sys::ibv_dereg_mr)?, (*raw).lkey) };
        Ok(Self { region, addresses, local_key, device: device.clone() })
    }

    pub fn is_with(&self, device: &Arc<Device>) -> bool {
        Arc::ptr_eq(&self.device, device)
    }

    /// By which the device knows the first byte.
    pub fn address(&self) -> u64 {
        self.addresses.start
    }

    pub fn remote_key(&self) -> u32 {
        // SAFETY: the object lives as long as `self`, and its keys never change.
        unsafe { (*self.region.as_ptr()).rkey }
    }
}
