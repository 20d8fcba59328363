use std::io::{self, BufRead, BufReader, Read};
use std::process::{Child, Stdio};

use tierline_client::ErrorKind;

use super::*;

const SHARING: &str = "--gpu 16MiB --gpu-sharing";

/// In a [`pod`], maps its file until stdin ends. Returns whether this was a pod.
pub fn play_second_sharer() -> bool {
    let Some(path) = pod_file() else { return false };
    let mapping = File::open(path).unwrap().map_shared(0).unwrap();
    assert_same(&download(mapping.as_ptr(), mapping.len()), &noise(0, 0..LEN));
    println!("mapped");
    io::stdin().read_to_end(&mut Vec::new()).unwrap();
    true
}

/// It may allocate no GPU memory, so what it maps cannot be its own.
fn second_sharer(path: &Path) -> Child {
    let mut pod = pod(path);
    pod.env("CUDA_STAND_IN_MEMORY", "0").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = pod.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().ends_with("mapped")), "the pod has ended");
    child
}

/// On a node whose GPU tier is empty. The test starts with [`play_second_sharer`].
pub fn two_processes_share_one_copy(cluster: &Cluster, node: usize) {
    write_files::<1>(&cluster.mounts[0]);
    let path = cluster.mounts[node].join("file0");
    let mapping = File::open(&path).unwrap().map_shared(0).unwrap();
    let other = second_sharer(&path);
    assert_same(&download(mapping.as_ptr(), mapping.len()), &noise(0, 0..LEN));
    assert_eq!(gpu_tier(cluster, node).used, FOOTPRINT);
    assert_eq!(cluster.report(node).gpu.shared_bytes, 2 * LEN);
    assert!(other.wait_with_output().unwrap().status.success());
}

#[test]
fn two_processes_share_one_copy_of_a_remote_file() {
    if !play_second_sharer() {
        on_gpu_nodes(SHARING, &[], |cluster, _, _| two_processes_share_one_copy(cluster, 1));
    }
}

#[test]
fn a_copy_is_not_evicted_until_its_last_client_lets_go_or_dies() {
    if play_second_sharer() {
        return;
    }
    on_gpu_nodes(SHARING, &[], |_, a, _| {
        let files = write_files::<3>(a);
        let map = |index: usize| File::open(&files[index]).unwrap().map_shared(0);
        let (mut other, also, _second) =
            (second_sharer(&files[0]), map(0).unwrap(), map(1).unwrap());
        assert_eq!(map(2).unwrap_err().kind(), ErrorKind::GpuFull);
        drop(also);
        assert_eq!(map(2).unwrap_err().kind(), ErrorKind::GpuFull);
        other.kill().unwrap();
        other.wait().unwrap();
        eventually("the dead client's copy makes way", || map(2).is_ok());
    });
}

#[test]
fn a_copy_that_was_ever_shared_serves_no_other_read() {
    on_gpu_nodes(SHARING, &[], |cluster, a, _| {
        let [path] = write_files(a);
        warm(&path, "--tier gpu");
        assert!(is_in_tier(&path, 0));
        drop(File::open(&path).unwrap().map_shared(0).unwrap());
        assert_staged_since(&read_whole(&path, 0), "mapped shared");
        assert_eq!(gpu_tier(cluster, 0).used, FOOTPRINT);
    });
}

#[test]
fn a_mapping_outlives_its_file_and_its_agent() {
    on_gpu_nodes(SHARING, &[], |cluster, a, _| {
        let [path] = write_files(a);
        let old = File::open(&path).unwrap().map_shared(0).unwrap();
        write_noise(&path, 5, LEN);
        cluster.restart(Part::Node(0), libc::SIGKILL);
        let new = File::open(&path).unwrap().map_shared(0).unwrap();
        assert_same(&download(old.as_ptr(), old.len()), &noise(0, 0..LEN));
        assert_same(&download(new.as_ptr(), new.len()), &noise(5, 0..LEN));
    });
}

#[test]
fn sharing_needs_the_volumes_leave() {
    on_gpu_nodes(SMALL_TIER, &[], |cluster, a, _| {
        let [path] = write_files(a);
        let error = File::open(path).unwrap().map_shared(0).unwrap_err();
        assert!(error.kind() == ErrorKind::SharingOff && error.to_string().contains("gpuSharing"));
        assert_eq!(gpu_tier(cluster, 0).used, 0);
    });
}

#[test]
fn sharing_needs_a_gpu_tier_except_off_a_volume() {
    on_gpu_nodes("--gpu-sharing", &[], |cluster, a, _| {
        let ([on], [off]) = (write_files(a), write_files(cluster.root()));
        assert_eq!(File::open(on).unwrap().map_shared(0).unwrap_err().kind(), ErrorKind::NoGpu);
        let private = File::open(off).unwrap().map_shared(0).unwrap();
        assert_same(&download(private.as_ptr(), private.len()), &noise(0, 0..LEN));
    });
}

#[test]
fn a_forked_worker_does_not_keep_a_copy_that_its_parent_let_go() {
    on_gpu_nodes(SHARING, &[], |_, a, _| {
        let files = write_files::<3>(a);
        let map = |index: usize| File::open(&files[index]).unwrap().map_shared(0);
        let (first, _second) = (map(0).unwrap(), map(1).unwrap());
        // SAFETY: the child makes only calls that are safe after a fork.
        let worker = unsafe { libc::fork() };
        if worker == 0 {
            // SAFETY: as above.
            unsafe { libc::_exit(libc::sleep(120) as i32) };
        }
        assert!(worker > 0);
        drop(first);
        let third = map(2);
        // SAFETY: the child is ours, and has not been waited for.
        unsafe {
            libc::kill(worker, libc::SIGKILL);
            libc::waitpid(worker, std::ptr::null_mut(), 0);
        }
        third.unwrap();
    });
}
