//! A stand-in for NVIDIA's libcuda.so, beneath the real cudarc code. Load it with `LD_PRELOAD`.
//!
//! Read `driver::Driver` first. It is stricter than the real one, so that mistakes show:
//!
//! - Device pointers fault when the host touches them, and new memory is full of 0xA5.
//! - A copy happens only when its stream or context is synchronised.
//! - It enforces contexts, granularity, access rights and capacity, and fails in a forked child.
//!
//! Each allocation is a memfd, so another process can import it. A "dma-buf" is that memfd, with
//! its file position at the first exported byte. It runs no kernels, and says nothing of speed.
//!
//! | Variable | Default | Meaning |
//! | --- | --- | --- |
//! | `CUDA_STAND_IN_DEVICES` | `0` | the visible GPUs, in order; GPU n has 16 bytes n as its UUID |
//! | `CUDA_STAND_IN_MEMORY` | 1 GiB | the bytes that this process may allocate on each |
//! | `CUDA_STAND_IN_DMA_BUF` | `1` | `0`: no dma-buf export |
//! | `CUDA_STAND_IN_VERSION` | `12020` | the driver's version |
#![allow(non_snake_case, reason = "the names are CUDA's")]
#![allow(clippy::missing_safety_doc, reason = "the contracts are CUDA's")]

mod code;
mod copies;
mod devices;
mod driver;
mod memory;
mod sharing;

use std::{env, io, path::PathBuf};

/// The built library, for a test program that depends on this package.
pub fn library() -> io::Result<PathBuf> {
    let path = env::current_exe()?.with_file_name("libcuda_stand_in.so");
    path.canonicalize().map_err(|error| io::Error::other(format!("{}: {error}", path.display())))
}
