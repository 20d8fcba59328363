//! An open file.

use std::fs::{self, OpenOptions};
use std::mem::MaybeUninit;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::IntoRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::{Error, ErrorKind, Mapping, PendingRead, Result, Route, Transfer, ordinary};

/// Bytes of a file, and the nodes that hold all of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    pub range: Range<u64>,
    pub nodes: Vec<String>,
}

#[derive(Debug)]
pub struct File(Arc<Open>);

#[derive(Debug)]
struct Open {
    file: fs::File,
    path: PathBuf,
}

impl File {
    pub fn open(path: impl AsRef<Path>) -> Result<File> {
        File::open_with(path.as_ref(), OpenOptions::new().read(true))
    }

    /// For reading and writing; made if missing, emptied if not.
    pub fn create(path: impl AsRef<Path>) -> Result<File> {
        File::open_with(
            path.as_ref(),
            OpenOptions::new().read(true).write(true).create(true).truncate(true),
        )
    }

    /// For reading and writing a file that exists.
    pub fn open_for_update(path: impl AsRef<Path>) -> Result<File> {
        File::open_with(path.as_ref(), OpenOptions::new().read(true).write(true))
    }

    fn open_with(path: &Path, options: &OpenOptions) -> Result<File> {
        let file = options.open(path).map_err(|cause| Error::io("open", path, cause))?;
        Ok(File(Arc::new(Open { file, path: path.to_owned() })))
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The size now.
    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> Result<u64> {
        Ok(self.0.file.metadata().map_err(|cause| Error::io("examine", self.path(), cause))?.len())
    }

    pub fn on_volume(&self) -> bool {
        false
    }

    pub fn sync(&self) -> Result<()> {
        self.0.file.sync_all().map_err(|cause| Error::io("sync", self.path(), cause))
    }

    /// Unlike a drop, reports a write that could not be committed.
    pub fn close(self) -> Result<()> {
        // Closing any descriptor commits, and reads in flight may still need the original.
        let fail = |cause| Error::io("close", self.path(), cause);
        let duplicate = self.0.file.try_clone().map_err(fail)?;
        // SAFETY: the descriptor is ours, and is not used again.
        match unsafe { libc::close(duplicate.into_raw_fd()) } {
            0 => Ok(()),
            _ => Err(fail(std::io::Error::last_os_error())),
        }
    }

    /// Fills `buffer`, unless the file ends first.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<Transfer> {
        // SAFETY: the slice is writable and borrowed for the call.
        unsafe { self.read_raw(offset, buffer.as_mut_ptr(), buffer.len()) }
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<Transfer> {
        self.0
            .file
            .write_all_at(bytes, offset)
            .map_err(|cause| Error::io("write", self.path(), cause))?;
        Ok(Transfer::by(Route::Ordinary, bytes.len()))
    }

    /// # Safety
    /// `target` is `len` writable bytes of host or device memory that nothing else uses meanwhile.
    pub unsafe fn read_raw(&self, offset: u64, target: *mut u8, len: usize) -> Result<Transfer> {
        check_request(offset, target, len)?;
        if len == 0 {
            return Ok(Transfer::by(Route::Ordinary, 0));
        }
        // SAFETY: the caller's promise.
        let buffer =
            unsafe { std::slice::from_raw_parts_mut(target.cast::<MaybeUninit<u8>>(), len) };
        let read = ordinary::read_fully(&self.0.file, offset, buffer);
        Ok(Transfer::by(
            Route::Ordinary,
            read.map_err(|cause| Error::io("read", self.path(), cause))?,
        ))
    }

    /// # Safety
    /// `source` is `len` readable bytes of host or device memory that do not change meanwhile.
    pub unsafe fn write_raw(&self, offset: u64, source: *const u8, len: usize) -> Result<Transfer> {
        check_request(offset, source, len)?;
        if len == 0 {
            return Ok(Transfer::by(Route::Ordinary, 0));
        }
        // SAFETY: the caller's promise.
        self.write_at(offset, unsafe { std::slice::from_raw_parts(source, len) })
    }

    /// # Safety
    /// As for [`File::read_raw`], until the result is waited for or dropped.
    pub unsafe fn read_raw_async(&self, offset: u64, target: *mut u8, len: usize) -> PendingRead {
        let (file, address) = (File(self.0.clone()), target.expose_provenance());
        // SAFETY: the caller's promise.
        PendingRead::start(move || unsafe {
            file.read_raw(offset, std::ptr::with_exposed_provenance_mut(address), len)
        })
    }

    pub fn map(&self) -> Result<Mapping> {
        Mapping::of_file(&self.0.file, self.len()? as usize, Route::Ordinary)
            .map_err(|cause| Error::io("map", self.path(), cause))
    }

    /// Starts bringing `range` into this node's memory.
    pub fn prefetch(&self, range: Range<u64>) -> Result<()> {
        let Some(len) = NonZeroU64::new(range.end.min(self.len()?).saturating_sub(range.start))
        else {
            return Ok(());
        };
        rustix::fs::fadvise(&self.0.file, range.start, Some(len), rustix::fs::Advice::WillNeed)
            .map_err(|cause| Error::io("prefetch", self.path(), cause))
    }

    /// Where the committed bytes are, in order. Empty off a volume.
    pub fn locate(&self) -> Result<Vec<Location>> {
        Ok(Vec::new())
    }
}

/// The node that serves `path` to this process. `None` off a volume.
pub fn node_name(path: impl AsRef<Path>) -> Result<Option<String>> {
    File::open(path).map(|_| None)
}

fn check_request(offset: u64, memory: *const u8, len: usize) -> Result<()> {
    if memory.is_null() && len > 0 {
        return Err(Error::new(ErrorKind::InvalidArgument, "the buffer is a null pointer"));
    }
    match offset.checked_add(len as u64).map(i64::try_from) {
        Some(Ok(_)) => Ok(()),
        _ => Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("{len} bytes at offset {offset} lie past the largest possible file"),
        )),
    }
}
