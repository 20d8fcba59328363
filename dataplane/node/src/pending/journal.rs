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
    /// The batch, as it is now, is about to go to the meta server.
    Sending,
}

/// Shared with the threads that copy the file's blocks.
pub struct WriteJournal {
    path: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// There is a file only while there are records.
    file: Option<Journal<Record>>,
    /// Its `Stored` records, some of which the writer has yet to hear of.
    stored: Vec<Record>,
}

fn is_stored(record: &Record) -> bool {
    matches!(record, Record::Stored(_))
}

impl WriteJournal {
    pub fn new(path: PathBuf) -> Self {
        Self { path, state: Mutex::default() }
    }

    pub fn replay(&self) -> Result<Vec<Record>, StoreError> {
        let (journal, records) = Journal::open(&self.path)?;
        let stored = records.iter().filter(|record| is_stored(record)).cloned().collect();
        *self.state.lock() = State { file: Some(journal), stored };
        Ok(records)
    }

    pub fn append(&self, record: &Record) -> Result<(), StoreError> {
        let mut state = self.state.lock();
        match &mut state.file {
            Some(journal) => journal.append(record)?,
            None => state.file.insert(Journal::open(&self.path)?.0).append(record)?,
        }
        state.stored.extend(is_stored(record).then(|| record.clone()));
        Ok(())
    }

    /// Puts `summary` in the place of every record but the `Stored` ones.
    pub fn condense(&self, summary: [Record; 2]) -> Result<(), StoreError> {
        let State { file, stored } = &mut *self.state.lock();
        let records = summary.into_iter().chain(stored.iter().cloned());
        file.as_mut().map_or(Ok(()), |journal| journal.rewrite(records))
    }

    /// Forgets every record, and keeps `last` in their place.
    pub fn reset(&self, last: Option<Record>) -> Result<(), StoreError> {
        let mut state = self.state.lock();
        match (&mut state.file, last) {
            (Some(journal), Some(last)) => journal.rewrite([last])?,
            _ => state.file.take().map_or(Ok(()), Journal::remove)?,
        }
        state.stored.clear();
        Ok(())
    }
}
