//! Requests about GPU memory.
//!
//! A client that could import a GPU tier's copy could also change it. So an ordinary read goes
//! the other way: the agent imports a window of the client's, and copies into that.

use serde::{Deserialize, Serialize};

use crate::Ticket;

/// A GPU's UUID. Ordinals differ between containers.
pub type GpuId = [u8; 16];

/// The size of a window: enough that a round trip is small beside the copy.
pub const GPU_WINDOW_BYTES: usize = 16 << 20;

/// A failure's errno is ENODEV for no such GPU tier, ENOMEM for a full one, and EPERM for a volume
/// without `gpuSharing`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GpuRequest {
    /// Answered by `Done` if a `Read` would find the file, or else declined with the reason.
    Find { ticket: Ticket, gpu: GpuId },
    /// Carries a shareable allocation, which becomes the channel's window. Answered by `Done`.
    Attach { gpu: GpuId },
    /// From the GPU tier into the start of the window. Answered by `Read`.
    Read { ticket: Ticket, offset: u64, len: u32 },
    /// Bytes that the client has read from outside the tier, and how many of them came through
    /// host memory. Answered by `Done`.
    Missed { ticket: Ticket, gpu: GpuId, bytes: u64, staged: u64 },
    /// Bytes that it has written that way. Answered by `Done`.
    StagedOut { bytes: u64 },
    /// Answered by `Progress`, after which the client asks again, or by `Mapped`.
    Map { ticket: Ticket, gpu: GpuId },
}
