//! The paths into and out of GPU memory, over the stand-in CUDA driver.

mod commands;
mod sharing;
mod staged;
mod tier;

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use tierline_client::{DeviceBuffer, File, Route, Transfer, copy};
use tierline_proto::{Medium, TierReport};

pub use self::sharing::{play_second_sharer, two_processes_share_one_copy};
pub use self::tier::a_small_tier_evicts;
use crate::harness::*;

/// Takes 6 MiB of a GPU, so that two fit in the smallest tier.
const LEN: u64 = 4 * MIB + 54_321;
const FOOTPRINT: u64 = 6 * MIB;
const SMALL_TIER: &str = "--gpu 16MiB";
/// Set for a test's second process, to the file that it is to use.
const POD_FILE: &str = "TIERLINE_POD_FILE";

fn with_driver() -> Command {
    let mut command = tierline();
    command.env("LD_PRELOAD", cuda_stand_in::library().unwrap());
    command
}

fn load_driver() {
    let path = CString::new(cuda_stand_in::library().unwrap().as_os_str().as_bytes()).unwrap();
    // SAFETY: the library has no initialiser.
    assert!(!unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) }.is_null());
}

/// Two nodes, of which the writer alone holds a file. `driver` sets up the agents' stand-in.
fn on_gpu_nodes(options: &str, driver: &[(&str, &str)], test: impl FnOnce(&Cluster, &Path, &Path)) {
    sandbox(|root| {
        let options = format!("--nvme 512MiB --replicas 1 {options}");
        let (cluster, mut up) = (Cluster::new(root, 2, options.trim()), with_driver());
        up.envs(driver.iter().copied());
        cluster.start_with(up);
        load_driver();
        test(&cluster, &cluster.mounts[0], &cluster.mounts[1]);
        cluster.stop();
    });
}

/// This test again, in the namespaces of a pod.
fn pod(file: &Path) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--pid", "--ipc", "--net", "--kill-child"]).arg(env::current_exe().unwrap());
    command.args([
        "--include-ignored",
        "--nocapture",
        "--exact",
        thread::current().name().unwrap(),
    ]);
    command.env(POD_FILE, file).env("LD_PRELOAD", cuda_stand_in::library().unwrap());
    command
}

/// In a [`pod`], its file.
fn pod_file() -> Option<PathBuf> {
    env::var_os(POD_FILE).map(PathBuf::from)
}

fn download(from: *const u8, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    // SAFETY: the caller names that much device memory.
    unsafe { copy(bytes.as_mut_ptr(), from, len) }.unwrap();
    bytes
}

fn upload(gpu: u32, bytes: &[u8]) -> DeviceBuffer {
    let buffer = DeviceBuffer::allocate(gpu, bytes.len()).unwrap();
    // SAFETY: both are that long.
    unsafe { copy(buffer.as_ptr(), bytes.as_ptr(), bytes.len()) }.unwrap();
    buffer
}

/// Asks for `len` bytes at an odd address, and checks that `expected` arrives and nothing else.
#[track_caller]
fn read_expecting(gpu: u32, path: &Path, offset: u64, len: u64, expected: &[u8]) -> Transfer {
    let mut image = vec![0xee; len as usize + 6];
    let (buffer, file) = (upload(gpu, &image), File::open(path).unwrap());
    // SAFETY: the range lies in the buffer.
    let transfer = unsafe { file.read_raw(offset, buffer.as_ptr().wrapping_add(3), len as usize) };
    let transfer = transfer.unwrap();
    image[3..][..expected.len()].copy_from_slice(expected);
    assert_eq!(transfer.bytes, expected.len());
    assert_same(&download(buffer.as_ptr(), image.len()), &image);
    transfer
}

#[track_caller]
fn read_whole(path: &Path, seed: u64) -> Transfer {
    read_expecting(0, path, 0, LEN, &noise(seed, 0..LEN))
}

/// Too small a read to bring the file in.
#[track_caller]
fn is_in_tier(path: &Path, seed: u64) -> bool {
    read_expecting(0, path, 9, 99, &noise(seed, 9..108)).route == Route::GpuTier
}

#[track_caller]
fn assert_staged_since(transfer: &Transfer, reason: &str) {
    let told = transfer.slower_because.as_ref().is_some_and(|why| why.contains(reason));
    assert!(transfer.route == Route::Staged && told, "{transfer:?}");
}

fn gpu_tier(cluster: &Cluster, node: usize) -> TierReport {
    cluster.report(node).tiers.into_iter().find(|tier| tier.medium == Medium::Gpu).unwrap()
}

fn warming(path: &Path, options: &str) -> Command {
    let mut command = tierline();
    command.arg("warm").arg(path).args(options.split(' '));
    command
}

/// What the command prints as it succeeds.
#[track_caller]
fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn warm(path: &Path, options: &str) -> String {
    output(&mut warming(path, options))
}

/// Files whose seeds are their indices.
fn write_files<const N: usize>(folder: &Path) -> [PathBuf; N] {
    std::array::from_fn(|seed| {
        let path = folder.join(format!("file{seed}"));
        write_noise(&path, seed as u64, LEN);
        path
    })
}
