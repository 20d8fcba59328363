//! Many small files in one call.

use std::path::Path;

use crate::{Error, Result};

/// The bytes of each file, in the order of the paths.
#[derive(Debug)]
pub struct Batch(Vec<Vec<u8>>);

impl Batch {
    /// # Panics
    /// If `index` is not below [`Batch::len`].
    pub fn get(&self, index: usize) -> &[u8] {
        &self.0[index]
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Reads each file whole. An error names the first path that failed.
pub fn read_batch(paths: &[impl AsRef<Path>]) -> Result<Batch> {
    let read = |path: &Path| std::fs::read(path).map_err(|cause| Error::io("read", path, cause));
    paths.iter().map(|path| read(path.as_ref())).collect::<Result<_>>().map(Batch)
}
