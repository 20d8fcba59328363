//! Reads that other nodes answer by writing into a client's own memory: on its GPU (GPUDirect
//! RDMA), or the stage on the way there.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

use tierline_node::{Access, Memory, Placed, Span, Tenant, Volume};
use tierline_pod_proto::limits::MAX_DIRECT_BYTES;
use tierline_pod_proto::{GpuSpan, Refusal, Reply, SharedMemory, Slot};
use tierline_proto::Ino;

use crate::open_file::{OpenFile, failed};
use crate::session::{Result, invalid};

/// One channel's windows, which close with it.
pub struct Direct {
    volume: Volume,
    /// Its buffers are numbered by their slots.
    shared: Tenant,
    /// Its buffers are numbered by the client.
    gpu: Tenant,
}

impl Direct {
    pub fn new(volume: Volume) -> Self {
        Self { shared: volume.tenant(), gpu: volume.tenant(), volume }
    }

    /// Call before the slot gets other memory.
    pub fn forget(&self, Slot(slot): Slot) {
        self.shared.close(slot.into());
    }

    /// Fills the start of a GPU's stage with what RDMA can bring of `range`. The file is open.
    /// Other slots get nothing: a host read is checked on this node, and cached.
    pub fn fill_stage(
        &self,
        ino: Ino,
        range: Range<u64>,
        Slot(slot): Slot,
        memory: &SharedMemory,
    ) -> Result<Option<Placed>> {
        let volume = &self.volume;
        if Slot(slot) != Slot::STAGING
            || self.shared.rdma_off().is_some()
            || !volume.is_remote(ino, range.clone()).map_err(failed)?
        {
            return Ok(None);
        }
        let (start, len) = (memory.as_ptr().expose_provenance() as u64, memory.len() as u64);
        let span = Span { buffer: slot.into(), start, len };
        // SAFETY: the span is `memory`, which is mapped and gives out no reference.
        let window = unsafe { self.shared.open(Memory::Host, span, Access::Receive) };
        let window = window.inspect_err(|why| tracing::debug!("copying for a client, since {why}"));
        let Ok(window) = window else { return Ok(None) };
        let placed = volume.place(ino, range, &window);
        if let Ok(Placed { failure: Some(why), .. }) = &placed {
            tracing::debug!("copying the rest for a client, since {why}");
        }
        placed.map(Some).map_err(failed)
    }

    /// Spares the client an export that would be of no use.
    pub fn plan(&self, ino: Ino, range: Range<u64>, exports_dma_buf: bool) -> Result<Reply> {
        let _open = OpenFile::to_read(&self.volume, ino)?;
        let remote = self.volume.is_remote(ino, range).map_err(failed)?;
        match self.gpu.rdma_off() {
            Some(why) if remote => Err(self.decline(format!("there is no RDMA: {why}"))),
            None if remote && !exports_dma_buf => Err(self.decline(
                "the GPU's driver exports no dma-buf; install NVIDIA's open kernel modules".into(),
            )),
            _ => Ok(Reply::Remote(remote)),
        }
    }

    pub fn read(
        &self,
        ino: Ino,
        offset: u64,
        into: &GpuSpan,
        dma_buf: Option<OwnedFd>,
    ) -> Result<Reply> {
        let dma_buf = dma_buf.ok_or_else(|| invalid("no descriptor came with the request"))?;
        if !(1..=MAX_DIRECT_BYTES).contains(&(into.len as usize)) {
            return Err(invalid("a direct read is empty or too large"));
        }
        let _open = OpenFile::to_read(&self.volume, ino)?;
        let (gpu, file) = (&into.pci_address, dma_buf.as_fd());
        let memory = Memory::DmaBuf { gpu, file, offset: into.lead.into() };
        let span = Span { buffer: into.buffer, start: into.address, len: into.len.into() };
        // SAFETY: the memory is a dma-buf.
        let window = unsafe { self.gpu.open(memory, span, Access::Receive) };
        let window = window.map_err(|why| self.decline(why))?;
        let placed = self.volume.place(ino, offset..offset.saturating_add(span.len), &window);
        // After a failure, no key that a peer was given outlives the reply.
        if !matches!(placed, Ok(Placed { failure: None, .. })) {
            self.gpu.close(into.buffer);
        }
        let Placed { len, rest, failure } = placed.map_err(failed)?;
        let left: u64 = rest.iter().map(|range| range.end - range.start).sum();
        self.volume.gpu_traffic(|report| {
            report.direct.received_bytes += len - left;
            report.direct_off.clone_from(&failure);
        });
        Ok(Reply::Placed { bytes: len as u32, rest, failure })
    }

    fn decline(&self, why: String) -> Refusal {
        self.volume.gpu_traffic(|report| report.direct_off = Some(why.clone()));
        Refusal::Declined(why)
    }
}
