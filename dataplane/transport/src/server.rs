//! Accepts connections, gives each a thread, and keeps their clients from timing out.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::Holder;
use crate::error::{is_hangup, is_timeout};
use crate::limits::{MAX_SESSIONS, PULSE, SILENCE, WINDOW_IDLE};
use crate::network::Local;
use crate::session::{self, Responder};

/// Keeps a lack of descriptors from becoming a busy loop.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

pub struct Server {
    address: SocketAddr,
    shared: Arc<Shared>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

struct Shared {
    listener: TcpListener,
    local: Arc<Local>,
    state: Mutex<State>,
    /// Signalled on the stop, and as sessions end after it.
    stopping: Condvar,
}

#[derive(Default)]
struct State {
    holder: Option<Arc<dyn Holder>>,
    sessions: HashMap<u64, Arc<Responder>>,
    stopped: bool,
}

/// A session's place in the table, given up however its thread ends.
struct Seat {
    shared: Arc<Shared>,
    id: u64,
}

impl Server {
    pub fn start(
        listener: TcpListener,
        address: SocketAddr,
        local: Arc<Local>,
    ) -> io::Result<Self> {
        let (state, stopping) = Default::default();
        let shared = Arc::new(Shared { listener, local, state, stopping });
        let server = Self { address, shared, threads: Mutex::default() };
        server.spawn("peer-accept", accept)?;
        server.spawn("peer-pulse", pulse)?;
        Ok(server)
    }

    fn spawn(&self, name: &str, run: fn(&Arc<Shared>)) -> io::Result<()> {
        let shared = self.shared.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(move || run(&shared))?;
        self.threads.lock().push(thread);
        Ok(())
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn set_holder(&self, holder: Arc<dyn Holder>) {
        let mut state = self.shared.state.lock();
        if !state.stopped {
            state.holder = Some(holder);
        }
    }

    pub fn stop(&self) {
        let mut state = self.shared.state.lock();
        if std::mem::replace(&mut state.stopped, true) {
            return;
        }
        self.shared.stopping.notify_all();
        // On Linux this frees the port, and wakes the thread that waits in accept.
        let closed = rustix::net::shutdown(&self.shared.listener, rustix::net::Shutdown::Both);
        state.sessions.values().for_each(|responder| responder.hang_up());
        self.shared.stopping.wait_while_for(&mut state, |s| !s.sessions.is_empty(), SILENCE);
        // The holder may own this server, so it is dropped outside the lock.
        let holder = state.holder.take();
        drop(state);
        drop(holder);
        if let Err(error) = closed {
            return tracing::warn!("cannot close the port at {}: {error}", self.address);
        }
        for thread in self.threads.lock().drain(..) {
            if thread.join().is_err() {
                tracing::error!("a thread of the data port panicked");
            }
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        state.sessions.remove(&self.id);
        if state.stopped {
            self.shared.stopping.notify_all();
        }
    }
}

fn accept(shared: &Arc<Shared>) {
    for id in 0.. {
        let admitted =
            shared.listener.accept().and_then(|(stream, from)| admit(shared, id, stream, from));
        if shared.state.lock().stopped {
            return;
        }
        if let Err(error) = admitted {
            tracing::warn!("cannot accept a peer's connection: {error}");
            thread::sleep(ACCEPT_PAUSE);
        }
    }
}

fn admit(shared: &Arc<Shared>, id: u64, stream: TcpStream, from: SocketAddr) -> io::Result<()> {
    let responder = Arc::new(Responder::new(stream));
    let mut state = shared.state.lock();
    if state.stopped || state.sessions.len() >= MAX_SESSIONS {
        return Err(io::Error::other(format!("{MAX_SESSIONS} are open already")));
    }
    state.sessions.insert(id, responder.clone());
    drop(state);
    let seat = Seat { shared: shared.clone(), id };
    let run = move || {
        let holder = || seat.shared.state.lock().holder.clone();
        match session::run(&seat.shared.local, &responder, &holder) {
            Err(error) if is_hangup(&error) => tracing::debug!("{from} hung up: {error}"),
            Err(error) if is_timeout(&error) => tracing::warn!("dropped {from}: it fell silent"),
            Err(error) => tracing::warn!("dropped the connection from {from}: {error}"),
            Ok(()) => {}
        }
        drop(seat);
    };
    thread::Builder::new().name("peer-session".into()).spawn(run).map(drop)
}

fn pulse(shared: &Arc<Shared>) {
    loop {
        let mut state = shared.state.lock();
        shared.stopping.wait_while_for(&mut state, |state| !state.stopped, PULSE);
        if state.stopped {
            return;
        }
        let responders: Vec<_> = state.sessions.values().cloned().collect();
        drop(state);
        responders.iter().for_each(|responder| responder.pulse());
        shared.local.peers.close_idle();
        shared.local.fabric.iter().for_each(|fabric| fabric.windows.close_idle(WINDOW_IDLE));
    }
}
