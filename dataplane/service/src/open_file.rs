//! A file that stays open for a request, whatever its client does with its own handle.

use tierline_node::Volume;
use tierline_pod_proto::Refusal;
use tierline_proto::{Attr, Ino};

pub struct OpenFile<'a> {
    volume: &'a Volume,
    /// As they were at the open.
    pub attr: Attr,
}

impl<'a> OpenFile<'a> {
    pub fn to_read(volume: &'a Volume, ino: Ino) -> Result<Self, Refusal> {
        Ok(Self { volume, attr: volume.open(ino, false).map_err(failed)? })
    }
}

impl Drop for OpenFile<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.volume.release(self.attr.ino, false) {
            tracing::warn!(%error, ino = self.attr.ino.0, "cannot close a file after a client's request");
        }
    }
}

pub fn failed(error: tierline_node::Error) -> Refusal {
    Refusal::Failed { errno: error.errno(), reason: error.to_string() }
}
