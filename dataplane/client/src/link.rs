//! Channels to agents: kept between calls, and replaced when they break.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, fs, io};

use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use tierline_pod_proto::{
    Answer, Channel, Ioctl, Refusal, Reply, Request, SharedMemory, Slot, Ticket,
};

use crate::process::PerProcess;
use crate::slots::Slots;
use crate::{Error, ErrorKind, door};

/// After this, the call goes through the mount, and its shared memory is never used again.
const REPLY_PATIENCE: Duration = Duration::from_secs(120);
/// Channels that a process keeps between calls.
const MAX_IDLE: usize = 16;
/// New channels or tickets that one call may go through.
const MAX_TRIES: usize = 4;
/// How long a mount whose agent could not be reached is not tried again.
const REST: Duration = Duration::from_secs(10);

static POOL: PerProcess<Pool> = PerProcess::new();

#[derive(Default)]
struct Pool {
    idle: Vec<Link>,
    /// Mounts, until when they rest, and why.
    resting: Vec<(u64, Instant, String)>,
}

/// Why the agent did not do what was asked.
#[derive(Debug)]
pub enum Fault {
    /// The channel is of no more use.
    Broken(io::Error),
    Refused(Refusal),
}

impl Fault {
    pub fn declined(reason: impl ToString) -> Fault {
        Fault::Refused(Refusal::Declined(reason.to_string()))
    }

    pub fn unexpected() -> Fault {
        Fault::Broken(io::Error::other("its reply does not answer the request"))
    }

    /// The reason to give for taking another route, or the error if that would fail too.
    pub fn into_reason(self, action: &str, path: &Path) -> crate::Result<String> {
        match self {
            Fault::Refused(Refusal::Failed { .. }) => Err(self.into_error(action, path)),
            _ => Ok(self.to_string()),
        }
    }

    pub fn into_error(self, action: &str, path: &Path) -> Error {
        let kind = match self {
            Fault::Refused(Refusal::Failed { errno, .. }) => ErrorKind::Io(errno),
            _ => ErrorKind::Agent,
        };
        Error::about(kind, action, path, self)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Fault::Broken(cause) => write!(f, "the channel to the agent broke: {cause}"),
            Fault::Refused(Refusal::BadTicket) => {
                f.write_str("the agent took none of the mount's tickets")
            }
            Fault::Refused(Refusal::Declined(reason) | Refusal::Failed { reason, .. }) => {
                f.write_str(reason)
            }
        }
    }
}

/// What the mount says of an open file or directory. `None` off a volume.
pub fn identify(file: &fs::File, by: Ioctl) -> Option<Answer> {
    let found = file.metadata().ok()?;
    let may_be_fuse = (found.is_file() || found.is_dir()) && rustix::fs::major(found.dev()) == 0;
    may_be_fuse.then(|| by.ask(file).ok())?
}

/// An open file or directory on a volume: the way to its agent.
#[derive(Clone, Copy)]
pub struct Served<'a> {
    pub file: &'a fs::File,
    pub mount: u64,
}

impl Served<'_> {
    pub fn ticket(self) -> Result<Ticket, Fault> {
        let answer = Ioctl::Ticket.ask(self.file);
        answer
            .map(|answer| answer.ticket)
            .map_err(|cause| Fault::declined(format!("the mount gave no ticket: {cause}")))
    }

    /// Runs `work` with a channel, and again if the agent has restarted meanwhile.
    pub fn call<T>(self, mut work: impl FnMut(&mut Link) -> Result<T, Fault>) -> Result<T, Fault> {
        let owner = (self.mount, geteuid(), getegid(), getgroups().map_err(Fault::declined)?);
        let mut tries = 0;
        loop {
            tries += 1;
            // A channel that was idle beside a broken one is likely broken too.
            let idle = if tries == 1 { take_idle(&owner) } else { None };
            let mut link = idle.map_or_else(|| self.connect(owner.clone()), Ok)?;
            let outcome = work(&mut link);
            let again = match &outcome {
                Err(Fault::Broken(cause)) => cause.kind() != io::ErrorKind::TimedOut,
                Err(Fault::Refused(Refusal::BadTicket)) => true,
                _ => {
                    keep(link);
                    false
                }
            };
            if !again || tries == MAX_TRIES {
                return outcome;
            }
        }
    }

    fn connect(self, owner: Owner) -> Result<Link, Fault> {
        let mut pool = POOL.lock();
        pool.resting.retain(|(_, until, _)| Instant::now() < *until);
        if let Some((_, _, reason)) = pool.resting.iter().find(|(mount, ..)| *mount == self.mount) {
            return Err(Fault::declined(reason));
        }
        drop(pool);
        let started = Instant::now();
        let (socket, node) = door::enter(self.file).map_err(|reason| {
            // A quick failure costs little, and may be this file's alone.
            if started.elapsed() > Duration::from_secs(1) {
                POOL.lock().resting.push((self.mount, Instant::now() + REST, reason.clone()));
            }
            Fault::declined(reason)
        })?;
        let channel = Channel::new(socket, REPLY_PATIENCE).map_err(Fault::declined)?;
        Ok(Link {
            owner,
            channel,
            slots: Slots::default(),
            gpu: Default::default(),
            node,
            mean_file_bytes: None,
        })
    }
}

