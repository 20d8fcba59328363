//! Keeps most of a mount's serving threads at rest.
//!
//! fuser starts a fixed number of threads, each with a request buffer of its own, and the kernel
//! wakes them in turn: every buffer would be resident and every cache cold. So a thread that finds
//! enough others reading rests at the end of its request, and gives its buffer's pages back. The
//! last reader to take a request wakes the thread that rested last.

use std::cell::Cell;
use std::ffi::c_void;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::mm::{Advice, madvise};

/// The requests that one mount can have blocked in the agent at once.
pub const THREADS: usize = 24;
/// Enough that one caller's requests, which overlap their predecessors' ends, wake nobody.
const READERS: usize = 3;
/// A buffer is worth its memory only while large writes keep coming.
const KEEP_BUFFER_FOR: Duration = Duration::from_secs(1);

thread_local! {
    /// The whole pages of this thread's request buffer that a write has made resident.
    static RESIDENT: Cell<Option<Pages>> = const { Cell::new(None) };
}

#[derive(Clone, Copy)]
struct Pages {
    start: *const u8,
    len: usize,
    used_at: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Serving,
    /// No thread goes back to reading. With `hold`, none begins a request either.
    Stopping {
        hold: bool,
    },
    /// No thread rests, so that each finds the end of the connection.
    Dismissed,
}

struct State {
    phase: Phase,
    reading: usize,
    /// Threads that have read a request and may not begin it.
    held: usize,
    busy: usize,
    resting: Vec<Thread>,
}

pub struct Crew {
    state: Mutex<State>,
    changed: Condvar,
}

/// One request. Drop it after the reply, since that may put the thread to rest.
pub struct Shift<'a>(&'a Crew);

impl Crew {
    pub fn new() -> Self {
        map_buffers_lazily();
        let state = State {
            phase: Phase::Serving,
            reading: THREADS,
            held: 0,
            busy: 0,
            resting: Vec::new(),
        };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    pub fn begin(&self) -> Shift<'_> {
        let mut state = self.state.lock();
        state.held += 1;
        self.changed.wait_while(&mut state, |state| state.phase == Phase::Stopping { hold: true });
        state.held -= 1;
        state.busy += 1;
        state.reading = state.reading.saturating_sub(1);
        if state.reading == 0
            && state.phase == Phase::Serving
            && let Some(relief) = state.resting.pop()
        {
            state.reading += 1;
            relief.unpark();
        }
        Shift(self)
    }

    /// Takes no more requests than the threads that are reading already get; with `hold`, those
    /// wait until this is called without it.
    pub fn stop(&self, hold: bool) {
        self.state.lock().phase = Phase::Stopping { hold };
        self.changed.notify_all();
    }

    pub fn is_stopping(&self) -> bool {
        matches!(self.state.lock().phase, Phase::Stopping { .. })
    }

    pub fn not_reading(&self) -> usize {
        let state = self.state.lock();
        state.held + state.busy + state.resting.len()
    }

    /// Whether every request that may run has ended by the deadline. Follows `stop` or `dismiss`.
    pub fn wait_until_idle(&self, deadline: Instant) -> bool {
        let at_work = |state: &mut State| {
            state.busy > 0 || state.held > 0 && state.phase != Phase::Stopping { hold: true }
        };
        let mut state = self.state.lock();
        self.changed.wait_while_until(&mut state, at_work, deadline);
        !at_work(&mut state)
    }

    pub fn dismiss(&self) {
        let mut state = self.state.lock();
        state.phase = Phase::Dismissed;
        state.resting.drain(..).for_each(|thread| thread.unpark());
        self.changed.notify_all();
    }

    fn end(&self) {
        let mut state = self.state.lock();
        state.busy -= 1;
        let rests = match state.phase {
            Phase::Serving => state.reading >= READERS,
            Phase::Stopping { .. } => true,
            Phase::Dismissed => false,
        };
        if state.phase != Phase::Serving {
            self.changed.notify_all();
        }
        if rests {
            state.resting.push(thread::current());
            drop(state);
            self.rest();
        } else {
            state.reading += 1;
            drop(state);
            release_unused_pages();
        }
    }

    fn rest(&self) {
        let me = thread::current().id();
        while self.state.lock().resting.iter().any(|thread| thread.id() == me) {
            release_unused_pages();
            match RESIDENT.get() {
                Some(_) => thread::park_timeout(KEEP_BUFFER_FOR),
                None => thread::park(),
            }
        }
    }
}

impl Shift<'_> {
    /// Notes the part of the request buffer that a write filled.
    ///
    /// # Safety
    /// `data` lies in a buffer that this thread owns for as long as it serves, and whose contents
    /// nothing reads once a request has ended.
    pub unsafe fn received(&self, data: &[u8]) {
        let page = rustix::param::page_size();
        let Some(aligned) = data.get(data.as_ptr().align_offset(page)..) else { return };
        let len = aligned.len() / page * page;
        if len > 0 {
            let len = len.max(RESIDENT.get().map_or(0, |pages| pages.len));
            let start = RESIDENT.get().map_or(aligned.as_ptr(), |pages| pages.start);
            if start == aligned.as_ptr() {
                RESIDENT.set(Some(Pages { start, len, used_at: Instant::now() }));
            }
        }
    }
}

impl Drop for Shift<'_> {
    fn drop(&mut self) {
        self.0.end();
    }
}

fn release_unused_pages() {
    let Some(pages) = RESIDENT.get() else { return };
    if pages.used_at.elapsed() < KEEP_BUFFER_FOR {
        return;
    }
    RESIDENT.set(None);
    let start = pages.start.cast::<c_void>().cast_mut();
    // SAFETY: by the contract of `received` these pages are this thread's own and their contents
    // are dead. It is not reading a request, so the kernel is not filling them.
    if let Err(error) = unsafe { madvise(start, pages.len, Advice::LinuxDontNeed) } {
        tracing::warn!(%error, "cannot release a request buffer's pages");
    }
}

/// fuser's buffers are 16 MiB of zeros each, which cost nothing as fresh mappings. But once one is
/// freed, glibc would take the next from its heap and clear it, unless its thresholds are fixed.
fn map_buffers_lazily() {
    #[cfg(target_env = "gnu")]
    for threshold in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: mallopt only sets a parameter, under the allocator's lock.
        unsafe { libc::mallopt(threshold, 8 << 20) };
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn wait_until(condition: impl Fn() -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !condition() {
            assert!(Instant::now() < deadline, "the crew never got there");
            thread::sleep(Duration::from_millis(1));
        }
    }

    #[test]
    fn spare_threads_rest_until_the_last_reader_is_busy() {
        let crew: &Crew = Box::leak(Box::new(Crew::new()));
        let (back, woken) = mpsc::channel();
        for resting in 1..=THREADS - READERS {
            let back = back.clone();
            thread::spawn(move || {
                drop(crew.begin());
                back.send(resting).unwrap();
            });
            wait_until(|| crew.state.lock().resting.len() == resting);
        }
        let blocked: Vec<_> = (0..READERS).map(|_| crew.begin()).collect();
        assert_eq!(woken.recv_timeout(PATIENCE), Ok(THREADS - READERS));
        assert_eq!(crew.state.lock().resting.len(), THREADS - READERS - 1);

        crew.stop(true);
        assert!(!crew.wait_until_idle(Instant::now()));
        crew.dismiss();
        drop(blocked);
        assert!(crew.wait_until_idle(Instant::now()));
        (1..THREADS - READERS).for_each(|_| assert!(woken.recv_timeout(PATIENCE).is_ok()));
    }
}
