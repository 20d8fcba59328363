//! Where the mounts' journals are, and the removal of those whose mounts are gone.

use std::path::{Path, PathBuf};
use std::{fs, io};

use tierline_keeper::{MountId, MountRecord};

const PREFIX: &str = "handles-";

pub fn path(run_dir: &Path, mount: &MountRecord) -> PathBuf {
    run_dir.join(format!("{PREFIX}{}-{}", mount.id, mount.minor))
}

/// The kernel has this folder for as long as a FUSE mount with this device exists anywhere.
fn device_folder(minor: u32) -> PathBuf {
    format!("/sys/class/bdi/0:{minor}").into()
}

pub fn remove(run_dir: &Path, mount: MountId) {
    remove_if(run_dir, |id, _| id == mount.0);
}

/// Removes what mounts left that ended while no agent ran. `live` shows that sysfs can be trusted.
pub fn remove_stale(run_dir: &Path, live: &MountRecord) {
    let visible = device_folder(live.minor).exists();
    remove_if(run_dir, |id, minor| {
        id != live.id.0 && (minor == live.minor || visible && !device_folder(minor).exists())
    });
}

fn remove_if(run_dir: &Path, is_stale: impl Fn(u64, u32) -> bool) {
    let sweep = || -> io::Result<()> {
        for entry in fs::read_dir(run_dir)? {
            let entry = entry?;
            let mount = entry.file_name().to_str().and_then(parse);
            if mount.is_some_and(|(id, minor)| is_stale(id, minor)) {
                match fs::remove_file(entry.path()) {
                    Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(())
    };
    if let Err(error) = sweep() {
        tracing::warn!(%error, ?run_dir, "cannot remove the journal of a mount that is gone");
    }
}

fn parse(name: &str) -> Option<(u64, u32)> {
    let (id, minor) = name.strip_prefix(PREFIX)?.trim_end_matches(".new").split_once('-')?;
    Some((u64::from_str_radix(id, 16).ok()?, minor.parse().ok()?))
}
