//! Many small files in one call.

use std::ffi::{c_char, c_void};

use tierline_client::Result;

use crate::arguments::{self, give, input, invalid, list, output, take};
use crate::status::{Status, guard};

pub struct Batch(tierline_client::Batch);

/// Reads each file whole. The text of a failure names the first path that failed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_read_batch(
    paths: *const *const c_char,
    count: usize,
    batch: *mut *mut Batch,
) -> Status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let batch = output(batch, "batch")?;
        let paths = list(paths, count, "paths")?.iter().map(|path| arguments::path(*path));
        batch.write(give(Batch(tierline_client::read_batch(&paths.collect::<Result<Vec<_>>>()?)?)));
        Ok(())
    })
}

/// The bytes of one file, which last until tierline_batch_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_batch_get(
    batch: *const Batch,
    index: usize,
    data: *mut *const c_void,
    size: *mut usize,
) -> Status {
    guard(|| {
        // SAFETY: the header's contract.
        let (batch, data, size) =
            unsafe { (&input(batch, "batch")?.0, output(data, "data")?, output(size, "size")?) };
        if index >= batch.len() {
            return Err(invalid(format!("there is no file {index} in a batch of {}", batch.len())));
        }
        data.write(batch.get(index).as_ptr().cast());
        size.write(batch.get(index).len());
        Ok(())
    })
}

/// Lets the next batch use its memory. `batch` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierline_batch_free(batch: *mut Batch) {
    guard(|| {
        // SAFETY: the header's contract.
        drop(unsafe { take(batch) });
        Ok(())
    });
}
