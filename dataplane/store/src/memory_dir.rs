//! Folders in memory that outlive the agent: a tmpfs, or else a link to a folder in /dev/shm.

use std::{
    ffi::{CStr, CString},
    fs::{self, DirBuilder},
    io::ErrorKind,
    os::unix::fs::{DirBuilderExt, MetadataExt, symlink},
    path::{Path, PathBuf},
};

use rustix::{
    fs::statvfs,
    io::Errno,
    mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount},
};
use tierline_proto::SegmentId;

use crate::error::{IoContext, Result};

const SHARED_PREFIX: &str = "/dev/shm/tierline-";
const FLAGS: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOATIME);

#[derive(Clone, Copy)]
pub(crate) enum Pages {
    Small,
    Huge,
}

/// Makes `path` a folder in memory, or finds the one that an earlier agent made.
pub(crate) fn provide(path: &Path, bytes: u64, pages: Pages) -> Result<()> {
    if is_mounted(path)? || shared_folder(path).is_some() {
        return Ok(());
    }
    if path.is_symlink() {
        fs::remove_file(path).at(path)?;
    }
    fs::create_dir_all(path).at(path)?;
    match with_options(bytes, pages, |options| mount("tierline", path, "tmpfs", FLAGS, options)) {
        Err(Errno::PERM | Errno::ACCESS) => link_to_shared_folder(path),
        mounted => mounted.at(path),
    }
}

/// Sets the size of a DRAM tier's tmpfs. The kernel refuses one below what is in use.
pub(crate) fn resize(path: &Path, bytes: u64) -> Result<()> {
    let now = statvfs(path).at(path)?;
    if now.f_blocks * now.f_frsize == whole_pages(bytes) {
        return Ok(());
    }
    with_options(bytes, Pages::Huge, |options| mount_remount(path, FLAGS, options)).at(path)
}

/// Frees the folder's memory. Files that are still open or mapped go when their users do.
pub(crate) fn release(path: &Path) -> Result<()> {
    if let Some(folder) = shared_folder(path) {
        fs::remove_dir_all(&folder).at(&folder)?;
    }
    if is_mounted(path)? {
        unmount(path, UnmountFlags::DETACH).at(path)?;
    }
    match if path.is_symlink() { fs::remove_file(path) } else { fs::remove_dir(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.at(path),
    }
}

pub(crate) fn is_mounted(path: &Path) -> Result<bool> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => {
            Ok(found.dev() != fs::metadata(path.join("..")).at(path)?.dev())
        }
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error).at(path),
        _ => Ok(false),
    }
}

/// Tries the best options first: `noswap` needs Linux 6.4, and `huge` a kernel built for it.
fn with_options(
    bytes: u64,
    pages: Pages,
    attempt: impl Fn(&CStr) -> Result<(), Errno>,
) -> Result<(), Errno> {
    let size = whole_pages(bytes);
    let huge = match pages {
        Pages::Small => "",
        Pages::Huge => ",huge=within_size",
    };
    for (huge, swap) in [(huge, ",noswap"), (huge, ""), ("", ",noswap"), ("", "")] {
        let options = format!("size={size},nr_inodes=1m,mode=0700{huge}{swap}");
        match attempt(&CString::new(options).map_err(|_| Errno::INVAL)?) {
            Err(Errno::INVAL) => {}
            outcome => return outcome,
        }
    }
    Err(Errno::INVAL)
}

/// The kernel would round up, past the capacity.
fn whole_pages(bytes: u64) -> u64 {
    bytes - bytes % rustix::param::page_size() as u64
}

fn link_to_shared_folder(path: &Path) -> Result<()> {
    let folder = PathBuf::from(format!("{SHARED_PREFIX}{}", SegmentId::random().at(path)?));
    fs::remove_dir(path).at(path)?;
    symlink(&folder, path).at(path)?;
    DirBuilder::new().mode(0o700).create(&folder).at(&folder)
}

/// Where `path` links to, if that is still ours: after a reboot anyone could take the name.
fn shared_folder(path: &Path) -> Option<PathBuf> {
    let folder = fs::read_link(path).ok()?;
    folder.to_str()?.strip_prefix(SHARED_PREFIX)?.parse::<SegmentId>().ok()?;
    let found = fs::symlink_metadata(&folder).ok()?;
    (found.is_dir() && found.uid() == rustix::process::geteuid().as_raw()).then_some(folder)
}
