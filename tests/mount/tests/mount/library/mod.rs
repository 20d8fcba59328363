//! The pod's library, against real agents.

mod bad_clients;
mod batches;
mod c_api;
mod lifecycle;
mod reads;

use std::fs;
use std::path::{Path, PathBuf};

use tierline_client::{Batch, File, Route};

use crate::harness::*;

/// Large enough to go through the agent, too small for passthrough, and not whole blocks.
const LEN: u64 = 9 * MIB + 123;

/// Each block is only on the node that wrote it, until it is read.
fn on_one_replica(test: impl FnOnce(&Cluster, &Path, &Path)) {
    Cluster::run(2, "--dram 256MiB --nvme 1GiB --replicas 1", |cluster| {
        test(cluster, &cluster.mounts[0], &cluster.mounts[1]);
    });
}

fn on_one_node(test: impl FnOnce(&Cluster, &Path)) {
    Cluster::run(1, "--dram 256MiB --nvme 1GiB", |cluster| test(cluster, &cluster.mounts[0]));
}

/// Reads [`LEN`] bytes of noise, which must come through the agent.
#[track_caller]
fn assert_shared(file: &File, seed: u64) {
    let mut buffer = vec![0; LEN as usize];
    let transfer = file.read_at(0, &mut buffer).unwrap();
    assert_eq!((transfer.route, transfer.slower_because), (Route::Shared, None));
    assert_same(&buffer[..transfer.bytes], &noise(seed, 0..LEN));
}

/// Files of `len` bytes in three folders, with the seeds from `first_seed` on.
fn write_samples(folder: &Path, first_seed: u64, count: u64, len: u64) -> Vec<PathBuf> {
    let write = |seed| {
        let path = folder.join(format!("class{}/{seed}", seed % 3));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        write_noise(&path, seed, len);
        path
    };
    (first_seed..first_seed + count).map(write).collect()
}

#[track_caller]
fn assert_samples(batch: &Batch, first_seed: u64, len: u64) {
    assert!(!batch.is_empty());
    for index in 0..batch.len() {
        assert_eq!(batch.route(index), Route::Shared, "file {index}");
        assert_same(batch.get(index), &noise(first_seed + index as u64, 0..len));
    }
}
