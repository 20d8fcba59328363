//! `CUresult`.

use std::ffi::{CStr, c_char};

pub type Code = u32;
pub type Result<T = ()> = std::result::Result<T, Code>;

pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const NOT_INITIALIZED: Code = 3;
pub const NO_DEVICE: Code = 100;
pub const INVALID_DEVICE: Code = 101;
pub const INVALID_CONTEXT: Code = 201;
pub const OPERATING_SYSTEM: Code = 304;
pub const INVALID_HANDLE: Code = 400;
pub const ILLEGAL_ADDRESS: Code = 700;
pub const ALREADY_REGISTERED: Code = 712;
pub const NOT_REGISTERED: Code = 713;
pub const NOT_SUPPORTED: Code = 801;

pub fn require(condition: bool, otherwise: Code) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// An output parameter, which C may leave null or uninitialised.
pub type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;

pub fn give<T>(out: Out<T>, value: T) -> Result {
    out.ok_or(INVALID_VALUE)?.write(value);
    Ok(())
}

pub fn code(result: Result) -> Code {
    result.err().unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(error: Code, out: Out<*const c_char>) -> Code {
    let name: &CStr = match error {
        INVALID_VALUE => c"CUDA_ERROR_INVALID_VALUE",
        OUT_OF_MEMORY => c"CUDA_ERROR_OUT_OF_MEMORY",
        NOT_INITIALIZED => c"CUDA_ERROR_NOT_INITIALIZED",
        NO_DEVICE => c"CUDA_ERROR_NO_DEVICE",
        INVALID_DEVICE => c"CUDA_ERROR_INVALID_DEVICE",
        INVALID_CONTEXT => c"CUDA_ERROR_INVALID_CONTEXT",
        OPERATING_SYSTEM => c"CUDA_ERROR_OPERATING_SYSTEM",
        INVALID_HANDLE => c"CUDA_ERROR_INVALID_HANDLE",
        ILLEGAL_ADDRESS => c"CUDA_ERROR_ILLEGAL_ADDRESS",
        ALREADY_REGISTERED => c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED",
        NOT_REGISTERED => c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED",
        NOT_SUPPORTED => c"CUDA_ERROR_NOT_SUPPORTED",
        _ => return code(give(out, std::ptr::null()).and(Err(INVALID_VALUE))),
    };
    code(give(out, name.as_ptr()))
}
