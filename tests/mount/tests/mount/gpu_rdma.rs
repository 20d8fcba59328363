//! RDMA into and out of GPU memory, over Soft-RoCE and the stand-in CUDA driver.
//!
//! tests/verbs/run runs these in its guest, each in namespaces of its own, with the stand-in
//! preloaded. `TIERLINE_DMA_BUF` names the library that lets Soft-RoCE register its memfds.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use tierline_client::{DeviceBuffer, File, Route, Transfer};
use tierline_pod_proto::limits::MAX_DIRECT_BYTES;

use crate::harness::{
    Cluster, MIB, Part, as_nobody, assert_noise, assert_same, close, eventually, noise, open_rw,
    shell, signal, tierline, write_noise,
};

const SEED: u64 = 1;
/// A block and a bit.
const LEN: u64 = 4 * MIB + 54_321;
const BUFFER_BYTES: u64 = 6 * MIB;
const UNTOUCHED: u8 = 0xee;
/// Set for a test's second process, to the file that it is to read.
const CLIENT_OF: &str = "TIERLINE_CLIENT_OF";

#[derive(PartialEq)]
enum Nic {
    TakesDmaBuf,
    AsItIs,
}

/// Gives `test` the second node's path of a file that only the first node holds.
fn with_remote_file(nic: Nic, options: &str, test: impl FnOnce(&Cluster, &Path)) {
    let root = env::temp_dir().join(thread::current().name().unwrap().replace(':', "-"));
    fs::create_dir(&root).unwrap();
    let cluster = Cluster::new(&root, 2, &format!("--nvme 256MiB --replicas 1 {options}"));
    let mut up = tierline();
    if nic == Nic::TakesDmaBuf {
        let preloads = ["LD_PRELOAD", "TIERLINE_DMA_BUF"].map(|name| env::var(name).unwrap());
        up.env("LD_PRELOAD", preloads.join(" "));
    }
    cluster.start_with(up);
    write_noise(cluster.mounts[0].join("model"), SEED, LEN);
    test(&cluster, &cluster.mounts[1].join("model"));
    cluster.stop();
    fs::remove_dir_all(root).unwrap();
}

fn allocate(len: u64) -> DeviceBuffer {
    DeviceBuffer::allocate(0, len as usize).unwrap()
}

struct Buffer(DeviceBuffer);

impl Buffer {
    fn new() -> Self {
        Self::filled(allocate(BUFFER_BYTES))
    }

    fn filled(buffer: DeviceBuffer) -> Self {
        let bytes = vec![UNTOUCHED; buffer.len()];
        // SAFETY: both are that long.
        unsafe { tierline_client::copy(buffer.as_ptr(), bytes.as_ptr(), bytes.len()) }.unwrap();
        Self(buffer)
    }

    fn read(&self, at: usize, path: &Path, range: Range<u64>) -> Transfer {
        let (file, len) = (File::open(path).unwrap(), (range.end - range.start) as usize);
        assert!(at + len <= self.0.len());
        // SAFETY: the range lies in the buffer.
        unsafe { file.read_raw(range.start, self.0.as_ptr().wrapping_add(at), len) }.unwrap()
    }

    #[track_caller]
    fn assert_holds_only(&self, at: usize, bytes: &[u8]) {
        let (mut found, mut expected) = (vec![0; self.0.len()], vec![UNTOUCHED; self.0.len()]);
        expected[at..][..bytes.len()].copy_from_slice(bytes);
        // SAFETY: both are that long.
        unsafe { tierline_client::copy(found.as_mut_ptr(), self.0.as_ptr(), found.len()) }.unwrap();
        assert_same(&found, &expected);
    }
}

/// Reads into a new buffer, and checks all of that.
#[track_caller]
fn read_checked(at: usize, path: &Path, range: Range<u64>) -> Transfer {
    let buffer = Buffer::new();
    let transfer = buffer.read(at, path, range.clone());
    let expected = noise(SEED, range.start..range.end.min(LEN));
    assert_eq!(transfer.bytes, expected.len());
    buffer.assert_holds_only(at, &expected);
    transfer
}

#[track_caller]
fn assert_direct(transfer: &Transfer) {
    assert_eq!(transfer.route, Route::GpuDirect, "{transfer:?}");
}

#[track_caller]
fn assert_staged_since(transfer: &Transfer, reason: &str) {
    assert_eq!(transfer.route, Route::Staged, "{transfer:?}");
    assert!(
        transfer.slower_because.as_ref().is_some_and(|why| why.contains(reason)),
        "{transfer:?}"
    );
}

/// Whether the kernel lists a registration of that length.
fn is_registered(len: u64) -> bool {
    shell(Path::new("/"), "rdma resource show mr").contains(&format!("mrlen {len} "))
}

