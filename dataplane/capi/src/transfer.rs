//! What a read or a write did.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::ptr;

use crate::status::c_text;

/// The way that bytes took. The numbers never change.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum Route {
    /// The kernel's read, write or mmap.
    TierlineRouteOrdinary = 0,
    /// The DRAM tier's own pages.
    TierlineRouteLent = 1,
    /// Memory shared with the agent.
    TierlineRouteShared = 2,
    /// Through host memory, to or from a GPU.
    TierlineRouteStaged = 3,
    /// From the GPU tier's copy.
    TierlineRouteGpuTier = 4,
    /// RDMA straight into GPU memory.
    TierlineRouteGpuDirect = 5,
}

impl From<tierline_client::Route> for Route {
    fn from(route: tierline_client::Route) -> Self {
        use tierline_client::Route::*;
        match route {
            Ordinary => Self::TierlineRouteOrdinary,
            Lent => Self::TierlineRouteLent,
            Shared => Self::TierlineRouteShared,
            Staged => Self::TierlineRouteStaged,
            GpuTier => Self::TierlineRouteGpuTier,
            GpuDirect => Self::TierlineRouteGpuDirect,
        }
    }
}

#[repr(C)]
pub struct Transfer {
    /// Fewer than were asked for only at the end of the file.
    pub bytes: usize,
    pub route: Route,
    /// Why no faster route was taken, or null. The text lasts until this thread's next transfer.
    pub slower_because: *const c_char,
}

thread_local! {
    static REASON: RefCell<CString> = RefCell::default();
}

/// `to` is null, or writable.
pub(crate) unsafe fn report(done: tierline_client::Transfer, to: *mut Transfer) {
    let keep = |reason: String| {
        let kept = REASON.try_with(|kept| {
            kept.replace(c_text(&reason));
            kept.borrow().as_ptr()
        });
        kept.ok()
    };
    if !to.is_null() {
        let slower_because = done.slower_because.and_then(keep).unwrap_or(ptr::null());
        // SAFETY: the caller's promise.
        unsafe {
            to.write(Transfer { bytes: done.bytes, route: done.route.into(), slower_because })
        };
    }
}
