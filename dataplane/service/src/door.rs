//! The socket on the mount, which is bound only while clients are knocking.
//!
//! A bound socket keeps its mount busy, and so does each connection accepted from it. So a client is
//! handed one end of a socket pair, and the listener is soon closed. The keeper does the binding:
//! an agent that was killed inside a call on its own mount could never exit.
//!
//! The keeper binds a secret name, for which the mount gives the same inode as for the hidden one.
//! So nobody else can listen there.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SocketFlags;
use tierline_keeper::Binder;
use tierline_pod_proto::{Channel, SOCKET_NAME};

use crate::limits::DOOR_OPEN_FOR;

#[derive(Default)]
pub struct Door(Mutex<State>);

#[derive(Default)]
struct State {
    binder: Option<Binder>,
    secret: Option<String>,
    /// Set for as long as a thread attends to the door.
    last_knock: Option<Instant>,
}

impl Door {
    pub fn bind_through(&self, binder: Binder) {
        self.0.lock().binder = Some(binder);
    }

    /// True if the caller must now have a thread [`Self::attend`], or else [`Self::leave`].
    pub fn knock(&self) -> bool {
        self.0.lock().last_knock.replace(Instant::now()).is_none()
    }

    pub fn leave(&self) {
        self.0.lock().last_knock = None;
    }

    /// True once, for the name that the keeper is binding.
    pub fn take_secret(&self, name: &[u8]) -> bool {
        self.0.lock().secret.take_if(|secret| secret.as_bytes() == name).is_some()
    }

    /// Lets clients in until none has knocked for a while.
    pub fn attend(&self, admit: impl Fn(OwnedFd)) {
        if let Err(error) = self.listen(admit) {
            tracing::debug!(%error, "cannot let the library's clients in; they use the mount");
            // Clients keep knocking, and each failure would start another thread at once.
            std::thread::sleep(DOOR_OPEN_FOR);
        }
        self.leave();
    }

    fn listen(&self, admit: impl Fn(OwnedFd)) -> io::Result<()> {
        let listener = self.bind()?;
        self.knock();
        while let Some(left) = self.time_left() {
            let left = Timespec::try_from(left).map_err(io::Error::other)?;
            let mut watched = [PollFd::new(&listener, PollFlags::IN)];
            if rustix::io::retry_on_intr(|| poll(&mut watched, Some(&left)))? > 0 {
                admit(rustix::net::accept_with(&listener, SocketFlags::CLOEXEC)?);
            }
        }
        Ok(())
    }

    fn time_left(&self) -> Option<Duration> {
        DOOR_OPEN_FOR.checked_sub(self.0.lock().last_knock?.elapsed())
    }

    fn bind(&self) -> io::Result<OwnedFd> {
        let secret =
            format!("{SOCKET_NAME}.{:032x}", u128::from_le_bytes(crate::service::random()?));
        let binder = {
            let mut state = self.0.lock();
            state.secret = Some(secret.clone());
            state.binder.clone().ok_or_else(|| io::Error::other("the mount is still starting"))?
        };
        let listener = Channel::socket()?;
        binder.bind(&listener, &secret).map_err(io::Error::other)?;
        rustix::net::listen(&listener, libc::SOMAXCONN)?;
        Ok(listener)
    }
}
