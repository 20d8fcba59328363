//! The routes between a file and GPU memory.

mod direct;
mod memory;
mod staged;
mod tier;

use tierline_device::DeviceRange;
use tierline_pod_proto::{GpuRequest, Request};

pub use self::memory::{DeviceBuffer, copy};
pub use self::tier::SharedMapping;
use crate::file::Open;
use crate::link::{Fault, Served};
use crate::{Error, ErrorKind, File, Result, Route, Transfer};

/// What a channel keeps for its next transfer to a GPU.
#[derive(Default)]
pub struct Buffers {
    stage: Option<staged::SharedStage>,
    window: Option<tierline_device::Memory>,
}

impl Open {
    pub fn read_to_device(&self, offset: u64, target: DeviceRange) -> Result<Transfer> {
        // The caller's kernels may still be using the buffer.
        target.device.synchronize()?;
        let Some(served) = self.served() else { return self.read_staged(offset, target) };
        let missed = match tier::read(served, offset, target)? {
            Ok(bytes) => return Ok(Transfer::by(Route::GpuTier, bytes)),
            Err(fault) => fault.into_reason("read", &self.path)?,
        };
        let (transfer, staged) = self.read_direct(served, offset, target)?;
        let (gpu, bytes) = (target.device.info().uuid.0, transfer.bytes as u64);
        let untold = tell(served, || {
            Ok(GpuRequest::Missed { ticket: served.ticket()?, gpu, bytes, staged })
        });
        Ok(transfer.also_because(Some(missed)).also_because(untold))
    }
}

impl File {
    pub(crate) fn write_from_device(&self, offset: u64, source: DeviceRange) -> Result<Transfer> {
        source.device.synchronize()?;
        let transfer = self.write_staged(offset, source)?;
        let request = || Ok(GpuRequest::StagedOut { bytes: source.len as u64 });
        Ok(transfer.also_because(self.0.served().and_then(|served| tell(served, request))))
    }
}

/// The bytes have moved by now, so a failure is only worth a mention.
fn tell(
    served: Served<'_>,
    news: impl Fn() -> std::result::Result<GpuRequest, Fault>,
) -> Option<String> {
    served.call(|link| link.ask(&Request::Gpu(news()?))).err().map(|fault| fault.to_string())
}

impl Transfer {
    fn also_because(self, reason: Option<String>) -> Transfer {
        let slower_because = match (self.slower_because, reason) {
            (Some(known), Some(new)) if !known.contains(&new) => {
                Some(format!("{new}. Also, {known}"))
            }
            (known, new) => known.or(new),
        };
        Transfer { slower_because, ..self }
    }
}

impl From<tierline_device::Error> for Error {
    fn from(error: tierline_device::Error) -> Error {
        use tierline_device::Error::{BadPointer, Forked, OutOfMemory};
        let kind = match error {
            OutOfMemory { .. } => ErrorKind::GpuFull,
            Forked => ErrorKind::Forked,
            BadPointer { .. } => ErrorKind::InvalidArgument,
            _ if error.is_absent() => ErrorKind::NoGpu,
            _ => ErrorKind::Gpu,
        };
        Error::new(kind, error.to_string())
    }
}
