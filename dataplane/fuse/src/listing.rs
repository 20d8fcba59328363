//! Reading directories. A position is an entry's cookie, so it outlives the agent.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use fuser::{FileType, INodeNo, ReplyDirectory};
use hashlink::LruCache;
use parking_lot::Mutex;
use tierline_proto::{Ino, Listing};

use crate::attr::file_type;
use crate::failure::Result;
use crate::mount::Mount;

const DOT: u64 = 1;
const DOT_DOT: u64 = 2;
/// Each holds at most one page of a listing.
const MAX_LEFTOVERS: usize = 16;

/// The part of a page that did not fit in a reply, by handle, with the cookie that it follows. It
/// only saves asking the meta server for the same entries again.
pub struct Leftovers(Mutex<LruCache<u64, (u64, Listing)>>);

impl Default for Leftovers {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_LEFTOVERS)))
    }
}

impl Leftovers {
    pub fn take(&self, fh: u64) -> Option<(u64, Listing)> {
        self.0.lock().remove(&fh)
    }
}

impl Mount {
    pub fn list(&self, dir: Ino, fh: u64, after: u64, reply: &mut ReplyDirectory) -> Result<()> {
        let mut listing = match self.leftovers.take(fh) {
            Some((follows, rest)) if follows == after => rest,
            _ => self.volume.list(dir, if after <= DOT_DOT { 0 } else { after })?,
        };
        let mut last = after;
        for (cookie, ino, name) in [(DOT, dir, "."), (DOT_DOT, listing.parent, "..")] {
            if cookie > after {
                if reply.add(INodeNo(ino.0), cookie, FileType::Directory, name) {
                    return Ok(());
                }
                last = cookie;
            }
        }
        let mut sent = 0;
        for entry in &listing.entries {
            let (ino, name) = (INodeNo(entry.attr.ino.0), OsStr::from_bytes(entry.name.as_bytes()));
            if reply.add(ino, entry.cookie, file_type(entry.attr.kind), name) {
                break;
            }
            (sent, last) = (sent + 1, entry.cookie);
        }
        listing.entries.drain(..sent);
        if last != after && (listing.complete || !listing.entries.is_empty()) {
            self.leftovers.0.lock().insert(fh, (last, listing));
        }
        Ok(())
    }
}