/// This test again, as a process that reads `path`.
fn client(wrapper: &[&str], path: &Path) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper).arg(env::current_exe().unwrap()).env(CLIENT_OF, path);
    command.args(["--ignored", "--exact", thread::current().name().unwrap()]);
    command
}

#[test]
#[ignore = "needs the verbs guest"]
fn a_remote_file_lands_in_gpu_memory_at_any_offset_and_in_a_reused_buffer() {
    with_remote_file(Nic::TakesDmaBuf, "--dram 64MiB", |cluster, path| {
        assert_direct(&read_checked(0, path, 0..LEN));
        assert_direct(&read_checked(4097, path, 3 * MIB - 7..4 * MIB + 11));
        assert_direct(&read_checked(13, path, 3 * MIB + 1..5 * MIB));
        let direct = LEN + (MIB + 18) + (LEN - 3 * MIB - 1);
        let report = cluster.report(1);
        assert_eq!(
            (report.gpu.direct.received_bytes, report.gpu.staged.received_bytes),
            (direct, 0)
        );
        assert_eq!((report.network.rdma.received_bytes, report.gpu.direct_off), (direct, None));

        // The same place twice, with other bytes; and then the same place in another allocation.
        let first = Buffer::new();
        for start in [0, 5] {
            assert_direct(&first.read(1, path, start..start + MIB));
            first.assert_holds_only(1, &noise(SEED, start..start + MIB));
        }
        let address = first.0.as_ptr();
        assert_direct(&first.read(1, path, 0..MIB));
        drop(first);
        let fresh: Vec<_> = (0..8).map(|_| allocate(BUFFER_BYTES)).collect();
        let second = Buffer::filled(fresh.into_iter().find(|it| it.as_ptr() == address).unwrap());
        assert_direct(&second.read(1, path, 9..9 + MIB));
        second.assert_holds_only(1, &noise(SEED, 9..9 + MIB));

        // More than one request takes. A part on the reader's node, and a hole, are staged.
        let far = MAX_DIRECT_BYTES + 99;
        let mut expected = noise(SEED, 0..LEN);
        expected.resize(far + 6, 0);
        for (node, at, bytes) in [(0, far, b"remote"), (1, MIB as usize, b"nearby")] {
            let file = open_rw(cluster.mounts[node].join("model"));
            file.write_all_at(bytes, at as u64).unwrap();
            close(file);
            expected[at..][..6].copy_from_slice(bytes);
        }
        let buffer = Buffer::filled(allocate(far as u64 + MIB));
        let transfer = buffer.read(3, path, 0..far as u64 + 50);
        assert_eq!((transfer.route, transfer.bytes), (Route::GpuDirect, expected.len()));
        buffer.assert_holds_only(3, &expected);
    });
}

#[test]
#[ignore = "needs the verbs guest"]
fn s23_a_client_that_is_killed_in_mid_transfer_leaves_nothing_registered() {
    if let Some(path) = env::var_os(CLIENT_OF) {
        return drop(read_checked(0, path.as_ref(), 0..LEN));
    }
    with_remote_file(Nic::TakesDmaBuf, "--dram 64MiB", |cluster, path| {
        let (holder, agent) = (cluster.pid(Part::Node(0)), cluster.pid(Part::Node(1)));
        assert_direct(&read_checked(0, path, 0..MIB));
        signal(holder, libc::SIGSTOP);
        let mut victim = client(&[], path).spawn().unwrap();
        eventually("the client's buffer is registered", || is_registered(LEN));
        victim.kill().unwrap();
        assert_eq!(victim.wait().unwrap().code(), None, "the read was over");
        signal(holder, libc::SIGCONT);

        eventually("the buffer is deregistered", || !is_registered(LEN));
        let held = shell(
            Path::new("/"),
            &format!("ls -l /proc/{agent}/fd || true; cat /proc/{agent}/maps"),
        );
        assert!(!held.contains("memfd:cuda-stand-in"), "{held}");
        assert_direct(&read_checked(0, path, 0..LEN));
        assert_eq!(cluster.pid(Part::Node(1)), agent);
    });
}

#[test]
#[ignore = "needs the verbs guest"]
fn s23_a_read_outlasts_a_frozen_holder_and_a_killed_agent() {
    with_remote_file(Nic::TakesDmaBuf, "--dram 64MiB", |cluster, path| {
        let holder = cluster.pid(Part::Node(0));
        let read_through = |len, fault: &dyn Fn()| {
            signal(holder, libc::SIGSTOP);
            thread::scope(|scope| {
                let reader = scope.spawn(|| read_checked(0, path, 0..len));
                eventually("the buffer is registered", || is_registered(len));
                fault();
                signal(holder, libc::SIGCONT);
                reader.join().unwrap()
            })
        };
        let time_out = || eventually("the key is dead", || !is_registered(MIB + 1));
        assert_staged_since(&read_through(MIB + 1, &time_out), "silent");
        read_through(MIB + 2, &|| cluster.restart(Part::Node(1), libc::SIGKILL));
    });
}

