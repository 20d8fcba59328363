//! A child process that is started again whenever it dies.

use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpid, getppid, kill_process,
    set_parent_process_death_signal, waitid,
};

/// A child that lived this long is restarted at once.
const HEALTHY_AFTER: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const KILL_WAIT: Duration = Duration::from_secs(5);

pub struct Child(Arc<Shared>);

struct Shared {
    name: String,
    pid_file: PathBuf,
    life: Mutex<Life>,
    changed: Condvar,
}

#[derive(Default)]
struct Life {
    /// Cleared before the process is reaped, so it is never another's.
    pid: Option<Pid>,
    /// How the last process ended.
    ended: Option<Result<ExitStatus, String>>,
    /// Until a child has worked once, a failure is its answer and not an accident.
    proven: bool,
    retired: bool,
}

impl Child {
    pub fn start(name: &str, mut command: Command, pid_file: PathBuf) -> Result<Self> {
        // In a group of its own, it does not get the terminal's Ctrl-C, and is stopped in order.
        command.stdin(Stdio::null()).stdout(Stdio::null()).process_group(0);
        let parent = getpid();
        let die_with_parent = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(parent) { Ok(()) } else { Err(ErrorKind::BrokenPipe.into()) }
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(die_with_parent) };

        let (life, changed) = (Mutex::default(), Condvar::new());
        let shared = Arc::new(Shared { name: name.into(), pid_file, life, changed });
        let supervisor = Arc::clone(&shared);
        // The death signal is tied to the thread that spawns, so that thread outlives the child.
        thread::Builder::new()
            .name(name.into())
            .spawn(move || supervisor.supervise(&mut command))
            .with_context(|| format!("cannot start {name}"))?;
        Ok(Self(shared))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn mark_proven(&self) {
        self.0.life.lock().proven = true;
    }

    pub fn check_started(&self) -> Result<()> {
        let life = self.0.life.lock();
        match &life.ended {
            Some(Err(cause)) if life.retired => bail!("cannot start {}: {cause}", self.name()),
            Some(_) if life.retired => bail!("{} did not start; its error is above", self.name()),
            _ => Ok(()),
        }
    }

    /// The process that runs now is the last.
    pub fn retire(&self) {
        self.0.life.lock().retired = true;
        self.0.changed.notify_all();
    }

    /// Asks the process to stop, and kills it if it has not in time. Succeeds if it exits with 0.
    pub fn stop(&self, patience: Duration) -> Result<()> {
        self.retire();
        let (name, mut life) = (self.name(), self.0.life.lock());
        if !self.0.end_by(&mut life, Signal::TERM, patience)? {
            self.0.end_by(&mut life, Signal::KILL, KILL_WAIT)?;
            bail!("{name} did not stop within {patience:?}, and was killed");
        }
        match &life.ended {
            Some(Ok(status)) if !status.success() => bail!("{name} ended with {status}"),
            Some(Err(cause)) => bail!("{name} was not running: {cause}"),
            _ => Ok(()),
        }
    }
}

impl Shared {
    fn supervise(&self, command: &mut Command) {
        let mut pause = Duration::ZERO;
        let mut life = self.life.lock();
        while !life.retired {
            let started = Instant::now();
            let ended = self.run_once(command, &mut life).map_err(|error| error.to_string());
            life.retired |= !life.proven;
            if started.elapsed() >= HEALTHY_AFTER {
                pause = Duration::ZERO;
            }
            if !life.retired {
                let how = ended.as_ref().map_or_else(String::clone, ExitStatus::to_string);
                tracing::warn!("{} ended ({how}); starting it again", self.name);
            }
            life.ended = Some(ended);
            self.changed.notify_all();
            self.changed.wait_while_for(&mut life, |life| !life.retired, pause);
            pause = (2 * pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        }
    }

    fn run_once(
        &self,
        command: &mut Command,
        life: &mut MutexGuard<Life>,
    ) -> io::Result<ExitStatus> {
        let mut process = command.spawn()?;
        let pid = Pid::from_child(&process);
        life.pid = Some(pid);
        let draft = self.pid_file.with_extension("new");
        let written = fs::write(&draft, format!("{}\n", process.id()));
        if let Err(error) = written.and_then(|()| fs::rename(&draft, &self.pid_file)) {
            tracing::warn!(%error, path = ?self.pid_file, "cannot write a pid file");
        }
        let exited = MutexGuard::unlocked(life, || {
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), options))
        });
        life.pid = None;
        // While it is being replaced the old pid stays, so that a reader always finds the file.
        if (life.retired || !life.proven)
            && let Err(error) = fs::remove_file(&self.pid_file)
        {
            tracing::warn!(%error, path = ?self.pid_file, "cannot remove a pid file");
        }
        exited?;
        process.wait()
    }

    /// Whether the process has ended within the time.
    fn end_by(&self, life: &mut MutexGuard<Life>, signal: Signal, time: Duration) -> Result<bool> {
        if let Some(pid) = life.pid {
            kill_process(pid, signal).with_context(|| format!("cannot signal {}", self.name))?;
        }
        self.changed.wait_while_for(life, |life| life.pid.is_some(), time);
        Ok(life.pid.is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, pid_file: PathBuf) -> Child {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        Child::start("child", command, pid_file).unwrap()
    }

    fn eventually<T>(found: impl Fn() -> Option<T>) -> T {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            if let Some(value) = found() {
                return value;
            }
            assert!(Instant::now() < deadline, "it never happened");
            thread::sleep(Duration::from_millis(5));
        }
    }

    #[test]
    fn a_child_that_has_worked_is_started_again_and_an_unclean_stop_is_an_error() {
        let folder = tempfile::tempdir().unwrap();
        let pid_file = folder.path().join("pid");
        let child = shell("exec sleep 600", pid_file.clone());
        let pid = || Pid::from_raw(fs::read_to_string(&pid_file).ok()?.trim().parse().ok()?);
        let first = eventually(pid);
        child.mark_proven();
        kill_process(first, Signal::KILL).unwrap();
        eventually(|| pid().filter(|second| *second != first));
        let error = child.stop(Duration::from_secs(60)).unwrap_err().to_string();
        assert!(error.contains("SIGTERM"), "{error}");
        assert!(!pid_file.exists());
    }

    #[test]
    fn a_child_that_fails_before_it_has_worked_is_given_up() {
        let folder = tempfile::tempdir().unwrap();
        let child = shell("exit 1", folder.path().join("pid"));
        let error = eventually(|| child.check_started().err());
        assert!(error.to_string().contains("did not start"), "{error}");
    }
}
