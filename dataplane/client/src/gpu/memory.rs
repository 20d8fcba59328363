//! GPU memory for callers that have no framework to allocate it.

use std::{fmt, ptr};

use tierline_device::{Memory, by_ordinal, locate};

use crate::Result;

/// Freed when dropped, on any thread.
pub struct DeviceBuffer(Memory);

impl DeviceBuffer {
    /// Its contents are undefined.
    pub fn allocate(ordinal: u32, len: usize) -> Result<DeviceBuffer> {
        Ok(DeviceBuffer(by_ordinal(ordinal)?.allocate(len)?))
    }

    /// A device pointer, which the host must not follow.
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::without_provenance_mut(self.0.address() as usize)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuffer({} bytes at {:p})", self.len(), self.as_ptr())
    }
}

/// Copies between any two memories, after the work that is queued on their GPUs, and waits.
///
/// # Safety
/// Each side is `len` bytes of host or device memory that nothing else uses meanwhile.
pub unsafe fn copy(to: *mut u8, from: *const u8, len: usize) -> Result<()> {
    let (target, source) = (locate(to, len)?, locate(from, len)?);
    let Some(device) = target.or(source).map(|range| range.device) else {
        if len > 0 {
            // SAFETY: the caller's promise.
            unsafe { ptr::copy(from, to, len) };
        }
        return Ok(());
    };
    target.iter().chain(&source).try_for_each(|range| range.device.synchronize())?;
    let stream = device.stream()?;
    // SAFETY: the caller's promise, and the wait below.
    unsafe {
        match (target, source) {
            (Some(to), Some(from)) => stream.copy(to.address, from.address, len)?,
            (Some(to), None) => stream.upload(to.address, from, len)?,
            (None, _) => stream.download(to, from.addr() as u64, len)?,
        }
    }
    Ok(stream.wait()?)
}
