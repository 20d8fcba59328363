//! The messages. A client sends one request at a time, and each has one reply.

use std::ops::{Range, RangeInclusive};

use serde::{Deserialize, Serialize};

use crate::{GpuRequest, Ticket};

/// The first message, which carries the channel's descriptor. Its layout is the same in all versions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Welcome {
    pub versions: RangeInclusive<u32>,
    /// The node's name, or why there is no channel.
    pub node: Result<String, String>,
}

/// Which piece of a channel's shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot(pub u8);

impl Slot {
    /// The last, for memory that is pinned for a GPU. Under RDMA other nodes write straight into
    /// it, so what arrives that way is neither checked again nor cached on this node.
    pub const STAGING: Slot = Slot(crate::limits::SLOTS as u8 - 1);
}

/// Any request may be answered by [`Reply::Refused`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Carries a [`crate::SharedMemory`], which replaces the slot's. Answered by [`Reply::Done`].
    Share(Slot),
    /// Answered by [`Reply::Lent`].
    Lend(Ticket),
    /// Into the start of the slot. Answered by [`Reply::Read`].
    Read {
        ticket: Ticket,
        offset: u64,
        len: u32,
        into: Slot,
    },
    /// `names` are paths below the ticket's directory, each ended by NUL. Answered by
    /// [`Reply::Batch`].
    ReadBatch {
        directory: Ticket,
        names: Vec<u8>,
        into: Slot,
    },
    /// Answered by [`Reply::Done`] as soon as it is queued.
    Prefetch {
        ticket: Ticket,
        range: Range<u64>,
    },
    /// Answered by [`Reply::Locations`].
    Locate {
        ticket: Ticket,
        from: u64,
    },
    Gpu(GpuRequest),
    /// One turn of bringing a file into a tier. Answered by [`Reply::Progress`], whose `done` is
    /// the next turn's `from`.
    Warm {
        ticket: Ticket,
        tier: String,
        pin: bool,
        from: u64,
    },
    /// Answered by [`Reply::Done`].
    Unpin {
        ticket: Ticket,
        tier: String,
    },
    /// Whether to try [`Request::ReadDirect`] on the range. Answered by [`Reply::Remote`].
    PlanDirect {
        ticket: Ticket,
        range: Range<u64>,
        exports_dma_buf: bool,
    },
    /// Carries a dma-buf, which other nodes may write to until the reply, [`Reply::Placed`].
    ReadDirect {
        ticket: Ticket,
        offset: u64,
        into: GpuSpan,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Refused(Refusal),
    Done,
    /// Carries a read-only file in the DRAM tier, which never changes.
    Lent {
        size: u64,
    },
    /// Fewer than were asked for only at the end of the file.
    Read {
        bytes: u32,
    },
    /// One for each name.
    Batch(Vec<Fetched>),
    Locations {
        page: Vec<Location>,
        next: Option<u64>,
    },
    /// In bytes of the file.
    Progress {
        done: u64,
        total: u64,
    },
    /// Carries a socket, whose one message carries the allocation. The GPU tier keeps the copy
    /// until that socket is closed.
    Mapped {
        size: u64,
    },
    /// Whether some of the range is only on other nodes.
    Remote(bool),
    /// The file had `bytes` bytes there. All are in place but `rest`, by the file's offsets, which
    /// is on this node, is holes, or met `failure`.
    Placed {
        bytes: u32,
        rest: Vec<Range<u64>>,
        failure: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    /// Used, expired, or from an earlier agent. A new one may work.
    BadTicket,
    /// This route is closed, and another may be open.
    Declined(String),
    /// The mount would fail in the same way.
    Failed { errno: i32, reason: String },
}

/// Bytes in one allocation of a client's GPU memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuSpan {
    pub pci_address: String,
    /// Never used for another allocation of the process, unlike the address.
    pub buffer: u64,
    pub address: u64,
    pub len: u32,
    /// How far into the dma-buf the first byte lies.
    pub lead: u32,
}

/// What became of one name in a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fetched {
    At {
        start: u32,
        len: u32,
    },
    NoRoom {
        len: u32,
    },
    TooLarge,
    /// Only the kernel can say what opening it would do.
    Unusual,
}

/// Bytes of a file, and the nodes that hold a replica of all of them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    pub range: Range<u64>,
    pub nodes: Vec<String>,
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;

    use super::*;

    fn is_stable<T: Serialize + DeserializeOwned + PartialEq + std::fmt::Debug>(
        bytes: &[u8],
    ) -> bool {
        let Ok(message) = postcard::from_bytes::<T>(bytes) else { return false };
        let again = postcard::to_stdvec(&message).unwrap();
        assert!(again.len() <= bytes.len(), "{message:?} is larger than what it came from");
        assert_eq!(postcard::from_bytes::<T>(&again).unwrap(), message);
        true
    }

    #[test]
    fn random_bytes_decode_to_stable_messages_or_to_errors() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut decoded = [0; 3];
        for _ in 0..50_000 {
            let top = *rng.choice(&[1, 8, 255]).unwrap();
            let bytes: Vec<u8> = (0..rng.usize(..96)).map(|_| rng.u8(..=top)).collect();
            decoded[0] += usize::from(is_stable::<Request>(&bytes));
            decoded[1] += usize::from(is_stable::<Reply>(&bytes));
            decoded[2] += usize::from(is_stable::<Welcome>(&bytes));
        }
        assert!(decoded.iter().all(|count| *count > 1000), "too few got far: {decoded:?}");
    }

    #[test]
    fn the_largest_reply_to_a_batch_fits_a_message() {
        let worst = Fetched::At { start: u32::MAX, len: u32::MAX };
        let reply = Reply::Batch(vec![worst; crate::limits::NAMES_PER_BATCH]);
        assert!(postcard::to_stdvec(&reply).unwrap().len() <= crate::limits::MAX_MESSAGE_BYTES);
    }
}
