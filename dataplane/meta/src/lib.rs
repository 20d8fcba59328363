//! The meta server.
