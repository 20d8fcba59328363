//! Nodes that work on the same files and folders at once.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::harness::*;

#[test]
fn cached_names_attributes_and_absences_are_never_stale() {
    on_two_nodes(|_, a, b| {
        for round in 0..200 {
            let (writer, reader) = if round % 2 == 0 { (a, b) } else { (b, a) };
            assert!(!reader.join("x").exists() && names_in(reader).is_empty());
            fs::write(writer.join("x"), "1").unwrap();
            let held = File::open(reader.join("x")).unwrap();
            assert_eq!(held.metadata().unwrap().len(), 1);

            fs::set_permissions(writer.join("x"), PermissionsExt::from_mode(0o600)).unwrap();
            assert_eq!(held.metadata().unwrap().mode() & 0o777, 0o600, "round {round}");
            for content in ["22", "33"] {
                open_rw(writer.join("x")).write_all(content.as_bytes()).unwrap();
                assert_eq!(reader.join("x").metadata().unwrap().len(), 2, "round {round}");
                assert_eq!(text(reader.join("x")), content, "round {round}");
            }
            fs::rename(writer.join("x"), writer.join("y")).unwrap();
            assert!(!reader.join("x").exists());
            assert_eq!(names_in(reader), ["y"]);
            fs::remove_file(writer.join("y")).unwrap();
            assert!(!reader.join("y").exists());
        }
    });
}

#[test]
fn an_open_after_a_close_sees_it_although_other_readers_race() {
    on_two_nodes(|_, a, b| {
        fs::write(a.join("file"), "").unwrap();
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    fs::read(b.join("file")).unwrap();
                }
            });
            for round in 1..300 {
                let content = noise(round, 0..10_000 + round);
                open_rw(a.join("file")).write_all(&content).unwrap();
                assert_same(&fs::read(b.join("file")).unwrap(), &content);
            }
            done.store(true, Ordering::Relaxed);
        });
    });
}

#[test]
fn a_name_that_is_renamed_over_is_never_missing_or_torn() {
    on_two_nodes(|_, a, b| {
        let (last, version) = (200, |number: u8| vec![number; 30_000 + usize::from(number)]);
        fs::write(a.join("latest"), version(0)).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                for number in 1..=last {
                    fs::write(a.join("next"), version(number)).unwrap();
                    fs::rename(a.join("next"), a.join("latest")).unwrap();
                }
            });
            let mut newest = 0;
            while newest < last {
                let found = fs::read(b.join("latest")).unwrap();
                assert!(found[0] >= newest, "version {} came after {newest}", found[0]);
                newest = found[0];
                assert_same(&found, &version(newest));
            }
        });
    });
}

#[test]
fn appends_from_three_nodes_are_all_kept_whole_and_in_order() {
    Cluster::run(3, "--dram 256MiB --nvme 1GiB", |cluster| {
        let (writers, lines) = (6, 300);
        let line =
            |writer: usize, number: usize| format!("{writer} {number} {}", "x".repeat(number * 7));
        in_parallel(0..writers, |writer| {
            let path = cluster.mounts[writer % 3].join("log");
            for batch in Vec::from_iter(0..lines).chunks(10 + writer) {
                let mut log = open_append(&path);
                for &number in batch {
                    log.write_all((line(writer, number) + "\n").as_bytes()).unwrap();
                }
                close(log);
            }
        });
        for mount in &cluster.mounts {
            let mut next = vec![0; writers];
            for found in text(mount.join("log")).lines() {
                let writer: usize = found[..1].parse().unwrap();
                assert_eq!(found, line(writer, next[writer]));
                next[writer] += 1;
            }
            assert_eq!(next, vec![lines; writers]);
        }
    });
}

#[test]
fn writers_of_interleaved_ranges_on_three_nodes_all_keep_their_bytes() {
    Cluster::run(3, "--dram 256MiB --nvme 1GiB", |cluster| {
        // Neighbours share pages, pieces and blocks.
        let (stripe, stripes, all_open) = (10_007, 900, Barrier::new(3));
        in_parallel(0..3, |node| {
            let file = open_rw(cluster.mounts[node].join("shards"));
            all_open.wait();
            for start in (node as u64..stripes).step_by(3).map(|index| index * stripe) {
                file.write_all_at(&noise(1, start..start + stripe), start).unwrap();
            }
            close(file);
        });
        for mount in &cluster.mounts {
            assert_noise(mount.join("shards"), 1, stripes * stripe);
        }
    });
}

