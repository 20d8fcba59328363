//! Finding the agent through the mount itself.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::fs::{Mode, OFlags};
use rustix::net::SocketAddrUnix;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use tierline_pod_proto::{Channel, Ioctl, SOCKET_NAME, VERSION, Welcome};

/// The socket is bound within a millisecond, unless the node's CSI plugin is restarting.
const PATIENCE: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// A socket to the agent that serves `file`, and its node's name. The error is a reason.
pub fn enter(file: &fs::File) -> Result<(OwnedFd, String), String> {
    let socket = find_socket(file)
        .map_err(|cause| format!("the agent's socket is not in reach: {cause}"))?;
    let mut pause = FIRST_PAUSE;
    let mut deadline = None;
    let (Welcome { versions, node }, channel) = loop {
        // This waits out a restart of the agent, as any call on the mount does.
        Ioctl::Knock.ask(file).map_err(|cause| format!("the mount does not answer: {cause}"))?;
        let deadline = *deadline.get_or_insert_with(|| Instant::now() + PATIENCE);
        match connect(&socket) {
            Ok(welcome) => break welcome,
            Err(cause) if Instant::now() > deadline => {
                return Err(format!(
                    "the agent's socket does not answer: {cause}; check the node's tierline pods"
                ));
            }
            Err(_) => thread::sleep(pause),
        }
        pause = (pause * 2).min(LONGEST_PAUSE);
    };
    if !versions.contains(&VERSION) {
        return Err(format!(
            "the agent speaks versions {} to {} and this library {VERSION}; install the cluster's release of it",
            versions.start(),
            versions.end()
        ));
    }
    let node = node.map_err(|reason| format!("the agent refused a channel: {reason}"))?;
    Ok((channel.ok_or("the agent sent no channel")?, node))
}

fn through_proc(file: impl AsFd) -> PathBuf {
    format!("/proc/thread-self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// The hidden name in the nearest directory that is on the file's own mount.
fn find_socket(file: &fs::File) -> io::Result<OwnedFd> {
    let device = rustix::fs::fstat(file)?.st_dev;
    let beside = |directory: &std::path::Path| {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let socket = rustix::fs::open(directory.join(SOCKET_NAME), flags, Mode::empty()).ok()?;
        (rustix::fs::fstat(&socket).ok()?.st_dev == device).then_some(socket)
    };
    let found = fs::read_link(through_proc(file))?.ancestors().find_map(beside);
    found.ok_or_else(|| {
        io::Error::other(
            "no directory of the volume can be searched; mount a directory, not a single file",
        )
    })
}

fn connect(socket: &OwnedFd) -> io::Result<(Welcome, Option<OwnedFd>)> {
    let mut caller = Channel::new(Channel::socket()?, PATIENCE)?;
    set_socket_timeout(&caller, Timeout::Send, Some(PATIENCE))?;
    rustix::net::connect(&caller, &SocketAddrUnix::new(through_proc(socket))?)?;
    caller.receive()
}
