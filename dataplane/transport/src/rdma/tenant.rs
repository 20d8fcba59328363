//! The windows that are open: whose they are, and how many there may be.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use tierline_proto::ByteSize;

use super::fabric::Fabric;
use super::topology::{self, Gpu};
use super::window::{Access, Memory, Span, Window};
use crate::limits::{BAR1_PAGE_BYTES, HOST_WINDOW_BYTES, MAX_WINDOWS};

/// One owner of foreign memory, such as a client's connection. Its keys die when it is dropped.
pub struct Tenant {
    id: u64,
    fabric: Result<Arc<Fabric>, String>,
}

impl Tenant {
    pub(crate) fn new(fabric: Result<Arc<Fabric>, String>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), fabric }
    }

    /// Why no window can be opened on this node, with the remedy.
    pub fn rdma_off(&self) -> Option<&str> {
        self.fabric.as_ref().err().map(String::as_str)
    }

    /// The window of a recent [`Self::open`], if it is still open.
    pub fn find(&self, span: Span, access: Access) -> Option<Arc<Window>> {
        self.fabric.as_ref().ok()?.windows.0.lock().find(&Key { tenant: self.id, span, access })
    }

    /// Registers `span`, unless it still is from a recent call. The error says why RDMA cannot
    /// reach it.
    ///
    /// # Safety
    /// Unless `memory` is a dma-buf, `span` is mapped in this process during the call. With
    /// [`Access::Receive`], no reference covers the bytes while they are fetched into.
    pub unsafe fn open(
        &self,
        memory: Memory,
        span: Span,
        access: Access,
    ) -> Result<Arc<Window>, String> {
        let fabric = self.fabric.as_ref().map_err(|why| format!("there is no RDMA: {why}"))?;
        let key = Key { tenant: self.id, span, access };
        if let Some(window) = self.find(span, access) {
            return Ok(window);
        }
        let (account, budget, ports) = match memory {
            Memory::Host => {
                let budget = HOST_WINDOW_BYTES.min(fabric.budget / 2);
                (Account::Host, budget, (0..fabric.ports.len()).collect())
            }
            Memory::DmaBuf { gpu, .. } | Memory::PeerMemory { gpu } => {
                let Gpu { place, bar1_bytes } = Gpu::find(gpu);
                let ports = topology::nearest(place.as_deref(), &fabric.places);
                // The other half is left for the pods' own use of RDMA.
                (Account::Gpu(place), bar1_bytes / 2, ports)
            }
        };
        let mut devices: Vec<_> =
            ports.into_iter().map(|port| &fabric.ports[port].registry.device).collect();
        devices.dedup_by_key(|device| device.name());
        if devices.is_empty() {
            return Err("no RDMA port shares a PCIe root complex with the GPU".to_owned());
        }
        let bytes = pages(span).saturating_mul(devices.len() as u64);
        let window = Arc::new(Window::new(span.len));
        let entry = Entry { window: window.clone(), account, bytes, used: Instant::now() };
        // Registering and deregistering are slow, so both happen outside the lock.
        let evicted = fabric.windows.0.lock().admit(key, entry, budget);
        drop(evicted.ok_or_else(|| {
            format!("the {} that may be registered at once are in use", ByteSize(budget))
        })?);
        for device in devices {
            // SAFETY: the caller's promise.
            if let Err(error) = unsafe { window.register(device, memory, span, access) } {
                self.close(span.buffer);
                return Err(explain(device.name(), memory, &error));
            }
        }
        Ok(window)
    }

    /// Kills the keys of every window onto one allocation.
    pub fn close(&self, buffer: u64) {
        self.close_where(|span| span.buffer == buffer);
    }

    fn close_where(&self, unwanted: impl Fn(&Span) -> bool) {
        if let Ok(fabric) = &self.fabric {
            fabric.windows.close_where(|key, _| key.tenant == self.id && unwanted(&key.span));
        }
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        self.close_where(|_| true);
    }
}

fn explain(device: &str, memory: Memory, error: &std::io::Error) -> String {
    let (what, needs) = match memory {
        Memory::Host => ("a shared buffer", "a higher locked-memory limit (ulimit -l)"),
        Memory::DmaBuf { .. } => ("a dma-buf", "Linux 5.12, a NIC such as mlx5, and room in BAR1"),
        Memory::PeerMemory { .. } => ("GPU memory", "the nvidia_peermem module, and room in BAR1"),
    };
    format!("{device} cannot register {what}: {error}; that needs {needs}")
}

/// The bytes of the whole BAR1 pages that `span` touches.
fn pages(span: Span) -> u64 {
    let len = span.len.saturating_add(span.start % BAR1_PAGE_BYTES);
    len.checked_next_multiple_of(BAR1_PAGE_BYTES).unwrap_or(u64::MAX)
}

#[derive(Default)]
pub struct Windows(Mutex<Table>);

