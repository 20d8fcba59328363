//! The messages on a data connection, after the handshake. A client has one request open at a time.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tierline_proto::{BlockId, PeerCommand, PeerError};

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered by one `Sent` or `Refused` for each want, in order.
    Fetch(Vec<Want>),
    /// Answered by `Done` or `Refused`.
    Command(PeerCommand),
    /// Joins a queue pair to this connection, for as long as the connection lasts. The lane's
    /// number is that of the client's port. Answered by `LaneOpened` or `Refused`.
    OpenLane { lane: u8, endpoint: Endpoint },
    /// Asks for the test pattern. Answered by `Done`.
    Probe(Target),
    /// Asks for all of the range, checked by the holder. Answered by `Done` or `Refused`.
    Place(Want),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Want {
    pub block: BlockId,
    /// The holder sends what it has of exactly these bytes, and no others.
    pub range: Range<u32>,
    pub target: Target,
}

/// Where the receiver wants the bytes.
#[derive(Debug, Serialize, Deserialize)]
pub enum Target {
    /// On the connection, after the reply.
    Stream,
    /// In registered memory of any kind, before the reply. The range's first byte goes to
    /// `address`, and the holder may use each lane that has a key here.
    Memory { address: u64, keys: Vec<LaneKey> },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LaneKey {
    pub lane: u8,
    pub key: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// A sign of life, ahead of any other reply that takes long.
    Working,
    /// With the checksum of each piece that `range` touches.
    Sent {
        range: Range<u32>,
        checksums: Vec<u32>,
    },
    Done,
    Refused(PeerError),
    LaneOpened(Endpoint),
    /// Ends the connection. Bytes may still be on their way until the client fences its lanes.
    LaneFailed(LaneFault),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LaneFault {
    pub lane: u8,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkLayer {
    InfiniBand,
    Ethernet,
}

/// How to reach an RDMA port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortAddress {
    pub layer: LinkLayer,
    pub lid: u16,
    pub gid: [u8; 16],
    /// As verbs encode it: 1 is 256 bytes, and 5 is 4096.
    pub mtu: u8,
}

/// One end of a reliable connection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    pub port: PortAddress,
    pub queue_pair: u32,
    pub first_packet: u32,
}