#[test]
#[ignore = "needs the verbs guest"]
fn s26_a_client_with_other_namespaces_and_gpus_reads_directly_or_is_told_why_not() {
    if let Some(path) = env::var_os(CLIENT_OF) {
        let transfer = as_nobody(|| read_checked(5, path.as_ref(), 7..2 * MIB));
        return match env::var_os("CUDA_STAND_IN_DMA_BUF") {
            Some(_) => assert_staged_since(&transfer, "exports no dma-buf"),
            None => assert_direct(&transfer),
        };
    }
    with_remote_file(Nic::TakesDmaBuf, "--dram 64MiB", |cluster, path| {
        let pod = [
            "CUDA_STAND_IN_DEVICES=3",
            "unshare",
            "--pid",
            "--ipc",
            "--net",
            "--mount-proc",
            "--fork",
        ];
        assert!(client(&pod, path).status().unwrap().success());
        assert_eq!(cluster.report(1).gpu.direct.received_bytes, 2 * MIB - 7);
        assert!(client(&pod, path).env("CUDA_STAND_IN_DMA_BUF", "0").status().unwrap().success());
        assert!(cluster.report(1).gpu.direct_off.unwrap().contains("exports no dma-buf"));
    });
}

#[test]
#[ignore = "needs the verbs guest"]
fn a_nic_that_takes_no_dma_buf_leaves_the_staged_path_over_rdma() {
    with_remote_file(Nic::AsItIs, "--dram 64MiB", |cluster, path| {
        assert_staged_since(&read_checked(3, path, 5..5 * MIB), "cannot register a dma-buf");
        let report = cluster.report(1);
        assert_eq!(
            (report.gpu.direct.received_bytes, report.gpu.staged.received_bytes),
            (0, LEN - 5)
        );
        // Not widened to whole pieces, so they went straight into the shared buffers.
        let network = report.network;
        assert_eq!((network.rdma.received_bytes, network.tcp.received_bytes), (LEN - 5, 0));
        let status = tierline().arg("status").arg(path).output().unwrap().stdout;
        let status = String::from_utf8(status).unwrap();
        assert!(status.contains("node2: GPUDirect is off: rxe0 cannot register"), "{status}");

        // A host read is not placed, so it is widened to whole pieces and checked on arrival.
        let mut bytes = vec![0; MIB as usize];
        let transfer = File::open(path).unwrap().read_at(5, &mut bytes).unwrap();
        assert_eq!(transfer.route, Route::Shared);
        assert_same(&bytes, &noise(SEED, 5..MIB + 5));
        assert!(cluster.report(1).network.rdma.received_bytes > LEN - 5 + MIB);
    });
}

#[test]
#[ignore = "needs the verbs guest"]
fn a_block_leaves_the_gpu_tier_without_passing_through_the_host() {
    with_remote_file(Nic::TakesDmaBuf, "--dram 16MiB --gpu 16MiB", |cluster, path| {
        let local = cluster.mounts[0].join("model");
        let warm = tierline().arg("warm").arg(&local).args(["--tier", "gpu"]).output().unwrap();
        assert!(warm.status.success(), "{warm:?}");
        // Pushes the file out of DRAM, which would be preferred.
        write_noise(cluster.mounts[0].join("filler"), SEED + 1, 32 * MIB);
        assert_noise(path, SEED, LEN);
        let report = cluster.report(0);
        assert!(report.gpu.direct.sent_bytes >= 4 * MIB, "{report:?}");
        assert_eq!(report.network.tcp.sent_bytes, 0);
    });
}

#[test]
#[ignore = "needs the verbs guest"]
fn two_processes_share_one_copy_that_came_over_rdma() {
    if crate::gpu::play_second_sharer() {
        return;
    }
    with_remote_file(Nic::AsItIs, "--dram 64MiB --gpu 16MiB --gpu-sharing", |cluster, _| {
        crate::gpu::two_processes_share_one_copy(cluster, 1);
        let network = cluster.report(1).network;
        assert!(network.rdma.received_bytes >= LEN && network.tcp.received_bytes == 0);
    });
}

#[test]
#[ignore = "needs the verbs guest"]
fn a_gpu_tier_that_is_too_small_evicts() {
    with_remote_file(Nic::AsItIs, "--dram 64MiB --gpu 16MiB", |cluster, _| {
        crate::gpu::a_small_tier_evicts(cluster, 1);
    });
}
