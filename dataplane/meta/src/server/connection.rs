//! Accepts connections, and serves each on a thread of its own.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::sockopt;
use tierline_proto::handshake::{self, HandshakeError, Service};
use tierline_proto::{ClusterId, ClusterKey, Request, Response, frame};

use super::driver::Driver;
use crate::invalid;

/// Each costs a thread. An agent keeps a few, and up to 16 when it has been busy.
const MAX_CONNECTIONS: usize = 8192;
/// For the whole handshake, however slowly its bytes come.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
/// With the kernel's nine probes, a peer that has vanished is found within two minutes.
const KEEPALIVE: Duration = Duration::from_secs(10);
/// After a failed accept, which mostly means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

pub struct Acceptor {
    pub driver: Arc<Driver>,
    pub key: ClusterKey,
    pub cluster: ClusterId,
}

impl Acceptor {
    /// Returns after the stop, once every connection's thread has.
    pub fn run(&self, listener: &TcpListener) {
        thread::scope(|scope| {
            let mut open: Vec<Weak<TcpStream>> = Vec::new();
            loop {
                let accepted = listener.accept();
                if self.driver.is_stopping() {
                    break;
                }
                open.retain(|stream| stream.strong_count() > 0);
                let served = accepted.and_then(|(stream, peer)| {
                    if open.len() >= MAX_CONNECTIONS {
                        return Err(io::Error::other(format!(
                            "{MAX_CONNECTIONS} are open already"
                        )));
                    }
                    let stream = Arc::new(stream);
                    open.push(Arc::downgrade(&stream));
                    let serve = move || match self.serve(&stream, peer.ip()) {
                        Err(HandshakeError::Io(error)) if is_hang_up(&error) => {}
                        Err(error) => tracing::warn!(%peer, %error, "dropped a connection"),
                        Ok(()) => {}
                    };
                    thread::Builder::new().name("meta-serve".into()).spawn_scoped(scope, serve)
                });
                if let Err(error) = served {
                    tracing::warn!(%error, "cannot take a connection");
                    thread::park_timeout(ACCEPT_PAUSE);
                }
            }
            for stream in open.iter().filter_map(Weak::upgrade) {
                if let Err(error) = stream.shutdown(Shutdown::Both) {
                    tracing::debug!(%error, "a connection had closed already");
                }
            }
        });
    }

    fn serve(&self, mut stream: &TcpStream, peer: IpAddr) -> Result<(), HandshakeError> {
        configure(stream)?;
        let mut hurried = Hurried { stream, deadline: Instant::now() + HANDSHAKE_TIMEOUT };
        handshake::accept(&mut hurried, Service::Meta, &self.key, self.cluster)?;
        stream.set_read_timeout(None)?;
        let mut reader = BufReader::new(stream);
        loop {
            let request: Request = frame::read(&mut reader)?;
            let Some(response) = self.driver.respond(&request, peer) else { return Ok(()) };
            let too_large =
                |error: io::Error| frame::encode(&Response::Err(invalid(error.to_string())));
            stream.write_all(&frame::encode(&response).or_else(too_large)?)?;
        }
    }
}

fn configure(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_write_timeout(Some(WRITE_TIMEOUT))?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, KEEPALIVE)?;
    Ok(sockopt::set_tcp_keepintvl(stream, KEEPALIVE)?)
}

/// What a client that exits, or a TCP health check, looks like.
fn is_hang_up(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

/// A stream whose reads share one deadline.
struct Hurried<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl Read for Hurried<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let late = || io::Error::new(ErrorKind::TimedOut, "the handshake took too long");
        let left = self.deadline.checked_duration_since(Instant::now()).ok_or_else(late)?;
        self.stream.set_read_timeout(Some(left))?;
        match self.stream.read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(late()),
            outcome => outcome,
        }
    }
}

impl Write for Hurried<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}
