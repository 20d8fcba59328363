//! Virtual memory management: allocations by handle, which can be exported and imported.

use std::{
    ffi::c_void,
    fs::{self, File},
    os::fd::IntoRawFd,
    sync::Arc,
};

use crate::{
    code::*,
    driver::*,
    memory::{Allocation, Mapping, Reservation},
};

const GRANULARITY: u64 = 2 << 20;
const POSIX_DESCRIPTOR: u32 = 1;

#[repr(C)]
struct Location {
    kind: u32,
    ordinal: i32,
}

#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
    windows_only: *mut c_void,
    flags: [u8; 8],
}

#[repr(C)]
struct Access {
    location: Location,
    flags: u32,
}

fn whole_granules(size: u64) -> Result {
    require(size > 0 && size.is_multiple_of(GRANULARITY), INVALID_VALUE)
}

fn pinned_on_device(properties: Option<&Properties>) -> Result<&Properties> {
    let valid =
        |it: &&Properties| it.kind == 1 && it.location.kind == 1 && it.windows_only.is_null();
    properties.filter(valid).ok_or(INVALID_VALUE)
}

impl Driver {
    fn give_handle(&mut self, out: Out<u64>, allocation: Arc<Allocation>) -> Result {
        let handle = self.next_id();
        self.handles.insert(handle, allocation);
        give(out, handle)
    }

    fn whole_mapping(&mut self, address: u64, size: u64) -> Result<&mut Mapping> {
        let found = self.mappings.get_mut(&address);
        found.filter(|it| !it.plain && it.allocation.size == size).ok_or(INVALID_VALUE)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(
    out: Out<u64>,
    properties: Option<&Properties>,
    _option: u32,
) -> Code {
    started(|_| pinned_on_device(properties).and_then(|_| give(out, GRANULARITY)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(
    out: Out<u64>,
    size: u64,
    properties: Option<&Properties>,
    flags: u64,
) -> Code {
    started(|driver| {
        let properties = pinned_on_device(properties)?;
        whole_granules(size).and(require(flags == 0, INVALID_VALUE))?;
        let exportable = properties.handle_types == POSIX_DESCRIPTOR;
        let allocation = driver.gpu(properties.location.ordinal)?.allocate(size, exportable)?;
        driver.give_handle(out, allocation)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: u64) -> Code {
    started(|driver| driver.handles.remove(&handle).map(drop).ok_or(INVALID_VALUE))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(
    out: Out<u64>,
    size: u64,
    alignment: u64,
    _hint: u64,
    flags: u64,
) -> Code {
    started(|driver| {
        whole_granules(size).and(require(flags == 0, INVALID_VALUE))?;
        let reservation = Reservation::new(size, alignment.max(GRANULARITY))?;
        let address = reservation.address;
        driver.reservations.insert(address, reservation);
        give(out, address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(address: u64, size: u64) -> Code {
    started(|driver| {
        let reserved = driver.reservations.get(&address).is_some_and(|it| it.size == size);
        require(reserved && !driver.mappings.contains_key(&address), INVALID_VALUE)?;
        driver.reservations.remove(&address);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(address: u64, size: u64, offset: u64, handle: u64, flags: u64) -> Code {
    started(|driver| {
        let allocation = driver.handles.get(&handle).ok_or(INVALID_VALUE)?.clone();
        let reserved = driver.reservations.get(&address).is_some_and(|it| it.size >= size);
        require(reserved && !driver.mappings.contains_key(&address), INVALID_VALUE)?;
        require(size == allocation.size && offset == 0 && flags == 0, INVALID_VALUE)?;
        let ordinal = driver.gpus.iter().position(|gpu| gpu.number == allocation.gpu_number);
        let (ordinal, buffer_id) = (ordinal.ok_or(INVALID_DEVICE)?, driver.next_id());
        let mapping = Mapping { allocation, ordinal, buffer_id, access: 0, plain: false };
        driver.mappings.insert(address, mapping);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(address: u64, size: u64) -> Code {
    started(|driver| {
        driver.whole_mapping(address, size)?;
        driver.mappings.remove(&address);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemSetAccess(address: u64, size: u64, access: Option<&Access>, count: u64) -> Code {
    started(|driver| {
        let access =
            access.filter(|it| count == 1 && it.location.kind == 1).ok_or(INVALID_VALUE)?;
        let mapping = driver.whole_mapping(address, size)?;
        // These GPUs are not peers.
        require(access.location.ordinal as usize == mapping.ordinal, INVALID_DEVICE)?;
        mapping.access = access.flags;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemExportToShareableHandle(
    out: Out<i32>,
    handle: u64,
    kind: u32,
    flags: u64,
) -> Code {
    started(|driver| {
        let allocation = driver.handles.get(&handle).ok_or(INVALID_VALUE)?;
        require(allocation.exportable && kind == POSIX_DESCRIPTOR && flags == 0, INVALID_VALUE)?;
        give(out, allocation.file.try_clone().map_err(|_| OPERATING_SYSTEM)?.into_raw_fd())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemImportFromShareableHandle(out: Out<u64>, descriptor: usize, kind: u32) -> Code {
    started(|driver| {
        require(kind == POSIX_DESCRIPTOR, INVALID_VALUE)?;
        let path = format!("/proc/self/fd/{descriptor}");
        let gpu_number = gpu_of(&path).ok_or(INVALID_VALUE)?;
        require(driver.gpus.iter().any(|gpu| gpu.number == gpu_number), INVALID_DEVICE)?;
        let file =
            File::options().read(true).write(true).open(path).map_err(|_| OPERATING_SYSTEM)?;
        let size = file.metadata().map_err(|_| OPERATING_SYSTEM)?.len();
        driver.give_handle(out, Arc::new(Allocation { file, size, gpu_number, exportable: true }))
    })
}

fn gpu_of(descriptor_path: &str) -> Option<u8> {
    let name = fs::read_link(descriptor_path).ok()?;
    name.to_str()?.strip_prefix("/memfd:cuda-stand-in-")?.split(' ').next()?.parse().ok()
}
