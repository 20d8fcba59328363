//! The record of one file's uncommitted writes, which lets the next agent commit them.

use std::path::PathBuf;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tierline_proto::{BlockInfo, Extent, RequestId, Timestamp};
use tierline_store::{Journal, StoreError};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Record {
    /// Starts a batch. Whichever agent commits it does so under this id, so it applies once.
    Begin { commit: RequestId, append: bool },
    /// These extents' bytes are in their blocks. An append names its request, since a repeat of it
    /// would not land on the same bytes.
    Wrote { extents: Vec<Extent>, at: Timestamp, append: Option<RequestId> },
    /// The block has its replicas.
    Stored(BlockInfo),
    /// The bytes from this offset on will not be committed.
    Cut(u64),
    /// The last append of a batch that has been committed.
    Appended(RequestId),
}

/// Shared with the threads that copy the file's blocks. It has a file only while it has records.
pub struct WriteJournal {
    path: PathBuf,
    file: Mutex<Option<Journal<Record>>>,
}

impl WriteJournal {
    pub fn new(path: PathBuf) -> Self {
        Self { path, file: Mutex::new(None) }
    }

    pub fn replay(&self) -> Result<Vec<Record>, StoreError> {
        let (journal, records) = Journal::open(&self.path)?;
        *self.file.lock() = Some(journal);
        Ok(records)
    }

    pub fn append(&self, record: &Record) -> Result<(), StoreError> {
        let mut file = self.file.lock();
        match &mut *file {
            Some(journal) => journal.append(record),
            None => file.insert(Journal::open(&self.path)?.0).append(record),
        }
    }

    /// Forgets every record, and keeps `last` in their place.
    pub fn reset(&self, last: Option<Record>) -> Result<(), StoreError> {
        let mut file = self.file.lock();
        match (&mut *file, last) {
            (Some(journal), Some(last)) => journal.rewrite([last]),
            _ => file.take().map_or(Ok(()), Journal::remove),
        }
    }
}