#[test]
fn s13_a_follower_sees_a_growing_prefix_of_a_log_that_stays_open() {
    on_two_nodes(|_, a, b| {
        let whole: Vec<u8> = noise(1, 0..400_000).iter().map(|byte| byte | 1).collect();
        for (name, mut log) in [("x", open_append(a.join("x"))), ("y", open_rw(a.join("y")))] {
            let (mut follower, mut seen) = (File::open(b.join(name)).unwrap(), Vec::new());
            for burst in whole.chunks(100_000) {
                let goal = seen.len() + burst.len();
                thread::scope(|scope| {
                    scope.spawn(|| burst.chunks(777).for_each(|line| log.write_all(line).unwrap()));
                    eventually("the follower has caught up", || {
                        assert!(names_in(b).contains(&name.into()));
                        follower.read_to_end(&mut seen).unwrap();
                        assert_same(&seen, &whole[..seen.len()]);
                        seen.len() == goal
                    });
                });
            }
        }
    });
}

#[test]
fn s14_ranks_on_three_nodes_make_the_same_tree_at_once() {
    Cluster::run(3, "--dram 256MiB --nvme 1GiB", |cluster| {
        let (ranks, runs, together) = (6, 40, Barrier::new(6));
        let led = in_parallel(0..ranks, |rank| {
            let leads = |run: &usize| {
                let folder = cluster.mounts[rank % 3].join(format!("run{run}/checkpoints/step0"));
                assert!(rank % 2 == 0 || !folder.exists());
                together.wait();
                fs::create_dir_all(&folder).unwrap();
                fs::write(folder.join(rank.to_string()), "shard").unwrap();
                close(open_append(folder.join("common")));
                let leader = File::create_new(folder.join("leader"));
                together.wait();
                assert_eq!(names_in(&folder).len(), ranks + 2);
                leader.map_err(|error| assert_eq!(errno::<()>(Err(error)), Errno::EXIST)).is_ok()
            };
            (0..runs).filter(leads).collect::<Vec<_>>()
        });
        let mut led = led.concat();
        led.sort_unstable();
        assert_eq!(led, Vec::from_iter(0..runs), "each run has one leader");
    });
}

#[test]
fn a_folder_is_listed_completely_and_without_repeats_while_it_changes() {
    on_two_nodes(|_, a, b| {
        let count = 1500;
        for number in 0..count {
            File::create(a.join(format!("stays{number}"))).unwrap();
            File::create(a.join(format!("goes{number}"))).unwrap();
        }
        let mut listed = HashSet::new();
        for (position, entry) in fs::read_dir(b).unwrap().enumerate() {
            let name = entry.unwrap().file_name();
            assert!(listed.insert(name.clone()), "{name:?} was listed twice");
            if position < count && position % 2 == 0 {
                fs::remove_file(a.join(format!("goes{}", position * 7 % count))).unwrap();
                File::create([a, b][position / 2 % 2].join(format!("new{position}"))).unwrap();
            }
        }
        let stayed = listed.iter().filter(|name| name.to_str().unwrap().starts_with("stays"));
        assert_eq!(stayed.count(), count);
    });
}

#[test]
fn an_open_that_may_create_succeeds_while_another_node_unlinks_the_name() {
    on_two_nodes(|_, a, b| {
        in_parallel([a, b], |mount| {
            for _ in 0..500 {
                fs::write(mount.join("file"), "text").unwrap();
                if let outcome @ Err(_) = fs::remove_file(mount.join("file")) {
                    assert_eq!(errno(outcome), Errno::NOENT);
                }
            }
        });
        assert!(names_in(a).is_empty());
    });
}

#[test]
fn a_file_that_its_writer_has_not_closed_does_not_look_empty() {
    on_two_nodes(|_, a, b| {
        for round in 0..20 {
            // Made at first, and emptied later.
            let mut file = File::create(a.join("table")).unwrap();
            file.write_all(&noise(round, 0..MIB)).unwrap();
            assert_noise(b.join("table"), round, MIB);
        }
    });
}

#[test]
fn a_folder_that_one_node_has_moved_can_be_moved_on_by_the_other() {
    on_two_nodes(|_, a, b| {
        let stages = ["todo", "running", "done", "running", "todo", "done"];
        stages.iter().for_each(|stage| fs::create_dir_all(a.join(stage)).unwrap());
        fs::create_dir(a.join("todo/job")).unwrap();
        fs::write(a.join("todo/job/input"), "text").unwrap();
        for (step, mount) in stages.windows(2).zip([b, a].iter().cycle()) {
            let [from, to] = [step[0], step[1]].map(|stage| mount.join(stage).join("job"));
            fs::rename(from, &to).unwrap();
            assert_eq!(text(to.join("input")), "text");
        }
    });
}
