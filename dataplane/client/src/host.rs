//! The routes from a volume into host memory.

use std::mem::MaybeUninit;
use std::sync::{Mutex, PoisonError};
use std::{fs, ptr, thread};

use rustix::mm::{Advice, madvise};
use tierline_pod_proto::{Reply, Request};

use crate::file::Open;
use crate::link::{Fault, Link, Served};
use crate::{Error, Mapping, Result, Route, Transfer, ordinary};

/// Below this, the kernel's page cache beats two round trips.
pub const LEAST_SHARED_BYTES: usize = 256 << 10;
/// Below this, asking for a loan costs more than the copy that it saves.
const LEAST_LENT_BYTES: usize = 16 << 20;
/// What a thread reads at a time: one block.
pub const WINDOW_BYTES: usize = 4 << 20;
/// Threads of one read. Some copy while the others wait for the agent.
const LANES: usize = 4;

type Buffer = [MaybeUninit<u8>];

impl Open {
    pub fn read_to_host(&self, offset: u64, buffer: &mut Buffer) -> Result<Transfer> {
        let Some(served) = self.served() else {
            return self.read_from(&self.file, Route::Ordinary, offset, buffer);
        };
        if self.is_passthrough() {
            return self.read_from(&self.file, Route::Lent, offset, buffer);
        }
        if buffer.len() < LEAST_SHARED_BYTES {
            return self.read_from(&self.file, Route::Ordinary, offset, buffer);
        }
        if buffer.len() >= LEAST_LENT_BYTES
            && let Ok((lent, _)) = borrow(served)
        {
            return self.read_from(&lent, Route::Lent, offset, buffer);
        }
        self.read_through_agent(served, offset, buffer)
    }

    fn read_through_agent(
        &self,
        served: Served<'_>,
        offset: u64,
        buffer: &mut Buffer,
    ) -> Result<Transfer> {
        let read = in_windows(offset, buffer, |offset, window| {
            served.call(|link| read_window(served, link, offset, window))
        });
        match read {
            Ok(bytes) => Ok(Transfer::by(Route::Shared, bytes)),
            Err(fault) => {
                let slower_because = Some(fault.into_reason("read", &self.path)?);
                Ok(Transfer {
                    slower_because,
                    ..self.read_from(&self.file, Route::Ordinary, offset, buffer)?
                })
            }
        }
    }

    fn read_from(
        &self,
        file: &fs::File,
        route: Route,
        offset: u64,
        buffer: &mut Buffer,
    ) -> Result<Transfer> {
        let read = match route {
            Route::Lent => in_windows(offset, buffer, |offset, window| {
                ordinary::read_fully(file, offset, window)
            }),
            _ => ordinary::read_fully(file, offset, buffer),
        };
        Ok(Transfer::by(route, read.map_err(|cause| Error::io("read", &self.path, cause))?))
    }

    /// The mapping that copies nothing, or why there is none.
    pub fn map_in_place(&self) -> Result<std::result::Result<Mapping, String>> {
        let Some(served) = self.served() else {
            return self.map_file(&self.file, self.len()?, Route::Ordinary).map(Ok);
        };
        match borrow(served) {
            Ok((lent, size)) => self.map_file(&lent, size, Route::Lent).map(Ok),
            Err(_) if self.is_passthrough() => {
                self.map_file(&self.file, self.len()?, Route::Lent).map(Ok)
            }
            Err(fault) => fault.into_reason("map", &self.path).map(Err),
        }
    }

    pub fn map(&self) -> Result<Mapping> {
        let reason = match self.map_in_place()? {
            Ok(mapping) => return Ok(mapping),
            Err(reason) => reason,
        };
        let len = self.len()?;
        let Some(served) = self.served().filter(|_| len <= most_to_copy()) else {
            return Ok(self.map_file(&self.file, len, Route::Ordinary)?.because(reason));
        };
        let mapping = Mapping::anonymous(len as usize)
            .map_err(|cause| Error::io("map", &self.path, cause))?;
        // SAFETY: the mapping is new, writable and that long.
        let buffer =
            unsafe { std::slice::from_raw_parts_mut(mapping.as_mut_ptr().cast(), mapping.len()) };
        let transfer = self.read_through_agent(served, 0, buffer)?;
        Ok(mapping.filled_by(&transfer).because(transfer.slower_because.unwrap_or(reason)))
    }

