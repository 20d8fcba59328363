//! The route that always works: through host memory that the GPU can reach by DMA.

use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::{iter, slice};

use tierline_device::{Device, DeviceRange, Pinned};
use tierline_pod_proto::{Reply, Request, SharedMemory, Slot};

use crate::file::Open;
use crate::host::{LEAST_SHARED_BYTES, WINDOW_BYTES, in_lanes};
use crate::link::{Fault, Link, Served};
use crate::process::PerProcess;
use crate::{Error, ErrorKind, File, Mapping, Result, Route, Transfer, ordinary};

/// Private stages that a process keeps between calls, since pinning is slow.
const MAX_IDLE_STAGES: usize = 8;

static IDLE_STAGES: PerProcess<Vec<Stage<Mapping>>> = PerProcess::new();

/// A window of host memory. The fields drop in this order.
pub struct Stage<M> {
    /// Without it copies still work, more slowly.
    pinned: tierline_device::Result<Pinned>,
    memory: M,
}

/// The agent maps it too, and under RDMA has other nodes write into it.
pub type SharedStage = Stage<SharedMemory>;

impl<M> Stage<M> {
    fn pin(memory: M, start: fn(&M) -> *mut u8, device: &dyn Device) -> Self {
        // SAFETY: `memory` keeps a window mapped at `start`, and is dropped after the pin.
        Self { pinned: unsafe { device.pin(start(&memory), WINDOW_BYTES) }, memory }
    }

    fn handicap(&self) -> Option<String> {
        self.pinned.as_ref().err().map(|error| format!("host memory cannot be pinned: {error}"))
    }
}

impl Stage<Mapping> {
    fn take(device: &dyn Device) -> Result<Self> {
        let idle = IDLE_STAGES.lock().pop();
        idle.map(Ok).unwrap_or_else(|| {
            let full = |cause| {
                Error::new(
                    ErrorKind::Io(libc::ENOMEM),
                    format!("cannot allocate host memory: {cause}"),
                )
            };
            Ok(Self::pin(
                Mapping::anonymous(WINDOW_BYTES).map_err(full)?,
                Mapping::as_mut_ptr,
                device,
            ))
        })
    }

    fn put_back(self) {
        let mut idle = IDLE_STAGES.lock();
        if idle.len() < MAX_IDLE_STAGES {
            idle.push(self);
        }
    }
}

/// One read. Each lane fetches a window and uploads it, so one's upload overlaps another's fetch.
struct Reading<'a> {
    open: &'a Open,
    device: &'static dyn Device,
    /// Why the agent is not asked any more.
    agent_failed: OnceLock<String>,
    unpinned: OnceLock<String>,
}

impl Open {
    pub fn read_staged(&self, offset: u64, target: DeviceRange) -> Result<Transfer> {
        let reading = Reading {
            open: self,
            device: target.device,
            agent_failed: OnceLock::new(),
            unpinned: OnceLock::new(),
        };
        let starts = (0..target.len).step_by(WINDOW_BYTES);
        let windows =
            starts.map(|at| (target.address + at as u64, WINDOW_BYTES.min(target.len - at)));
        let bytes = in_lanes(offset, target.len, windows, |offset, (to, len)| {
            reading.window(offset, to, len)
        })?;
        let transfer =
            Transfer::by(Route::Staged, bytes).also_because(reading.unpinned.into_inner());
        Ok(transfer.also_because(reading.agent_failed.into_inner()))
    }
}

