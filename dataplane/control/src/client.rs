use std::io::ErrorKind;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tierline_proto::handshake::HandshakeError;
use tierline_proto::{
    ClusterId, ClusterKey, MetaError, NodeStatus, Reply, Request, VolumeId, VolumeInfo, VolumeSpec,
    frame,
};

use crate::{CallError, connection::Connection};

/// Each idle connection costs the server a thread.
const MAX_IDLE_CONNECTIONS: usize = 16;

/// Clones share a pool of connections, and any number of threads may call at once.
#[derive(Clone)]
pub struct MetaClient(Arc<Shared>);

struct Shared {
    address: String,
    key: ClusterKey,
    cluster: OnceLock<ClusterId>,
    idle: Mutex<Vec<Connection>>,
}

impl MetaClient {
    /// `address` is `host:port`, resolved at each connect. Without a `cluster`, the client keeps to
    /// the first that it meets.
    pub fn new(address: String, key: ClusterKey, cluster: Option<ClusterId>) -> Self {
        let cluster = cluster.map_or_else(OnceLock::new, OnceLock::from);
        Self(Arc::new(Shared { address, key, cluster, idle: Mutex::default() }))
    }

    pub fn address(&self) -> &str {
        &self.0.address
    }

    /// The cluster that the client was given, or else has met.
    pub fn cluster(&self) -> Option<ClusterId> {
        self.0.cluster.get().copied()
    }

    /// One try, and a second only if a pooled connection turns out to have been closed.
    pub fn call(&self, request: &Request) -> Result<Reply, CallError> {
        let request =
            frame::encode(request).map_err(|error| MetaError::Invalid(error.to_string()))?;
        let pooled = self.0.idle.lock().pop();
        if let Some(connection) = pooled {
            match self.exchange(connection, &request) {
                Err(CallError::Unreachable(cause)) if cause.kind() != ErrorKind::TimedOut => {}
                outcome => return outcome,
            }
        }
        self.exchange(self.connect()?, &request)
    }

    fn connect(&self) -> Result<Connection, CallError> {
        let Shared { address, key, cluster, .. } = &*self.0;
        let rejected = |cause| CallError::from_handshake(address, cause);
        let (connection, found) = Connection::open(address, key).map_err(rejected)?;
        match *cluster.get_or_init(|| found) {
            expected if expected == found => Ok(connection),
            expected => Err(rejected(HandshakeError::Cluster { expected, found })),
        }
    }

    fn exchange(&self, mut connection: Connection, request: &[u8]) -> Result<Reply, CallError> {
        let outcome = connection.exchange(request);
        let mut idle = self.0.idle.lock();
        match outcome {
            Ok(response) => {
                if idle.len() < MAX_IDLE_CONNECTIONS {
                    idle.push(connection);
                }
                Ok(response?)
            }
            Err(cause) => {
                // Whatever broke this one has most likely broken the others.
                idle.clear();
                Err(CallError::unreachable(&self.0.address, cause))
            }
        }
    }

    pub fn create_volume(&self, spec: &VolumeSpec) -> Result<VolumeInfo, CallError> {
        self.ask_volume(&Request::CreateVolume(spec.clone()))
    }

    /// Succeeds also when there is no such volume.
    pub fn delete_volume(&self, volume: VolumeId) -> Result<(), CallError> {
        match self.call(&Request::DeleteVolume(volume))? {
            Reply::Done => Ok(()),
            _ => Err(self.wrong_reply()),
        }
    }

    pub fn resize_volume(&self, volume: VolumeId, capacity: u64) -> Result<VolumeInfo, CallError> {
        self.ask_volume(&Request::ResizeVolume { volume, capacity })
    }

    pub fn find_volume(&self, name: &str) -> Result<Option<VolumeInfo>, CallError> {
        match self.ask_volume(&Request::FindVolume { name: name.into() }) {
            Err(CallError::Refused(MetaError::NoVolume)) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    pub fn volume(&self, volume: VolumeId) -> Result<VolumeInfo, CallError> {
        self.ask_volume(&Request::GetVolume(volume))
    }

    /// One page, in id order; empty at the end.
    pub fn list_volumes(&self, after: Option<VolumeId>) -> Result<Vec<VolumeInfo>, CallError> {
        match self.call(&Request::ListVolumes { after })? {
            Reply::Volumes(volumes) => Ok(volumes),
            _ => Err(self.wrong_reply()),
        }
    }

    /// Every node that has ever joined.
    pub fn nodes(&self) -> Result<Vec<NodeStatus>, CallError> {
        match self.call(&Request::ListNodes)? {
            Reply::Nodes(nodes) => Ok(nodes),
            _ => Err(self.wrong_reply()),
        }
    }

    fn ask_volume(&self, request: &Request) -> Result<VolumeInfo, CallError> {
        match self.call(request)? {
            Reply::Volume(volume) => Ok(volume),
            _ => Err(self.wrong_reply()),
        }
    }

    fn wrong_reply(&self) -> CallError {
        let address = &self.0.address;
        CallError::Rejected(format!("{address}: its reply does not fit the request"))
    }
}