impl Windows {
    pub fn close_idle(&self, idle: Duration) {
        self.close_where(|_, entry| entry.is_unused() && entry.used.elapsed() > idle);
    }

    fn close_where(&self, unwanted: impl Fn(&Key, &Entry) -> bool) {
        let closed = self.0.lock().take_where(unwanted);
        closed.iter().for_each(|entry| entry.window.revoke());
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    tenant: u64,
    span: Span,
    access: Access,
}

/// What a window's bytes count against. All GPUs whose place is unknown share one account.
#[derive(PartialEq, Eq)]
enum Account {
    Host,
    Gpu(Option<PathBuf>),
}

struct Entry {
    window: Arc<Window>,
    account: Account,
    bytes: u64,
    used: Instant,
}

impl Entry {
    fn is_unused(&self) -> bool {
        Arc::strong_count(&self.window) == 1
    }
}

/// The least recently used first.
#[derive(Default)]
struct Table(LinkedHashMap<Key, Entry>);

impl Table {
    fn find(&mut self, key: &Key) -> Option<Arc<Window>> {
        let entry = self.0.to_back(key).filter(|entry| entry.window.is_open())?;
        entry.used = Instant::now();
        Some(entry.window.clone())
    }

    /// Returns what had to go, or `None` if the windows in use leave no room.
    fn admit(&mut self, key: Key, new: Entry, budget: u64) -> Option<Vec<Entry>> {
        let others = || self.0.iter().filter(|(other, _)| **other != key);
        let share = |entry: &Entry| if entry.account == new.account { entry.bytes } else { 0 };
        let mut bytes =
            others().map(|(_, entry)| share(entry)).fold(new.bytes, u64::saturating_add);
        let mut count = others().count() + 1;
        let mut leaving = vec![key];
        for (key, entry) in others().filter(|(_, entry)| entry.is_unused()) {
            if count > MAX_WINDOWS || (bytes > budget && share(entry) > 0) {
                (bytes, count) = (bytes - share(entry), count - 1);
                leaving.push(*key);
            }
        }
        if bytes > budget || count > MAX_WINDOWS {
            return None;
        }
        let evicted = leaving.iter().filter_map(|key| self.0.remove(key)).collect();
        self.0.insert(key, new);
        Some(evicted)
    }

    fn take_where(&mut self, unwanted: impl Fn(&Key, &Entry) -> bool) -> Vec<Entry> {
        let found = self.0.iter().filter(|(key, entry)| unwanted(key, entry));
        let keys: Vec<_> = found.map(|(key, _)| *key).collect();
        keys.iter().filter_map(|key| self.0.remove(key)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The window, which is in use until it is dropped, and the sizes of those that had to go.
    fn admit(
        table: &mut Table,
        buffer: u64,
        account: Account,
        bytes: u64,
    ) -> Option<(Arc<Window>, Vec<u64>)> {
        let span = Span { buffer, start: 0, len: bytes };
        let window = Arc::new(Window::new(bytes));
        let entry = Entry { window: window.clone(), account, bytes, used: Instant::now() };
        let evicted = table.admit(Key { tenant: 1, span, access: Access::Receive }, entry, 10)?;
        Some((window, evicted.iter().map(|entry| entry.bytes).collect()))
    }

    #[test]
    fn only_unused_windows_of_the_same_gpu_make_room() {
        let (mut table, gpu) = (Table::default(), || Account::Gpu(None));
        admit(&mut table, 1, Account::Host, 9).unwrap();
        let _in_use = admit(&mut table, 2, gpu(), 4).unwrap();
        admit(&mut table, 3, gpu(), 3).unwrap();
        admit(&mut table, 4, gpu(), 2).unwrap();
        assert!(admit(&mut table, 5, gpu(), 7).is_none());
        assert!(admit(&mut table, 5, gpu(), u64::MAX).is_none());
        assert_eq!(admit(&mut table, 5, gpu(), 4).unwrap().1, [3]);
    }

    #[test]
    fn the_number_of_windows_is_bounded() {
        let mut table = Table::default();
        let mut next = |buffer| admit(&mut table, buffer, Account::Host, 0);
        let mut in_use: Vec<_> = (0..2 * MAX_WINDOWS as u64).map_while(&mut next).collect();
        assert_eq!(in_use.len(), MAX_WINDOWS);
        in_use.pop();
        assert_eq!(next(u64::MAX).unwrap().1.len(), 1);
    }

    #[test]
    fn a_span_costs_every_page_that_it_touches() {
        let cost = |start, len| pages(Span { buffer: 1, start, len });
        assert_eq!(cost(BAR1_PAGE_BYTES, BAR1_PAGE_BYTES), BAR1_PAGE_BYTES);
        assert_eq!(cost(BAR1_PAGE_BYTES - 1, 2), 2 * BAR1_PAGE_BYTES);
        assert_eq!(cost(1, u64::MAX), u64::MAX);
    }
}
