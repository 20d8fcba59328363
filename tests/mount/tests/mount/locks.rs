//! flock, fcntl and OFD locks, between nodes.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::{io, mem, ptr, thread};

use libc::{F_RDLCK, F_UNLCK, F_WRLCK};

use crate::harness::*;

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Flock,
    Process,
    OpenFile,
}

pub const KINDS: [Kind; 3] = [Kind::Flock, Kind::Process, Kind::OpenFile];

fn checked(outcome: i32) -> io::Result<()> {
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn fcntl(fd: RawFd, command: i32, mode: i32, start: i64, len: i64) -> io::Result<libc::flock> {
    let mut lock =
        libc::flock { l_type: mode as i16, l_whence: 0, l_start: start, l_len: len, l_pid: 0 };
    // SAFETY: each lock command takes a pointer to one `flock`.
    checked(unsafe { libc::fcntl(fd, command, &mut lock) }).map(|()| lock)
}

impl Kind {
    /// On the whole file. `mode` is `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    fn set(self, fd: RawFd, mode: i32, wait: bool) -> io::Result<()> {
        let command = match (self, wait) {
            (Self::Process, true) => libc::F_SETLKW,
            (Self::Process, false) => libc::F_SETLK,
            (Self::OpenFile, true) => libc::F_OFD_SETLKW,
            (Self::OpenFile, false) => libc::F_OFD_SETLK,
            (Self::Flock, _) => {
                let operation = match mode {
                    F_RDLCK => libc::LOCK_SH,
                    F_WRLCK => libc::LOCK_EX,
                    _ => libc::LOCK_UN,
                };
                let blocking = if wait { 0 } else { libc::LOCK_NB };
                // SAFETY: flock takes no pointers.
                return checked(unsafe { libc::flock(fd, operation | blocking) });
            }
        };
        fcntl(fd, command, mode, 0, 0).map(drop)
    }

    pub fn take(self, file: &File, mode: i32) -> io::Result<()> {
        self.set(file.as_raw_fd(), mode, true)
    }

    pub fn try_take(self, file: &File, mode: i32) -> bool {
        let outcome = self.set(file.as_raw_fd(), mode, false);
        outcome.map_err(|error| assert_eq!(error.raw_os_error(), Some(libc::EAGAIN))).is_ok()
    }

    /// Returns once a new process holds an exclusive lock.
    fn holder(self, path: &Path) -> Child {
        let path = std::ffi::CString::new(path.to_str().unwrap()).unwrap();
        let mut command = Command::new("sleep");
        // SAFETY: the closure makes only system calls, on a string that it owns.
        unsafe {
            command.pre_exec(move || {
                // Closing any descriptor of the file at exec would end a process's lock.
                libc::close_range(3, u32::MAX, 0);
                self.set(libc::open(path.as_ptr(), libc::O_RDWR), F_WRLCK, true)
            })
        };
        command.arg("600").spawn().unwrap()
    }
}

#[test]
fn s15_each_kind_of_lock_excludes_across_nodes() {
    on_two_nodes(|_, a, b| {
        for kind in KINDS {
            let name = format!("{kind:?}");
            let (here, there) = (open_rw(a.join(&name)), open_rw(b.join(&name)));
            assert!(kind.try_take(&here, F_WRLCK), "{kind:?}");
            assert!(!kind.try_take(&there, F_WRLCK) && !kind.try_take(&there, F_RDLCK), "{kind:?}");
            assert!(kind.try_take(&here, F_RDLCK) && kind.try_take(&there, F_RDLCK), "{kind:?}");
            assert!(!kind.try_take(&there, F_WRLCK), "{kind:?}");
            assert!(kind.try_take(&here, F_UNLCK) && kind.try_take(&there, F_WRLCK), "{kind:?}");
            close(there);
            kind.take(&here, F_WRLCK).unwrap();
        }
    });
}

