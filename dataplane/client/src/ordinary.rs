//! I/O through the kernel.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;

use rustix::io::Errno;

/// Fills `buffer`, unless the file ends first. Returns how much was read.
pub(crate) fn read_fully(
    file: &File,
    offset: u64,
    buffer: &mut [MaybeUninit<u8>],
) -> io::Result<usize> {
    let mut done = 0;
    while done < buffer.len() {
        match rustix::io::pread(file, &mut buffer[done..], offset + done as u64) {
            Ok(([], _)) => break,
            Ok((read, _)) => done += read.len(),
            Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(done)
}
