//! A throwaway `tierline up`: the surest way to learn whether a real one would work.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use tempfile::TempDir;
use tierline_proto::{ByteSize, NodeReport};

use crate::status;

const PATIENCE: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Trial {
    up: Child,
    folder: TempDir,
}

impl Trial {
    /// Each block has one copy, on the node that wrote it.
    pub fn start(nodes: usize, tiers: ByteSize, options: &[&str]) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("tierline-doctor-").tempdir();
        let folder = folder.context("cannot make a temporary folder; set TMPDIR")?;
        let log = fs::File::create(folder.path().join("log"))?;
        let mut command = Command::new(env::current_exe().context("cannot find this program")?);
        command.arg("up").args((0..nodes).map(|node| folder.path().join(node.to_string())));
        command.arg("--state").arg(folder.path().join("state")).args(options);
        command.args(["--dram", &tiers.0.to_string(), "--nvme", &tiers.0.to_string()]);
        command.args(["--replicas", "1", "--log", "error"]);
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        let mut trial = Self { up: command.spawn().context("cannot run `tierline up`")?, folder };
        trial.await_ready().map(|()| trial)
    }

    pub fn mount(&self, node: usize) -> PathBuf {
        self.folder.path().join(node.to_string())
    }

    pub fn report(&self, node: usize) -> Result<NodeReport> {
        let status = status::read(&self.mount(node))?;
        let own = status.nodes.into_iter().find(|node| node.name == status.node);
        Ok(own.context("the node is missing from its own status")?.report)
    }

    fn await_ready(&mut self) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            let ended = self.up.try_wait()?;
            let log = fs::read_to_string(self.folder.path().join("log"))?;
            if let Some(status) = ended {
                let last_error = log.rsplit_once("error: ").map(|(_, error)| error.trim());
                bail!("{}", last_error.unwrap_or(&format!("`tierline up` ended with {status}")));
            }
            if log.lines().any(|line| line.starts_with("ready")) {
                return Ok(());
            }
            thread::sleep(POLL_INTERVAL);
        }
        bail!("`tierline up` was not ready within {PATIENCE:?}; run it with --log info")
    }

    fn stop(&mut self) -> Result<()> {
        if self.up.try_wait()?.is_none() {
            kill_process(Pid::from_child(&self.up), Signal::TERM)?;
        }
        let deadline = Instant::now() + PATIENCE;
        while self.up.try_wait()?.is_none() {
            if Instant::now() > deadline {
                self.up.kill()?;
                bail!("it had to be killed");
            }
            thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            // Deleting would enter its mounts.
            self.folder.disable_cleanup(true);
            tracing::warn!("cannot stop the trial in {:?}: {error:#}", self.folder.path());
        }
    }
}
