//! A volume's size and use as this node last heard them, so that a write can fail promptly.
//!
//! The meta server has the last word, at the commit.

use std::sync::Arc;

use parking_lot::Mutex;
use tierline_proto::{VolumeInfo, VolumeSpec};

pub struct Quota(Mutex<State>);

struct State {
    info: VolumeInfo,
    spec: Arc<VolumeSpec>,
    /// Bytes written on this node and not yet committed.
    unpublished: u64,
    /// Counts this node's changes, each of which outdates the figures that are on their way.
    changes: u64,
}

impl Quota {
    pub fn new(info: VolumeInfo) -> Self {
        Self(Mutex::new(State {
            spec: Arc::new(info.spec.clone()),
            info,
            unpublished: 0,
            changes: 0,
        }))
    }

    pub fn spec(&self) -> Arc<VolumeSpec> {
        self.0.lock().spec.clone()
    }

    /// Counts the unpublished bytes as used.
    pub fn info(&self) -> VolumeInfo {
        let state = self.0.lock();
        VolumeInfo { used: state.info.used.saturating_add(state.unpublished), ..state.info.clone() }
    }

    pub fn has_room(&self, bytes: u64) -> bool {
        let state = self.0.lock();
        state.info.used.saturating_add(state.unpublished + bytes) <= state.spec.capacity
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

    pub fn changed(&self, used: u64) {
        let mut state = self.0.lock();
        (state.info.used, state.changes) = (used, state.changes + 1);
    }

    /// One file's unpublished bytes went from `before` to `after`.
    pub fn shift(&self, before: u64, after: u64) {
        let mut state = self.0.lock();
        state.unpublished = state.unpublished + after - before;
    }
}
