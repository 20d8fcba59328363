//! What the rest of tierline asks of an accelerator.

use std::os::fd::{BorrowedFd, OwnedFd};

use crate::{Result, Uuid};

/// One accelerator. Addresses are those of this process.
pub trait Device: Send + Sync {
    /// Costs no device memory, unlike the first of the other calls.
    fn info(&self) -> &DeviceInfo;

    fn memory_use(&self) -> Result<MemoryUse>;

    /// `len` bytes of no particular content. An empty allocation has an address too.
    fn allocate(&self, len: usize) -> Result<Memory>;

    /// What the size of a shareable allocation is rounded up to.
    fn granularity(&self) -> Result<usize>;

    /// Memory, and a descriptor that gives another process all of it. Its bytes past `len` are
    /// zeros. It lives until every mapping and descriptor has gone.
    fn allocate_shareable(&self, len: usize) -> Result<(Memory, OwnedFd)>;

    /// Maps what [`Device::allocate_shareable`] made on this device for that `len`.
    fn import(&self, allocation: BorrowedFd<'_>, len: usize, access: Access) -> Result<Memory>;

    /// Locks host memory, so that every device copies it by DMA, asynchronously.
    ///
    /// # Safety
    /// The range stays mapped and writable until the result is dropped.
    unsafe fn pin(&self, start: *mut u8, len: usize) -> Result<Pinned>;

    fn stream(&self) -> Result<Box<dyn Stream>>;

    /// Waits for all that this process has queued on the device, on any stream.
    fn synchronize(&self) -> Result<()>;

    /// A dma-buf of the host pages that the range touches.
    fn export_dma_buf(&self, address: u64, len: usize) -> Result<DmaBuf>;

    /// Call before a NIC reads or writes the buffer at `address`: it ends the work queued on it.
    fn before_rdma(&self, address: u64) -> Result<()>;

    /// Call once a NIC's writes are complete: work queued afterwards then sees them.
    fn after_rdma_write(&self) -> Result<()>;
}

#[derive(Clone, Debug)]
pub struct DeviceInfo {
    pub ordinal: u32,
    pub uuid: Uuid,
    pub name: String,
    /// As under /sys/bus/pci/devices.
    pub pci_address: String,
    pub exports_dma_buf: bool,
    pub shares_memory: bool,
}

/// The importer's own choice, so it guards against accidents only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    ReadWrite,
}

#[derive(Clone, Copy, Debug)]
pub struct MemoryUse {
    pub free: usize,
    pub total: usize,
}

/// Copies that run in order, in the background. Dropping a stream waits for them.
///
/// # Safety
/// For each copy, both ranges must be valid, and stay so, untouched, until `wait` has returned.
#[expect(clippy::missing_safety_doc, reason = "the trait states it once")]
pub trait Stream: Send + Sync {
    unsafe fn upload(&self, to: u64, from: *const u8, len: usize) -> Result<()>;
    unsafe fn download(&self, to: *mut u8, from: u64, len: usize) -> Result<()>;
    unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<()>;
    fn wait(&self) -> Result<()>;
}

/// Device memory, given back when this is dropped, on any thread.
pub struct Memory {
    pub(crate) device: &'static dyn Device,
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) _release: OnDrop,
}

impl Memory {
    pub fn device(&self) -> &'static dyn Device {
        self.device
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Copies bytes in, and waits.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (to, stream) = (self.address_of(offset, bytes.len())?, self.device.stream()?);
        // SAFETY: the range was checked, and the stream ends before either borrow does.
        unsafe { stream.upload(to, bytes.as_ptr(), bytes.len())? };
        stream.wait()
    }

    /// Copies bytes out, and waits.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (from, stream) = (self.address_of(offset, bytes.len())?, self.device.stream()?);
        // SAFETY: the range was checked, and the stream ends before either borrow does.
        unsafe { stream.download(bytes.as_mut_ptr(), from, bytes.len())? };
        stream.wait()
    }

    /// The address of a range, if all of it lies in this memory.
    pub fn address_of(&self, offset: usize, len: usize) -> Result<u64> {
        let address = self.address.wrapping_add(offset as u64);
        match offset.checked_add(len) {
            Some(end) if end <= self.len => Ok(address),
            _ => Err(crate::Error::BadPointer { address, len }),
        }
    }
}

/// Keeps host memory locked. Drop it before the memory is unmapped.
pub struct Pinned {
    pub(crate) _release: OnDrop,
}

/// Device memory as a NIC can register it.
#[derive(Debug)]
pub struct DmaBuf {
    pub descriptor: OwnedFd,
    /// The device address of its first byte: a multiple of the host's page size, like `len`.
    pub address: u64,
    pub len: usize,
}

/// Undoes something when dropped.
pub(crate) struct OnDrop(Option<Box<dyn FnOnce() + Send + Sync>>);

impl OnDrop {
    pub fn new(undo: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self(Some(Box::new(undo)))
    }
}

impl Drop for OnDrop {
    fn drop(&mut self) {
        if let Some(undo) = self.0.take() {
            undo();
        }
    }
}
