//! What the kernel has cached of a mount, and when it must let go.
//!
//! Only a file's first node id is ever given an attribute timeout, and the page cache of a node id
//! that is not open is judged at its next open. So no list of the ids that the kernel knows is needed.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tierline_node::KernelCache;
use tierline_proto::Ino;

use crate::device::Device;
use crate::handles::Handles;
use crate::node::Node;

/// About 4 MiB. Files beyond these lose their page cache at each open; the first ones keep their
/// place, so that a scan that is larger still hits.
const MAX_REMEMBERED: usize = 200_000;

pub struct Cache {
    device: Arc<Device>,
    handles: Arc<Handles>,
    /// No cached page of the node id is older than this data version.
    versions: Mutex<HashMap<Node, u64>>,
}

impl Cache {
    pub fn new(device: Arc<Device>, handles: Arc<Handles>) -> Self {
        Self { device, handles, versions: Mutex::default() }
    }

    pub fn is_current(&self, node: Node, data_version: u64) -> bool {
        self.versions.lock().get(&node) == Some(&data_version)
    }

    /// Call this on a request made through the handle. The kernel drops old pages only after OPEN
    /// is answered, and until then another open must not be told to keep them.
    pub fn confirm(&self, fh: u64) {
        let handle = self.handles.lock().table.get(fh);
        if let Some(handle) = handle.filter(|handle| handle.mode.backing().is_none()) {
            self.remember(handle.node, handle.data_version);
        }
    }

    pub fn forget(&self, node: Node) {
        self.versions.lock().remove(&node);
    }

    fn remember(&self, node: Node, data_version: u64) {
        let mut versions = self.versions.lock();
        if let Some(known) = versions.get_mut(&node) {
            *known = data_version.max(*known);
        } else if versions.len() < MAX_REMEMBERED {
            versions.insert(node, data_version);
        }
    }
}

impl KernelCache for Cache {
    fn drop_attributes(&self, ino: Ino) {
        self.device.drop_attributes(Node::first(ino));
    }

    fn drop_data(&self, ino: Ino) -> io::Result<()> {
        let open: Vec<Node> = self.handles.lock().table.ordinary_nodes(ino).collect();
        let later = open.into_iter().filter(|node| !node.is_first());
        later.chain([Node::first(ino)]).try_for_each(|node| self.device.drop_data(node))
    }
}
