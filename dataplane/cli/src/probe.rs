//! `tierline probe`

use std::path::PathBuf;

use anyhow::{Result, ensure};

/// Exit 0 if an agent answers on its socket, and has been handed its node's mounts
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tierline probe --state /var/lib/tierline/agent")]
pub struct Args {
    /// The agent's state folder
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(
        tierline_keeper::ask_status(&args.state)?.handed_over,
        "the agent has not been handed its mounts; check the CSI plugin, or `tierline mount`"
    );
    Ok(())
}
