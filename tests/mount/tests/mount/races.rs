//! Calls that overlap inside one agent, or between two.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use libc::{F_UNLCK, F_WRLCK};
use rustix::fs::{OFlags, fcntl_setfl};

use crate::harness::*;
use crate::locks::Kind;

#[test]
fn a_lock_that_overlaps_a_close_is_released_by_the_next_close() {
    on_two_nodes(|_, a, b| {
        let (here, there) = (open_rw(a.join("file")), open_rw(b.join("file")));
        let lock = || Kind::Process.take(&here, F_WRLCK).unwrap();
        let close_a_duplicate = || close(here.try_clone().unwrap());
        let together = Barrier::new(2);
        for round in 0..1000 {
            lock();
            in_parallel([true, false], |closes| {
                together.wait();
                if closes {
                    return close_a_duplicate();
                }
                thread::sleep(Duration::from_micros(round % 50 * 4));
                lock();
            });
            close_a_duplicate();
            assert!(Kind::OpenFile.try_take(&there, F_WRLCK), "round {round} left a lock");
            Kind::OpenFile.take(&there, F_UNLCK).unwrap();
        }
    });
}

#[test]
fn the_parts_of_one_large_direct_append_land_in_order() {
    const LEN: u64 = 16 * MIB;
    on_two_nodes(|_, a, b| {
        let mut options = File::options();
        options.write(true).create(true).custom_flags(libc::O_DIRECT);
        let mut file = options.open(a.join("file")).unwrap();
        fcntl_setfl(&file, OFlags::APPEND | OFlags::DIRECT).unwrap();
        for start in [0, LEN, 2 * LEN] {
            file.write_all(&noise(1, start..start + LEN)).unwrap();
        }
        close(file);
        assert_noise(b.join("file"), 1, 3 * LEN);
    });
}

#[test]
fn creating_a_name_that_other_nodes_keep_removing_never_fails() {
    on_two_nodes(|_, a, b| {
        in_parallel([a, b, a, b], |mount| {
            let path = mount.join("contested");
            for _ in 0..300 {
                close(File::create(&path).unwrap());
                if let Err(error) = fs::remove_file(&path) {
                    assert_eq!(error.kind(), ErrorKind::NotFound, "{error}");
                }
            }
        });
    });
}
