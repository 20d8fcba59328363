//! What a program can ask of an open file or directory on a mount.

use std::os::fd::{AsFd, AsRawFd};
use std::{fmt, io};

use serde::{Deserialize, Serialize};

const MAGIC: [u8; 8] = *b"tierline";

/// Proof that its bearer had a file open. It is good once, and not for long.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ticket(pub [u8; 16]);

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Ticket(..)")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ioctl {
    Identify = 1,
    Ticket = 2,
    Knock = 3,
}

impl Ioctl {
    pub const fn number(self) -> u32 {
        rustix::ioctl::opcode::read::<[u8; Answer::BYTES]>(0xd7, self as u8) as u32
    }

    pub fn numbered(number: u32) -> Option<Self> {
        [Self::Identify, Self::Ticket, Self::Knock].into_iter().find(|it| it.number() == number)
    }

    /// Fails on any other file system. `file` must be a regular file or a directory, since a
    /// device's driver could take the number for one of its own.
    pub fn ask(self, file: impl AsFd) -> io::Result<Answer> {
        let mut bytes = [0; Answer::BYTES];
        rustix::io::retry_on_intr(|| {
            // SAFETY: the number carries the buffer's size, and the kernel writes no more.
            match unsafe {
                libc::ioctl(file.as_fd().as_raw_fd(), self.number() as _, &raw mut bytes)
            } {
                -1 => Err(rustix::io::Errno::from_io_error(&io::Error::last_os_error())
                    .unwrap_or(rustix::io::Errno::IO)),
                _ => Ok(()),
            }
        })?;
        Answer::decode(&bytes).ok_or_else(|| rustix::io::Errno::NOTTY.into())
    }
}

/// The answer to every [`Ioctl`]. Its layout is the same in all versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    /// Random, and the same through every bind mount and for every agent that serves the mount.
    pub mount: u64,
    /// Zeros, unless one was asked for.
    pub ticket: Ticket,
    /// The kernel reads this handle straight from the DRAM tier.
    pub passthrough: bool,
}

impl Answer {
    const BYTES: usize = 64;

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes =
            [&MAGIC[..], &self.mount.to_le_bytes(), &self.ticket.0, &[self.passthrough.into()]]
                .concat();
        bytes.resize(Self::BYTES, 0);
        bytes
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (mount, rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
        let (ticket, rest) = rest.split_first_chunk()?;
        Some(Self {
            mount: u64::from_le_bytes(*mount),
            ticket: Ticket(*ticket),
            passthrough: *rest.first()? == 1,
        })
    }
}
