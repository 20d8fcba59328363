//! Stands between a client and a node, and can make the node look frozen.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

pub struct Relay {
    pub address: SocketAddr,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    frozen: AtomicBool,
    connections: AtomicUsize,
}

impl Relay {
    /// Its threads last as long as the process.
    pub fn to(node: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let state = relay.state.clone();
        thread::spawn(move || {
            for near in listener.incoming() {
                let (near, far) = (near.unwrap(), TcpStream::connect(node).unwrap());
                state.connections.fetch_add(1, SeqCst);
                forward(near.try_clone().unwrap(), far.try_clone().unwrap(), state.clone());
                forward(far, near, state.clone());
            }
        });
        relay
    }

    /// While frozen, nothing passes in either direction, not even a hang-up.
    pub fn set_frozen(&self, frozen: bool) {
        self.state.frozen.store(frozen, SeqCst);
    }

    pub fn connections(&self) -> usize {
        self.state.connections.load(SeqCst)
    }
}

fn forward(mut from: TcpStream, mut to: TcpStream, state: Arc<State>) {
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut bytes = vec![0; 64 << 10];
        while let Ok(len @ 1..) = from.read(&mut bytes) {
            if !state.frozen.load(SeqCst) && to.write_all(&bytes[..len]).is_err() {
                break;
            }
        }
        if !state.frozen.load(SeqCst) {
            to.shutdown(Shutdown::Both).ok();
        }
    });
}
