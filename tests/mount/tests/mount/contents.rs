//! A file's bytes: written on one node, and read on both.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};

use rustix::fs::{FallocateFlags, SeekFrom, copy_file_range, fallocate, seek};
use tierline_proto::Medium;
use tierline_proto::limits::MAX_FILE_BYTES;

use crate::harness::*;

#[test]
fn sizes_around_every_boundary_arrive_whole() {
    on_two_nodes(|_, a, b| {
        for size in [4 * KIB, 64 * KIB, 4 * MIB].into_iter().flat_map(|n| [0, n - 1, n, n + 1]) {
            write_noise(a.join("file"), size, size);
            assert_noise(b.join("file"), size, size);
            assert_noise(a.join("file"), size, size);
        }
    });
}

#[test]
fn overwrites_appends_and_truncations_alternate_between_nodes() {
    on_two_nodes(|_, a, b| {
        let (a, b) = (a.join("file"), b.join("file"));
        let check = |expected: &[u8]| {
            [&a, &b].iter().for_each(|path| assert_same(&fs::read(path).unwrap(), expected));
        };
        let mut expected = noise(1, 0..9 * MIB);
        fs::write(&a, &expected).unwrap();
        check(&expected);

        open_rw(&b).write_all_at(b"across a block's end", 4 * MIB - 7).unwrap();
        expected[4 * MIB as usize - 7..][..20].copy_from_slice(b"across a block's end");
        check(&expected);

        open_append(&a).write_all(b"tail").unwrap();
        expected.extend(b"tail");
        check(&expected);

        for (path, len) in [(&b, 70_001), (&a, 5 * MIB), (&b, 0)] {
            open_rw(path).set_len(len).unwrap();
            expected.resize(len as usize, 0);
            check(&expected);
        }
    });
}

#[test]
fn direct_and_synchronous_opens_read_what_they_wrote() {
    on_two_nodes(|_, a, b| {
        for flags in [libc::O_DIRECT, libc::O_SYNC, libc::O_DSYNC | libc::O_APPEND] {
            let name = flags.to_string();
            let mut options = File::options();
            options.read(true).write(true).create_new(true).custom_flags(flags);
            let mut file = options.open(a.join(&name)).unwrap();
            let (written, mut read) = (noise(1, 0..MIB), vec![0; MIB as usize]);
            written.chunks(128 << 10).for_each(|chunk| file.write_all(chunk).unwrap());
            file.read_exact_at(&mut read, 0).unwrap();
            assert_same(&read, &written);
            close(file);
            assert_noise(b.join(name), 1, MIB);
        }
    });
}

#[test]
fn holes_take_no_room_and_can_be_found() {
    on_two_nodes(|cluster, a, b| {
        let far = 1 << 40;
        let file = open_rw(a.join("sparse"));
        file.write_all_at(&noise(1, 0..3 * MIB), far).unwrap();
        fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, far + MIB, MIB)
            .unwrap();
        fallocate(&file, FallocateFlags::empty(), far + 3 * MIB, MIB).unwrap();
        close(file);

        let file = File::open(b.join("sparse")).unwrap();
        let seen = file.metadata().unwrap();
        assert_eq!((seen.len(), seen.blocks() * 512), (far + 4 * MIB, 2 * MIB));
        assert_eq!(seek(&file, SeekFrom::Hole(0)), Ok(0));
        assert_eq!(seek(&file, SeekFrom::Data(0)), Ok(far));
        assert_eq!(seek(&file, SeekFrom::Hole(far)), Ok(far + MIB));
        assert_eq!(seek(&file, SeekFrom::Data(far + MIB)), Ok(far + 2 * MIB));
        assert_eq!(seek(&file, SeekFrom::Data(far + 3 * MIB)), Err(Errno::NXIO));
        let mut edge = [1; 16];
        file.read_exact_at(&mut edge, far + MIB - 8).unwrap();
        assert_same(&edge, &[noise(1, MIB - 8..MIB), vec![0; 8]].concat());
        assert!(cluster.stored_everywhere() < 32 * MIB);
    });
}

#[test]
fn scattered_pages_do_not_each_take_a_huge_page() {
    on_two_nodes(|cluster, a, _| {
        let file = open_rw(a.join("scattered"));
        (0..20).rev().for_each(|n| file.write_all_at(&[1; 4096], n * 4 * MIB + MIB).unwrap());
        close(file);
        let stored = [0, 1].map(|node| cluster.stored(node, Medium::Dram));
        assert!(stored.iter().all(|bytes| *bytes < 2 * MIB), "{stored:?}");
    });
}

#[test]
fn the_last_byte_of_the_largest_file_is_kept_and_the_next_is_refused() {
    on_two_nodes(|_, a, b| {
        let file = open_rw(a.join("huge"));
        file.write_all_at(b"z", MAX_FILE_BYTES - 1).unwrap();
        assert_eq!(errno(file.write_at(b"z", MAX_FILE_BYTES)), Errno::FBIG);
        assert_eq!(errno(file.set_len(MAX_FILE_BYTES + 1)), Errno::FBIG);
        file.sync_all().unwrap();
        let mut last = [0];
        File::open(b.join("huge")).unwrap().read_exact_at(&mut last, MAX_FILE_BYTES - 1).unwrap();
        assert_eq!(&last, b"z");
    });
}

