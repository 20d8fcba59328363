//! A test's processes, under a watchdog.
//!
//! Only these processes hold FUSE descriptors or enter a mount. Killing them all therefore aborts
//! every connection and frees every caller, so no test can hang.

use std::collections::HashMap;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use rustix::process::{WaitId, WaitIdOptions, waitid};

const TEST_DEADLINE: Duration = Duration::from_secs(240);
const CONDITION_DEADLINE: Duration = Duration::from_secs(60);

type Children = Mutex<HashMap<String, Child>>;

pub struct Processes {
    children: Arc<Children>,
    _watchdog: mpsc::Sender<()>,
}

impl Processes {
    pub fn new() -> Self {
        let children = Arc::new(Children::default());
        let (watched, (sender, ended)) = (children.clone(), mpsc::channel());
        thread::spawn(move || {
            let mut wait = TEST_DEADLINE;
            while ended.recv_timeout(wait) == Err(mpsc::RecvTimeoutError::Timeout) {
                eprintln!("the test overran {TEST_DEADLINE:?}: killing its processes");
                kill_all(&watched);
                wait = Duration::from_secs(1);
            }
        });
        Self { children, _watchdog: sender }
    }

    /// `take` may take the child's pipes. The child dies with the test's thread.
    pub fn start<T>(&self, name: &str, command: &mut Command, take: fn(&mut Child) -> T) -> T {
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let taken = take(&mut child);
        assert!(self.children.lock().insert(name.into(), child).is_none(), "{name} runs already");
        taken
    }

    pub fn count(&self) -> usize {
        self.children.lock().len()
    }

    pub fn pid(&self, name: &str) -> Pid {
        Pid::from_child(&self.children.lock()[name])
    }

    /// Returns once every thread has stopped, which is some time after the signal.
    pub fn freeze(&self, name: &str) {
        self.signal(name, Signal::STOP);
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG;
        await_some(|| waitid(WaitId::Pid(self.pid(name)), options).unwrap());
    }

    pub fn thaw(&self, name: &str) {
        self.signal(name, Signal::CONT);
    }

    fn signal(&self, name: &str, signal: Signal) {
        kill_process(self.pid(name), signal).unwrap();
    }

    pub fn end(&self, name: &str, signal: Signal) -> ExitStatus {
        self.signal(name, signal);
        let status = await_some(|| self.children.lock().get_mut(name)?.try_wait().unwrap());
        self.children.lock().remove(name);
        status
    }

    pub fn end_all(&self) {
        kill_all(&self.children);
        let gone = |child: &mut Child| !matches!(child.try_wait(), Ok(None));
        let deadline = Instant::now() + CONDITION_DEADLINE;
        while !self.children.lock().values_mut().all(gone) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(10));
        }
    }
}

fn kill_all(children: &Children) {
    for (name, child) in children.lock().iter_mut() {
        if let Err(error) = child.kill() {
            eprintln!("cannot kill {name}: {error}");
        }
    }
}

#[track_caller]
pub fn await_some<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + CONDITION_DEADLINE;
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "the condition never held");
        thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    await_some(|| condition().then_some(()));
}