    fn map_file(&self, file: &fs::File, len: u64, route: Route) -> Result<Mapping> {
        Mapping::of_file(file, len as usize, route)
            .map_err(|cause| Error::io("map", &self.path, cause))
    }
}

/// A larger file is mapped through the mount, where the kernel can drop its pages again.
fn most_to_copy() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram * u64::from(system.mem_unit) / 4
}

/// The DRAM tier's own file, and its size.
fn borrow(served: Served<'_>) -> std::result::Result<(fs::File, u64), Fault> {
    served.call(|link| match link.exchange(&Request::Lend(served.ticket()?), None)? {
        (Reply::Lent { size }, Some(lent)) => Ok((lent.into(), size)),
        _ => Err(Fault::unexpected()),
    })
}

fn read_window(
    served: Served<'_>,
    link: &mut Link,
    offset: u64,
    window: &mut Buffer,
) -> std::result::Result<usize, Fault> {
    let (into, memory) = link.memory(WINDOW_BYTES)?;
    let len = window.len() as u32;
    match link.ask(&Request::Read { ticket: served.ticket()?, offset, len, into })? {
        Reply::Read { bytes } if bytes <= len => {
            // The kernel's read, which comes next, fails where this copy would crash.
            make_writable(&mut window[..bytes as usize]).map_err(|cause| {
                Fault::declined(format!("the buffer is not ordinary writable memory: {cause}"))
            })?;
            // SAFETY: both hold `len` bytes, and the agent has finished with its own.
            unsafe {
                ptr::copy_nonoverlapping(
                    memory.as_ptr(),
                    window.as_mut_ptr().cast(),
                    bytes as usize,
                )
            };
            Ok(bytes as usize)
        }
        _ => Err(Fault::unexpected()),
    }
}

/// Faults the pages in for writing. Before Linux 5.14 it does nothing, and cannot fail.
fn make_writable(buffer: &mut Buffer) -> rustix::io::Result<()> {
    let lead = buffer.as_ptr().addr() % rustix::param::page_size();
    let start = buffer.as_mut_ptr().wrapping_sub(lead).cast();
    // SAFETY: the advice changes no contents.
    let populate = |len| unsafe { madvise(start, len, Advice::LinuxPopulateWrite) };
    // Read-only memory and unknown advice give the same error, but only the latter for no bytes.
    populate(lead + buffer.len()).or_else(|cause| populate(0).map_or(Ok(()), |()| Err(cause)))
}

/// Fills `buffer` on several threads. Returns how far it is filled from its start.
fn in_windows<E: Send>(
    offset: u64,
    buffer: &mut Buffer,
    read: impl Fn(u64, &mut Buffer) -> std::result::Result<usize, E> + Sync,
) -> std::result::Result<usize, E> {
    in_lanes(offset, buffer.len(), buffer.chunks_mut(WINDOW_BYTES), read)
}

/// The same for `len` bytes of any memory, cut into `windows` of [`WINDOW_BYTES`].
pub fn in_lanes<W, E: Send>(
    offset: u64,
    len: usize,
    windows: impl Iterator<Item = W> + Send,
    read: impl Fn(u64, W) -> std::result::Result<usize, E> + Sync,
) -> std::result::Result<usize, E> {
    let lanes = len.div_ceil(WINDOW_BYTES).min(LANES);
    let reached = Ok(len);
    let state = Mutex::new((windows.zip((0..).step_by(WINDOW_BYTES)), reached));
    let lock = || state.lock().unwrap_or_else(PoisonError::into_inner);
    let next = || match &mut *lock() {
        (windows, Ok(end)) => windows.next().filter(|(_, start)| start < end),
        (_, Err(_)) => None,
    };
    let lane = || {
        while let Some((window, start)) = next() {
            match (read(offset + start as u64, window), &mut lock().1) {
                (Ok(bytes), Ok(end)) if bytes < WINDOW_BYTES => *end = (start + bytes).min(*end),
                (Ok(_), _) => {}
                (Err(error), outcome) => *outcome = Err(error),
            }
        }
    };
    thread::scope(|scope| {
        // Without more threads, this one does it all.
        (1..lanes)
            .map_while(|_| thread::Builder::new().spawn_scoped(scope, lane).ok())
            .for_each(drop);
        lane();
    });
    state.into_inner().unwrap_or_else(PoisonError::into_inner).1
}
