//! Streams, whose copies happen as late as CUDA allows.

use std::{fs::File, mem, os::unix::fs::FileExt, slice};

use crate::{code::*, driver::*, memory::fill};

const READ: u32 = 1;
const WRITE: u32 = 2;

pub struct Stream {
    ordinal: usize,
    queued: Vec<Work>,
}

#[derive(Clone, Copy)]
enum Work {
    Upload { to: u64, from: u64, len: u64 },
    Download { to: u64, from: u64, len: u64 },
    Copy { to: u64, from: u64, len: u64 },
    Fill { to: u64, byte: u8, len: u64 },
}

impl Driver {
    pub fn synchronize(&mut self, ordinal: usize) -> Result {
        let streams = self.streams.values_mut().filter(|stream| stream.ordinal == ordinal);
        let queued: Vec<_> = streams.flat_map(|stream| mem::take(&mut stream.queued)).collect();
        self.run(ordinal, queued)
    }

    fn stream(&mut self, handle: u64, ordinal: usize) -> Result<&mut Stream> {
        let found = self.streams.get_mut(&handle);
        found.filter(|stream| stream.ordinal == ordinal).ok_or(INVALID_HANDLE)
    }

    fn device_bytes(&self, ordinal: usize, at: u64, len: u64, right: u32) -> Result<(&File, u64)> {
        let (mapping, offset) = self.resolve(at, len)?;
        require(mapping.ordinal == ordinal, INVALID_CONTEXT)?;
        require(mapping.access & right != 0, INVALID_VALUE)?;
        Ok((&mapping.allocation.file, offset))
    }

    /// A host range is wholly inside one registration, or outside all.
    fn check_host(&self, at: u64, len: u64) -> Result {
        let nearest = self.pinned.range(..at + len).next_back();
        let clean = |(start, end): (&u64, &u64)| *end <= at || (*start <= at && at + len <= *end);
        require(nearest.is_none_or(clean) && self.resolve(at, 1).is_err(), INVALID_VALUE)
    }

    fn check(&self, ordinal: usize, work: Work) -> Result {
        let device = |at, len, right| self.device_bytes(ordinal, at, len, right).map(drop);
        match work {
            Work::Upload { to, from, len } => {
                device(to, len, WRITE).and(self.check_host(from, len))
            }
            Work::Download { to, from, len } => {
                device(from, len, READ).and(self.check_host(to, len))
            }
            Work::Copy { to, from, len } => device(to, len, WRITE).and(device(from, len, READ)),
            Work::Fill { to, len, .. } => device(to, len, WRITE),
        }
    }

    /// Memory that has gone since the work was queued is an illegal address.
    fn run(&self, ordinal: usize, queued: Vec<Work>) -> Result {
        queued.into_iter().try_for_each(|work| self.perform(ordinal, work).or(Err(ILLEGAL_ADDRESS)))
    }

    fn perform(&self, ordinal: usize, work: Work) -> Result {
        let load = |from, bytes: &mut [u8]| {
            let (file, offset) = self.device_bytes(ordinal, from, bytes.len() as u64, READ)?;
            file.read_exact_at(bytes, offset).or(Err(OPERATING_SYSTEM))
        };
        let store = |to, bytes: &[u8]| {
            let (file, offset) = self.device_bytes(ordinal, to, bytes.len() as u64, WRITE)?;
            file.write_all_at(bytes, offset).or(Err(OPERATING_SYSTEM))
        };
        match work {
            Work::Upload { to, from, len } => {
                // SAFETY: CUDA's caller keeps the host range valid until the copy is done.
                store(to, unsafe { slice::from_raw_parts(from as *const u8, len as usize) })
            }
            Work::Download { to, from, len } => {
                // SAFETY: as above.
                load(from, unsafe { slice::from_raw_parts_mut(to as *mut u8, len as usize) })
            }
            Work::Copy { to, from, len } => {
                let mut bytes = vec![0; len as usize];
                load(from, &mut bytes).and_then(|()| store(to, &bytes))
            }
            Work::Fill { to, byte, len } => {
                let (file, offset) = self.device_bytes(ordinal, to, len, WRITE)?;
                fill(file, offset, len, byte)
            }
        }
    }
}

fn queue(stream: u64, work: Work) -> Code {
    in_context(|driver, ordinal| {
        driver.check(ordinal, work)?;
        driver.stream(stream, ordinal)?.queued.push(work);
        Ok(())
    })
}

fn at_once(work: Work) -> Code {
    in_context(|driver, ordinal| {
        driver.check(ordinal, work).and_then(|()| driver.perform(ordinal, work))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(out: Out<u64>, flags: u32) -> Code {
    in_context(|driver, ordinal| {
        require(flags <= 1, INVALID_VALUE)?;
        let handle = driver.next_id();
        driver.streams.insert(handle, Stream { ordinal, queued: Vec::new() });
        give(out, handle)
    })
}

/// Work that nobody waited for is lost.
#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: u64) -> Code {
    in_context(|driver, _| driver.streams.remove(&stream).map(drop).ok_or(INVALID_HANDLE))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: u64) -> Code {
    in_context(|driver, ordinal| {
        let queued = mem::take(&mut driver.stream(stream, ordinal)?.queued);
        driver.run(ordinal, queued)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Code {
    in_context(Driver::synchronize)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, len: u64, stream: u64) -> Code {
    queue(stream, Work::Upload { to, from, len })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, len: u64, stream: u64) -> Code {
    queue(stream, Work::Download { to, from, len })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: u64, stream: u64) -> Code {
    queue(stream, Work::Copy { to, from, len })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(to: u64, byte: u8, len: u64, stream: u64) -> Code {
    queue(stream, Work::Fill { to, byte, len })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: u64, len: u64) -> Code {
    at_once(Work::Upload { to, from, len })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: u64, from: u64, len: u64) -> Code {
    at_once(Work::Download { to, from, len })
}
