//! Batches give what opening each path would.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown, symlink};

use tierline_client::{ErrorKind, Route, read_batch};

use super::*;

fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
}

#[test]
fn files_of_any_size_arrive_in_order_from_two_mounts_and_from_none() {
    on_one_replica(|cluster, a, b| {
        let sizes = [0, 1, 32 * KIB, 3 * MIB + 1, 5, LEN, 17 * MIB, 70_000];
        let mut expected = Vec::new();
        for (seed, len) in (0..).zip(sizes) {
            write_noise(a.join(seed.to_string()), seed, len);
            write_noise(cluster.root().join(seed.to_string()), seed, len);
            for folder in [b, cluster.root(), a] {
                expected.push((folder.join(seed.to_string()), seed, len));
            }
        }
        let batch = read_batch(&Vec::from_iter(expected.iter().map(|(path, ..)| path))).unwrap();
        for (index, (path, seed, len)) in expected.iter().enumerate() {
            assert_same(batch.get(index), &noise(*seed, 0..*len));
            assert_eq!(
                batch.route(index) == Route::Ordinary,
                index % 3 == 1 || *len == 0,
                "{path:?}"
            );
        }
    });
}

#[test]
fn memory_is_used_again_only_once_its_batch_is_dropped() {
    on_one_node(|_, a| {
        let paths = write_samples(a, 0, 44, 32 * KIB);
        let read = |first: usize| read_batch(&paths[first..first + 4]).unwrap();
        let address = read(0).get(0).as_ptr().addr();
        assert!(read(1).get(0).as_ptr().addr().abs_diff(address) < 128 << 10);
        let kept: Vec<_> = (0..40).map(read).collect();
        (0..).zip(&kept).for_each(|(first, batch)| assert_samples(batch, first, 32 * KIB));

        let many = read_batch(&vec![&paths[7]; 3000]).unwrap();
        assert!(
            (0..3000).all(
                |index| many.route(index) == Route::Shared && many.get(index) == kept[7].get(0)
            )
        );
    });
}

#[test]
fn deleting_files_that_were_read_in_a_batch_frees_their_memory() {
    on_one_node(|cluster, a| {
        let paths = write_samples(a, 0, 100, 100 * KIB);
        assert_samples(&read_batch(&paths).unwrap(), 0, 100 * KIB);
        paths.iter().for_each(|path| fs::remove_file(path).unwrap());
        eventually("the tier's file system is empty", || {
            let tier = rustix::fs::statvfs(cluster.tier(0, tierline_proto::Medium::Dram)).unwrap();
            (tier.f_blocks - tier.f_bfree) * tier.f_frsize < MIB
        });
    });
}

#[test]
fn links_dots_holes_and_covering_mounts_are_left_to_the_kernel() {
    on_two_nodes(|_, a, b| {
        for name in ["plain", "covered dir/f", "sub/f"] {
            fs::create_dir_all(a.join(name).parent().unwrap()).unwrap();
            fs::write(a.join(name), name).unwrap();
        }
        symlink("sub/f", a.join("link")).unwrap();
        open_rw(a.join("hole")).set_len(2).unwrap();
        let paths =
            ["plain", "link", "sub/../plain", "hole", "covered dir/f"].map(|name| a.join(name));
        let read = || {
            let batch = read_batch(&paths).unwrap();
            assert_eq!(batch.route(0), Route::Shared);
            Vec::from_iter(
                (0..batch.len()).map(|index| String::from_utf8(batch.get(index).into()).unwrap()),
            )
        };
        assert_eq!(read(), ["plain", "sub/f", "plain", "\0\0", "covered dir/f"]);

        mount_tmpfs(&a.join("covered dir"), "size=1m");
        fs::write(a.join("covered dir/f"), "on top").unwrap();
        fs::write(b.join("plain"), "changed elsewhere").unwrap();
        assert_eq!(read(), ["changed elsewhere", "sub/f", "changed elsewhere", "\0\0", "on top"]);
        rustix::mount::unmount(a.join("covered dir"), rustix::mount::UnmountFlags::empty())
            .unwrap();

        for (name, errno) in
            [("missing", libc::ENOENT), ("sub", libc::EISDIR), ("plain/", libc::ENOTDIR)]
        {
            let error = read_batch(&[a.join("plain"), a.join(name)]).unwrap_err();
            assert_eq!((error.kind(), error.path()), (ErrorKind::Io(errno), Some(&*a.join(name))));
        }
    });
}

#[test]
fn another_user_gets_exactly_the_files_that_it_could_open() {
    const TEAM: u32 = 4242;
    on_one_node(|_, a| {
        let mut paths = Vec::new();
        for folder_mode in [0o755, 0o750, 0o701, 0o744] {
            for (uid, gid) in [(NOBODY, 0), (0, NOBODY), (0, TEAM), (0, 0)] {
                let folder = a.join(format!("{folder_mode:o}-{uid}-{gid}"));
                fs::create_dir(&folder).unwrap();
                for mode in [0o400, 0o040, 0o004, 0o044, 0o404, 0o333] {
                    let path = folder.join(format!("{mode:o}"));
                    fs::write(&path, "secret").unwrap();
                    chown(&path, Some(uid), Some(gid)).unwrap();
                    chmod(&path, mode);
                    paths.push(path);
                }
                chown(&folder, Some(uid), Some(gid)).unwrap();
                chmod(&folder, folder_mode);
            }
        }
        let anchor = a.join("anchor");
        fs::write(&anchor, "public").unwrap();
        // Root's channel is in the pool, and must not serve the other user.
        assert_eq!(read_batch(&[&anchor]).unwrap().route(0), Route::Shared);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                use rustix::thread::*;
                let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
                set_thread_groups(&[Gid::from_raw(TEAM)]).unwrap();
                set_thread_res_gid(gid, gid, gid).unwrap();
                set_thread_res_uid(uid, uid, uid).unwrap();
                let mut allowed = 0;
                for path in &paths {
                    let outcome = read_batch(&[&anchor, path])
                        .map(|batch| batch.route(1))
                        .map_err(|error| error.kind());
                    let expected = fs::read(path)
                        .map(|_| Route::Shared)
                        .map_err(|_| ErrorKind::Io(libc::EACCES));
                    assert_eq!(outcome, expected, "{path:?}");
                    allowed += usize::from(outcome.is_ok());
                }
                assert!((20..paths.len() - 20).contains(&allowed), "{allowed}");
            });
        });
    });
}

#[test]
fn a_group_that_was_given_up_no_longer_opens_files() {
    use rustix::thread::*;
    const TEAM: u32 = 4242;
    on_one_node(|_, a| {
        let paths = write_samples(a, 0, 1, KIB);
        chown(&paths[0], Some(0), Some(TEAM)).unwrap();
        chmod(&paths[0], 0o640);
        let read_with = |groups: &[Gid]| {
            let demoted = || {
                let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
                set_thread_groups(groups).unwrap();
                set_thread_res_gid(gid, gid, gid).unwrap();
                set_thread_res_uid(uid, uid, uid).unwrap();
                read_batch(&paths).map(|batch| batch.route(0)).map_err(|error| error.kind())
            };
            std::thread::scope(|scope| scope.spawn(demoted).join().unwrap())
        };
        assert_eq!(read_with(&[Gid::from_raw(TEAM)]), Ok(Route::Shared));
        assert_eq!(read_with(&[]), Err(ErrorKind::Io(libc::EACCES)));
    });
}
