//! The last step of taking a lock: the new holder must not find old bytes in the page cache.
//!
//! Dropping them waits for the file's reads in flight. So it is not done on a serving thread, which
//! those reads need, nor on the thread that retries other files' locks.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::thread;

use fuser::ReplyEmpty;
use parking_lot::Mutex;
use tierline_proto::Ino;

use crate::failure::{Failure, Result};
use crate::locks::Attempt;
use crate::mount::Mount;

/// More requests than this for one file, or more files than this at once, get ENOLCK.
const MAX_GRANTS: usize = 4096;
const MAX_FILES: usize = 1024;

/// The locks that are taken and not yet answered. Each file here has a thread.
#[derive(Default)]
pub struct Grants(Mutex<HashMap<Ino, VecDeque<(Attempt, ReplyEmpty)>>>);

impl Grants {
    fn next(&self, ino: Ino) -> Option<(Attempt, ReplyEmpty)> {
        let mut files = self.0.lock();
        let next = files.get_mut(&ino)?.pop_front();
        if next.is_none() {
            files.remove(&ino);
        }
        next
    }
}

impl Mount {
    /// Answers a request whose lock the meta server has granted.
    pub fn grant(self: &Arc<Self>, attempt: Attempt, reply: ReplyEmpty) {
        match self.volume.is_cache_current(attempt.node.ino()) {
            Ok(true) => reply.ok(),
            Ok(false) => self.grant_later(attempt, reply),
            Err(error) => self.answer(attempt, Err(error.into()), reply),
        }
    }

    fn grant_later(self: &Arc<Self>, attempt: Attempt, reply: ReplyEmpty) {
        let (ino, mut files) = (attempt.node.ino(), self.grants.0.lock());
        if !files.contains_key(&ino) && files.len() < MAX_FILES {
            let mount = Arc::clone(self);
            let builder = thread::Builder::new().name("fuse-grants".into());
            match builder.spawn(move || mount.refresh_and_answer(ino)) {
                Ok(_) => drop(files.insert(ino, VecDeque::new())),
                Err(error) => tracing::warn!(%error, "cannot start a thread to finish a lock"),
            }
        }
        if let Some(queue) = files.get_mut(&ino).filter(|queue| queue.len() < MAX_GRANTS) {
            return queue.push_back((attempt, reply));
        }
        drop(files);
        self.answer(attempt, Err(Failure(libc::ENOLCK)), reply);
    }

    fn refresh_and_answer(&self, ino: Ino) {
        while let Some((attempt, reply)) = self.grants.next(ino) {
            self.answer(attempt, self.volume.refresh_cache(ino).map_err(Into::into), reply);
        }
    }

    /// A caller that hears of a failure must hold no lock.
    fn answer(&self, attempt: Attempt, outcome: Result<()>, reply: ReplyEmpty) {
        let Err(failure) = outcome else { return reply.ok() };
        reply.error(self.unlock(attempt.node.ino(), attempt.lock).err().unwrap_or(failure).into());
    }
}
