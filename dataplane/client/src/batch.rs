//! Many small files in one call.
//!
//! The agent is sent names below one open directory, so that no file costs a FUSE request. What it
//! will not serve is opened in the ordinary way, which also finds the right error.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use tierline_pod_proto::limits::{BATCH_ALIGNMENT, LIST_BYTES, MAX_SHARED_BYTES, NAMES_PER_BATCH};
use tierline_pod_proto::{Fetched, Ioctl, Reply, Request, SharedMemory, Ticket};

use crate::link::{self, Fault, Link, Served};
use crate::{Error, File, Mapping, Result, Route, mount_table};

const FIRST_GUESS_BYTES: usize = 32 << 10;
/// Where paths have no directory on a volume in common, fewer than this are not worth a search.
const LEAST_GROUP: usize = 4;

/// The bytes of each file, in the order of the paths.
#[derive(Debug)]
pub struct Batch(Vec<Contents>);

#[derive(Debug)]
enum Contents {
    Shared { memory: Arc<SharedMemory>, start: u32, len: u32 },
    Mapped(Box<Mapping>),
    Owned(Vec<u8>),
}

impl Batch {
    /// # Panics
    /// If `index` is not below [`Batch::len`].
    pub fn get(&self, index: usize) -> &[u8] {
        match &self.0[index] {
            // SAFETY: the range was checked on arrival, and the memory is not offered to the agent
            // again while a batch has it.
            Contents::Shared { memory, start, len } => unsafe {
                std::slice::from_raw_parts(memory.as_ptr().add(*start as usize), *len as usize)
            },
            Contents::Mapped(mapping) => mapping.as_slice(),
            Contents::Owned(bytes) => bytes,
        }
    }

    /// # Panics
    /// As [`Batch::get`].
    pub fn route(&self, index: usize) -> Route {
        match &self.0[index] {
            Contents::Shared { .. } => Route::Shared,
            Contents::Mapped(mapping) => mapping.route(),
            Contents::Owned(_) => Route::Ordinary,
        }
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Reads each file whole. An error names the first path that failed.
pub fn read_batch(paths: &[impl AsRef<Path>]) -> Result<Batch> {
    let mut wishes: Vec<_> = paths
        .iter()
        .map(|path| Wish { path: path.as_ref().as_os_str().as_bytes(), state: State::Unasked })
        .collect();
    ask_agents(&mut wishes.iter_mut().collect::<Vec<_>>());
    wishes.into_iter().map(Wish::finish).collect::<Result<_>>().map(Batch)
}

struct Wish<'a> {
    path: &'a [u8],
    state: State,
}

enum State {
    Unasked,
    NoRoom(usize),
    TooLarge,
    Unusual,
    Read(Contents),
}

impl Wish<'_> {
    fn finish(self) -> Result<Contents> {
        let path = Path::new(OsStr::from_bytes(self.path));
        match self.state {
            State::Read(contents) => Ok(contents),
            State::TooLarge => Ok(Contents::Mapped(File::open(path)?.map()?.into())),
            _ => {
                fs::read(path).map(Contents::Owned).map_err(|cause| Error::io("read", path, cause))
            }
        }
    }
}

/// Serves what it can from the directory that all have in common, or else from those below it.
fn ask_agents(wishes: &mut [&mut Wish<'_>]) {
    let Some(first) = wishes.first().map(|wish| wish.path) else { return };
    let common = wishes.iter().fold(up_to_last_slash(first), |mut common, wish| {
        while !wish.path.starts_with(common) {
            common = up_to_last_slash(&common[..common.len() - 1]);
        }
        common
    });
    let path = OsStr::from_bytes(if common.is_empty() { b"." } else { common });
    if let Ok(directory) = fs::File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path)
        && let Some(answer) = link::identify(&directory, Ioctl::Ticket)
    {
        let served = Served { file: &directory, mount: answer.mount };
        return ask_agent(
            Directory { served, prefix: common.len(), ticket: Some(answer.ticket) },
            wishes,
        );
    }
    let subdirectory = |path| next_directory(path, common.len());
    wishes.sort_by_key(|wish| subdirectory(wish.path));
    for group in wishes.chunk_by_mut(|a, b| subdirectory(a.path) == subdirectory(b.path)) {
        if group.len() >= LEAST_GROUP && subdirectory(group[0].path).is_some() {
            ask_agents(group);
        }
    }
}

