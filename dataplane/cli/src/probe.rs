//! `tierline probe`

use std::path::PathBuf;

use anyhow::Result;

/// Exit 0 if an agent answers on its socket
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tierline probe --state /var/lib/tierline/agent")]
pub struct Args {
    /// The agent's state folder
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    tierline_keeper::ask_status(&args.state)?;
    Ok(())
}
