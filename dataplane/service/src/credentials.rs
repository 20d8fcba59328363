//! Who a client is, and what the permission bits allow it.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use tierline_proto::Attr;

/// The kernel's `NGROUPS_MAX`.
const MAX_GROUPS: usize = 65_536;

/// As they were when the client connected. Capabilities are not known, so root is like any user.
pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
    groups: Box<[u32]>,
}

#[derive(Clone, Copy)]
pub enum Right {
    Read = 0o4,
    Search = 0o1,
}

impl Credentials {
    pub fn of_peer(socket: impl AsFd) -> io::Result<Self> {
        let socket = socket.as_fd().as_raw_fd();
        // Not rustix's, whose type cannot hold the pid 0 of a peer in another PID namespace.
        let [_pid, uid, gid] = option(socket, libc::SO_PEERCRED, 3)?[..] else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        Ok(Self { uid, gid, groups: option(socket, libc::SO_PEERGROUPS, MAX_GROUPS)?.into() })
    }

    /// The kernel's rule: only the first class that the user is in counts.
    pub fn may(&self, right: Right, attr: &Attr) -> bool {
        let shift = if attr.uid == self.uid {
            6
        } else if attr.gid == self.gid || self.groups.contains(&attr.gid) {
            3
        } else {
            0
        };
        (attr.mode >> shift) & right as u16 != 0
    }
}

/// A socket option that is a list of at most `most` 32-bit words.
fn option(socket: i32, name: i32, most: usize) -> io::Result<Vec<u32>> {
    let mut words = vec![0u32; most];
    let mut bytes = size_of_val(&words[..]) as libc::socklen_t;
    // SAFETY: the kernel writes at most `bytes` bytes, which `words` has.
    if unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, name, words.as_mut_ptr().cast(), &raw mut bytes)
    } != 0
    {
        return Err(io::Error::last_os_error());
    }
    words.truncate(bytes as usize / size_of::<u32>());
    Ok(words)
}