#[test]
fn record_locks_split_and_name_what_stands_in_the_way() {
    on_two_nodes(|_, a, b| {
        let files = (open_rw(a.join("file")), open_rw(b.join("file")));
        let (here, there) = (files.0.as_raw_fd(), files.1.as_raw_fd());
        fcntl(here, libc::F_SETLK, F_WRLCK, 0, 300).unwrap();
        fcntl(here, libc::F_SETLK, F_UNLCK, 100, 100).unwrap();
        fcntl(there, libc::F_OFD_SETLK, F_WRLCK, 100, 100).unwrap();
        assert_eq!(errno(fcntl(there, libc::F_SETLK, F_RDLCK, 299, 5)), Errno::AGAIN);
        let found = fcntl(there, libc::F_OFD_GETLK, F_RDLCK, 150, 100).unwrap();
        assert_eq!((found.l_type.into(), found.l_start, found.l_len), (F_WRLCK, 200, 100));
        assert_eq!(
            i32::from(fcntl(there, libc::F_GETLK, F_WRLCK, 300, 0).unwrap().l_type),
            F_UNLCK
        );

        drop(File::open(a.join("file")).unwrap());
        fcntl(there, libc::F_SETLK, F_WRLCK, 0, 100).expect("any close ends a process's locks");
    });
}

#[test]
fn a_lock_carries_its_holders_writes_to_the_next() {
    on_two_nodes(|_, a, b| {
        for kind in KINDS {
            let name = format!("{kind:?}");
            fs::write(a.join(&name), 0u64.to_le_bytes()).unwrap();
            let drawn = in_parallel([a, b], |mount| {
                let file = open_rw(mount.join(&name));
                let draw = |_| {
                    kind.take(&file, F_WRLCK).unwrap();
                    let mut counter = [0; 8];
                    file.read_exact_at(&mut counter, 0).unwrap();
                    let ticket = u64::from_le_bytes(counter);
                    file.write_all_at(&(ticket + 1).to_le_bytes(), 0).unwrap();
                    kind.take(&file, F_UNLCK).unwrap();
                    thread::sleep(std::time::Duration::from_millis(2));
                    ticket
                };
                (0..60).map(draw).collect::<Vec<_>>()
            });
            let mut drawn = drawn.concat();
            drawn.sort_unstable();
            assert_eq!(drawn, Vec::from_iter(0..120), "{kind:?}");
        }
    });
}

#[test]
fn a_lock_ends_with_its_holder() {
    on_two_nodes(|_, a, b| {
        for kind in KINDS {
            let name = format!("{kind:?}");
            fs::write(a.join(&name), "").unwrap();
            let mut holder = kind.holder(&a.join(&name));
            let file = open_rw(b.join(&name));
            eventually("the holder has the lock", || {
                !(kind.try_take(&file, F_WRLCK) && kind.try_take(&file, F_UNLCK))
            });
            thread::scope(|scope| {
                scope.spawn(|| kind.take(&file, F_WRLCK).unwrap());
                holder.kill().unwrap();
                holder.wait().unwrap();
            });
            assert!(!kind.try_take(&open_rw(a.join(&name)), F_WRLCK), "{kind:?}");
        }
    });
}

#[test]
fn a_signal_interrupts_a_wait_and_leaves_no_lock() {
    extern "C" fn ignore(_: i32) {}
    on_two_nodes(|_, a, b| {
        // SAFETY: all zeros is a valid `sigaction`, without SA_RESTART, and the handler is empty.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            action.sa_sigaction = ignore as *const () as usize;
            checked(libc::sigaction(libc::SIGUSR1, &action, ptr::null_mut())).unwrap();
        }
        for kind in KINDS {
            let name = format!("{kind:?}");
            let (here, there) = (open_rw(a.join(&name)), open_rw(b.join(&name)));
            kind.take(&here, F_WRLCK).unwrap();
            let waiter = thread::spawn(move || (kind.take(&there, F_WRLCK), there));
            eventually("the wait ends", || {
                let id = std::os::unix::thread::JoinHandleExt::as_pthread_t(&waiter);
                // SAFETY: the thread has not been joined, so its id is valid.
                unsafe { libc::pthread_kill(id, libc::SIGUSR1) };
                waiter.is_finished()
            });
            let (outcome, _still_open) = waiter.join().unwrap();
            assert_eq!(errno(outcome), Errno::INTR, "{kind:?}");
            kind.take(&here, F_UNLCK).unwrap();
            assert!(kind.try_take(&here, F_WRLCK), "{kind:?}");
        }
    });
}

#[test]
fn a_lock_is_free_on_its_node_as_soon_as_close_returns() {
    on_two_nodes(|_, a, _| {
        for kind in KINDS {
            for round in 0..200 {
                let file = open_rw(a.join(format!("{kind:?}")));
                assert!(kind.try_take(&file, F_WRLCK), "{kind:?} in round {round}");
            }
        }
    });
}
