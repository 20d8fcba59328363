//! Telling host memory from device memory.

use std::io;

use crate::{Device, Error, Result, cuda};

/// Bytes in one device's memory.
#[derive(Clone, Copy)]
pub struct DeviceRange {
    pub device: &'static dyn Device,
    pub address: u64,
    pub len: usize,
    /// Names the allocation. Unlike an address, it is never used again in this process.
    pub buffer_id: u64,
}

/// Where `len` bytes at `start` lie: None for the host, which includes pinned and managed memory.
pub fn locate(start: *const u8, len: usize) -> Result<Option<DeviceRange>> {
    if len == 0 || host_can_read(start) {
        return Ok(None);
    }
    let address = start as u64;
    let bad = Error::BadPointer { address, len };
    let Some(last) = address.checked_add(len as u64 - 1) else { return Err(bad) };
    match (cuda::owner(address)?, cuda::owner(last)?) {
        (Some((ordinal, buffer_id)), Some((of_last, _))) if ordinal == of_last => {
            Ok(Some(DeviceRange { device: crate::by_ordinal(ordinal)?, address, len, buffer_id }))
        }
        _ => Err(bad),
    }
}

/// Asks the kernel, since asking a driver would start it, take locks, and fail after a fork.
fn host_can_read(address: *const u8) -> bool {
    const NO_SUCH_ACTION: libc::c_long = -1;
    const SIGNAL_SET_BYTES: usize = 8;
    let word = address as usize & !(SIGNAL_SET_BYTES - 1);
    if word == 0 {
        return false;
    }
    // SAFETY: the kernel reads the set, which may fault, and only then refuses the action. So the
    // call always fails, and changes nothing.
    unsafe {
        libc::syscall(libc::SYS_rt_sigprocmask, NO_SUCH_ACTION, word, 0_usize, SIGNAL_SET_BYTES)
    };
    io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}
