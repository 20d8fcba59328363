//! The RDMA path. Read [`Lanes`] first: the queue pairs that belong to one connection.

mod choice;
mod fabric;
mod health;
mod lanes;
mod registry;
mod tenant;
mod topology;
#[cfg_attr(not(feature = "rdma"), path = "verbs/absent.rs")]
mod verbs;
mod window;

pub use choice::{ParsePortError, PortChoice};
pub use fabric::Fabric;
pub use health::Health;
pub use lanes::{Lanes, is_probe, probe_buffer};
pub use tenant::Tenant;
pub use window::{Access, Memory, Span, Window};
