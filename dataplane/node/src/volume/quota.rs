//! A volume's size and use as this node last heard them, so that a write can fail promptly.
//!
//! The meta server has the last word, at the commit.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tierline_proto::{Attr, Ino, VolumeInfo, VolumeSpec};

pub struct Quota(Mutex<State>);

struct State {
    info: VolumeInfo,
    spec: Arc<VolumeSpec>,
    /// Bytes written on this node and not yet committed.
    unpublished: u64,
    /// What this node's writers have stored in files with no name, which the meta server does not
    /// count, so that deleting makes room at once.
    unlinked: HashMap<Ino, u64>,
    /// Counts this node's changes, each of which outdates the figures that are on their way.
    changes: u64,
}

impl State {
    fn used(&self) -> u64 {
        self.unlinked
            .values()
            .fold(self.info.used, |sum, bytes| sum.saturating_add(*bytes))
            .saturating_add(self.unpublished)
    }
}

impl Quota {
    pub fn new(info: VolumeInfo) -> Self {
        Self(Mutex::new(State {
            spec: Arc::new(info.spec.clone()),
            info,
            unpublished: 0,
            unlinked: HashMap::new(),
            changes: 0,
        }))
    }

    pub fn spec(&self) -> Arc<VolumeSpec> {
        self.0.lock().spec.clone()
    }

    /// Also counts the bytes that only this node knows of.
    pub fn info(&self) -> VolumeInfo {
        let state = self.0.lock();
        VolumeInfo { used: state.used(), ..state.info.clone() }
    }

    pub fn has_room(&self, bytes: u64) -> bool {
        let state = self.0.lock();
        state.used().saturating_add(bytes) <= state.spec.capacity
    }

    /// To be taken before asking for what [`Self::refresh`] is given.
    pub fn stamp(&self) -> u64 {
        self.0.lock().changes
    }

    pub fn refresh(&self, stamp: u64, mut info: VolumeInfo) {
        let mut state = self.0.lock();
        if state.changes != stamp {
            info.used = state.info.used;
        }
        (state.spec, state.info) = (Arc::new(info.spec.clone()), info);
    }

    pub fn charge_unlinked(&self, ino: Ino, bytes: u64) {
        let unlinked = &mut self.0.lock().unlinked;
        if bytes > 0 {
            unlinked.insert(ino, bytes)
        } else {
            unlinked.remove(&ino)
        };
    }

    pub fn changed(&self, used: u64, attrs: &[Attr]) {
        let mut state = self.0.lock();
        for attr in attrs {
            let bytes = if attr.nlink == 0 { attr.allocated } else { 0 };
            state.unlinked.entry(attr.ino).and_modify(|charged| *charged = bytes);
        }
        (state.info.used, state.changes) = (used, state.changes + 1);
    }

    /// One file's unpublished bytes went from `before` to `after`.
    pub fn shift(&self, before: u64, after: u64) {
        let mut state = self.0.lock();
        state.unpublished = state.unpublished + after - before;
    }
}
