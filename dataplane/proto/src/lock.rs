//! Advisory locks, which hold across nodes.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// As on a local disk, locks of different families do not see each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum LockFamily {
    Flock,
    /// `fcntl` locks, whether a process or an open file owns them.
    Record,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockMode {
    Shared,
    Exclusive,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    pub family: LockFamily,
    /// Unique only within one node's mount.
    pub owner: u64,
    /// Ignored by an unlock.
    pub mode: LockMode,
    /// `0..u64::MAX` is the whole file.
    pub range: Range<u64>,
    /// For `F_GETLK` to show. It is 0 when the holder is on another node.
    pub pid: u32,
}
