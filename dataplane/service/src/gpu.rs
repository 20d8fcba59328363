//! A channel's requests about GPU memory.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use tierline_device::{Access, Memory, Uuid};
use tierline_gpu_tier::{self as tier, FileCopy};
use tierline_node::Error;
use tierline_pod_proto::{Channel, GPU_WINDOW_BYTES, GpuRequest, Refusal, Reply, Ticket};

use crate::limits::{FILL_TURN, IDLE_LIMIT};
use crate::open_file::OpenFile;
use crate::session::{Result, Session, invalid, refuse};

/// What a channel holds on GPUs.
#[derive(Default)]
pub struct Held {
    window: Option<Memory>,
    /// Kept from eviction between the requests that fill them.
    pub filling: Vec<Arc<FileCopy>>,
}

impl Session {
    pub fn handle_gpu(
        &mut self,
        request: GpuRequest,
        descriptor: Option<OwnedFd>,
    ) -> Result<(Reply, Option<OwnedFd>)> {
        let reply = match request {
            GpuRequest::Find { ticket, gpu } => {
                self.find(ticket, Uuid(gpu)).map(|_| Reply::Done)?
            }
            GpuRequest::Attach { gpu } => self.attach(Uuid(gpu), descriptor)?,
            GpuRequest::Read { ticket, offset, len } => self.read_from_tier(ticket, offset, len)?,
            GpuRequest::Missed { ticket, gpu, bytes, staged } => {
                self.missed(ticket, Uuid(gpu), bytes, staged)?
            }
            GpuRequest::StagedOut { bytes } => {
                self.mount.volume.gpu_traffic(|report| add(&mut report.staged.sent_bytes, bytes));
                Reply::Done
            }
            GpuRequest::Map { ticket, gpu } => return self.map(ticket, Uuid(gpu)),
        };
        Ok((reply, None))
    }

    /// The copy that can serve a read.
    fn find(&self, ticket: Ticket, gpu: Uuid) -> Result<Arc<FileCopy>> {
        let volume = &self.mount.volume;
        let file = OpenFile::to_read(volume, self.readable(ticket)?)?;
        let found = match volume.find_on_gpu(file.attr.ino, gpu) {
            Ok(Some(copy)) => copy.check_readable().map(|()| copy).map_err(|it| it.to_string()),
            Ok(None) => {
                Err("the file is not in the GPU tier; `tierline warm` puts it there".into())
            }
            Err(error) => Err(error.to_string()),
        };
        volume.gpu_traffic(|report| report.tier_missed = found.as_ref().err().cloned());
        found.map_err(Refusal::Declined)
    }

    fn attach(&mut self, gpu: Uuid, allocation: Option<OwnedFd>) -> Result<Reply> {
        self.gpu.window = None;
        let allocation =
            allocation.ok_or_else(|| invalid("no descriptor came with the request"))?;
        let volume = &self.mount.volume;
        let shelves = volume.gpu_tiers().on_gpu(&volume.info().spec, gpu).map_err(declined)?;
        let device = shelves.first().ok_or_else(|| declined(tier::Error::NoTier))?.device();
        let window = device.import(allocation.as_fd(), GPU_WINDOW_BYTES, Access::ReadWrite);
        self.gpu.window = Some(window.map_err(declined)?);
        Ok(Reply::Done)
    }

    fn read_from_tier(&self, ticket: Ticket, offset: u64, len: u32) -> Result<Reply> {
        let window = self.gpu.window.as_ref().ok_or_else(|| invalid("no window is attached"))?;
        let copy = self.find(ticket, window.device().info().uuid)?;
        let bytes = copy.read_to_device(offset, len as usize, window).map_err(declined)?;
        self.mount.volume.gpu_traffic(|report| add(&mut report.tier_bytes, bytes as u64));
        Ok(Reply::Read { bytes: bytes as u32 })
    }

    fn missed(&self, ticket: Ticket, gpu: Uuid, bytes: u64, staged: u64) -> Result<Reply> {
        let volume = &self.mount.volume;
        let file = OpenFile::to_read(volume, self.readable(ticket)?)?;
        let bytes = bytes.min(file.attr.size);
        volume.gpu_traffic(|report| add(&mut report.staged.received_bytes, staged.min(bytes)));
        match volume.note_gpu_miss(file.attr.ino, gpu, bytes) {
            Ok(()) | Err(Error::Gpu(_)) => Ok(Reply::Done),
            Err(error) => Err(failed(error)),
        }
    }

    fn map(&mut self, ticket: Ticket, gpu: Uuid) -> Result<(Reply, Option<OwnedFd>)> {
        self.gpu.filling.clear();
        let volume = &self.mount.volume;
        let (file, spec) = (OpenFile::to_read(volume, self.readable(ticket)?)?, volume.info().spec);
        if !spec.gpu_sharing {
            return Err(refuse(
                libc::EPERM,
                "the volume does not allow sharing GPU memory; if all its users trust each other, \
                 make it with gpuSharing: true, or with `tierline up --gpu-sharing`",
            ));
        }
        let admit = || {
            let shelves = volume.gpu_tiers().on_gpu(&spec, gpu)?;
            let first = shelves.first().ok_or(tier::Error::NoTier)?;
            volume.flush(file.attr.ino)?;
            let copy = volume.find_on_gpu(file.attr.ino, gpu)?;
            let copy = copy.map_or_else(|| volume.admit_to_gpu(file.attr.ino, first), Ok)?;
            volume.fill_gpu_copy(&copy, Instant::now() + FILL_TURN).map(|()| copy)
        };
        let copy = admit().map_err(failed)?;
        let size = copy.file().size;
        if !copy.is_complete() {
            let done = copy.filled();
            self.gpu.filling.push(copy);
            return Ok((Reply::Progress { done, total: size }, None));
        }
        let lease = lease(&copy).map_err(failed)?;
        volume.gpu_traffic(|report| add(&mut report.shared_bytes, size));
        Ok((Reply::Mapped { size }, Some(lease)))
    }
}

/// A socket with the allocation waiting in it. It outlives the channel, which may idle out.
fn lease(copy: &FileCopy) -> tierline_node::Result<OwnedFd> {
    let (ours, theirs) = Channel::socket_pair()?;
    // Or the client could send us its own end, which would then never close.
    rustix::net::shutdown(&ours, rustix::net::Shutdown::Read).map_err(std::io::Error::from)?;
    let sender = Channel::new(ours.try_clone()?, IDLE_LIMIT)?;
    sender.send(&Reply::Done, Some(copy.share(ours)?))?;
    Ok(theirs)
}

pub fn failed(error: Error) -> Refusal {
    let errno = match &error {
        Error::Gpu(cause) if cause.is_absent() => libc::ENODEV,
        Error::Gpu(cause) if cause.is_full() => libc::ENOMEM,
        Error::Gpu(tier::Error::Changed | tier::Error::Crowded) => libc::EAGAIN,
        other => other.errno(),
    };
    Refusal::Failed { errno, reason: error.to_string() }
}

fn declined(reason: impl ToString) -> Refusal {
    Refusal::Declined(reason.to_string())
}

/// The numbers are a client's.
fn add(counter: &mut u64, bytes: u64) {
    *counter = counter.saturating_add(bytes);
}
