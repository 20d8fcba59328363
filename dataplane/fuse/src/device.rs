//! What this crate says to /dev/fuse behind fuser's back.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::ioctl::opcode;
use tierline_keeper::Connection;
use tierline_proto::Place;

use crate::node::Node;

const OUT_HEADER_BYTES: usize = 16;
const NOTIFY_INVAL_INODE: i32 = 2;
const NOTIFY_INVAL_ENTRY: i32 = 3;
const NOTIFY_RESEND: i32 = 7;

/// How long a notification waits for the keeper to take it. A name is worth dropping only at once.
const DATA_PATIENCE: Duration = Duration::from_secs(120);
const NAME_PATIENCE: Duration = Duration::from_secs(1);

const IOC_MAGIC: u8 = 229;
const IOC_CLONE: u32 = opcode::read::<u32>(IOC_MAGIC, 0);
const IOC_BACKING_CLOSE: u32 = opcode::write::<u32>(IOC_MAGIC, 2);

/// The descriptor that this agent reads requests from and answers on.
pub struct Device {
    fd: OwnedFd,
    resends: bool,
    connection: Arc<Connection>,
}

impl Device {
    /// Asks for the requests that an earlier agent left unanswered. A kernel that cannot resend is
    /// served through a clone, whose requests fail when the agent dies rather than wait for ever.
    pub fn resume(connection: &Arc<Connection>) -> io::Result<Self> {
        let shared = connection.device.as_fd();
        let (fd, resends) = match send(shared, 0, NOTIFY_RESEND, &[]) {
            Ok(()) => (shared.try_clone_to_owned()?, true),
            Err(Errno::INVAL) => (Self::clone_of(shared)?, false),
            Err(errno) => return Err(errno.into()),
        };
        Ok(Self { fd, resends, connection: Arc::clone(connection) })
    }

    fn clone_of(shared: BorrowedFd<'_>) -> io::Result<OwnedFd> {
        let fd = OwnedFd::from(File::options().read(true).write(true).open("/dev/fuse")?);
        ioctl_with_number(fd.as_fd(), IOC_CLONE, shared.as_raw_fd().cast_unsigned())?;
        Ok(fd)
    }

    /// Whether the next agent will get the requests that this one does not answer.
    pub fn resends(&self) -> bool {
        self.resends
    }

    pub fn reply(&self, unique: u64, body: &[u8]) -> io::Result<()> {
        Ok(send(self.fd.as_fd(), unique, 0, body)?)
    }

    /// Never blocks.
    pub fn drop_attributes(&self, node: Node) {
        let body = inode_from(node, -1);
        let sent = send(self.fd.as_fd(), 0, NOTIFY_INVAL_INODE, body.as_flattened());
        if let Err(error) = self.check(sent.map_err(Into::into)) {
            tracing::warn!(%error, ?node);
        }
    }

    /// Drops the attributes too. Waits for the reads in flight.
    pub fn drop_data(&self, node: Node) -> io::Result<()> {
        self.notify(NOTIFY_INVAL_INODE, inode_from(node, 0).as_flattened(), DATA_PATIENCE)
    }

    /// Waits for the calls in flight in the name's directory.
    pub fn drop_name(&self, Place { parent, name }: &Place) -> io::Result<()> {
        let (parent, name, flags) = (Node::first(*parent), name.as_bytes(), [0; 4]);
        let len = (name.len() as u32).to_ne_bytes();
        let body = [&parent.0.to_ne_bytes()[..], &len, &flags, name, &[0]].concat();
        self.notify(NOTIFY_INVAL_ENTRY, &body, NAME_PATIENCE)
    }

    fn notify(&self, code: i32, body: &[u8], patience: Duration) -> io::Result<()> {
        let message = [&header(0, code, body)?[..], body].concat();
        self.check(self.connection.notify(&message, patience))
    }

    /// ENOENT means that nothing was cached.
    fn check(&self, invalidated: io::Result<()>) -> io::Result<()> {
        match invalidated {
            Err(error)
                if error.kind() != io::ErrorKind::NotFound && !self.connection.has_ended() =>
            {
                Err(io::Error::other(format!("cannot invalidate the kernel's cache: {error}")))
            }
            _ => Ok(()),
        }
    }

    /// Registers a file for passthrough. It stays in memory until the id is closed, by whichever
    /// agent.
    pub fn open_backing(&self, file: &File) -> io::Result<u32> {
        fuser::BackingId::create_raw(&self.fd, file)
    }

    pub fn close_backing(&self, id: u32) -> io::Result<()> {
        ioctl_with_number(self.fd.as_fd(), IOC_BACKING_CLOSE, id)
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// The descriptor number that a fuser session reads and writes.
pub struct SessionSlot {
    number: RawFd,
    /// Shares in the descriptor's ownership, so that the number is not reused.
    _owner: fuser::Notifier,
}

impl SessionSlot {
    pub fn of<F: fuser::Filesystem>(session: &fuser::Session<F>) -> Self {
        Self { number: session.as_fd().as_raw_fd(), _owner: session.notifier() }
    }

    /// Makes the session use `file` from now on.
    pub fn point_at(&self, file: impl AsFd) -> io::Result<()> {
        // SAFETY: both descriptors are open, and `number` stays open, with the same owner.
        match unsafe { libc::dup3(file.as_fd().as_raw_fd(), self.number, libc::O_CLOEXEC) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}

/// Writes a reply or, with `unique` 0, the notification `code`.
fn send(device: BorrowedFd<'_>, unique: u64, code: i32, body: &[u8]) -> Result<(), Errno> {
    rustix::io::writev(device, &[&header(unique, code, body)?[..], body].map(IoSlice::new))
        .map(drop)
}

fn header(unique: u64, code: i32, body: &[u8]) -> Result<[u8; OUT_HEADER_BYTES], Errno> {
    let len = u32::try_from(OUT_HEADER_BYTES + body.len()).map_err(|_| Errno::TOOBIG)?;
    let mut header = [0; OUT_HEADER_BYTES];
    header[..4].copy_from_slice(&len.to_ne_bytes());
    header[4..8].copy_from_slice(&code.to_ne_bytes());
    header[8..].copy_from_slice(&unique.to_ne_bytes());
    Ok(header)
}

/// Names an inode's attributes, and its pages from an offset on unless that is negative.
fn inode_from(node: Node, offset: i64) -> [[u8; 8]; 3] {
    [node.0.to_ne_bytes(), offset.to_ne_bytes(), 0i64.to_ne_bytes()]
}

fn ioctl_with_number(device: BorrowedFd<'_>, request: u32, number: u32) -> io::Result<()> {
    // SAFETY: each request that is passed here reads one u32, and `number` outlives the call.
    match unsafe { libc::ioctl(device.as_raw_fd(), request as libc::Ioctl, &raw const number) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
