//! Each route to host memory, and what a loan cannot do.

use std::fs;
use std::os::unix::fs::FileExt;

use tierline_client::{ErrorKind, File, Location, Route, node_name, version, wait_for_change};
use tierline_proto::Medium;

use super::*;

#[test]
fn a_local_file_is_mapped_from_the_tiers_own_pages_and_written_privately() {
    on_one_node(|cluster, a| {
        for len in [100, LEN, 20 * MIB] {
            write_noise(a.join(len.to_string()), 1, len);
            let file = File::open(a.join(len.to_string())).unwrap();
            let mut mapping = None;
            // The writer's RELEASE may still be on its way.
            eventually("the file is lent", || {
                mapping = file.map_in_place().unwrap();
                mapping.is_some()
            });
            let (mapping, other) = (mapping.unwrap(), file.map().unwrap());
            assert_eq!((mapping.route(), other.route()), (Route::Lent, Route::Lent));
            assert_same(mapping.as_slice(), &noise(1, 0..len));

            let maps = text("/proc/self/smaps");
            let (_, entry) =
                maps.split_once(&format!("\n{:x}-", mapping.as_mut_ptr().addr())).unwrap();
            let tier = std::os::unix::fs::MetadataExt::dev(
                &cluster.tier(0, Medium::Dram).metadata().unwrap(),
            );
            let device = format!("{:02x}:{:02x}", rustix::fs::major(tier), rustix::fs::minor(tier));
            assert_eq!(entry.split(' ').nth(3), Some(&*device), "{entry:.100}");
            let copied = entry.lines().find(|line| line.starts_with("Anonymous:")).unwrap();
            assert!(copied.ends_with(" 0 kB"), "{copied}");

            // SAFETY: the mapping is writable, and not borrowed.
            unsafe { mapping.as_mut_ptr().write_bytes(0xff, 100) };
            assert_eq!(mapping.as_slice()[..100], [0xff; 100]);
            assert_same(other.as_slice(), &noise(1, 0..len));
            assert_noise(file.path(), 1, len);
        }
    });
}

#[test]
fn a_mapping_outlives_its_file_and_a_tier_that_overflows() {
    Cluster::run(1, "--dram 32MiB --nvme 1GiB", |cluster| {
        let a = &cluster.mounts[0];
        write_noise(a.join("model"), 1, LEN);
        let mapping = File::open(a.join("model")).unwrap().map().unwrap();
        (2..10).for_each(|seed| write_noise(a.join(seed.to_string()), seed, LEN));
        fs::remove_file(a.join("model")).unwrap();
        assert_same(mapping.as_slice(), &noise(1, 0..LEN));
    });
}

#[test]
fn any_range_of_a_remote_file_arrives_through_shared_memory() {
    on_one_replica(|_, a, b| {
        write_noise(a.join("f"), 1, LEN);
        let file = File::open(b.join("f")).unwrap();
        assert!(file.on_volume() && file.map_in_place().unwrap().is_none());
        let mapping = file.map().unwrap();
        assert_eq!(mapping.route(), Route::Shared);
        assert!(mapping.slower_because().unwrap().contains("wholly on this node"));
        assert_same(mapping.as_slice(), &noise(1, 0..LEN));

        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..40 {
            let (offset, len) = (rng.u64(..LEN + MIB), rng.u64(256 * KIB..LEN));
            let mut buffer = vec![0xaa; len as usize];
            let transfer = file.read_at(offset, &mut buffer).unwrap();
            let (read, rest) = buffer.split_at(transfer.bytes);
            assert_eq!(transfer.route, Route::Shared);
            assert_same(read, &noise(1, offset.min(LEN)..LEN.min(offset + len)));
            assert!(rest.iter().all(|byte| *byte == 0xaa));
        }
    });
}

#[test]
fn a_read_sees_holes_and_writes_that_are_not_yet_committed() {
    on_one_node(|_, a| {
        let file = File::create(a.join("f")).unwrap();
        file.write_at(5 * MIB, b"end").unwrap();
        let mut buffer = vec![1; 6 * MIB as usize];
        let transfer = file.read_at(0, &mut buffer).unwrap();
        assert_eq!(transfer.route, Route::Shared);
        assert_same(&buffer[..transfer.bytes], &[&vec![0; 5 * MIB as usize][..], b"end"].concat());
        file.close().unwrap();
    });
}

#[test]
fn more_asynchronous_reads_than_threads_all_finish() {
    on_one_node(|_, a| {
        write_noise(a.join("f"), 1, LEN);
        let file = File::open(a.join("f")).unwrap();
        let mut buffer = vec![0; LEN as usize];
        let parts = buffer.chunks_mut(50_000).zip((0..).step_by(50_000));
        // SAFETY: the parts are disjoint, and outlive the waits.
        let start = |(part, at): (&mut [u8], u64)| unsafe {
            file.read_raw_async(at, part.as_mut_ptr(), part.len())
        };
        let pending: Vec<_> = parts.map(start).collect();
        let read: usize = pending.into_iter().map(|read| read.wait().unwrap().bytes).sum();
        assert_same(&buffer[..read], &noise(1, 0..LEN));
    });
}

