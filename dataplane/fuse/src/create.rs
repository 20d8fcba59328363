//! Making a file and opening it, in one request.

use tierline_node::Found;
use tierline_proto::{Attr, FileKind, Ino, NewNode, Place, RequestId, SetAttr};

use crate::attr::{Entry, without_privileges};
use crate::failure::{Failure, Result};
use crate::mount::Mount;
use crate::node::Node;
use crate::open::Open;
use crate::table::Handle;

/// How often other nodes may make and remove a name before this one gives up.
const MAX_TRIES: usize = 64;

impl Mount {
    /// Without `O_EXCL`, a file that another node has made since the kernel looked is opened.
    pub fn create(
        &self,
        id: RequestId,
        at: &Place,
        node: &NewNode,
        flags: i32,
    ) -> Result<(Entry, Handle)> {
        let resent = self.handles.lock().table.get(id.serial);
        if let Some(handle) = resent {
            return Ok((self.attr(handle.node)?, handle));
        }
        for _ in 0..MAX_TRIES {
            match self.volume.create(id, at.parent, Some(at.name.clone()), node.clone()) {
                Err(error) if error.errno() == libc::EEXIST && flags & libc::O_EXCL == 0 => {}
                created => return self.open_created(id, created?, flags),
            }
            match self.look_up(at) {
                Err(Failure(libc::ENOENT | libc::ESTALE)) => {}
                entry => return self.open_existing(id, &entry?, node.uid, flags),
            }
        }
        Err(Failure(libc::ESTALE))
    }

    pub fn create_unnamed(
        &self,
        id: RequestId,
        parent: Ino,
        node: NewNode,
        flags: i32,
    ) -> Result<(Entry, Handle)> {
        self.open_created(id, self.volume.create(id, parent, None, node)?, flags)
    }

    /// The kernel will take the file for a new one, and neither check permission nor truncate. On
    /// ESTALE it looks again and does both, but only once, which a contended lock file outlasts.
    /// So that is kept for the files where the check is not plain.
    fn open_existing(
        &self,
        id: RequestId,
        Entry { node, attr, .. }: &Entry,
        uid: u32,
        flags: i32,
    ) -> Result<(Entry, Handle)> {
        if !node.is_first() || !is_open_to(attr, uid) {
            return Err(Failure(libc::ESTALE));
        }
        let found = if flags & libc::O_TRUNC == 0 {
            self.volume.attr(attr.ino)?
        } else {
            let empty = SetAttr { size: Some(0), ..SetAttr::default() };
            self.volume.set_attr(self.fresh_id(), attr.ino, empty)?
        };
        self.open_created(id, found, flags)
    }

    fn open_created(&self, id: RequestId, found: Found, flags: i32) -> Result<(Entry, Handle)> {
        let node = Node::first(found.attr.ino);
        let handle = self.open(&Open { fh: id.serial, node, pid: 0, flags, creating: true })?;
        Ok((self.entry_at(node, found), handle))
    }
}

/// Whether the user may read and write the file, whatever their groups and capabilities.
fn is_open_to(attr: &Attr, uid: u32) -> bool {
    const OWNER_READS_AND_WRITES: u16 = 0o600;
    attr.kind == FileKind::File
        && attr.uid == uid
        && attr.mode & OWNER_READS_AND_WRITES == OWNER_READS_AND_WRITES
        && without_privileges(attr.mode).is_none()
}
