//! `tierline meta`

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::Result;
use tierline_meta::{Server, ServerConfig};
use tierline_proto::limits::META_PORT;

use crate::options::Membership;
use crate::signals::Stop;

/// Run the meta server, which keeps the names, the extent maps and the locks
#[derive(clap::Args)]
#[command(after_help = "Example:
  tierline meta --state /var/lib/tierline/meta --key-file /etc/tierline/key")]
pub struct Args {
    /// The folder for its database; created if missing
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// Where agents reach it
    #[arg(long, value_name = "ADDR:PORT", default_value_t = (Ipv4Addr::UNSPECIFIED, META_PORT).into())]
    listen: SocketAddr,
    #[command(flatten)]
    membership: Membership,
}

pub fn run(Args { state, listen, membership }: Args) -> Result<()> {
    let stop = Stop::on_signal()?;
    let (key, cluster) = (membership.key()?, membership.cluster_id);
    let server = Server::start(ServerConfig { state, listen, key, cluster })?;
    tracing::info!(address = %server.address(), "ready");
    stop.wait();
    Ok(server.stop()?)
}
