//! One node asks another to commit its writes to a file.

use std::sync::OnceLock;

use parking_lot::Mutex;
use tierline_proto::{Ino, NodeId, PeerCommand, PeerError, VolumeId};

use super::Blocks;
use crate::Result;

type Commit = Box<dyn Fn(VolumeId, Ino) -> Result<()> + Send + Sync>;

#[derive(Default)]
pub struct Publisher {
    /// Set once the agent knows its files.
    commit: OnceLock<Commit>,
    /// A commit sends commands of its own, so these must never take all the slots of a link.
    one_at_a_time: Mutex<()>,
}

impl Publisher {
    pub fn start(&self, commit: impl Fn(VolumeId, Ino) -> Result<()> + Send + Sync + 'static) {
        self.commit.get_or_init(|| Box::new(commit));
    }

    pub(super) fn obey(&self, volume: VolumeId, ino: Ino) -> Result<(), PeerError> {
        let commit = self.commit.get().ok_or(PeerError::Busy)?;
        commit(volume, ino).map_err(|error| PeerError::Failed(error.to_string()))
    }
}

impl Blocks {
    /// Only a close promises the bytes, so a writer that does not answer is passed over.
    pub fn ask_to_publish(&self, writer: NodeId, volume: VolumeId, ino: Ino) {
        let _turn = self.publisher.one_at_a_time.lock();
        if let Some(peer) = self.members.get(writer).filter(|peer| !self.members.is_doubtful(peer))
            && let Err(error) = self.command(&peer, &PeerCommand::Publish { volume, ino })
        {
            tracing::debug!(ino = ino.0, "{} did not publish its writes: {error}", peer.name);
        }
    }
}
