//! How a NIC reads a copy, so that a block leaves the GPU without passing through the host.

use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};

use tierline_device::Memory as DeviceMemory;
use tierline_transport::{Access, Memory, Network, Span, Tenant, Window};

/// The windows onto one copy. They hold its memory, so this is dropped first.
#[derive(Default)]
pub struct Outlet {
    tenant: OnceLock<Tenant>,
    /// Kept, since asking the drivers again for each block would only slow the other path.
    failure: OnceLock<String>,
}

impl Outlet {
    /// A window onto `len` bytes from `offset` on, or why there is none.
    pub fn window(
        &self,
        network: &Network,
        memory: &DeviceMemory,
        offset: u64,
        len: usize,
    ) -> Result<Arc<Window>, String> {
        let tenant = self.tenant.get_or_init(|| network.tenant());
        let start = memory.address_of(offset as usize, len).map_err(|error| error.to_string())?;
        let span = Span { buffer: 0, start, len: len as u64 };
        match (tenant.find(span, Access::Send), self.failure.get()) {
            (Some(window), _) => Ok(window),
            (None, Some(why)) => Err(why.clone()),
            (None, None) => {
                open(tenant, memory, span).map_err(|why| self.failure.get_or_init(|| why).clone())
            }
        }
    }
}

fn open(tenant: &Tenant, memory: &DeviceMemory, span: Span) -> Result<Arc<Window>, String> {
    let (device, gpu) = (memory.device(), &memory.device().info().pci_address);
    // SAFETY: the span lies in `memory`, and the NIC only reads it.
    let open = |kind: Memory<'_>| unsafe { tenant.open(kind, span, Access::Send) };
    let exported = device.export_dma_buf(span.start, span.len as usize);
    let by_dma_buf = exported.map_err(|error| error.to_string()).and_then(|exported| {
        let (file, offset) = (exported.descriptor.as_fd(), span.start - exported.address);
        open(Memory::DmaBuf { gpu, file, offset })
    });
    by_dma_buf.or_else(|first| {
        open(Memory::PeerMemory { gpu }).map_err(|second| format!("{first}. Also, {second}"))
    })
}
