//! Keeps a lock owner's calls on one file from overlapping.
//!
//! Taking a lock and closing the file each change both the meta server and the mount's table of
//! lockers. Were they to interleave, the table could forget an owner that holds a lock, and no later
//! close would release it.

use std::collections::HashSet;

use parking_lot::{Condvar, Mutex};
use tierline_proto::Ino;

#[derive(Default)]
pub struct Turns {
    /// At most one for each thread.
    taken: Mutex<HashSet<(Ino, u64)>>,
    ended: Condvar,
}

pub struct Turn<'a>(&'a Turns, (Ino, u64));

impl Turns {
    pub fn take(&self, ino: Ino, owner: u64) -> Turn<'_> {
        let mut taken = self.taken.lock();
        while !taken.insert((ino, owner)) {
            self.ended.wait(&mut taken);
        }
        Turn(self, (ino, owner))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.taken.lock().remove(&self.1);
        self.0.ended.notify_all();
    }
}
