//! The pod's library: a file's bytes in the caller's memory, with no copy that is not needed.
//!
//! Read [`File`] first. Every call works on any path: off a tierline volume it is ordinary I/O,
//! and each [`Transfer`] says which route it took.

mod batch;
mod error;
mod file;
mod mapping;
mod ordinary;
mod pending;
mod transfer;
mod version;

pub use batch::{Batch, read_batch};
pub use error::{Error, ErrorKind, Result};
pub use file::{File, Location, node_name};
pub use mapping::Mapping;
pub use pending::PendingRead;
pub use transfer::{Route, Transfer};
pub use version::{Version, version, wait_for_change};
