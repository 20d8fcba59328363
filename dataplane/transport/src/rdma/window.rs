//! Memory that is not this crate's own, registered so that a NIC can reach it.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use parking_lot::Mutex;

use super::verbs::{Device, Registration};

/// What a window looks onto. A `gpu` is a PCI bus id, such as `0000:3B:00.0`.
#[derive(Clone, Copy, Debug)]
pub enum Memory<'a> {
    /// Host memory of this process, such as a buffer that it shares with a client.
    Host,
    /// GPU memory of any process. The span's first byte lies `offset` bytes into `file`.
    DmaBuf { gpu: &'a str, file: BorrowedFd<'a>, offset: u64 },
    /// GPU memory of this process. It needs the nvidia_peermem module.
    PeerMemory { gpu: &'a str },
}

/// Which bytes. An allocator reuses addresses, so they alone name nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// The allocation. Its owner never uses this number for another.
    pub buffer: u64,
    /// In the owner's address space.
    pub start: u64,
    pub len: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// A peer that is given the key can write here.
    Receive,
    /// Only this node's NICs can read it, and nothing can write.
    Send,
}

/// Exactly one span, registered with the devices nearest to it. It holds the memory, so that bytes
/// on their way cannot land in a later allocation.
pub struct Window {
    len: u64,
    registrations: Mutex<Vec<Arc<Registration>>>,
}

impl Window {
    /// No device can reach it yet.
    pub(super) fn new(len: u64) -> Self {
        Self { len, registrations: Mutex::default() }
    }

    /// # Safety
    /// As for [`super::Tenant::open`].
    pub(super) unsafe fn register(
        &self,
        device: &Arc<Device>,
        memory: Memory,
        span: Span,
        access: Access,
    ) -> io::Result<()> {
        let registration = match memory {
            Memory::DmaBuf { file, offset, .. } => {
                Registration::of_dma_buf(device, file, offset, span.len, access)?
            }
            // SAFETY: the caller's promise.
            Memory::Host | Memory::PeerMemory { .. } => unsafe {
                Registration::of_addresses(device, span.start, span.len, access)?
            },
        };
        self.registrations.lock().push(Arc::new(registration));
        Ok(())
    }

    /// The registration with `device`, and the address by which it knows `len` bytes from `at` on.
    pub(super) fn reach(
        &self,
        device: &Arc<Device>,
        at: u64,
        len: usize,
    ) -> Option<(Arc<Registration>, u64)> {
        at.checked_add(len as u64).filter(|end| *end <= self.len)?;
        let registrations = self.registrations.lock();
        let found = registrations.iter().find(|registration| registration.is_with(device))?;
        Some((found.clone(), found.address() + at))
    }

    /// Kills its keys. Only a write from this node that is in flight keeps its own.
    pub(crate) fn revoke(&self) {
        let _deregistered = std::mem::take(&mut *self.registrations.lock());
    }

    pub(super) fn is_open(&self) -> bool {
        !self.registrations.lock().is_empty()
    }
}
