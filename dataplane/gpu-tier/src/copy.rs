//! One version of one file, in one allocation.

use std::collections::HashMap;
use std::ops::{Deref, Range};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tierline_device::{Device, Memory};
use tierline_proto::limits::{BLOCK_BYTES, PIECE_BYTES};
use tierline_proto::{BlockId, Extent, Ino, VolumeId, checksum};
use tierline_transport::{Network, Window};

use crate::Error;
use crate::limits::MAX_LEASES_PER_COPY;
use crate::outlet::Outlet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileVersion {
    pub volume: VolumeId,
    pub ino: Ino,
    pub data_version: u64,
    pub size: u64,
}

/// The bytes of a range of the file, and each extent in it with its block's span.
pub struct Chunk<B> {
    pub bytes: B,
    pub extents: Vec<(Extent, Range<u32>)>,
}

/// A block that lies whole in a copy, and so can be served to other nodes.
#[derive(Clone)]
pub struct WholeBlock {
    pub span: Range<u32>,
    /// Where the span starts in the file.
    offset: u64,
    checksums: Arc<[u32]>,
}

impl WholeBlock {
    /// For `pieces`, which [`checksum::widen`] has cut from the span.
    pub fn checksums(&self, pieces: &Range<u32>) -> Vec<u32> {
        let skipped = (pieces.start / PIECE_BYTES - self.span.start / PIECE_BYTES) as usize;
        let count = checksum::pieces(pieces.clone()).count();
        self.checksums.iter().skip(skipped).take(count).copied().collect()
    }

    /// Where a byte of the span lies in the file.
    pub fn offset_of(&self, at: u32) -> u64 {
        self.offset + u64::from(at - self.span.start)
    }
}

/// Whoever has an `Arc` of it keeps it from eviction.
pub struct FileCopy {
    file: FileVersion,
    outlet: Outlet,
    memory: Memory,
    allocation: OwnedFd,
    /// Held while a chunk is added.
    filling: Mutex<()>,
    filled: AtomicU64,
    /// Every block that it has bytes of.
    blocks: Mutex<HashMap<BlockId, Option<WholeBlock>>>,
    shared: AtomicBool,
    /// Sockets whose other ends clients keep for as long as they map the copy.
    leases: Mutex<Vec<OwnedFd>>,
    /// Its shelf's count of the bytes served.
    served: Arc<AtomicU64>,
}

impl FileCopy {
    pub(crate) fn allocate(
        device: &dyn Device,
        file: FileVersion,
        served: Arc<AtomicU64>,
    ) -> Result<Self, Error> {
        let (memory, allocation) = device.allocate_shareable(file.size as usize)?;
        Ok(Self {
            file,
            outlet: Outlet::default(),
            memory,
            allocation,
            filling: Mutex::default(),
            filled: AtomicU64::new(0),
            blocks: Mutex::default(),
            shared: AtomicBool::new(false),
            leases: Mutex::default(),
            served,
        })
    }

    pub fn file(&self) -> FileVersion {
        self.file
    }

