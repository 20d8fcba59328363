//! The routes from the GPU tier: a copy within the GPU, or the tier's own memory.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;
use std::{fmt, ptr};

use tierline_device::{Access, Device, DeviceRange, Memory, by_ordinal};
use tierline_pod_proto::{Channel, GPU_WINDOW_BYTES, GpuRequest, Reply, Request};

use crate::link::{Fault, Link, Served};
use crate::process::Process;
use crate::warm::Turns;
use crate::{Error, ErrorKind, File, Result};

/// The allocation is in the lease before the agent hands that over.
const LEASE_PATIENCE: Duration = Duration::from_secs(10);

/// The outer error is the GPU's. The inner one says why the tier did not serve the read.
pub fn read(
    served: Served<'_>,
    offset: u64,
    target: DeviceRange,
) -> Result<std::result::Result<usize, Fault>> {
    let gpu = target.device.info().uuid.0;
    let outcome = served.call(|link| {
        link.ask(&Request::Gpu(GpuRequest::Find { ticket: served.ticket()?, gpu }))?;
        let (window, mut done) = (attach(link, target.device)?, 0);
        while done < target.len {
            let len = GPU_WINDOW_BYTES.min(target.len - done);
            let request = GpuRequest::Read {
                ticket: served.ticket()?,
                offset: offset + done as u64,
                len: len as u32,
            };
            let bytes = match link.ask(&Request::Gpu(request))? {
                Reply::Read { bytes } if bytes as usize <= len => bytes as usize,
                _ => return Err(Fault::unexpected()),
            };
            let copied = target.device.stream().and_then(|stream| {
                // SAFETY: the link keeps its window, the agent has finished with it, and the
                // target is the caller's buffer.
                unsafe { stream.copy(target.address + done as u64, window, bytes)? };
                stream.wait()
            });
            done += bytes;
            if copied.is_err() || bytes < len {
                return Ok(copied.map(|()| done));
            }
        }
        Ok(Ok(done))
    });
    match outcome {
        Ok(copied) => Ok(Ok(copied?)),
        Err(fault) => Ok(Err(fault)),
    }
}

/// The address of the channel's window on that GPU.
fn attach(link: &mut Link, device: &dyn Device) -> std::result::Result<u64, Fault> {
    let gpu = device.info().uuid;
    link.gpu.window.take_if(|window| window.device().info().uuid != gpu);
    if let Some(window) = &link.gpu.window {
        return Ok(window.address());
    }
    let (window, allocation) = device.allocate_shareable(GPU_WINDOW_BYTES).map_err(|error| {
        Fault::declined(format!("there is no window onto the GPU tier: {error}"))
    })?;
    link.exchange(&Request::Gpu(GpuRequest::Attach { gpu: gpu.0 }), Some(allocation.as_fd()))?;
    Ok(link.gpu.window.insert(window).address())
}

/// The GPU tier's one copy of a file, read-only. It is not evicted while this lives, and stays
/// valid if the file changes or the agent restarts.
pub struct SharedMapping {
    memory: Memory,
    /// Last, so that it ends after the memory is unmapped.
    _lease: Option<Lease>,
}

/// Ends with its maker's mapping, though forked children still have the socket.
struct Lease {
    channel: Channel,
    maker: Process,
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.maker == Process::current() {
            let ended = rustix::net::shutdown(&self.channel, rustix::net::Shutdown::Both);
            debug_assert!(ended.is_ok());
        }
    }
}

impl SharedMapping {
    /// A device pointer, which the host must not follow.
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::without_provenance_mut(self.memory.address() as usize)
    }

    pub fn len(&self) -> usize {
        self.memory.len()
    }

    pub fn is_empty(&self) -> bool {
        self.memory.is_empty()
    }
}

impl fmt::Debug for SharedMapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedMapping({} bytes at {:p})", self.len(), self.as_ptr())
    }
}

impl File {
    /// Brings the file into the GPU tier if it is not there. Off a volume, the copy is private.
    pub fn map_shared(&self, ordinal: u32) -> Result<SharedMapping> {
        let device = by_ordinal(ordinal)?;
        let Some(served) = self.0.served() else { return self.private_copy(device) };
        let (size, lease) = lease(served, device).map_err(|fault| self.tier_error("map", fault))?;
        let broken = |cause| Error::about(ErrorKind::Agent, "map", self.path(), cause);
        let channel =
            Channel::new(lease, LEASE_PATIENCE).map_err(|cause| broken(Fault::Broken(cause)))?;
        let mut lease = Lease { channel, maker: Process::current() };
        let (_, allocation) =
            lease.channel.receive::<Reply>().map_err(|cause| broken(Fault::Broken(cause)))?;
        let allocation = allocation.ok_or_else(|| broken(Fault::unexpected()))?;
        let memory = device.import(allocation.as_fd(), size as usize, Access::Read)?;
        Ok(SharedMapping { memory, _lease: Some(lease) })
    }

    fn private_copy(&self, device: &dyn Device) -> Result<SharedMapping> {
        let mapping =
            SharedMapping { memory: device.allocate(self.len()? as usize)?, _lease: None };
        // SAFETY: the memory is new, and that long.
        if unsafe { self.read_raw(0, mapping.as_ptr(), mapping.len())? }.bytes < mapping.len() {
            let shrank = "it shrank while it was read";
            return Err(Error::about(ErrorKind::Io(libc::EAGAIN), "map", self.path(), shrank));
        }
        Ok(mapping)
    }
}

fn lease(served: Served<'_>, device: &dyn Device) -> std::result::Result<(u64, OwnedFd), Fault> {
    let (gpu, mut turns) = (device.info().uuid.0, Turns::default());
    served.call(|link| {
        loop {
            match link
                .exchange(&Request::Gpu(GpuRequest::Map { ticket: served.ticket()?, gpu }), None)?
            {
                (Reply::Progress { done, .. }, _) => turns.note(done)?,
                (Reply::Mapped { size }, Some(lease)) => return Ok((size, lease)),
                _ => return Err(Fault::unexpected()),
            }
        }
    })
}
