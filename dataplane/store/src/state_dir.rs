//! An agent's state folder: `format`, which is also its lock; `run`; and `tiers/NAME`.

use std::{
    fs::{self, File, TryLockError},
    io::{ErrorKind, Read, Write},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use crate::{
    error::{IoContext, Result, StoreError},
    header::Header,
    limits::LOCK_WAIT,
    memory_dir,
};

const HEADER: Header = Header { kind: "state", version: 1 };
pub(crate) const RUN: &str = "run";
pub(crate) const TIERS: &str = "tiers";

/// Keeps other processes out of a state folder until it is dropped.
#[derive(Debug)]
pub struct StateLock {
    _file: File,
}

/// Creates the folder if need be. Refuses one that is in use, or of a newer format.
pub fn lock_state(dir: &Path) -> Result<StateLock> {
    fs::create_dir_all(dir).at(dir)?;
    let path = dir.join("format");
    let mut file = File::options().read(true).append(true).create(true).open(&path).at(&path)?;
    lock(&file, dir)?;
    let mut found = Vec::new();
    (&file).take(4096).read_to_end(&mut found).at(&path)?;
    if found.is_empty() {
        file.write_all(HEADER.line().as_bytes()).and_then(|()| file.sync_all()).at(&path)?;
    } else {
        HEADER.strip(&found, &path)?;
    }
    Ok(StateLock { _file: file })
}

/// Locks `file`, which stands for the folder `dir`.
pub(crate) fn lock(file: &File, dir: &Path) -> Result<()> {
    let started = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::Error(error)) => return Err(error).at(dir),
            Err(TryLockError::WouldBlock) if started.elapsed() > LOCK_WAIT => {
                return Err(StoreError::InUse(dir.into()));
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

/// Gives back the memory of a stopped agent, as a reboot would: what was not written back is lost.
pub fn release_memory(state: &Path) -> Result<()> {
    if !state.try_exists().at(state)? {
        return Ok(());
    }
    let _lock = lock_state(state)?;
    dram_dirs(state)?.iter().try_for_each(|dir| memory_dir::release(dir))?;
    memory_dir::release(&state.join(RUN))
}

/// The DRAM tiers that earlier agents made.
pub(crate) fn dram_dirs(state: &Path) -> Result<Vec<PathBuf>> {
    let tiers = state.join(TIERS);
    match fs::read_dir(&tiers) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        listing => listing.at(&tiers)?.map(|entry| Ok(entry.at(&tiers)?.path())).collect(),
    }
}
