//! Lets one thread at a time add, move or remove a block's copies. Readers need no claim.

use std::{collections::HashSet, time::Duration};

use parking_lot::{Condvar, Mutex};
use tierline_proto::BlockId;

#[derive(Default)]
pub(crate) struct Claims {
    taken: Mutex<HashSet<BlockId>>,
    released: Condvar,
}

pub(crate) struct Claim<'a> {
    claims: &'a Claims,
    pub blocks: Vec<BlockId>,
}

impl Claims {
    /// Takes all of `blocks` at once. A thread that has a claim must not wait for another.
    pub fn wait_for(&self, blocks: &[BlockId]) -> Claim<'_> {
        let mut taken = self.taken.lock();
        while blocks.iter().any(|block| taken.contains(block)) {
            self.released.wait(&mut taken);
        }
        let blocks = blocks.iter().copied().filter(|block| taken.insert(*block)).collect();
        Claim { claims: self, blocks }
    }

    /// Takes those of `blocks` that are free, in order, while `wanted` says so.
    pub fn take_free(
        &self,
        blocks: impl IntoIterator<Item = BlockId>,
        mut wanted: impl FnMut(BlockId) -> bool,
    ) -> Option<Claim<'_>> {
        let mut taken = self.taken.lock();
        let free = blocks.into_iter().filter(|block| !taken.contains(block));
        let blocks: Vec<_> = free.take_while(|block| wanted(*block)).collect();
        taken.extend(&blocks);
        drop(taken);
        (!blocks.is_empty()).then(|| Claim { claims: self, blocks })
    }

    pub fn try_take(&self, block: BlockId) -> Option<Claim<'_>> {
        self.take_free([block], |_| true)
    }

    /// Returns once some claim ends, or after `limit`.
    pub fn await_release(&self, limit: Duration) {
        self.released.wait_for(&mut self.taken.lock(), limit);
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut taken = self.claims.taken.lock();
        for block in &self.blocks {
            taken.remove(block);
        }
        self.claims.released.notify_all();
    }
}
