//! Random calls through two nodes, each compared with the same call on the model: a local folder.
//!
//! `TIERLINE_SEED` and `TIERLINE_STEPS` replay or lengthen a run.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use rustix::fs::{CWD, FallocateFlags, RenameFlags, XattrFlags};

use crate::harness::*;

#[derive(Debug)]
enum Call {
    Write {
        offset: u64,
        len: u64,
        sync: bool,
    },
    Append {
        len: u64,
    },
    MapWrite {
        offset: u64,
        len: u64,
    },
    Truncate {
        len: u64,
    },
    Punch {
        offset: u64,
        len: u64,
    },
    Copy {
        to: PathBuf,
        from_offset: u64,
        to_offset: u64,
        len: u64,
    },
    Read,
    Stat,
    List,
    MakeDir,
    RemoveDir,
    Unlink,
    Rename {
        to: PathBuf,
        flags: RenameFlags,
    },
    Link {
        to: PathBuf,
    },
    Symlink,
    Chmod {
        mode: u32,
    },
    SetXattr {
        len: u64,
    },
    GetXattr,
    /// Opens the file in place of the one that is held.
    Hold,
    /// Reads the held file under a lock, whether or not it still has a name.
    ReadHeld,
}

fn random_path(random: &mut Rng) -> PathBuf {
    // Few names, so that calls collide. Renames put files at the names of folders, too.
    let folders = ["", "", "", "d", "d", "e", "d/e"];
    let names = ["x", "x", "y", "y", "z", "d", "e"];
    Path::new(random.choice(folders).unwrap()).join(random.choice(names).unwrap())
}

/// Often near the end of a page, a piece or a block.
fn random_offset(random: &mut Rng) -> u64 {
    let near = random.choice([0, 0, 0, 4 * KIB, 64 * KIB, 64 * KIB, 4 * MIB]).unwrap();
    (near + random.u64(..6000)).saturating_sub(3000)
}

fn random_call(random: &mut Rng, path: &Path) -> Call {
    let (offset, to) = (random_offset(random), random_path(random));
    let longest = random.choice([10, 5000, 200_000]).unwrap();
    let len = random.u64(1..=longest);
    let flags = [RenameFlags::empty(), RenameFlags::NOREPLACE, RenameFlags::EXCHANGE];
    match random.u8(..40) {
        0..12 if path.ends_with("d") || path.ends_with("e") => {
            if random.u8(..3) == 0 {
                Call::Unlink
            } else {
                Call::MakeDir
            }
        }
        0..7 => Call::Write { offset, len, sync: random.u8(..10) == 0 },
        7..10 => Call::Append { len },
        10..12 => Call::MapWrite { offset, len },
        12..14 => Call::Truncate { len: offset },
        14 => Call::Punch { offset, len },
        15..18 => Call::Copy { to, from_offset: offset, to_offset: random_offset(random), len },
        18..24 => Call::Read,
        24 => Call::Stat,
        25 => Call::List,
        26..28 => Call::RemoveDir,
        28..30 => Call::Unlink,
        30..32 => Call::Rename { to, flags: random.choice(flags).unwrap() },
        32 => Call::Link { to },
        33 if random.bool() => Call::Symlink,
        33 => Call::Chmod { mode: random.u32(..0o1000) },
        34 => Call::SetXattr { len: len % 100 },
        35 => Call::GetXattr,
        36 => Call::Hold,
        _ => Call::ReadHeld,
    }
}

/// What `stat` must agree on. A folder's size is each file system's own affair.
fn describe(stat: &fs::Metadata) -> Vec<u8> {
    let size = if stat.is_dir() { 0 } else { stat.len() };
    format!("mode {:o}, {} links, {size} bytes", stat.mode(), stat.nlink()).into()
}

struct Tree {
    /// The same folder, through each node.
    roots: [PathBuf; 2],
    held: Option<File>,
}

