//! A fixed set of buffers in one region, which RDMA registers once.

use std::{
    fmt, io,
    ops::{Deref, DerefMut},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use tierline_proto::limits::{BLOCK_BYTES, PIECE_BYTES};

use crate::{Region, View};

const LARGE_BUFFER_BYTES: usize = BLOCK_BYTES as usize;
/// Holds a small file, or a small read that straddles two pieces.
pub const SMALL_BUFFER_BYTES: usize = 2 * PIECE_BYTES as usize;
const SMALL_BUFFERS: usize = 128;

/// Memory is touched lazily and reused last in, first out, so a quiet pool stays small and warm.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    region: Arc<Region>,
    /// Large buffers lie before this offset, and small ones from it on.
    small_start: usize,
    free: Mutex<Free>,
    returned: Condvar,
}

/// Stacks of offsets into the region.
struct Free {
    large: Vec<usize>,
    small: Vec<usize>,
}

impl Pool {
    /// That many buffers of a block each, and 16 MiB of small ones.
    pub fn new(large_buffers: usize) -> io::Result<Self> {
        let small_start = large_buffers.saturating_mul(LARGE_BUFFER_BYTES);
        let len = small_start.saturating_add(SMALL_BUFFERS * SMALL_BUFFER_BYTES);
        let region = Region::anonymous(len)?;
        region.prefer_huge_pages(small_start);
        let free = Mutex::new(Free {
            large: (0..small_start).step_by(LARGE_BUFFER_BYTES).rev().collect(),
            small: (small_start..len).step_by(SMALL_BUFFER_BYTES).rev().collect(),
        });
        Ok(Self(Arc::new(Shared { region, small_start, free, returned: Condvar::new() })))
    }

    /// A buffer of `len` bytes, which still holds what its last user left.
    ///
    /// `None` if `len` exceeds a block, or if no buffer came free within `wait`.
    pub fn take(&self, len: usize, wait: Duration) -> Option<Buffer> {
        if len > LARGE_BUFFER_BYTES {
            return None;
        }
        let started = Instant::now();
        let mut free = self.0.free.lock();
        loop {
            let small = if len <= SMALL_BUFFER_BYTES { free.small.pop() } else { None };
            if let Some(offset) = small.or_else(|| free.large.pop()) {
                return Some(Buffer { pool: self.0.clone(), offset, len });
            }
            self.0.returned.wait_for(&mut free, wait.checked_sub(started.elapsed())?);
        }
    }

    pub fn region(&self) -> &Arc<Region> {
        &self.0.region
    }
}

/// Writable bytes, aligned to 4 KiB, that go back to their pool on drop.
pub struct Buffer {
    pool: Arc<Shared>,
    offset: usize,
    len: usize,
}

impl Buffer {
    pub fn region(&self) -> &Arc<Region> {
        &self.pool.region
    }

    /// Ends the writing. The buffer returns to the pool with its last view.
    pub fn freeze(self) -> View {
        let range = self.offset..self.offset + self.len;
        View::of_buffer(self, range)
    }

    fn start(&self) -> *mut u8 {
        self.pool.region.as_ptr().wrapping_add(self.offset)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the slot lies in the region, holds `len` bytes and is this buffer's until drop.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`; the region is writable, and `&mut self` excludes other borrows.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut free = self.pool.free.lock();
        let is_large = self.offset < self.pool.small_start;
        if is_large { &mut free.large } else { &mut free.small }.push(self.offset);
        drop(free);
        // Not every waiter can use a small buffer.
        self.pool.returned.notify_all();
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer of {} bytes at {}", self.len, self.offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Duration = Duration::ZERO;

    #[test]
    fn small_requests_fall_back_to_large_buffers_and_none_overlap() {
        let pool = Pool::new(2).unwrap();
        let mut taken: Vec<_> = std::iter::from_fn(|| pool.take(SMALL_BUFFER_BYTES, NOW)).collect();
        assert_eq!(taken.len(), SMALL_BUFFERS + 2);
        taken.iter_mut().zip(0..).for_each(|(buffer, mark)| buffer.fill(mark));
        for (buffer, mark) in taken.iter().zip(0..) {
            assert!(buffer.iter().all(|byte| *byte == mark));
            assert!(buffer.as_ptr().addr().is_multiple_of(4096));
        }
    }

    #[test]
    fn the_buffer_returned_last_is_taken_first() {
        let pool = Pool::new(4).unwrap();
        let [first, second] = [(); 2].map(|()| pool.take(1 << 20, NOW).unwrap());
        let address = second.as_ptr();
        drop((first, second));
        assert_eq!(pool.take(1 << 20, NOW).unwrap().as_ptr(), address);
    }

    #[test]
    fn a_frozen_buffer_returns_with_its_last_view() {
        let pool = Pool::new(1).unwrap();
        assert!(pool.take(LARGE_BUFFER_BYTES + 1, NOW).is_none());
        let part = pool.take(LARGE_BUFFER_BYTES, NOW).unwrap().freeze().slice(1..2);
        assert!(pool.take(LARGE_BUFFER_BYTES, Duration::from_millis(5)).is_none());
        let waiter = std::thread::spawn(move || pool.take(1 << 20, Duration::from_secs(60)));
        drop(part);
        assert!(waiter.join().unwrap().is_some());
    }
}
