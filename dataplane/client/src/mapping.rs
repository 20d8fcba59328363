//! A whole file in the caller's address space.

use std::io;
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};

use rustix::mm::{MapFlags, ProtFlags};

use crate::{Route, Transfer};

/// Private, writable and page-aligned: a write to it changes neither the file nor another view.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    mapped: usize,
    route: Route,
    slower_because: Option<String>,
}

// SAFETY: it owns its pages, which belong to no thread.
unsafe impl Send for Mapping {}
// SAFETY: a shared reference gives only a slice to read, or a raw pointer.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn of_file(file: impl AsFd, len: usize, route: Route) -> io::Result<Mapping> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { rustix::mm::mmap(ptr::null_mut(), len.max(1), access, flags, file, 0) }?;
        Mapping::at(start.cast(), len, route)
    }

    pub(crate) fn anonymous(len: usize) -> io::Result<Mapping> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe {
            rustix::mm::mmap_anonymous(ptr::null_mut(), len.max(1), access, MapFlags::PRIVATE)
        }?;
        // SAFETY: the advice changes no contents. A kernel without huge pages refuses it, harmlessly.
        let _ = unsafe { rustix::mm::madvise(start, len, rustix::mm::Advice::LinuxHugepage) };
        Mapping::at(start.cast(), len, Route::Ordinary)
    }

    fn at(start: *mut u8, len: usize, route: Route) -> io::Result<Mapping> {
        let start = NonNull::new(start).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Mapping { start, len, mapped: len.max(1), route, slower_because: None })
    }

    /// The file may have shrunk since its size was taken.
    pub(crate) fn filled_by(mut self, transfer: &Transfer) -> Mapping {
        (self.len, self.route) = (transfer.bytes.min(self.len), transfer.route);
        self
    }

    pub(crate) fn because(mut self, reason: String) -> Mapping {
        self.slower_because = Some(reason);
        self
    }

    /// Why a file on a volume was not lent.
    pub fn slower_because(&self) -> Option<&str> {
        self.slower_because.as_deref()
    }

    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub fn as_slice(&self) -> &[u8] {
        // SAFETY: `len` bytes stay mapped until the drop.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// [`Route::Lent`] if nothing was copied.
    pub fn route(&self) -> Route {
        self.route
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and no borrow of it is left.
        let unmapped = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.mapped) };
        debug_assert!(unmapped.is_ok());
    }
}
