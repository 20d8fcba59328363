//! The RDMA path. Read [`Lanes`] first: the queue pairs that belong to one connection.

mod choice;
mod fabric;
mod health;
mod lanes;
mod registry;
#[cfg_attr(not(feature = "rdma"), path = "verbs/absent.rs")]
mod verbs;

pub use choice::{ParsePortError, PortChoice};
pub use fabric::Fabric;
pub use health::Health;
pub use lanes::{Lanes, is_probe, probe_buffer};
