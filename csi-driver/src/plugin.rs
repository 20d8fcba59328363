//! The node plugin's two sockets, and the probe that says whether it may be relied on.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use tierline_control::MetaClient;
use tierline_keeper::{self as keeper, Keeper};
use tierline_proto::NodeName;
use tonic::codegen::tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::{Endpoint, Server};

use crate::csi::controller_server::ControllerServer;
use crate::csi::identity_server::IdentityServer;
use crate::csi::{ProbeRequest, identity_client::IdentityClient, node_server::NodeServer};
use crate::pluginregistration::registration_server::RegistrationServer;
use crate::{Controller, DRIVER_NAME};
use crate::{identity::Identity, mounter::Mounter, node::Node, registration::Registration};

const PROBE_DEADLINE: Duration = Duration::from_secs(5);

pub fn csi_socket(kubelet_dir: &Path) -> PathBuf {
    kubelet_dir.join("plugins").join(DRIVER_NAME).join("csi.sock")
}

/// The kubelet sends this path, percent-encoded, as `:authority`. The HTTP/2 server accepts a `%`
/// there only before an `@`.
pub fn registration_socket(kubelet_dir: &Path) -> PathBuf {
    kubelet_dir.join("plugins_registry").join(format!("{DRIVER_NAME}@reg.sock"))
}

pub struct PluginConfig {
    pub node_name: NodeName,
    /// The same path here as on the host.
    pub kubelet_dir: PathBuf,
    pub agent_state: PathBuf,
    /// With a meta server, the CSI socket serves the Controller too.
    pub meta: Option<MetaClient>,
}

/// Dropping it removes its sockets, and leaves every mount in place.
pub struct Plugin {
    config: PluginConfig,
    mounter: Arc<Mounter>,
    registration: Socket,
    csi: Socket,
}

impl Plugin {
    /// Blocks. The kubelet may call from now on, and is answered once [`Self::serve`] runs.
    pub fn bind(config: PluginConfig) -> anyhow::Result<Self> {
        let kubelet_dir = &config.kubelet_dir;
        ensure!(
            kubelet_dir.is_absolute() && kubelet_dir.is_dir(),
            "--kubelet-dir {kubelet_dir:?} is not an absolute path to a directory; \
             give the kubelet's --root-dir"
        );
        let mounter = Arc::new(Mounter::new(Keeper::start(&config.agent_state, DRIVER_NAME)));
        // The CSI socket comes first: the kubelet calls it as soon as it has seen the other.
        let csi = Socket::bind(csi_socket(kubelet_dir))?;
        let registration = Socket::bind(registration_socket(kubelet_dir))?;
        Ok(Self { config, mounter, registration, csi })
    }

    /// Returns only on an error.
    pub async fn serve(&self) -> anyhow::Result<()> {
        let controller = self.config.meta.clone().map(Controller::new);
        let node = Node { name: self.config.node_name.to_string(), mounter: self.mounter.clone() };
        let csi = Server::builder()
            .add_service(IdentityServer::new(Identity { controller: controller.is_some() }))
            .add_service(NodeServer::new(node))
            .add_optional_service(controller.map(ControllerServer::new))
            .serve_with_incoming(self.csi.incoming()?);
        let endpoint = self.csi.path.to_string_lossy().into_owned();
        let registration = Server::builder()
            .add_service(RegistrationServer::new(Registration { endpoint }))
            .serve_with_incoming(self.registration.incoming()?);
        tracing::info!(socket = ?self.csi.path, "serving");
        tokio::try_join!(csi, registration).map(drop).context("cannot serve the kubelet")
    }
}

/// Succeeds if the plugin serves and, unless the agent is down, holds every FUSE connection. The
/// agent can then be replaced without harm to any mount.
pub async fn probe(kubelet_dir: &Path, agent_state: &Path) -> anyhow::Result<()> {
    let socket = csi_socket(kubelet_dir);
    let call = async {
        let channel =
            Endpoint::from_shared(format!("unix:{}", socket.display()))?.connect().await?;
        anyhow::Ok(IdentityClient::new(channel).probe(ProbeRequest {}).await?)
    };
    tokio::time::timeout(PROBE_DEADLINE, call)
        .await
        .unwrap_or_else(|late| Err(late.into()))
        .with_context(|| format!("the plugin does not answer on {socket:?}"))?;
    let agent_state = agent_state.to_owned();
    match tokio::task::spawn_blocking(move || keeper::ask_status(&agent_state)).await? {
        Err(keeper::Error::NoAgent { .. }) => {}
        status => ensure!(
            status?.keepers.iter().any(|name| name == DRIVER_NAME),
            "the plugin does not hold the agent's mounts yet; if this lasts, see the plugin's log"
        ),
    }
    Ok(())
}

struct Socket {
    path: PathBuf,
    listener: UnixListener,
    inode: u64,
}

impl Socket {
    fn bind(path: PathBuf) -> anyhow::Result<Self> {
        let bind = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            match fs::remove_file(&path) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
            let listener = UnixListener::bind(&path)?;
            listener.set_nonblocking(true)?;
            fs::set_permissions(&path, Permissions::from_mode(0o600))?;
            Ok((listener, fs::metadata(&path)?.ino()))
        };
        let (listener, inode) = bind().with_context(|| format!("cannot listen on {path:?}"))?;
        Ok(Self { path, listener, inode })
    }

    fn incoming(&self) -> io::Result<UnixListenerStream> {
        tokio::net::UnixListener::from_std(self.listener.try_clone()?).map(UnixListenerStream::new)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // A successor may have put its own socket there already.
        if fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode)
            && let Err(error) = fs::remove_file(&self.path)
        {
            tracing::warn!(%error, path = ?self.path, "cannot remove a socket");
        }
    }
}
