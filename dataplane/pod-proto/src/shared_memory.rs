//! Memory that a client pays for and the agent fills.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::limits::MAX_SHARED_BYTES;

/// A mapped memfd whose pages cannot be taken away, so that touching it never raises SIGBUS.
#[derive(Debug)]
pub struct SharedMemory {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it owns its mapping, which belongs to no thread.
unsafe impl Send for SharedMemory {}
// SAFETY: it gives out no reference, since another process can write to it at any time.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// The client's side. The descriptor goes to the agent.
    pub fn create(len: usize) -> io::Result<(Self, OwnedFd)> {
        let file =
            fs::memfd_create("tierline-shared", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::io::retry_on_intr(|| fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64))?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        Ok((Self::map(&file, len, MapFlags::POPULATE)?, file))
    }

    /// The agent's side, which trusts nothing about `file`.
    pub fn adopt(file: &OwnedFd) -> io::Result<Self> {
        let refuse = |reason| {
            Err(io::Error::new(ErrorKind::InvalidInput, format!("shared memory must {reason}")))
        };
        // Asked first because it calls no file system, which might never answer.
        let seals = fs::fcntl_get_seals(file).unwrap_or(SealFlags::empty());
        // Huge pages can run out at a fault.
        if !seals.contains(SealFlags::SHRINK | SealFlags::GROW)
            || fs::fstatfs(file)?.f_type != libc::TMPFS_MAGIC
        {
            return refuse(
                "be a memfd of ordinary pages, sealed against shrinking and growing".into(),
            );
        }
        let len = fs::fstat(file)?.st_size as usize;
        if !(1..=MAX_SHARED_BYTES).contains(&len) {
            return refuse(format!("have from 1 to {MAX_SHARED_BYTES} bytes"));
        }
        let memory = Self::map(file, len, MapFlags::empty())?;
        // The agent would be charged for the pages that fill a hole. This seal stops new holes.
        fs::fcntl_add_seals(file, SealFlags::FUTURE_WRITE)?;
        if (fs::fstat(file)?.st_blocks as usize).saturating_mul(512) < len {
            return refuse(String::from("be allocated by the client"));
        }
        Ok(memory)
    }

    fn map(file: &OwnedFd, len: usize, flags: MapFlags) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED | flags, file, 0) }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(ErrorKind::OutOfMemory)?, len })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[expect(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// # Panics
    /// If the bytes do not fit.
    pub fn write(&self, at: usize, bytes: &[u8]) {
        assert!(at <= self.len && bytes.len() <= self.len - at);
        // SAFETY: the range is mapped and is not `bytes`. A client that races with this spoils
        // only bytes that it alone reads.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.as_ptr().add(at), bytes.len()) }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped.
        let unmapped = unsafe { mm::munmap(self.as_ptr().cast(), self.len) };
        debug_assert!(unmapped.is_ok());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 1 << 16;

    #[test]
    fn a_client_cannot_take_pages_from_under_the_agent() {
        let (ours, file) = SharedMemory::create(LEN).unwrap();
        let agents = SharedMemory::adopt(&file).unwrap();
        assert!(fs::ftruncate(&file, 0).is_err());
        assert!(
            fs::fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 4096)
                .is_err()
        );
        agents.write(LEN - 1, &[7]);
        // SAFETY: the byte is mapped, and nothing writes to it now.
        assert_eq!(unsafe { ours.as_ptr().add(LEN - 1).read() }, 7);
    }

    #[test]
    fn memory_that_can_shrink_or_has_holes_is_refused() {
        let file = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&file, LEN as u64).unwrap();
        assert!(SharedMemory::adopt(&file).unwrap_err().to_string().contains("sealed"));
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW).unwrap();
        assert!(SharedMemory::adopt(&file).unwrap_err().to_string().contains("allocated"));
    }
}
