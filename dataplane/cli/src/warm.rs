//! `tierline warm`

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fmt, fs};

use anyhow::{Context, Result};
use tierline_client::File;
use tierline_proto::{ByteSize, TierName};

use crate::process::say;
use crate::status;

const REDRAW_EVERY: Duration = Duration::from_millis(100);

/// Bring files, or all files under folders, into a GPU or DRAM tier of this node
///
/// Every GPU of a GPU tier gets a copy. Within a folder, a symbolic link is followed to a file, as in
/// a Hugging Face cache, but not to a folder.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tierline warm /data/model.safetensors --tier gpu --pin
  tierline warm /data/model.safetensors --tier gpu --unpin
  tierline warm /data/train --tier dram")]
pub struct Args {
    /// Files or folders on a volume
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The tier's name, as `tierline status` shows it
    #[arg(long, value_name = "NAME")]
    tier: TierName,
    /// Keep it in a GPU tier until it is unpinned or changed, or the node's agent restarts
    #[arg(long)]
    pin: bool,
    /// Let a GPU tier evict it again, and bring nothing in
    #[arg(long, conflicts_with = "pin")]
    unpin: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let (tier, before) = (args.tier.as_str(), status::read(&args.paths[0])?);
    let mut progress = Progress { files: 0, bytes: 0, drawn: None };
    let mut warm = |path: &Path| {
        let (file, earlier) = (File::open(path)?, progress.bytes);
        match args.unpin {
            true => file.unpin(tier)?,
            false => file.warm(tier, args.pin, |done| progress.advance(earlier + done))?,
        }
        progress.files += 1;
        Ok(())
    };
    let walked = args.paths.iter().try_for_each(|path| each_file(path, &mut warm));
    progress.erase();
    walked?;
    if args.unpin {
        return Ok(say(format_args!("unpinned {} in tier {tier}", count(progress.files)))?);
    }
    let own = before.nodes.iter().filter(|node| node.name == before.node);
    let report = own.flat_map(|node| &node.report.tiers).find(|it| it.name == args.tier);
    let report = report.filter(|it| it.capacity < progress.bytes);
    if let Some(capacity) = report.map(|it| ByteSize(it.capacity)) {
        tracing::warn!("tier {tier} has {capacity}, so the later files have evicted earlier ones");
    }
    let verb = if args.pin { "pinned" } else { "warmed" };
    Ok(say(format_args!("{verb} {progress} in tier {tier} of {}", before.node))?)
}

fn each_file(path: &Path, visit: &mut impl FnMut(&Path) -> Result<()>) -> Result<()> {
    if !path.is_dir() {
        // Opening a pipe would wait for its writer.
        anyhow::ensure!(path.is_file(), "{path:?} is neither a file nor a folder");
        return visit(path);
    }
    let failed = || format!("cannot list {path:?}");
    for entry in fs::read_dir(path).with_context(failed)? {
        let entry = entry.with_context(failed)?;
        let kind = entry.file_type().with_context(failed)?;
        let path = entry.path();
        if kind.is_dir() || path.is_file() {
            each_file(&path, visit)?;
        }
    }
    Ok(())
}

/// One line on a terminal. The work does not depend on it, so a failure to draw is ignored.
struct Progress {
    files: u64,
    bytes: u64,
    drawn: Option<Instant>,
}

impl Progress {
    fn advance(&mut self, bytes: u64) {
        self.bytes = bytes;
        if self.drawn.is_none_or(|at| at.elapsed() >= REDRAW_EVERY) && io::stderr().is_terminal() {
            self.drawn = Some(Instant::now());
            write!(io::stderr(), "\r\x1b[Kwarming: {self}").ok();
        }
    }

    fn erase(&self) {
        if self.drawn.is_some() {
            write!(io::stderr(), "\r\x1b[K").ok();
        }
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", count(self.files), ByteSize(self.bytes))
    }
}

fn count(files: u64) -> String {
    format!("{files} {}", if files == 1 { "file" } else { "files" })
}