impl Tree {
    /// Returns what the call showed.
    fn apply(&mut self, node: usize, path: &Path, call: &Call, seed: u64) -> io::Result<Vec<u8>> {
        let root = &self.roots[node];
        let path = root.join(path);
        let open = |path: &Path, create| {
            File::options().read(true).write(true).create(create).truncate(false).open(path)
        };
        match *call {
            Call::Write { offset, len, sync } => {
                let file = open(&path, true)?;
                file.write_all_at(&noise(seed, 0..len), offset)?;
                if sync {
                    file.sync_all()?;
                }
                try_close(file)?;
            }
            Call::Append { len } => {
                let mut file = File::options().append(true).open(path)?;
                file.write_all(&noise(seed, 0..len))?;
                try_close(file)?;
            }
            Call::MapWrite { offset, len } => {
                let file = open(&path, false)?;
                if offset + len <= file.metadata()?.len() {
                    Mapping::shared(&file).write(offset as usize, &noise(seed, 0..len));
                }
                try_close(file)?;
            }
            Call::Truncate { len } => open(&path, false)?.set_len(len)?,
            Call::Punch { offset, len } => {
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                rustix::fs::fallocate(open(&path, false)?, punch, offset, len)?;
            }
            Call::Copy { ref to, mut from_offset, mut to_offset, len } => {
                let (from, to) = (open(&path, false)?, open(&root.join(to), true)?);
                let (source, target) = (Some(&mut from_offset), Some(&mut to_offset));
                let copied = rustix::fs::copy_file_range(from, source, to, target, len as usize)?;
                return Ok(copied.to_string().into());
            }
            Call::Read => return fs::read(path),
            Call::Stat => return Ok(describe(&path.symlink_metadata()?)),
            Call::List => {
                let folder = path.parent().unwrap();
                return fs::read_dir(folder).map(|_| names_in(folder).join("/").into());
            }
            Call::MakeDir => fs::create_dir(path)?,
            Call::RemoveDir => fs::remove_dir(path)?,
            Call::Unlink => fs::remove_file(path)?,
            Call::Rename { ref to, flags } => {
                rustix::fs::renameat_with(CWD, path, CWD, root.join(to), flags)?;
            }
            Call::Link { ref to } => fs::hard_link(path, root.join(to))?,
            Call::Symlink => symlink("x", path)?,
            Call::Chmod { mode } => fs::set_permissions(path, PermissionsExt::from_mode(mode))?,
            Call::SetXattr { len } => {
                rustix::fs::setxattr(path, "trusted.k", &noise(seed, 0..len), XattrFlags::empty())?;
            }
            Call::GetXattr => {
                let mut value = [0; 100];
                let len = rustix::fs::getxattr(path, "trusted.k", &mut value)?;
                return Ok(value[..len].into());
            }
            Call::Hold => self.held = Some(open(&path, false)?),
            Call::ReadHeld => return self.held.as_ref().map_or(Ok(Vec::new()), read_locked),
        }
        Ok(Vec::new())
    }
}

fn read_locked(file: &File) -> io::Result<Vec<u8>> {
    file.lock_shared()?;
    let stat = file.metadata()?;
    let mut bytes = vec![0; stat.len() as usize];
    file.read_exact_at(&mut bytes, 0)?;
    file.unlock()?;
    Ok([describe(&stat), bytes].concat())
}

fn assert_same_tree(found: &Path, model: &Path) {
    let stat = model.symlink_metadata().unwrap();
    assert_same(&describe(&found.symlink_metadata().unwrap()), &describe(&stat));
    if stat.is_dir() {
        assert_eq!(names_in(found), names_in(model));
        names_in(model)
            .iter()
            .for_each(|name| assert_same_tree(&found.join(name), &model.join(name)));
    } else if stat.is_file() {
        assert_same(&fs::read(found).unwrap(), &fs::read(model).unwrap());
    }
}

fn compare_with_the_model(cluster: &Cluster, seed: u64, kills: bool) {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (seed, steps) = (setting("TIERLINE_SEED", seed), setting("TIERLINE_STEPS", 4000));
    mount_tmpfs(&cluster.root().join("model"), "size=1g");
    let local = cluster.root().join("model/tree");
    let mut model = Tree { roots: [local.clone(), local.clone()], held: None };
    let mut volume =
        Tree { roots: [0, 1].map(|node| cluster.mounts[node].join("tree")), held: None };
    [&local, &volume.roots[0]].iter().for_each(|root| fs::create_dir(root).unwrap());

    let (mut random, mut succeeded) = (Rng::with_seed(seed), 0);
    for step in 0..steps {
        let (node, path) = (random.usize(..2), random_path(&mut random));
        let call = random_call(&mut random, &path);
        let expected = model.apply(node, &path, &call, step).map_err(|error| error.raw_os_error());
        println!(
            "seed {seed}, step {step}, node {node}: {path:?} {call:?} {:?}",
            expected.as_ref().err()
        );
        let found = volume.apply(node, &path, &call, step).map_err(|error| error.raw_os_error());
        assert_eq!(found.as_ref().err(), expected.as_ref().err());
        if let (Ok(found), Ok(expected)) = (found, expected) {
            assert_same(&found, &expected);
            succeeded += 1;
        }
        // Names fill up with folders, on which most calls only fail.
        if step % 500 == 250 {
            volume.roots.iter().for_each(|root| assert_same_tree(root, &local));
            for root in [&local, &volume.roots[node]] {
                fs::remove_dir_all(root).unwrap();
                fs::create_dir(root).unwrap();
            }
        }
        if kills && step % 700 == 699 {
            let part = [Part::Node(0), Part::Meta, Part::Node(1)][step as usize / 700 % 3];
            cluster.restart(part, libc::SIGKILL);
        }
    }
    assert!(succeeded > steps / 4, "only {succeeded} calls did anything");

    volume.held = None;
    cluster.stop();
    cluster.start();
    volume.roots.iter().for_each(|root| assert_same_tree(root, &local));
    fs::remove_dir_all(&volume.roots[1]).unwrap();
    cluster.await_empty_tiers();
    assert_eq!(cluster.status(0).volume.used, 0);
}

#[test]
fn random_calls_through_two_nodes_match_a_local_folder() {
    Cluster::run(2, "--dram 256MiB --nvme 1GiB --replicas 1", |cluster| {
        compare_with_the_model(cluster, 1, false);
    });
}

#[test]
fn random_calls_match_a_local_folder_while_dram_spills_and_processes_die() {
    Cluster::run(2, "--dram 16MiB --nvme 1GiB --replicas 2", |cluster| {
        compare_with_the_model(cluster, 2, true);
    });
}
