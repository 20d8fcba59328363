//! Device memory: addresses that the host cannot touch, and memfds that hold the bytes.

use std::{
    ffi::c_void,
    fs::File,
    io::{Seek, SeekFrom},
    os::{
        fd::{AsRawFd, IntoRawFd},
        unix::fs::FileExt,
    },
    ptr,
    sync::{Arc, Weak},
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    mm::{self, MapFlags, ProtFlags},
    param::page_size,
};

use crate::{code::*, devices::exports_dma_buf, driver::*};

pub struct Allocation {
    pub file: File,
    pub size: u64,
    pub gpu_number: u8,
    pub exportable: bool,
}

/// Addresses that nothing else will get, and that fault. A guard page follows them.
pub struct Reservation {
    pub address: u64,
    pub size: u64,
    mapped: (usize, usize),
}

pub struct Mapping {
    pub allocation: Arc<Allocation>,
    pub ordinal: usize,
    pub buffer_id: u64,
    /// `CUmemAccess_flags`: 1 to read, and 2 to write.
    pub access: u32,
    /// It came from cuMemAlloc, not cuMemMap.
    pub plain: bool,
}

impl Reservation {
    pub fn new(size: u64, alignment: u64) -> Result<Self> {
        let len = size.saturating_add(alignment + page_size() as u64) as usize;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), flags) };
        let start = start.map_err(|_| OUT_OF_MEMORY)? as usize;
        Ok(Self { address: (start as u64).next_multiple_of(alignment), size, mapped: (start, len) })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the range came from mmap, and holds nothing.
        assert!(unsafe { mm::munmap(self.mapped.0 as *mut c_void, self.mapped.1) }.is_ok());
    }
}

impl Gpu {
    fn free_bytes(&mut self) -> u64 {
        self.allocations.retain(|allocation| allocation.strong_count() > 0);
        let held = self.allocations.iter().filter_map(Weak::upgrade);
        capacity() - held.map(|allocation| allocation.size).sum::<u64>()
    }

    pub fn allocate(&mut self, size: u64, exportable: bool) -> Result<Arc<Allocation>> {
        require(size <= self.free_bytes(), OUT_OF_MEMORY)?;
        let name = format!("cuda-stand-in-{}", self.number);
        let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC).map_err(|_| OUT_OF_MEMORY)?);
        fill(&file, 0, size, 0xa5)?;
        let allocation = Arc::new(Allocation { file, size, gpu_number: self.number, exportable });
        self.allocations.push(Arc::downgrade(&allocation));
        Ok(allocation)
    }
}

impl Driver {
    /// The one mapping that holds the whole range, and the range's offset in it.
    pub fn resolve(&self, address: u64, len: u64) -> Result<(&Mapping, u64)> {
        let (start, mapping) = self.mappings.range(..=address).next_back().ok_or(INVALID_VALUE)?;
        let offset = address - start;
        require(offset.saturating_add(len) <= mapping.allocation.size, INVALID_VALUE)?;
        Ok((mapping, offset))
    }
}

pub fn fill(file: &File, offset: u64, len: u64, byte: u8) -> Result {
    let bytes = vec![byte; len.min(1 << 20) as usize];
    (0..len).step_by(1 << 20).try_for_each(|done| {
        let part = &bytes[..bytes.len().min((len - done) as usize)];
        file.write_all_at(part, offset + done).map_err(|_| OPERATING_SYSTEM)
    })
}

fn capacity() -> u64 {
    setting("MEMORY", 1 << 30)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Code {
    in_context(|driver, ordinal| {
        give(free, driver.gpus[ordinal].free_bytes()).and(give(total, capacity()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(out: Out<u64>, size: u64) -> Code {
    in_context(|driver, ordinal| {
        require(size > 0, INVALID_VALUE)?;
        let page = page_size() as u64;
        let size = size.checked_next_multiple_of(page).ok_or(OUT_OF_MEMORY)?;
        let allocation = driver.gpus[ordinal].allocate(size, false)?;
        let (reservation, buffer_id) = (Reservation::new(size, page)?, driver.next_id());
        let address = reservation.address;
        driver.reservations.insert(address, reservation);
        let mapping = Mapping { allocation, ordinal, buffer_id, access: 3, plain: true };
        driver.mappings.insert(address, mapping);
        give(out, address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Code {
    in_context(|driver, ordinal| {
        require(driver.mappings.get(&address).is_some_and(|found| found.plain), INVALID_VALUE)?;
        driver.synchronize(ordinal)?;
        driver.mappings.remove(&address);
        driver.reservations.remove(&address);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostRegister_v2(start: u64, len: u64, flags: u32) -> Code {
    in_context(|driver, _| {
        require(start != 0 && len > 0 && flags < 16, INVALID_VALUE)?;
        let before = driver.pinned.range(..start + len).next_back();
        require(before.is_none_or(|(_, end)| *end <= start), ALREADY_REGISTERED)?;
        driver.pinned.insert(start, start + len);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(start: u64) -> Code {
    in_context(|driver, _| driver.pinned.remove(&start).map(drop).ok_or(NOT_REGISTERED))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttributes(
    count: u32,
    attributes: *const u32,
    answers: *const *mut c_void,
    address: u64,
) -> Code {
    started(|driver| {
        let found = driver.resolve(address, 1).ok().map(|(mapping, _)| mapping);
        // SAFETY: the caller gives `count` attributes, and room for the answer to each.
        (0..count as usize).try_for_each(|index| unsafe {
            let answer = *answers.add(index);
            match *attributes.add(index) {
                2 => *answer.cast() = found.map_or(0_u32, |_| 2), // MEMORY_TYPE
                7 => *answer.cast() = found.map_or(0, |found| found.buffer_id),
                9 => *answer.cast() = found.map_or(-2, |found| found.ordinal as i32),
                _ => return Err(INVALID_VALUE),
            }
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerSetAttribute(value: Option<&u32>, attribute: u32, address: u64) -> Code {
    const SYNC_MEMOPS: u32 = 6;
    in_context(|driver, _| {
        require(value.is_some() && attribute == SYNC_MEMOPS, INVALID_VALUE)?;
        require(driver.resolve(address, 1)?.0.plain, NOT_SUPPORTED)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetHandleForAddressRange(
    out: Out<i32>,
    address: u64,
    len: u64,
    kind: u32,
    flags: u64,
) -> Code {
    in_context(|driver, _| {
        require(exports_dma_buf(), NOT_SUPPORTED)?;
        let aligned = (address | len).is_multiple_of(page_size() as u64);
        require(aligned && len > 0 && kind == 1 && flags == 0, INVALID_VALUE)?;
        let (mapping, offset) = driver.resolve(address, len)?;
        // Opened again, so that it has a position of its own.
        let path = format!("/proc/self/fd/{}", mapping.allocation.file.as_raw_fd());
        let file = File::options().read(true).write(true).open(path);
        let mut file = file.map_err(|_| OPERATING_SYSTEM)?;
        file.seek(SeekFrom::Start(offset)).map_err(|_| OPERATING_SYSTEM)?;
        give(out, file.into_raw_fd())
    })
}
