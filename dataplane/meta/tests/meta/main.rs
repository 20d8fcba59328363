//! The state machine under a clock and a store that the tests control, then the real server.
#![allow(clippy::unwrap_used)]

mod cleanup;
mod extents;
mod harness;
mod leases;
mod locks;
mod memory_store;
mod namespace;
mod requests;
mod server;
mod sessions;
mod store;
mod volumes;