impl Reading<'_> {
    fn window(&self, offset: u64, to: u64, len: usize) -> Result<usize> {
        let Open { file, path, .. } = self.open;
        let asks_agent = len >= LEAST_SHARED_BYTES
            && !self.open.is_passthrough()
            && self.agent_failed.get().is_none();
        if let Some(served) = self.open.served().filter(|_| asks_agent) {
            match served.call(|link| self.through_agent(served, link, offset, to, len)) {
                Ok(uploaded) => return uploaded,
                Err(fault) => remember(&self.agent_failed, Some(fault.into_reason("read", path)?)),
            }
        }
        let stage = Stage::take(self.device)?;
        // SAFETY: the stage has a window's bytes, and is this thread's alone.
        let buffer = unsafe { slice::from_raw_parts_mut(stage.memory.as_mut_ptr().cast(), len) };
        let bytes = ordinary::read_fully(file, offset, buffer)
            .map_err(|cause| Error::io("read", path, cause))?;
        self.upload(to, stage.memory.as_mut_ptr(), bytes, stage.handicap())?;
        stage.put_back();
        Ok(bytes)
    }

    /// The outer error is the agent's, and the inner one the GPU's.
    fn through_agent(
        &self,
        served: Served<'_>,
        link: &mut Link,
        offset: u64,
        to: u64,
        len: usize,
    ) -> std::result::Result<Result<usize>, Fault> {
        if link.gpu.stage.is_none() {
            let (memory, descriptor) = SharedMemory::create(WINDOW_BYTES)
                .map_err(|cause| Fault::declined(format!("cannot make shared memory: {cause}")))?;
            link.exchange(&Request::Share(Slot::STAGING), Some(descriptor.as_fd()))?;
            link.gpu.stage = Some(Stage::pin(memory, SharedMemory::as_ptr, self.device));
        }
        let request = Request::Read {
            ticket: served.ticket()?,
            offset,
            len: len as u32,
            into: Slot::STAGING,
        };
        match (link.ask(&request)?, &link.gpu.stage) {
            (Reply::Read { bytes }, Some(stage)) if bytes as usize <= len => {
                Ok(self.upload(to, stage.memory.as_ptr(), bytes as usize, stage.handicap()))
            }
            _ => Err(Fault::unexpected()),
        }
    }

    fn upload(
        &self,
        to: u64,
        stage: *const u8,
        len: usize,
        handicap: Option<String>,
    ) -> Result<usize> {
        remember(&self.unpinned, handicap);
        let stream = self.device.stream()?;
        // SAFETY: `to` is this window of the caller's buffer, and the stage outlives the stream.
        unsafe { stream.upload(to, stage, len)? };
        stream.wait()?;
        Ok(len)
    }
}

fn remember(first: &OnceLock<String>, reason: Option<String>) {
    if let Some(reason) = reason {
        first.get_or_init(|| reason);
    }
}

impl File {
    /// In order, with one window on its way from the GPU while the one before it is written.
    pub(super) fn write_staged(&self, offset: u64, source: DeviceRange) -> Result<Transfer> {
        let stages = [Stage::take(source.device)?, Stage::take(source.device)?];
        let stream = source.device.stream()?;
        let mut arrived: Option<(usize, &[u8])> = None;
        let windows = (0..source.len).step_by(WINDOW_BYTES).zip(stages.iter().cycle());
        for next in windows.map(Some).chain(iter::once(None)) {
            let next = next.map(|(at, stage)| {
                (at, stage.memory.as_mut_ptr(), WINDOW_BYTES.min(source.len - at))
            });
            if let Some((at, stage, len)) = next {
                // SAFETY: `arrived` is in the other stage, and both outlive the stream.
                unsafe { stream.download(stage, source.address + at as u64, len)? };
            }
            if let Some((at, bytes)) = arrived {
                self.write_at(offset + at as u64, bytes)?;
            }
            stream.wait()?;
            arrived = next.map(|(at, stage, len)| {
                // SAFETY: the download has ended, and the next into this stage follows its use.
                (at, unsafe { slice::from_raw_parts(stage.cast_const(), len) })
            });
        }
        let handicap = stages[0].handicap();
        stages.into_iter().for_each(Stage::put_back);
        Ok(Transfer::by(Route::Staged, source.len).also_because(handicap))
    }
}
