//! One authenticated connection.

use std::io::{self, BufReader, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use tierline_proto::handshake::{self, HandshakeError, Service};
use tierline_proto::{ClusterId, ClusterKey, Response, frame, limits::LEASE_TERM};

/// For each of a host's addresses. Outlasts one lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A change may wait out a whole lease, on a server that is also busy.
const REPLY_TIMEOUT: Duration = LEASE_TERM.saturating_add(Duration::from_secs(10));
/// Takes most replies in one `recv`.
const READ_BUFFER_BYTES: usize = 32 << 10;

pub struct Connection(BufReader<TcpStream>);

impl Connection {
    pub fn open(address: &str, key: &ClusterKey) -> Result<(Self, ClusterId), HandshakeError> {
        let mut stream = dial(address)?;
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(REPLY_TIMEOUT))?;
        stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
        let cluster = handshake::connect(&mut stream, Service::Meta, key, None)?;
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        Ok((Self(BufReader::with_capacity(READ_BUFFER_BYTES, stream)), cluster))
    }

    /// After an error the connection is out of step, and must be dropped.
    pub fn exchange(&mut self, request: &[u8]) -> io::Result<Response> {
        self.0.get_mut().write_all(request)?;
        frame::read(&mut self.0)
    }
}

fn dial(address: &str) -> io::Result<TcpStream> {
    let mut failure = io::Error::new(io::ErrorKind::NotFound, "the name has no address");
    for candidate in address.to_socket_addrs()? {
        match TcpStream::connect_timeout(&candidate, CONNECT_TIMEOUT) {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}
