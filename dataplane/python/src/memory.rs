//! A run of bytes, on the host or on a GPU, and whatever keeps it there.

use std::alloc::{self, Layout};
use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyBufferError, PyMemoryError};
use pyo3::ffi;
use pyo3::prelude::*;
use tierline_client::{DeviceBuffer, Mapping};

use crate::error::{BufferTooSmallError, NotContiguousError, ReadOnlyBufferError, exception};

/// Of what is allocated here. DLPack recommends it, and it satisfies every framework.
pub const ALIGNMENT: usize = 256;

pub type Owner = Arc<dyn Send + Sync>;

#[pyclass(frozen, module = "tierline._native")]
pub struct Memory {
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    nbytes: usize,
    /// The GPU's ordinal; `None` on the host.
    #[pyo3(get)]
    pub gpu: Option<u32>,
    #[pyo3(get)]
    pub readonly: bool,
    owner: Owner,
}

impl Memory {
    /// Writable, and on the host.
    ///
    /// # Safety
    /// The bytes stay valid while `owner` lives.
    pub unsafe fn new(start: *const u8, nbytes: usize, owner: Owner) -> Memory {
        Memory { address: start.expose_provenance(), nbytes, gpu: None, readonly: false, owner }
    }

    pub fn on(self, gpu: Option<u32>) -> Memory {
        Memory { gpu, ..self }
    }

    pub fn read_only(self, readonly: bool) -> Memory {
        Memory { readonly, ..self }
    }

    pub fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    pub fn nbytes(&self) -> usize {
        self.nbytes
    }

    pub fn owner(&self) -> Owner {
        self.owner.clone()
    }

    pub fn writable_start(&self) -> PyResult<*mut u8> {
        match self.readonly {
            true => Err(ReadOnlyBufferError::new_err(
                "the buffer is read-only; pass a writable one, such as a bytearray or a new tensor",
            )),
            false => Ok(self.start()),
        }
    }
}

impl From<Mapping> for Memory {
    fn from(mapping: Mapping) -> Memory {
        // SAFETY: a mapping lasts until it is dropped.
        unsafe { Memory::new(mapping.as_mut_ptr(), mapping.len(), Arc::new(mapping)) }
    }
}

#[pymethods]
impl Memory {
    #[staticmethod]
    fn allocate(py: Python<'_>, nbytes: usize, gpu: Option<u32>) -> PyResult<Memory> {
        if let Some(ordinal) = gpu {
            let buffer = py.detach(|| DeviceBuffer::allocate(ordinal, nbytes.max(1)));
            let buffer = buffer.map_err(exception)?;
            // SAFETY: the buffer has these bytes until it is dropped.
            return Ok(unsafe { Memory::new(buffer.as_ptr(), nbytes, Arc::new(buffer)) }.on(gpu));
        }
        let block = Zeroed::allocate(nbytes.saturating_add(ALIGNMENT)).ok_or_else(|| {
            PyMemoryError::new_err(format!("cannot allocate {nbytes} bytes of host memory"))
        })?;
        let start = block.start.map_addr(|address| address.next_multiple_of(ALIGNMENT));
        // SAFETY: the block has room for the padding too, until it is dropped.
        Ok(unsafe { Memory::new(start, nbytes, Arc::new(block)) })
    }

    /// The bytes of an object that has the buffer protocol.
    #[staticmethod]
    fn borrow(object: &Bound<'_, PyAny>) -> PyResult<Memory> {
        let buffer = PyUntypedBuffer::get(object)?;
        if !buffer.is_c_contiguous() {
            return Err(not_contiguous());
        }
        let (start, readonly) = (buffer.buf_ptr().cast(), buffer.readonly());
        // SAFETY: an exporter neither frees nor moves its bytes until the buffer is released.
        Ok(unsafe { Memory::new(start, buffer.len_bytes(), Arc::new(buffer)) }.read_only(readonly))
    }

    pub fn slice(&self, offset: usize, nbytes: usize) -> PyResult<Memory> {
        let end = offset.saturating_add(nbytes);
        if end > self.nbytes {
            return Err(BufferTooSmallError::new_err(format!(
                "the buffer has {} bytes, but {end} are needed; pass a larger one",
                self.nbytes
            )));
        }
        Ok(Memory { address: self.address + offset, nbytes, owner: self.owner(), ..*self })
    }

    /// Copies all of `source` to the start of this memory.
    fn fill(&self, py: Python<'_>, source: &Memory) -> PyResult<()> {
        let target = self.slice(0, source.nbytes)?;
        target.writable_start()?;
        // SAFETY: both have `nbytes` bytes and are kept alive.
        py.detach(|| unsafe {
            tierline_client::copy(target.start(), source.start(), source.nbytes)
        })
        .map_err(exception)
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let memory = this.get();
        if memory.gpu.is_some() {
            return Err(PyBufferError::new_err("the host cannot view GPU memory; copy it first"));
        }
        let (start, len) = (memory.start().cast(), memory.nbytes.cast_signed());
        // SAFETY: Python passes a valid view, which takes a reference to `this`.
        let status = unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, memory.readonly.into(), flags)
        };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }
}

pub fn not_contiguous() -> PyErr {
    NotContiguousError::new_err(
        "the buffer is not contiguous in row-major order; \
         use tensor.contiguous() or numpy.ascontiguousarray()",
    )
}

/// Host memory whose pages cost nothing until they are touched, and which needs no GIL to free.
struct Zeroed {
    start: *mut u8,
    layout: Layout,
}

// SAFETY: it owns its allocation, and only ever frees it.
unsafe impl Send for Zeroed {}
// SAFETY: as above.
unsafe impl Sync for Zeroed {}

impl Zeroed {
    fn allocate(len: usize) -> Option<Zeroed> {
        // With a larger alignment the allocator would write the zeros itself.
        let layout = Layout::array::<u8>(len.max(1)).ok()?;
        // SAFETY: the layout is not empty.
        let start = unsafe { alloc::alloc_zeroed(layout) };
        (!start.is_null()).then(|| Zeroed { start, layout })
    }
}

impl Drop for Zeroed {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout, and is freed only here.
        unsafe { alloc::dealloc(self.start, self.layout) };
    }
}
