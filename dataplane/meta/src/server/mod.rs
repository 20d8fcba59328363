//! The meta server as a process sees it: a state folder, a port and a few threads.

mod connection;
mod driver;

use std::fs::{DirBuilder, File, TryLockError};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::{io, sync::Arc};

use tierline_proto::{ClusterId, ClusterKey, MetaError};

use self::{connection::Acceptor, driver::Driver};
use crate::store::{Sqlite, Store, StoreError};
use crate::{Machine, Now, OpenError, Result};

#[derive(Clone, Debug)]
pub struct ServerConfig {
    /// Created if it is missing.
    pub state: PathBuf,
    pub listen: SocketAddr,
    pub key: ClusterKey,
    /// The cluster that the state must belong to. Without it, new state makes a new cluster.
    pub cluster: Option<ClusterId>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "the state folder {0:?} is in use by another meta server; stop it, or use another folder"
    )]
    InUse(PathBuf),
    #[error("cannot open the metadata in {state:?}: {cause}")]
    Store { state: PathBuf, cause: StoreError },
    #[error("cannot use the metadata in {state:?}: {cause}")]
    State { state: PathBuf, cause: OpenError },
    #[error("cannot listen on {address}: {cause}; choose another address or port")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("cannot start a thread: {0}")]
    Thread(io::Error),
}

/// Dropping it stops it too.
pub struct Server {
    address: SocketAddr,
    listener: Arc<TcpListener>,
    threads: Vec<JoinHandle<()>>,
    driver: Arc<Driver>,
    /// After `driver`, so that the database is closed before the folder is free.
    _lock: File,
}

impl Server {
    pub fn start(config: ServerConfig) -> Result<Self, StartError> {
        let ServerConfig { state, listen, key, cluster } = config;
        let lock = lock_folder(&state)?;
        let store = Sqlite::open(&state)
            .map_err(|cause| StartError::Store { state: state.clone(), cause })?;
        let syncer = store.syncer();
        let machine = Machine::open(Box::new(store), cluster, Now::read())
            .map_err(|cause| StartError::State { state, cause })?;
        let (address, listener) =
            bind(listen).map_err(|cause| StartError::Listen { address: listen, cause })?;

        let cluster = machine.cluster();
        let driver = Arc::new(Driver::new(machine, syncer));
        let listener = Arc::new(listener);
        let mut server =
            Self { address, listener: listener.clone(), threads: Vec::new(), driver, _lock: lock };
        server.spawn("meta-sync", |driver| driver.keep_syncing())?;
        server.spawn("meta-chores", |driver| driver.keep_house())?;
        server
            .spawn("meta-accept", move |driver| Acceptor { driver, key, cluster }.run(&listener))?;
        tracing::info!(%address, %cluster, "the meta server is listening");
        Ok(server)
    }

    fn spawn(
        &mut self,
        name: &str,
        work: impl FnOnce(Arc<Driver>) + Send + 'static,
    ) -> Result<(), StartError> {
        let driver = self.driver.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(|| work(driver));
        self.threads.push(thread.map_err(StartError::Thread)?);
        Ok(())
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Closes every connection and syncs. The folder and the port are free on return.
    pub fn stop(mut self) -> Result<()> {
        self.halt()
    }

    fn halt(&mut self) -> Result<()> {
        if self.threads.is_empty() {
            return Ok(());
        }
        self.driver.stop();
        // On Linux, this ends a blocked `accept`.
        if let Err(error) = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both) {
            tracing::warn!(%error, "cannot close the listening socket");
        }
        let mut outcome = Ok(());
        for thread in self.threads.drain(..) {
            thread.thread().unpark();
            if thread.join().is_err() {
                outcome = Err(MetaError::Store("one of its threads had panicked".into()));
            }
        }
        self.driver.sync().and(outcome)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Err(error) = self.halt() {
            tracing::error!(%error, "the meta server did not stop cleanly");
        }
    }
}

fn lock_folder(state: &Path) -> Result<File, StartError> {
    let failed = |cause: io::Error| StartError::Store { state: state.into(), cause: cause.into() };
    DirBuilder::new().recursive(true).mode(0o700).create(state).map_err(failed)?;
    // The folder's own name must survive a power cut too.
    File::open(state.join("..")).and_then(|parent| parent.sync_all()).map_err(failed)?;
    let lock = File::create(state.join("lock")).map_err(failed)?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(StartError::InUse(state.into())),
        Err(TryLockError::Error(cause)) => Err(failed(cause)),
    }
}

fn bind(address: SocketAddr) -> io::Result<(SocketAddr, TcpListener)> {
    let listener = TcpListener::bind(address)?;
    // Every agent connects at once after a restart, which would overflow the default of 128.
    rustix::net::listen(&listener, 4096)?;
    Ok((listener.local_addr()?, listener))
}
