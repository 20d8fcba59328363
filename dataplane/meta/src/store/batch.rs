use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included};

use serde::{Deserialize, Serialize};

use super::{Row, Scan, StoreError};

/// Writes that are applied together, and that can be read as a layer over other rows.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Batch(BTreeMap<Vec<u8>, Option<Vec<u8>>>);

impl Batch {
    pub fn put(&mut self, key: Vec<u8>, value: Vec<u8>) {
        self.0.insert(key, Some(value));
    }

    pub fn delete(&mut self, key: Vec<u8>) {
        self.0.insert(key, None);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each key with its new value, or with `None` if it is deleted.
    pub fn writes(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        self.0.iter().map(|(key, value)| (&key[..], value.as_deref()))
    }

    pub(crate) fn absorb(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    pub(crate) fn get_over(
        &self,
        key: &[u8],
        below: impl FnOnce() -> Result<Option<Vec<u8>>, StoreError>,
    ) -> Result<Option<Vec<u8>>, StoreError> {
        self.0.get(key).cloned().map_or_else(below, Ok)
    }

    pub(crate) fn scan_over(
        &self,
        scan: Scan<'_>,
        below: impl FnOnce(Scan<'_>) -> Result<Vec<Row>, StoreError>,
    ) -> Result<Vec<Row>, StoreError> {
        if scan.from >= scan.to {
            return Ok(Vec::new());
        }
        let writes = self.0.range::<[u8], _>((Included(scan.from), Excluded(scan.to)));
        if writes.clone().next().is_none() {
            return below(scan);
        }
        // Each deletion may hide one row from below.
        let hidden = writes.clone().filter(|(_, value)| value.is_none()).count();
        let limit = scan.limit.saturating_add(hidden);
        let mut rows = below(Scan { limit, ..scan })?;
        rows.retain(|(key, _)| !self.0.contains_key(key));
        let puts =
            writes.filter_map(|(key, value)| value.clone().map(|value| (key.clone(), value)));
        if scan.backwards {
            rows.extend(puts.rev().take(scan.limit));
            rows.sort_by(|a, b| b.0.cmp(&a.0));
        } else {
            rows.extend(puts.take(scan.limit));
            rows.sort_by(|a, b| a.0.cmp(&b.0));
        }
        rows.truncate(scan.limit);
        Ok(rows)
    }
}