/// The agent knows a channel by the user who opened it, and by that user's groups then.
type Owner = (u64, Uid, Gid, Vec<Gid>);

fn take_idle(owner: &Owner) -> Option<Link> {
    let idle = &mut POOL.lock().idle;
    idle.iter().rposition(|link| link.owner == *owner).map(|index| idle.remove(index))
}

fn keep(link: Link) {
    let idle = &mut POOL.lock().idle;
    if idle.len() == MAX_IDLE {
        idle.remove(0);
    }
    idle.push(link);
}

/// One channel, and the memory that is shared over it.
pub struct Link {
    owner: Owner,
    channel: Channel,
    slots: Slots,
    pub gpu: crate::gpu::Buffers,
    pub node: String,
    /// Of the last batch, which sizes the memory for the next.
    pub mean_file_bytes: Option<usize>,
}

impl Link {
    pub fn ask(&mut self, request: &Request) -> Result<Reply, Fault> {
        self.exchange(request, None).map(|(reply, _)| reply)
    }

    /// As [`Link::ask`], with a descriptor either way.
    pub fn exchange(
        &mut self,
        request: &Request,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> Result<(Reply, Option<OwnedFd>), Fault> {
        self.channel.send(request, descriptor).map_err(Fault::Broken)?;
        match self.channel.receive().map_err(Fault::Broken)? {
            (Reply::Refused(refusal), _) => Err(Fault::Refused(refusal)),
            answered => Ok(answered),
        }
    }

    /// As [`Link::exchange`], for a request that has the caller's own memory written to. That
    /// cannot be handed back early, so this waits, as a read of the mount does, while the agent lives.
    pub fn exchange_to_the_end(
        &mut self,
        request: &Request,
        descriptor: BorrowedFd<'_>,
    ) -> Result<Reply, Fault> {
        self.channel.send(request, Some(descriptor)).map_err(Fault::Broken)?;
        loop {
            match self.channel.receive() {
                Ok((Reply::Refused(refusal), _)) => return Err(Fault::Refused(refusal)),
                Ok((reply, _)) => return Ok(reply),
                Err(cause) if cause.kind() == io::ErrorKind::TimedOut => {}
                Err(cause) => return Err(Fault::Broken(cause)),
            }
        }
    }

    /// At least `len` bytes that the agent has mapped. They are the caller's while it keeps them.
    pub fn memory(&mut self, len: usize) -> Result<(Slot, Arc<SharedMemory>), Fault> {
        let len = Slots::size_for(len);
        if let Some(free) = self.slots.take(len) {
            return Ok(free);
        }
        let slot = self.slots.vacate();
        let forks = crate::process::forks();
        let (memory, descriptor) = SharedMemory::create(len).map_err(|cause| {
            Fault::declined(format!("cannot make {len} bytes of shared memory: {cause}"))
        })?;
        self.exchange(&Request::Share(slot), Some(std::os::fd::AsFd::as_fd(&descriptor)))?;
        Ok((slot, self.slots.fill(slot, memory, forks)))
    }
}
