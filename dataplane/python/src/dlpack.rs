//! DLPack capsules of both kinds, made and read. The layouts are those of `dlpack.h`.

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::UnsupportedError;
use crate::memory::{Memory, Owner, not_contiguous};

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;
const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;
/// 1.1 added the 8, 6 and 4-bit floats.
const VERSION: [u32; 2] = [1, 1];

/// Type code, bits and lanes.
type DataType = (u8, u8, u16);

#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Legacy {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Legacy)>,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Versioned)>,
    flags: u64,
    tensor: Tensor,
}

trait Managed {
    /// A consumer renames the capsule when it takes the tensor.
    const NAME: &CStr;
}

impl Managed for Legacy {
    const NAME: &CStr = c"dltensor";
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
}

/// A managed tensor and all that it points to. A pointer to one is a pointer to the other.
#[repr(C)]
struct Export<M> {
    managed: M,
    _axes: Vec<i64>,
    _owner: Owner,
}

/// Consumers call this on any thread, perhaps without the GIL.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the first field of an `Export` that `wrap` leaked, and is deleted once.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

unsafe extern "C" fn delete_if_unused<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule that `wrap` made. Under its first name it owns the tensor.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
            delete::<M>(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast());
        }
    }
}

fn wrap<M: Managed>(py: Python<'_>, export: Export<M>) -> PyResult<Bound<'_, PyCapsule>> {
    let pointer = NonNull::from(Box::leak(Box::new(export))).cast();
    // SAFETY: the pointer is valid until the destructor or the consumer deletes it.
    unsafe {
        PyCapsule::new_with_pointer_and_destructor(
            py,
            pointer,
            M::NAME,
            Some(delete_if_unused::<M>),
        )
    }
}

/// `None` for a negative or absurd shape.
fn size_in_bytes((_, bits, lanes): DataType, shape: &[i64]) -> Option<usize> {
    let element = usize::from(bits) * usize::from(lanes);
    let bits = shape.iter().try_fold(element, |all, &n| all.checked_mul(n.try_into().ok()?))?;
    Some(bits.div_ceil(8))
}

fn row_major_strides(shape: &[i64]) -> Vec<i64> {
    let mut strides = vec![1_i64; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
    }
    strides
}

#[pyfunction]
pub fn to_capsule<'py>(
    py: Python<'py>,
    memory: &Memory,
    dtype: DataType,
    shape: Vec<i64>,
    versioned: bool,
    copied: bool,
) -> PyResult<Bound<'py, PyCapsule>> {
    if size_in_bytes(dtype, &shape) != Some(memory.nbytes()) {
        let nbytes = memory.nbytes();
        return Err(PyValueError::new_err(format!("shape {shape:?} does not fit {nbytes} bytes")));
    }
    let axes = [shape.as_slice(), &row_major_strides(&shape)].concat();
    let tensor = Tensor {
        data: memory.start(),
        device_type: if memory.gpu.is_some() { CUDA } else { CPU },
        device_id: memory.gpu.unwrap_or(0).cast_signed(),
        ndim: shape.len().try_into()?,
        code: dtype.0,
        bits: dtype.1,
        lanes: dtype.2,
        shape: axes.as_ptr(),
        strides: axes[shape.len()..].as_ptr(),
        // TensorFlow ignores it.
        byte_offset: 0,
    };
    let context = ptr::null_mut();
    if versioned {
        let flags = if memory.readonly { READ_ONLY } else { 0 } | if copied { COPIED } else { 0 };
        let managed = Versioned { version: VERSION, context, deleter: Some(delete), flags, tensor };
        wrap(py, Export { managed, _axes: axes, _owner: memory.owner() })
    } else {
        let managed = Legacy { tensor, context, deleter: Some(delete) };
        wrap(py, Export { managed, _axes: axes, _owner: memory.owner() })
    }
}

/// The capsule is kept rather than consumed, so its own destructor ends the loan.
#[pyfunction]
pub fn from_capsule(capsule: Bound<'_, PyCapsule>) -> PyResult<(Memory, DataType, Vec<i64>)> {
    let (tensor, flags) = tensor_in(&capsule)?;
    let gpu = match tensor.device_type {
        CPU | CUDA_HOST => None,
        CUDA | CUDA_MANAGED => Some(tensor.device_id.try_into()?),
        other => {
            return Err(UnsupportedError::new_err(format!(
                "the tensor is on DLPack device type {other}; move it to the CPU or a CUDA GPU"
            )));
        }
    };
    let ndim = usize::try_from(tensor.ndim)?;
    // SAFETY: DLPack gives `shape` and `strides` `ndim` numbers each, unless they are null.
    let read = |axes: *const i64| (0..ndim).map(|i| unsafe { *axes.add(i) }).collect::<Vec<_>>();
    let (dtype, shape) = ((tensor.code, tensor.bits, tensor.lanes), read(tensor.shape));
    let nbytes = size_in_bytes(dtype, &shape)
        .ok_or_else(|| PyValueError::new_err(format!("{shape:?} is not a possible shape")))?;
    if nbytes > 0 && !tensor.strides.is_null() {
        let (strides, dense) = (read(tensor.strides), row_major_strides(&shape));
        if (0..ndim).any(|axis| shape[axis] > 1 && strides[axis] != dense[axis]) {
            return Err(not_contiguous());
        }
    }
    let start = tensor.data.wrapping_add(tensor.byte_offset.try_into()?);
    // SAFETY: the producer keeps the bytes until the capsule is destroyed.
    let memory = unsafe { Memory::new(start, nbytes, Arc::new(capsule.unbind())) };
    Ok((memory.on(gpu).read_only(flags & READ_ONLY != 0), dtype, shape))
}

fn tensor_in<'a>(capsule: &'a Bound<'_, PyCapsule>) -> PyResult<(&'a Tensor, u64)> {
    if capsule.is_valid_checked(Some(Legacy::NAME)) {
        let legacy = capsule.pointer_checked(Some(Legacy::NAME))?.cast::<Legacy>();
        // SAFETY: the name promises this layout, and the capsule owns it.
        return Ok((unsafe { &legacy.as_ref().tensor }, 0));
    }
    let pointer = capsule.pointer_checked(Some(Versioned::NAME))?;
    // SAFETY: the version comes first in every version of the layout.
    let major = unsafe { pointer.cast::<u32>().read() };
    if major != VERSION[0] {
        return Err(UnsupportedError::new_err(format!("the tensor uses DLPack {major}, not 1")));
    }
    // SAFETY: the name and the version promise this layout, and the capsule owns it.
    let versioned = unsafe { pointer.cast::<Versioned>().as_ref() };
    Ok((&versioned.tensor, versioned.flags))
}
