//! Asynchronous reads.

use std::ffi::c_void;

use crate::arguments::{give, input, invalid, output, take};
use crate::file::File;
use crate::status::{Status, guard};
use crate::transfer::{Transfer, report};

pub struct Pending(tierline_client::PendingRead);

/// Starts a tierline_read. The buffer is in use until tierline_wait; the file may be closed sooner.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_read_async(
    file: *const File,
    offset: u64,
    buffer: *mut c_void,
    size: usize,
    pending: *mut *mut Pending,
) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let (file, pending) = (input(file, "file")?, output(pending, "pending")?);
        pending.write(give(Pending(file.0.read_raw_async(offset, buffer.cast(), size))));
        Ok(())
    })
}

/// Whether tierline_wait would return at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_is_done(pending: *const Pending) -> bool {
    // SAFETY: the header's contract.
    unsafe { pending.as_ref() }.is_none_or(|pending| pending.0.is_done())
}

/// Gives the read's outcome, and releases `pending` whatever that is. `transfer` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_wait(pending: *mut Pending, transfer: *mut Transfer) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let pending = take(pending).ok_or_else(|| invalid("`pending` is a null pointer".into()))?;
        pending.0.wait().map(|done| report(done, transfer))
    })
}
