//! The client's calls that take paths.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use tierline_client as client;

use crate::error::exception;
use crate::memory::Memory;

#[pyfunction]
pub fn read_batch(py: Python<'_>, paths: Vec<PathBuf>) -> PyResult<Vec<Bound<'_, PyMemoryView>>> {
    let batch = Arc::new(py.detach(|| client::read_batch(&paths)).map_err(exception)?);
    let view = |index| {
        let bytes = batch.get(index);
        // SAFETY: the batch owns the bytes.
        let memory = unsafe { Memory::new(bytes.as_ptr(), bytes.len(), batch.clone()) };
        PyMemoryView::from(Bound::new(py, memory.read_only(true))?.as_any())
    };
    (0..batch.len()).map(view).collect()
}

#[pyfunction]
pub fn node_name(py: Python<'_>, path: PathBuf) -> PyResult<Option<String>> {
    py.detach(|| client::node_name(path)).map_err(exception)
}

#[pyfunction]
pub fn version(py: Python<'_>, path: PathBuf) -> PyResult<Option<u128>> {
    Ok(py.detach(|| client::version(path)).map_err(exception)?.map(u128::from))
}

#[pyfunction]
pub fn wait_for_change(
    py: Python<'_>,
    path: PathBuf,
    since: Option<u128>,
    milliseconds: u64,
) -> PyResult<Option<u128>> {
    let (since, timeout) = (since.map(Into::into), Duration::from_millis(milliseconds));
    let changed = py.detach(|| client::wait_for_change(path, since, Some(timeout)));
    Ok(changed.map_err(exception)?.map(u128::from))
}