#[test]
fn a_file_is_located_on_its_writers_node_and_prefetched_to_another() {
    on_one_replica(|cluster, a, b| {
        write_noise(a.join("f"), 1, LEN);
        open_rw(b.join("g")).write_all_at(b"x", MIB).unwrap();
        assert_eq!(node_name(b).unwrap().as_deref(), Some("node2"));
        let at = |range, node: &str| [Location { range, nodes: vec![node.into()] }];
        let file = File::open(b.join("f")).unwrap();
        assert_eq!(file.locate().unwrap(), at(0..LEN, "node1"));
        assert_eq!(File::open(a.join("g")).unwrap().locate().unwrap(), at(MIB..MIB + 1, "node2"));

        assert!(cluster.stored(1, Medium::Dram) < LEN);
        file.prefetch(0..u64::MAX).unwrap();
        eventually("the file can be lent on the other node", || {
            file.map_in_place().unwrap().is_some()
        });
        assert_same(file.map().unwrap().as_slice(), &noise(1, 0..LEN));
    });
}

#[test]
fn a_file_replaced_on_another_node_ends_a_wait() {
    on_two_nodes(|_, a, b| {
        fs::write(a.join("weights"), "1").unwrap();
        let first = version(b.join("weights")).unwrap();
        assert_eq!(version(a.join("weights")).unwrap(), first);
        let wait = |millis| {
            wait_for_change(
                b.join("weights"),
                first,
                Some(std::time::Duration::from_millis(millis)),
            )
            .unwrap()
        };
        assert_eq!(wait(30), None);
        fs::write(a.join("next"), "2").unwrap();
        fs::rename(a.join("next"), a.join("weights")).unwrap();
        assert!(wait(60_000).is_some());
        assert_eq!(text(b.join("weights")), "2");
    });
}

#[test]
fn off_a_volume_every_call_is_ordinary() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("f");
    let file = File::create(&path).unwrap();
    assert!(file.map().unwrap().is_empty());
    file.write_at(0, &noise(1, 0..LEN)).unwrap();
    file.prefetch(0..LEN).unwrap();
    assert!(!file.on_volume() && file.locate().unwrap().is_empty());
    assert_eq!(node_name(&path).unwrap(), None);
    let mapping = file.map().unwrap();
    assert_eq!(mapping.route(), Route::Ordinary);
    assert_same(mapping.as_slice(), &noise(1, 0..LEN));
    assert_same(tierline_client::read_batch(&[&path]).unwrap().get(0), mapping.as_slice());
    assert_eq!(file.read_at(u64::MAX, &mut [0]).unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
fn a_prefetch_skips_holes_and_stops_at_the_size_of_dram() {
    Cluster::run(2, "--dram 32MiB --nvme 1GiB --replicas 1", |cluster| {
        let (a, b) = (&cluster.mounts[0], &cluster.mounts[1]);
        let fetched = || cluster.report(1).reads.remote_bytes;
        let sparse = open_rw(a.join("sparse"));
        sparse.write_all_at(&noise(1, 0..MIB), 15 << 40).unwrap();
        close(sparse);
        File::open(b.join("sparse")).unwrap().prefetch(0..u64::MAX).unwrap();
        eventually("the data past the hole is fetched", || fetched() >= MIB);

        write_noise(a.join("large"), 2, 64 * MIB);
        let large = File::open(b.join("large")).unwrap();
        large.prefetch(0..u64::MAX).unwrap();
        eventually("as much as fits is fetched", || fetched() >= 33 * MIB);
        // Time for a prefetch that knew no bound to go on.
        std::thread::sleep(std::time::Duration::from_millis(500));
        assert_eq!(fetched(), 33 * MIB);
    });
}

#[test]
fn a_read_into_read_only_memory_is_an_error_at_any_size() {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
    on_one_node(|_, a| {
        write_noise(a.join("f"), 1, LEN);
        let (file, anywhere) = (File::open(a.join("f")).unwrap(), std::ptr::null_mut());
        // SAFETY: the kernel chooses the address.
        let memory =
            unsafe { mmap_anonymous(anywhere, LEN as usize, ProtFlags::READ, MapFlags::PRIVATE) };
        let target = memory.unwrap().cast::<u8>().wrapping_add(3);
        for len in [100, MIB, LEN - 3] {
            // SAFETY: the memory is mapped, and nothing else uses it.
            let error = unsafe { file.read_raw(0, target, len as usize) }.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
        }
        assert_shared(&file, 1);
    });
}
