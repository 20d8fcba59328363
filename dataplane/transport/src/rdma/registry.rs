//! What one device may read and write: the pool for good, and the regions that it lately sent from.

use std::collections::HashSet;
use std::io;
use std::sync::{Arc, Weak};

use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use tierline_memory::Region;

use super::verbs::{Device, Registration};
use crate::limits::REGISTERED_REGIONS;

pub struct Registry {
    pub device: Arc<Device>,
    /// The only memory that peers can write to.
    pub pool: Arc<Registration>,
    pool_id: u64,
    cache: Arc<Mutex<Cache<Arc<Registration>>>>,
}

impl Registry {
    /// Beside `pool`, at most `budget` bytes stay registered between transfers.
    pub fn new(device: Arc<Device>, pool: &Region, budget: u64) -> io::Result<Self> {
        let registration = Arc::new(Registration::for_receiving(&device, pool)?);
        let cache = Arc::new(Mutex::new(Cache::new(budget)));
        Ok(Self { device, pool: registration, pool_id: pool.id(), cache })
    }

    pub fn for_sending(&self, region: &Region) -> io::Result<Arc<Registration>> {
        let id = region.id();
        if id == self.pool_id {
            return Ok(self.pool.clone());
        }
        if let Some(registration) = self.cache.lock().get(id) {
            return Ok(registration);
        }
        // Registering and deregistering are slow, so both happen outside the lock.
        let registration = Arc::new(Registration::for_sending(&self.device, region)?);
        let mut cache = self.cache.lock();
        let is_new = cache.watched.insert(id);
        let _evicted = cache.insert(id, registration.clone(), region.len() as u64);
        drop(cache);
        if is_new {
            let cache = Arc::downgrade(&self.cache);
            region.on_unmap(Box::new(move || forget(&cache, id)));
        }
        Ok(registration)
    }
}

fn forget(cache: &Weak<Mutex<Cache<Arc<Registration>>>>, id: u64) {
    if let Some(cache) = cache.upgrade() {
        let mut cache = cache.lock();
        cache.watched.remove(&id);
        let _removed = cache.remove(id);
        drop(cache);
    }
}

/// By region id, the least recently used first.
struct Cache<T> {
    entries: LinkedHashMap<u64, (T, u64)>,
    bytes: u64,
    budget: u64,
    /// Regions that will say when they are unmapped, even if they have been evicted.
    watched: HashSet<u64>,
}

impl<T: Clone> Cache<T> {
    fn new(budget: u64) -> Self {
        Self { entries: LinkedHashMap::new(), bytes: 0, budget, watched: HashSet::new() }
    }

    fn get(&mut self, id: u64) -> Option<T> {
        self.entries.to_back(&id).map(|(value, _)| value.clone())
    }

    /// Returns what had to go.
    fn insert(&mut self, id: u64, value: T, bytes: u64) -> Vec<T> {
        let mut evicted = Vec::from_iter(self.remove(id));
        self.entries.insert(id, (value, bytes));
        self.bytes += bytes;
        while (self.bytes > self.budget || self.entries.len() > REGISTERED_REGIONS)
            && let Some((&oldest, _)) = self.entries.front()
        {
            evicted.extend(self.remove(oldest));
        }
        evicted
    }

    fn remove(&mut self, id: u64) -> Option<T> {
        let (value, bytes) = self.entries.remove(&id)?;
        self.bytes -= bytes;
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_keeps_to_its_budget_and_evicts_the_least_recently_used() {
        let mut cache = Cache::new(10);
        assert!(cache.insert(1, 'a', 4).is_empty() && cache.insert(2, 'b', 4).is_empty());
        assert_eq!(cache.get(1), Some('a'));
        assert_eq!(cache.insert(3, 'c', 4), ['b']);
        assert_eq!(cache.insert(3, 'd', 4), ['c']);
        assert_eq!(cache.insert(4, 'e', 11), ['a', 'd', 'e']);
        assert_eq!(cache.bytes, 0);
    }
}