fn up_to_last_slash(path: &[u8]) -> &[u8] {
    &path[..path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1)]
}

fn next_directory(path: &[u8], from: usize) -> Option<&[u8]> {
    let rest = &path[from..];
    rest.iter().position(|byte| *byte == b'/').map(|slash| &rest[..slash])
}

struct Directory<'a> {
    served: Served<'a>,
    /// How many of each path's first bytes lead to it.
    prefix: usize,
    /// It came with the mount's identity, and saves the first request a round trip.
    ticket: Option<Ticket>,
}

/// What the agent cannot be asked for stays open, and is read through the mount.
fn ask_agent(mut directory: Directory<'_>, wishes: &mut [&mut Wish<'_>]) {
    let Directory { served, prefix, .. } = directory;
    let Ok(mounts) = mount_table::mounts_below(served.file) else { return };
    for wish in wishes.iter_mut() {
        let name = &wish.path[prefix..];
        let covers = |mount: &Vec<u8>| {
            name.strip_prefix(&mount[..]).is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
        };
        if name.len() >= libc::PATH_MAX as usize || name.contains(&0) || mounts.iter().any(covers) {
            wish.state = State::Unusual;
        }
    }
    // The first round guesses at sizes. The second knows those of the files that did not fit.
    for _round in 0..2 {
        let open = wishes
            .iter_mut()
            .filter(|wish| matches!(wish.state, State::Unasked | State::NoRoom(_)));
        let mut open: Vec<&mut Wish<'_>> = open.map(|wish| &mut **wish).collect();
        let mut done = 0;
        while done < open.len() {
            match served.call(|link| ask_some(&mut directory, link, &mut open[done..])) {
                Ok(asked) => done += asked,
                Err(_) => return,
            }
        }
    }
}

/// Asks for as many of the first wishes as one request takes, and returns how many.
fn ask_some(
    directory: &mut Directory<'_>,
    link: &mut Link,
    wishes: &mut [&mut Wish<'_>],
) -> std::result::Result<usize, Fault> {
    let guess = link.mean_file_bytes.unwrap_or(FIRST_GUESS_BYTES);
    let (mut names, mut room, mut count) = (Vec::new(), 0, 0);
    for wish in wishes.iter().take(NAMES_PER_BATCH) {
        let name = &wish.path[directory.prefix..];
        let len = if let State::NoRoom(len) = wish.state { len } else { guess + guess / 8 };
        let len = len.next_multiple_of(BATCH_ALIGNMENT);
        if names.len() + name.len() >= LIST_BYTES || room + len > MAX_SHARED_BYTES {
            break;
        }
        names.extend(name);
        names.push(0);
        (room, count) = (room + len, count + 1);
    }
    let (into, memory) = link.memory(room)?;
    let directory = directory.ticket.take().map_or_else(|| directory.served.ticket(), Ok)?;
    let fetched = match link.ask(&Request::ReadBatch { directory, names, into })? {
        Reply::Batch(fetched)
            if fetched.len() == count && fetched.iter().all(|it| fits(it, &memory)) =>
        {
            fetched
        }
        _ => return Err(Fault::unexpected()),
    };
    let mut bytes = 0;
    for (wish, fetched) in wishes.iter_mut().zip(fetched) {
        wish.state = match fetched {
            Fetched::At { start, len } => {
                State::Read(Contents::Shared { memory: Arc::clone(&memory), start, len })
            }
            Fetched::NoRoom { len } => State::NoRoom(len as usize),
            Fetched::TooLarge => State::TooLarge,
            Fetched::Unusual => State::Unusual,
        };
        if let Fetched::At { len, .. } | Fetched::NoRoom { len } = fetched {
            bytes += len as usize;
        }
    }
    link.mean_file_bytes = Some(bytes / count);
    Ok(count)
}

fn fits(fetched: &Fetched, memory: &SharedMemory) -> bool {
    match *fetched {
        Fetched::At { start, len } => start as usize + len as usize <= memory.len(),
        Fetched::NoRoom { len } => len as usize <= MAX_SHARED_BYTES / 2,
        Fetched::TooLarge | Fetched::Unusual => true,
    }
}
