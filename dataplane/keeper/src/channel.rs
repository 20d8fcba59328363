//! Frames and descriptors on a Unix stream, under a deadline.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::{Serialize, de::DeserializeOwned};
use tierline_proto::frame;

use crate::protocol::{SOCKET_NAME, Versions};
use crate::{Connection, Error};

/// The device and the notes.
const MAX_DESCRIPTORS: usize = 2;

/// Names the socket through an open folder, since a state path may not fit in `sun_path`.
pub struct SocketPath(OwnedFd);

impl SocketPath {
    pub fn open(state: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self(rustix::fs::open(state, flags, Mode::empty())?))
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}/{SOCKET_NAME}", self.0.as_raw_fd()).into()
    }

    pub fn connect(&self, deadline: Instant) -> io::Result<UnixStream> {
        let stream = UnixStream::from(new_socket()?);
        // This bounds the connect too, which waits while a frozen agent's backlog is full.
        stream.set_write_timeout(Some(time_left(deadline)?))?;
        let address = SocketAddrUnix::new(self.path())?;
        retry_on_intr(|| net::connect(&stream, &address))?;
        Ok(stream)
    }
}

pub fn new_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?)
}

/// Waits until `socket` can be read, or has closed. False if the time ran out first.
pub fn await_input(socket: impl AsFd, wait: Duration) -> io::Result<bool> {
    let wait = Timespec::try_from(wait).map_err(io::Error::other)?;
    Ok(retry_on_intr(|| poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&wait)))? > 0)
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left.is_zero() { Err(ErrorKind::TimedOut.into()) } else { Ok(left) }
}

fn name_timeout(errno: Errno) -> io::Error {
    if errno == Errno::AGAIN { ErrorKind::TimedOut.into() } else { errno.into() }
}

pub struct Channel {
    stream: Arc<UnixStream>,
    deadline: Instant,
    /// Those that came with the message last read.
    descriptors: Vec<OwnedFd>,
}

impl Channel {
    pub fn new(stream: impl Into<Arc<UnixStream>>, deadline: Instant) -> Self {
        Self { stream: stream.into(), deadline, descriptors: Vec::new() }
    }

    /// Gives the calls that follow this much time in all.
    pub fn allow(&mut self, time: Duration) {
        self.deadline = Instant::now() + time;
    }

    pub fn stream(&self) -> &Arc<UnixStream> {
        &self.stream
    }

    pub fn greet(&mut self) -> Result<(), Error> {
        self.send(&Versions::OURS)?;
        self.receive::<Versions>()?.check()
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<(), Error> {
        self.write_frame(message, &[]).map_err(Error::NoAnswer)
    }

    pub fn send_with(
        &mut self,
        message: &impl Serialize,
        descriptor: BorrowedFd,
    ) -> Result<(), Error> {
        self.write_frame(message, &[descriptor]).map_err(Error::NoAnswer)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        self.descriptors.clear();
        frame::read(self).map_err(Error::NoAnswer)
    }

    pub fn send_connection(&mut self, connection: &Connection) -> Result<(), Error> {
        let descriptors = [connection.device.as_fd(), connection.notes.as_fd()];
        self.write_frame(&connection.record, &descriptors).map_err(Error::NoAnswer)
    }

    pub fn receive_connection(&mut self) -> Result<Connection, Error> {
        let record = self.receive()?;
        let [device, notes] = self.take_descriptors().map_err(Error::NoAnswer)?;
        Ok(Connection { record, device, notes: notes.into(), relay: None })
    }

    pub fn send_connections(&mut self, connections: &[Arc<Connection>]) -> Result<(), Error> {
        self.send(&connections.len())?;
        connections.iter().try_for_each(|connection| self.send_connection(connection))
    }

    /// Hands each on as it comes, so that none is lost if the sender dies before the last.
    pub fn receive_connections(&mut self, mut keep: impl FnMut(Connection)) -> Result<(), Error> {
        (0..self.receive::<usize>()?).try_for_each(|_| self.receive_connection().map(&mut keep))
    }

    pub fn take_descriptors<const N: usize>(&mut self) -> io::Result<[OwnedFd; N]> {
        std::mem::take(&mut self.descriptors).try_into().map_err(|_| {
            io::Error::other("a descriptor did not arrive; check the limit on open files")
        })
    }

    fn write_frame(&self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let frame = frame::encode(message)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(io::Error::other("too many descriptors for one message"));
        }
        let mut rest = &frame[..];
        while !rest.is_empty() {
            self.stream.set_write_timeout(Some(time_left(self.deadline)?))?;
            let bytes = [IoSlice::new(rest)];
            let send = || net::sendmsg(&self.stream, &bytes, &mut control, SendFlags::NOSIGNAL);
            rest = &rest[retry_on_intr(send).map_err(name_timeout)?..];
            control.clear();
        }
        Ok(())
    }
}

impl Read for Channel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(time_left(self.deadline)?))?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut buffer = [IoSliceMut::new(buffer)];
        let read = net::recvmsg(&self.stream, &mut buffer, &mut control, RecvFlags::CMSG_CLOEXEC)
            .map_err(name_timeout)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors);
                self.descriptors.truncate(MAX_DESCRIPTORS);
            }
        }
        Ok(read.bytes)
    }
}
