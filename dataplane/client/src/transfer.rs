//! What a read or a write did.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The kernel's read, write or mmap.
    Ordinary,
    /// The DRAM tier's own pages.
    Lent,
    /// Memory shared with the agent.
    Shared,
    /// Through host memory, to or from a GPU.
    Staged,
    /// From the GPU tier's copy.
    GpuTier,
    /// RDMA straight into GPU memory.
    GpuDirect,
}

impl Route {
    pub fn name(self) -> &'static str {
        match self {
            Route::Ordinary => "ordinary",
            Route::Lent => "lent",
            Route::Shared => "shared",
            Route::Staged => "staged",
            Route::GpuTier => "gpu-tier",
            Route::GpuDirect => "gpudirect",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// Fewer than were asked for only at the end of the file.
    pub bytes: usize,
    pub route: Route,
    /// Why a faster route was not taken.
    pub slower_because: Option<String>,
}

impl Transfer {
    pub(crate) fn by(route: Route, bytes: usize) -> Transfer {
        Transfer { bytes, route, slower_because: None }
    }
}
