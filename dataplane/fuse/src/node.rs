//! The kernel's number for an inode.

use fuser::INodeNo;
use serde::{Deserialize, Serialize};
use tierline_proto::Ino;

/// An inode number, with a generation in its high bits. To the kernel each generation is an inode
/// of its own, so one can be in passthrough while another is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Node(pub u64);

impl Node {
    /// Generation 0, the only one that most files ever have.
    pub fn first(ino: Ino) -> Self {
        Self(ino.0)
    }

    pub fn generations(ino: Ino) -> impl Iterator<Item = Self> {
        (0..1 << (u64::BITS - Ino::BITS)).map(move |n: u64| Self(n << Ino::BITS | ino.0))
    }

    pub fn ino(self) -> Ino {
        Ino(self.0 & ((1 << Ino::BITS) - 1))
    }

    pub fn is_first(self) -> bool {
        self == Self::first(self.ino())
    }
}

impl From<INodeNo> for Node {
    fn from(number: INodeNo) -> Self {
        Self(number.0)
    }
}
