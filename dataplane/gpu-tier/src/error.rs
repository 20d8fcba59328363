use tierline_device::Uuid;
use tierline_proto::{ByteSize, TierName};

use crate::limits::MAX_LEASES_PER_COPY;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "this node has no GPU tier that the volume may use; add a StorageTier with medium GPU, or give `tierline up` --gpu SIZE"
    )]
    NoTier,
    #[error("GPU tier {tier} is unusable: {problem}")]
    Unusable { tier: TierName, problem: String },
    #[error("no GPU tier of the volume covers {0}; add it to a tier's devices")]
    NotCovered(Uuid),
    #[error(
        "the file needs {wanted}, but tier {tier} has {capacity} on each GPU; raise its capacity"
    )]
    TooLarge { tier: TierName, wanted: ByteSize, capacity: ByteSize },
    #[error(
        "tier {tier} has no room for {wanted}: its other files are pinned or in use; unpin or release some, or raise its capacity"
    )]
    Full { tier: TierName, wanted: ByteSize },
    #[error("the GPU tier's copy is mapped {MAX_LEASES_PER_COPY} times already; release some")]
    Crowded,
    #[error("the GPU tier's copy was mapped shared, so it serves no other read")]
    Shared,
    #[error("the GPU tier's copy is not complete yet")]
    Incomplete,
    #[error("the file changed while it was copied to the GPU; try again once it is closed")]
    Changed,
    #[error(transparent)]
    Device(#[from] tierline_device::Error),
}

impl Error {
    pub fn is_full(&self) -> bool {
        use tierline_device::Error::OutOfMemory;
        matches!(self, Self::TooLarge { .. } | Self::Full { .. } | Self::Device(OutOfMemory { .. }))
    }

    pub fn is_absent(&self) -> bool {
        matches!(self, Self::NoTier | Self::Unusable { .. } | Self::NotCovered(_))
    }
}
