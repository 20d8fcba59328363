//! Which of a channel's shared memory is free to be filled again.

use std::sync::Arc;

use tierline_pod_proto::limits::{self, MAX_SHARED_BYTES};
use tierline_pod_proto::{SharedMemory, Slot};

use crate::process;

/// All but [`Slot::STAGING`], whose pinned pages a forked child may not inherit.
const SLOTS: usize = limits::SLOTS - 1;
/// Less than this would only multiply the sizes.
const LEAST_BYTES: usize = 64 << 10;
/// A batch that is kept keeps all of its memory, so it is given at most this much too much.
const MOST_WASTE: usize = 2;

#[derive(Default)]
pub struct Slots {
    slots: [Option<Filled>; SLOTS],
    clock: u64,
}

struct Filled {
    memory: Arc<SharedMemory>,
    used_at: u64,
    /// After a fork, a child may be reading a batch in this memory for as long as it lives.
    forks: u64,
}

impl Slots {
    pub fn size_for(len: usize) -> usize {
        len.clamp(LEAST_BYTES, MAX_SHARED_BYTES).next_power_of_two()
    }

    pub fn take(&mut self, len: usize) -> Option<(Slot, Arc<SharedMemory>)> {
        self.clock += 1;
        self.slots.iter_mut().zip(0..).find_map(|(slot, number)| {
            let unused = Arc::get_mut(&mut slot.as_mut()?.memory).is_some();
            // Read second, so that no fork can come between a batch's life and this check.
            slot.take_if(|filled| filled.forks != process::forks());
            let filled = slot
                .as_mut()
                .filter(|it| unused && (len..=len * MOST_WASTE).contains(&it.memory.len()))?;
            filled.used_at = self.clock;
            Some((Slot(number), Arc::clone(&filled.memory)))
        })
    }

    /// Empties the slot that has been unused for longest. A batch there keeps its memory.
    pub fn vacate(&mut self) -> Slot {
        let oldest = (0..SLOTS)
            .min_by_key(|&number| self.slots[number].as_ref().map(|it| it.used_at))
            .unwrap_or(0);
        self.slots[oldest] = None;
        Slot(oldest as u8)
    }

    pub fn fill(
        &mut self,
        Slot(number): Slot,
        memory: SharedMemory,
        forks: u64,
    ) -> Arc<SharedMemory> {
        let filled = Filled { memory: Arc::new(memory), used_at: self.clock, forks };
        Arc::clone(&self.slots[usize::from(number)].insert(filled).memory)
    }
}
