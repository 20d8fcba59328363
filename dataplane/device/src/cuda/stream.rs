//! Asynchronous copies.

use std::ptr;

use cudarc::driver::sys::{CUstream, CUstream_flags};

use super::context::Context;
use crate::{Result, Stream, device::OnDrop};

pub struct CudaStream {
    context: &'static Context,
    handle: usize,
    _release: OnDrop,
}

impl CudaStream {
    /// It does not wait for the default stream, nor hold it up.
    pub fn new(context: &'static Context) -> Result<Self> {
        let (mut stream, flags) = (ptr::null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the pointer is to a local.
        context.enter(|| unsafe { call!(cuStreamCreate(&mut stream, flags)) })?;
        let handle = stream as usize;
        // SAFETY: this is the stream's one owner.
        let _release = context.on_drop(move || unsafe {
            let stream = handle as CUstream;
            call!(cuStreamSynchronize(stream)).and(call!(cuStreamDestroy_v2(stream)))
        });
        Ok(Self { context, handle, _release })
    }

    /// # Safety
    /// As for a copy.
    pub unsafe fn zero(&self, to: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.queue(len, |stream| unsafe { call!(cuMemsetD8Async(to, 0, len, stream)) })
    }

    fn queue(&self, len: usize, work: impl FnOnce(CUstream) -> Result<()>) -> Result<()> {
        if len == 0 { Ok(()) } else { self.context.enter(|| work(self.handle as CUstream)) }
    }
}

impl Stream for CudaStream {
    unsafe fn upload(&self, to: u64, from: *const u8, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        self.queue(len, |on| unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.cast(), len, on)) })
    }

    unsafe fn download(&self, to: *mut u8, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        self.queue(len, |on| unsafe { call!(cuMemcpyDtoHAsync_v2(to.cast(), from, len, on)) })
    }

    unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        self.queue(len, |on| unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, len, on)) })
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        self.context.enter(|| unsafe { call!(cuStreamSynchronize(self.handle as CUstream)) })
    }
}
