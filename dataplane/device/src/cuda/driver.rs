//! Loading and starting the driver, once.

use std::{
    ffi::{CStr, c_void},
    process, ptr,
    sync::{
        OnceLock,
        atomic::{AtomicU32, Ordering},
    },
};

use cudarc::driver::sys::{self, CUmemorytype, CUpointer_attribute, CUresult};

use super::gpu::Gpu;
use crate::{Device, Error, Result};

const OLDEST_VERSION: i32 = 12_000;

/// Every entry point that this crate calls. cudarc panics on one that is missing.
const SYMBOLS: &str = "cuInit cuDriverGetVersion cuGetErrorName cuDeviceGetCount cuDeviceGet \
    cuDeviceGetName cuDeviceGetUuid_v2 cuDeviceGetAttribute cuDevicePrimaryCtxRetain \
    cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuCtxSynchronize cuMemGetInfo_v2 cuMemAlloc_v2 \
    cuMemFree_v2 cuMemHostRegister_v2 cuMemHostUnregister cuStreamCreate cuStreamDestroy_v2 \
    cuStreamSynchronize cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2 \
    cuMemsetD8Async cuPointerGetAttributes cuPointerSetAttribute cuMemGetAllocationGranularity \
    cuMemCreate cuMemRelease cuMemAddressReserve cuMemAddressFree cuMemMap cuMemUnmap \
    cuMemSetAccess cuMemExportToShareableHandle cuMemImportFromShareableHandle \
    cuMemGetHandleForAddressRange cuFlushGPUDirectRDMAWrites";

static DEVICES: OnceLock<Result<Vec<&'static dyn Device>>> = OnceLock::new();
/// The process that first asked for the driver, or 0.
static STARTED_BY: AtomicU32 = AtomicU32::new(0);

/// Every device that this process sees, by ordinal. The first call starts the driver.
pub fn devices() -> Result<&'static [&'static dyn Device]> {
    if let Some(Err(error)) = DEVICES.get() {
        return Err(error.clone());
    }
    // Before the lock in `get_or_init`, which a forked child may have inherited while held.
    if STARTED_BY.load(Ordering::Acquire) == 0 {
        STARTED_BY.store(process::id(), Ordering::Release);
    }
    refuse_forked()?;
    DEVICES.get_or_init(start).as_deref().map_err(Clone::clone)
}

pub fn refuse_forked() -> Result<()> {
    if STARTED_BY.load(Ordering::Acquire) == process::id() { Ok(()) } else { Err(Error::Forked) }
}

fn start() -> Result<Vec<&'static dyn Device>> {
    load()?;
    let mut count = 0;
    // SAFETY: the symbols exist, and the pointer is to a local.
    match unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) } {
        // What a child hears when another library of its parent had started CUDA.
        Err(error) if is(&error, CUresult::CUDA_ERROR_NOT_INITIALIZED) => Err(Error::Forked),
        Err(error) => Err(Error::NoDevice(error.to_string())),
        Ok(()) if count == 0 => Err(Error::NoDevice("it lists none".into())),
        Ok(()) => (0..count).map(|ordinal| Ok(Gpu::open(ordinal)? as &dyn Device)).collect(),
    }
}

fn load() -> Result<()> {
    // SAFETY: this runs the driver's initialisers, as any CUDA program does.
    let library = unsafe { sys::is_culib_present().then(|| sys::culib()) };
    let library = library.ok_or(Error::NoDriver)?;
    for symbol in SYMBOLS.split(' ') {
        // SAFETY: the symbol is looked up, and not used.
        if unsafe { library.get::<*const c_void>(symbol.as_bytes()) }.is_err() {
            return Err(Error::OldDriver(format!("it lacks {symbol}")));
        }
    }
    let mut version = 0;
    // SAFETY: the symbol exists, and the pointer is to a local.
    unsafe { call!(cuDriverGetVersion(&mut version)) }
        .map_err(|error| Error::NoDevice(error.to_string()))?;
    if version < OLDEST_VERSION {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(Error::OldDriver(format!("it is for CUDA {major}.{minor}")));
    }
    Ok(())
}

/// The ordinal and the buffer id of a device address. Loads no driver: without one, none exists.
pub fn owner(address: u64) -> Result<Option<(u32, u64)>> {
    if DEVICES.get().is_none() && ![c"libcuda.so.1", c"libcuda.so"].into_iter().any(is_loaded) {
        return Ok(None);
    }
    match devices() {
        Err(error) if error.is_absent() => return Ok(None),
        started => started?,
    };
    let (mut kind, mut ordinal, mut buffer_id) = (0_u32, 0_u32, 0_u64);
    let mut asked = [
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
    ];
    let mut answers: [*mut c_void; 3] =
        [(&raw mut kind).cast(), (&raw mut ordinal).cast(), (&raw mut buffer_id).cast()];
    // SAFETY: each answer has its attribute's size. An unknown address gives zeros, not an error.
    unsafe { call!(cuPointerGetAttributes(3, asked.as_mut_ptr(), answers.as_mut_ptr(), address))? };
    Ok((kind == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32).then_some((ordinal, buffer_id)))
}

fn is_loaded(library: &CStr) -> bool {
    // SAFETY: RTLD_NOLOAD runs no code. The reference is kept, as the driver is about to be used.
    !unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_null()
}

pub fn check(call: &'static str, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut name = ptr::null();
    // SAFETY: the driver stores a static string, or null for a code that it does not know.
    let name = unsafe {
        sys::cuGetErrorName(result, &mut name);
        if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
    };
    Err(Error::Driver { call, code: result as u32, name: name.to_string_lossy().into() })
}

pub fn is(error: &Error, result: CUresult) -> bool {
    matches!(error, Error::Driver { code, .. } if *code == result as u32)
}
