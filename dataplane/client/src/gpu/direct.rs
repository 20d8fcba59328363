//! GPUDirect RDMA: the nodes that hold a file write it straight into the caller's GPU memory.

use std::ops::Range;
use std::os::fd::AsFd;

use tierline_device::DeviceRange;
use tierline_pod_proto::limits::MAX_DIRECT_BYTES;
use tierline_pod_proto::{GpuSpan, Reply, Request};

use crate::file::Open;
use crate::link::{Fault, Served};
use crate::{Result, Route, Transfer};

/// Below this, registering the buffer costs more than the copy that it saves.
const LEAST_DIRECT_BYTES: usize = 1 << 20;

/// What the direct path did of a read.
#[derive(Default)]
struct Progress {
    /// How far into the buffer it came.
    reached: usize,
    /// Parts of the file before that, which it left out.
    rest: Vec<Range<u64>>,
    ended: bool,
    /// Why it gave up.
    failure: Option<String>,
}

impl Open {
    /// Reads by GPUDirect what other nodes hold, and stages the rest. Also says how much that was.
    pub(super) fn read_direct(
        &self,
        served: Served<'_>,
        offset: u64,
        target: DeviceRange,
    ) -> Result<(Transfer, u64)> {
        if target.len < LEAST_DIRECT_BYTES {
            let transfer = self.read_staged(offset, target)?;
            let staged = transfer.bytes as u64;
            return Ok((transfer, staged));
        }
        let mut progress = Progress::default();
        let outcome = place_all(served, offset, target, &mut progress);
        // Also after a failure, so that no write of the NIC's overtakes a later copy.
        target.device.after_rdma_write()?;
        if let Err(fault) = outcome {
            progress.failure = Some(fault.into_reason("read", &self.path)?);
        }
        let Progress { reached, mut rest, ended, failure } = progress;
        let left: u64 = rest.iter().map(|part| part.end - part.start).sum();
        let is_direct = failure.is_none() && left < reached as u64;
        let route = if is_direct { Route::GpuDirect } else { Route::Staged };
        let mut whole = Transfer::by(route, if ended { reached } else { target.len })
            .also_because(failure.map(|why| format!("no GPUDirect: {why}")));
        rest.push(offset + reached as u64..offset + whole.bytes as u64);
        let mut staged = 0;
        for part in rest.into_iter().filter(|part| !part.is_empty()) {
            let (start, len) = ((part.start - offset) as usize, (part.end - part.start) as usize);
            let transfer = self.read_staged(part.start, within(target, start, len))?;
            staged += transfer.bytes as u64;
            whole = whole.also_because(transfer.slower_because);
            if transfer.bytes < len {
                whole.bytes = start + transfer.bytes;
                break;
            }
        }
        Ok((whole, staged))
    }
}

fn within(whole: DeviceRange, start: usize, len: usize) -> DeviceRange {
    DeviceRange { address: whole.address + start as u64, len, ..whole }
}

fn place_all(
    served: Served<'_>,
    offset: u64,
    target: DeviceRange,
    progress: &mut Progress,
) -> std::result::Result<(), Fault> {
    let exports_dma_buf = target.device.info().exports_dma_buf;
    let range = offset..offset + target.len as u64;
    let plan = |ticket| Request::PlanDirect { ticket, range: range.clone(), exports_dma_buf };
    match served.call(|link| link.ask(&plan(served.ticket()?)))? {
        Reply::Remote(true) => {}
        Reply::Remote(false) => return Ok(()),
        _ => return Err(Fault::unexpected()),
    }
    // The agent keeps registrations by buffer id, which says nothing of a second allocation.
    let last = tierline_device::locate((target.address + target.len as u64 - 1) as *const u8, 1);
    if last.map_err(Fault::declined)?.is_none_or(|last| last.buffer_id != target.buffer_id) {
        return Err(Fault::declined("the buffer spans several allocations"));
    }
    target.device.before_rdma(target.address).map_err(Fault::declined)?;
    while progress.reached < target.len && !progress.ended && progress.failure.is_none() {
        let len = MAX_DIRECT_BYTES.min(target.len - progress.reached);
        let part = within(target, progress.reached, len);
        place(served, offset + progress.reached as u64, part, progress)?;
    }
    Ok(())
}

fn place(
    served: Served<'_>,
    offset: u64,
    target: DeviceRange,
    progress: &mut Progress,
) -> std::result::Result<(), Fault> {
    let DeviceRange { device, address, len, buffer_id } = target;
    let dma_buf = device.export_dma_buf(address, len).map_err(Fault::declined)?;
    let into = GpuSpan {
        pci_address: device.info().pci_address.clone(),
        buffer: buffer_id,
        address,
        len: len as u32,
        lead: (address - dma_buf.address) as u32,
    };
    // If the agent dies, the retry waits for its successor, by when its NIC has stopped writing.
    let reply = served.call(|link| {
        let request = Request::ReadDirect { ticket: served.ticket()?, offset, into: into.clone() };
        link.exchange_to_the_end(&request, dma_buf.descriptor.as_fd())
    })?;
    let Reply::Placed { bytes, rest, failure } = reply else { return Err(Fault::unexpected()) };
    let end = offset + u64::from(bytes);
    let is_inside =
        |part: &Range<u64>| offset <= part.start && part.start < part.end && part.end <= end;
    if bytes as usize > len || !rest.iter().all(is_inside) {
        return Err(Fault::unexpected());
    }
    progress.reached += bytes as usize;
    progress.rest.extend(rest);
    (progress.ended, progress.failure) = ((bytes as usize) < len, failure);
    Ok(())
}
