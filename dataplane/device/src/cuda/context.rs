//! A GPU's primary context: the one that PyTorch, JAX and TensorFlow use too.

use std::{ptr, sync::OnceLock};

use cudarc::driver::sys::{CUcontext, CUdevice};

use super::driver;
use crate::{Error, Result, device::OnDrop};

/// Retained on first use, since it takes device memory, and then kept until the process ends.
pub struct Context {
    device: CUdevice,
    retained: OnceLock<usize>,
}

impl Context {
    pub fn of(device: CUdevice) -> Self {
        Self { device, retained: OnceLock::new() }
    }

    /// Runs `work` with this context current.
    pub fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        driver::refuse_forked()?;
        let context = self.retain()?;
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxPushCurrent_v2(context))? };
        let outcome = work();
        let mut popped = ptr::null_mut();
        // SAFETY: this pops what was pushed above.
        let restored = unsafe { call!(cuCtxPopCurrent_v2(&mut popped)) };
        outcome.and_then(|value| restored.map(|()| value))
    }

    /// Runs `undo` in this context when the result is dropped.
    pub fn on_drop(
        &'static self,
        undo: impl FnOnce() -> Result<()> + Send + Sync + 'static,
    ) -> OnDrop {
        OnDrop::new(|| match self.enter(undo) {
            // What a child inherited still belongs to its parent.
            Ok(()) | Err(Error::Forked) => {}
            Err(error) => tracing::warn!(%error, "cannot release a GPU resource; leaking it"),
        })
    }

    fn retain(&self) -> Result<CUcontext> {
        if let Some(context) = self.retained.get() {
            return Ok(*context as CUcontext);
        }
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is to a local. Threads that race here get the same context.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, self.device))? };
        Ok(*self.retained.get_or_init(|| context as usize) as CUcontext)
    }
}