    pub fn device(&self) -> &'static dyn Device {
        self.memory.device()
    }

    pub fn filled(&self) -> u64 {
        self.filled.load(SeqCst)
    }

    pub fn is_complete(&self) -> bool {
        self.filled() == self.file.size
    }

    /// Adds chunks from `source` until the copy is complete or the time is up. Any caller goes on
    /// where another stopped, so no request has to last as long as a large file takes.
    pub fn fill<B: Deref<Target = [u8]>, E: From<Error>>(
        &self,
        until: Instant,
        mut source: impl FnMut(Range<u64>) -> Result<Chunk<B>, E>,
    ) -> Result<(), E> {
        let Some(_turn) = self.filling.try_lock_until(until) else { return Ok(()) };
        while !self.is_complete() {
            let range = self.filled()..self.file.size.min(self.filled() + u64::from(BLOCK_BYTES));
            self.add(range.clone(), &source(range)?)?;
            if Instant::now() >= until {
                break;
            }
        }
        Ok(())
    }

    fn add(
        &self,
        range: Range<u64>,
        chunk: &Chunk<impl Deref<Target = [u8]>>,
    ) -> Result<(), Error> {
        if chunk.bytes.len() as u64 != range.end - range.start {
            return Err(Error::Changed);
        }
        self.memory.write(range.start as usize, &chunk.bytes)?;
        for (extent, span) in &chunk.extents {
            let whole = (extent.block_range() == *span).then(|| {
                let bytes = &chunk.bytes[(extent.offset - range.start) as usize..][..span.len()];
                let checksums = checksum::of_pieces(span.start, bytes).into();
                WholeBlock { span: span.clone(), offset: extent.offset, checksums }
            });
            self.blocks.lock().insert(extent.block, whole);
        }
        self.filled.store(range.end, SeqCst);
        Ok(())
    }

    pub fn check_readable(&self) -> Result<(), Error> {
        match (self.shared.load(SeqCst), self.is_complete()) {
            (true, _) => Err(Error::Shared),
            (false, false) => Err(Error::Incomplete),
            (false, true) => Ok(()),
        }
    }

    /// Copies up to `len` bytes to the start of `target`, on the same GPU. Returns how many.
    pub fn read_to_device(&self, offset: u64, len: usize, target: &Memory) -> Result<usize, Error> {
        let offset = offset.min(self.file.size) as usize;
        let len = len.min(self.memory.len() - offset);
        let (to, from) = (target.address_of(0, len)?, self.memory.address_of(offset, len)?);
        self.serve(len, || {
            let stream = self.device().stream()?;
            // SAFETY: both ranges were checked, and the stream ends before either borrow does.
            unsafe { stream.copy(to, from, len)? };
            stream.wait()
        })?;
        Ok(len)
    }

    pub fn read_to_host(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Error> {
        self.serve(bytes.len(), || self.memory.read(offset as usize, bytes))
    }

    /// A window onto the block, for a NIC that is about to send `len` bytes of it.
    pub fn expose(
        &self,
        network: &Network,
        block: &WholeBlock,
        len: usize,
    ) -> Result<Arc<Window>, String> {
        let window = self.outlet.window(network, &self.memory, block.offset, block.span.len())?;
        self.served.fetch_add(len as u64, SeqCst);
        Ok(window)
    }

    fn serve(
        &self,
        len: usize,
        copy: impl FnOnce() -> tierline_device::Result<()>,
    ) -> Result<(), Error> {
        self.check_readable()?;
        copy()?;
        // It may have been shared, and changed, meanwhile.
        self.check_readable()?;
        self.served.fetch_add(len as u64, SeqCst);
        Ok(())
    }

    /// The allocation, for a client. The copy stays until the other end of `lease` is closed.
    pub fn share(&self, lease: OwnedFd) -> Result<BorrowedFd<'_>, Error> {
        if !self.is_complete() {
            return Err(Error::Incomplete);
        }
        let mut leases = self.leases.lock();
        leases.retain(is_connected);
        if leases.len() >= MAX_LEASES_PER_COPY {
            return Err(Error::Crowded);
        }
        self.shared.store(true, SeqCst);
        leases.push(lease);
        Ok(self.allocation.as_fd())
    }

    pub(crate) fn is_leased(&self) -> bool {
        let mut leases = self.leases.lock();
        leases.retain(is_connected);
        !leases.is_empty()
    }

    pub(crate) fn whole_block(&self, block: BlockId) -> Option<WholeBlock> {
        self.blocks.lock().get(&block).cloned()?
    }

    pub(crate) fn has_any_of(&self, blocks: &[BlockId]) -> bool {
        let own = self.blocks.lock();
        blocks.iter().any(|block| own.contains_key(block))
    }
}

/// In doubt, it is: the next look will tell.
fn is_connected(socket: &OwnedFd) -> bool {
    let mut watched = [PollFd::new(socket, PollFlags::empty())];
    let polled = poll(&mut watched, Some(&Timespec::default()));
    polled.is_err() || !watched[0].revents().contains(PollFlags::HUP)
}
