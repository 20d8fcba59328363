//! The sizes that a caller will accept for a volume.

use tonic::Status;

use crate::csi::CapacityRange;

/// The quota of a volume whose caller names no least size.
const DEFAULT_CAPACITY: u64 = 1 << 30;

pub struct Size {
    pub least: u64,
    most: u64,
}

impl Size {
    pub fn parse(range: Option<CapacityRange>) -> Result<Self, Status> {
        let CapacityRange { required_bytes, limit_bytes } = range.unwrap_or_default();
        let (Ok(least), Ok(limit)) = (u64::try_from(required_bytes), u64::try_from(limit_bytes))
        else {
            return Err(Status::invalid_argument("capacity_range cannot be negative"));
        };
        let most = if limit == 0 { u64::MAX } else { limit };
        if least > most {
            return Err(Status::out_of_range(format!(
                "the storage request ({least} bytes) exceeds its limit ({most}); raise the limit"
            )));
        }
        Ok(Self { least, most })
    }

    pub fn preferred(&self) -> u64 {
        if self.least == 0 { DEFAULT_CAPACITY.min(self.most) } else { self.least }
    }

    pub fn admits(&self, capacity: u64) -> bool {
        (self.least..=self.most).contains(&capacity)
    }
}