#[test]
fn a_copied_range_shares_its_blocks_and_outlives_its_source() {
    on_two_nodes(|cluster, a, b| {
        let len = 24 * MIB;
        write_noise(a.join("source"), 1, len);
        let before = cluster.stored(1, Medium::Dram);
        let (source, copy) = (File::open(b.join("source")).unwrap(), open_rw(b.join("copy")));
        assert_eq!(copy_file_range(&source, None, &copy, None, 1 << 30), Ok(len as usize));
        drop((source, copy));
        assert!(cluster.stored(1, Medium::Dram) < before + MIB, "the bytes were copied");

        open_rw(a.join("source")).write_all_at(b"changed", MIB).unwrap();
        fs::remove_file(a.join("source")).unwrap();
        cluster.stop();
        cluster.start();
        assert_noise(a.join("copy"), 1, len);
        fs::remove_file(b.join("copy")).unwrap();
        cluster.await_empty_tiers();
    });
}

#[test]
fn a_shared_mapping_reaches_other_nodes_and_a_private_one_does_not() {
    on_two_nodes(|_, a, b| {
        let mut expected = noise(1, 0..6 * MIB);
        fs::write(b.join("file"), &expected).unwrap();
        let mut private = Mapping::private(&File::open(a.join("file")).unwrap());
        private.write(0, b"private");

        let mut shared = Mapping::shared(&open_rw(a.join("file")));
        shared.write(4_194_300, b"synced");
        expected[4_194_300..][..6].copy_from_slice(b"synced");
        assert_same(&fs::read(a.join("file")).unwrap(), &expected);
        shared.sync();
        assert_same(&fs::read(b.join("file")).unwrap(), &expected);

        shared.write(100, b"unmapped");
        expected[100..][..8].copy_from_slice(b"unmapped");
        drop(shared);
        eventually("the last stores arrive", || fs::read(b.join("file")).unwrap() == expected);
        assert_eq!(&private.bytes()[..7], b"private");
    });
}

#[test]
fn s16_a_cold_mapping_is_loaded_at_interleaved_offsets_in_few_requests() {
    Cluster::run(2, "--dram 256MiB --nvme 1GiB --replicas 1", |cluster| {
        let (len, tensor, workers) = (64 * MIB, 512 * KIB, 4);
        write_noise(cluster.mounts[0].join("weights"), 1, len);
        let agent = cluster.pid(Part::Node(1));
        let reads = || -> u64 {
            let counters = text(format!("/proc/{agent}/io"));
            counters.lines().find_map(|line| line.strip_prefix("syscr: ")).unwrap().parse().unwrap()
        };
        let before = reads();
        let weights = Mapping::read_only(&File::open(cluster.mounts[1].join("weights")).unwrap());
        in_parallel(0..workers, |worker| {
            for start in (worker * tensor..len).step_by((workers * tensor) as usize) {
                let found = &weights.bytes()[start as usize..][..tensor as usize];
                assert_same(found, &noise(1, start..start + tensor));
            }
        });
        // The agent takes each request from the kernel with one read.
        let (requests, pages) = (reads() - before, len / (4 * KIB));
        assert!((1..pages / 8).contains(&requests), "{requests} requests for {pages} pages");
        let fetched = cluster.report(1).network.tcp.received_bytes;
        assert!((len..2 * len).contains(&fetched), "fetched {fetched} bytes");
    });
}

#[test]
fn random_overwrites_leave_bounded_dead_space() {
    on_two_nodes(|cluster, a, b| {
        let (len, mut random) = (8 * MIB, fastrand::Rng::with_seed(7));
        let mut expected = noise(0, 0..len);
        fs::write(a.join("table"), &expected).unwrap();
        // Each round leaves a page that is never overwritten, and that pins the round's block.
        for round in 1..=150 {
            let file = open_rw(a.join("table"));
            let hot = 2 * MIB + random.u64(..5 * MIB);
            for range in [hot..hot + MIB, round * 8 * KIB..round * 8 * KIB + 4 * KIB] {
                let bytes = noise(round, range.clone());
                file.write_all_at(&bytes, range.start).unwrap();
                expected[range.start as usize..range.end as usize].copy_from_slice(&bytes);
            }
            close(file);
        }
        assert_same(&fs::read(b.join("table")).unwrap(), &expected);
        eventually("dead space is reclaimed", || {
            [Medium::Dram, Medium::Nvme].iter().all(|&tier| cluster.stored(0, tier) < 3 * len)
        });
        cluster.stop();
        cluster.start();
        assert_same(&fs::read(b.join("table")).unwrap(), &expected);
    });
}
