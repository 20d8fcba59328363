//! Open files, and their bytes.

use std::ffi::{c_char, c_void};

use crate::arguments::{self, give, input, invalid, output, take};
use crate::status::{Status, guard};
use crate::transfer::{Transfer, report};

/// For tierline_open: read a file that exists.
pub const TIERLINE_OPEN_READ: u32 = 0;
/// Read and write a file that exists.
pub const TIERLINE_OPEN_UPDATE: u32 = 1;
/// Read and write a file that is made if it is missing, and emptied if not.
pub const TIERLINE_OPEN_CREATE: u32 = 2;

pub struct File(pub(crate) tierline_client::File);

/// Release the file with tierline_close.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_open(
    path: *const c_char,
    mode: u32,
    file: *mut *mut File,
) -> Status {
    guard(|| {
        // SAFETY: the header's contract.
        let (path, file) = unsafe { (arguments::path(path)?, output(file, "file")?) };
        let opened = match mode {
            TIERLINE_OPEN_READ => tierline_client::File::open(path),
            TIERLINE_OPEN_UPDATE => tierline_client::File::open_for_update(path),
            TIERLINE_OPEN_CREATE => tierline_client::File::create(path),
            _ => Err(invalid(format!("{mode} is no mode; use one of TIERLINE_OPEN_*"))),
        };
        file.write(give(File(opened?)));
        Ok(())
    })
}

/// Commits the file's writes, so that other nodes see them, and releases it even if that fails.
/// `file` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_close(file: *mut File) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe { take(file) }.map_or(Ok(()), |file| file.0.close()))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_size(file: *const File, size: *mut u64) -> Status {
    guard(|| {
        // SAFETY: the header's contract.
        let (file, size) = unsafe { (input(file, "file")?, output(size, "size")?) };
        size.write(file.0.len()?);
        Ok(())
    })
}

/// Fills `buffer`, in host or GPU memory, unless the file ends first. `transfer` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_read(
    file: *const File,
    offset: u64,
    buffer: *mut c_void,
    size: usize,
    transfer: *mut Transfer,
) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        input(file, "file")?
            .0
            .read_raw(offset, buffer.cast(), size)
            .map(|done| report(done, transfer))
    })
}

/// Writes all of `buffer`, in host or GPU memory. `transfer` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_write(
    file: *const File,
    offset: u64,
    buffer: *const c_void,
    size: usize,
    transfer: *mut Transfer,
) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        input(file, "file")?
            .0
            .write_raw(offset, buffer.cast(), size)
            .map(|done| report(done, transfer))
    })
}

/// As fsync.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_sync(file: *const File) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe { input(file, "file") }?.0.sync())
}

/// Starts bringing a range into this node's memory. It may reach past the end of the file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_prefetch(file: *const File, offset: u64, size: u64) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe { input(file, "file") }?.0.prefetch(offset..offset.saturating_add(size)))
}
