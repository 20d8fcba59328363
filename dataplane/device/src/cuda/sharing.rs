//! Allocations that travel between processes as descriptors.

use std::{
    ffi::c_void,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    ptr,
};

use cudarc::driver::sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationHandleType, CUmemAllocationProp, CUmemAllocationProp_st__bindgen_ty_1,
    CUmemAllocationType, CUmemGenericAllocationHandle, CUmemLocation, CUmemLocationType,
};

use super::{gpu::Gpu, stream::CudaStream};
use crate::{Access, Error, Memory, Result, Stream, device::OnDrop};

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

pub fn granularity(gpu: &Gpu) -> Result<usize> {
    if !gpu.info.shares_memory {
        return Err(Error::Unsupported("this GPU cannot share memory between processes"));
    }
    let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let mut bytes = 0;
    // SAFETY: the pointers are to locals.
    gpu.context.enter(|| unsafe {
        call!(cuMemGetAllocationGranularity(&mut bytes, &properties(gpu), least))
    })?;
    Ok(bytes.max(1))
}

pub fn create(gpu: &Gpu, len: usize) -> Result<(Memory, OwnedFd)> {
    let (size, mut handle) = (rounded(gpu, len)?, 0);
    // SAFETY: the pointers are to locals.
    gpu.allocating(size, || unsafe { call!(cuMemCreate(&mut handle, size, &properties(gpu), 0)) })?;
    let memory = map(gpu, handle, len, size, Access::ReadWrite)?;

    // An importer sees the padding too, which may hold what an earlier allocation left.
    let stream = CudaStream::new(gpu.context)?;
    // SAFETY: the range is this allocation's, and the stream is dropped before it.
    unsafe { stream.zero(memory.address + len as u64, size - len)? };
    stream.wait()?;

    let mut descriptor: i32 = -1;
    // SAFETY: for this kind of handle the driver stores an int: a new descriptor, which is ours.
    let descriptor = gpu.context.enter(|| unsafe {
        call!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), handle, DESCRIPTOR, 0))?;
        Ok(OwnedFd::from_raw_fd(descriptor))
    })?;
    Ok((memory, descriptor))
}

pub fn import(gpu: &Gpu, allocation: BorrowedFd<'_>, len: usize, access: Access) -> Result<Memory> {
    let (size, mut handle) = (rounded(gpu, len)?, 0);
    let descriptor = allocation.as_raw_fd() as usize as *mut c_void;
    // SAFETY: the descriptor is passed in place of a pointer, and stays the caller's.
    gpu.context.enter(|| unsafe {
        call!(cuMemImportFromShareableHandle(&mut handle, descriptor, DESCRIPTOR))
    })?;
    map(gpu, handle, len, size, access)
}

/// Takes over the handle. Each step is undone in reverse, also when a later one fails.
fn map(
    gpu: &Gpu,
    handle: CUmemGenericAllocationHandle,
    len: usize,
    size: usize,
    access: Access,
) -> Result<Memory> {
    let (context, mut address) = (gpu.context, 0);
    let flags = match access {
        Access::Read => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ,
        Access::ReadWrite => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    let access = CUmemAccessDesc { location: location(gpu), flags };
    // SAFETY: the pointers are to locals, and each resource is released once, by its guard.
    let guards = unsafe {
        let held = context.on_drop(move || call!(cuMemRelease(handle)));
        gpu.allocating(size, || call!(cuMemAddressReserve(&mut address, size, 0, 0, 0)))?;
        let reserved = context.on_drop(move || call!(cuMemAddressFree(address, size)));
        gpu.allocating(size, || call!(cuMemMap(address, size, 0, handle, 0)))?;
        // Unlike cuMemFree, unmapping does not wait for the work that still uses the memory.
        let mapped = context
            .on_drop(move || call!(cuCtxSynchronize()).and(call!(cuMemUnmap(address, size))));
        gpu.allocating(size, || call!(cuMemSetAccess(address, size, &access, 1)))?;
        (mapped, reserved, held)
    };
    let device = crate::by_ordinal(gpu.info.ordinal)?;
    Ok(Memory { device, address, len, _release: OnDrop::new(move || drop(guards)) })
}

fn rounded(gpu: &Gpu, len: usize) -> Result<usize> {
    let size = len.max(1).checked_next_multiple_of(granularity(gpu)?);
    size.ok_or(Error::OutOfMemory { ordinal: gpu.info.ordinal, wanted: len })
}

fn location(gpu: &Gpu) -> CUmemLocation {
    let type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    CUmemLocation { type_, id: gpu.info.ordinal as i32 }
}

fn properties(gpu: &Gpu) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: DESCRIPTOR,
        location: location(gpu),
        win32HandleMetaData: ptr::null_mut(),
        allocFlags: CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: gpu.shares_with_nic.into(),
            usage: 0,
            reserved: [0; 4],
        },
    }
}
