//! What is mounted where, learnt from /proc so that no file system is asked.

use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{Mode, OFlags};
use tierline_proto::VolumeId;

/// A mount of this type has its volume's id as its source.
pub const FS_TYPE: &str = "fuse.tierline";

/// One line of /proc/thread-self/mountinfo.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub id: u64,
    pub parent: u64,
    pub minor: u32,
    /// The directory of the file system that is seen at the mountpoint.
    pub root: PathBuf,
    pub mountpoint: PathBuf,
    /// This mount's own, such as `ro`, and not its file system's.
    pub options: Vec<String>,
    pub fs_type: String,
    pub source: String,
}

impl Mount {
    /// `None` for a mount that is not tierline's.
    pub fn volume(&self) -> Option<VolumeId> {
        (self.fs_type == FS_TYPE).then(|| self.source.parse().ok()).flatten()
    }

    /// Whether this is a mount of the tierline connection with that device number.
    pub fn is_fuse_device(&self, minor: u32) -> bool {
        self.fs_type == FS_TYPE && self.minor == minor
    }

    pub fn has_option(&self, option: &str) -> bool {
        self.options.iter().any(|own| own == option)
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let text = |field: &[u8]| String::from_utf8_lossy(&unescape(field)).into_owned();
        let path = |field: &[u8]| PathBuf::from(OsString::from_vec(unescape(field)));
        let mut fields = line.split(|byte| *byte == b' ');
        let id = text(fields.next()?).parse().ok()?;
        let parent = text(fields.next()?).parse().ok()?;
        let minor = text(fields.next()?).split_once(':')?.1.parse().ok()?;
        let (root, mountpoint) = (path(fields.next()?), path(fields.next()?));
        let options = text(fields.next()?).split(',').map(String::from).collect();
        fields.find(|field| *field == b"-")?;
        let (fs_type, source) = (text(fields.next()?), text(fields.next()?));
        Some(Self { id, parent, minor, root, mountpoint, options, fs_type, source })
    }
}

/// The kernel writes a space, a tab, a newline and a backslash as `\` and three octal digits.
fn unescape(mut field: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        let (byte, rest) = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest)
            }
            [byte, rest @ ..] => (*byte, rest),
            [] => return bytes,
        };
        bytes.push(byte);
        field = rest;
    }
}

pub fn mount_table() -> io::Result<Vec<Mount>> {
    let table = fs::read("/proc/thread-self/mountinfo")?;
    Ok(table.split(|byte| *byte == b'\n').filter_map(Mount::parse).collect())
}

/// A directory that is, or may become, a mountpoint.
#[derive(Clone, Debug)]
pub struct Site {
    /// Absolute, with no symlink.
    pub path: PathBuf,
    /// The id of the mount that the directory lies in, or is the root of.
    pub containing_mount: u64,
    /// The topmost mount on it.
    pub mount: Option<Mount>,
}

impl Site {
    /// Sends no request to a mount at `path`, so it works on a dead or frozen one too.
    pub fn inspect(path: &Path) -> io::Result<Self> {
        // This drops a trailing `.`, to look up which the kernel would enter the mount.
        let path: PathBuf = path.components().collect();
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let handle = rustix::fs::open(&path, flags, Mode::empty())?;
        let path = fs::read_link(format!("/proc/thread-self/fd/{}", handle.as_raw_fd()))?;
        let containing_mount =
            fs::read_to_string(format!("/proc/thread-self/fdinfo/{}", handle.as_raw_fd()))?
                .lines()
                .find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok())
                .ok_or_else(|| io::Error::other("/proc gives no mount id"))?;
        let here = |mount: &Mount| mount.id == containing_mount && mount.mountpoint == path;
        let mount = mount_table()?.into_iter().find(here);
        Ok(Self { path, containing_mount, mount })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_with_escapes_and_optional_fields_is_read() {
        let line = br"36 35 0:52 /sub /a\040b\134 ro,nosuid shared:1 master:2 - fuse.tierline 000000000000002a rw";
        let mount = Mount::parse(line).unwrap();
        assert_eq!(mount.mountpoint, Path::new(r"/a b\"));
        assert_eq!((mount.id, mount.parent, mount.root.to_str()), (36, 35, Some("/sub")));
        assert_eq!(mount.volume(), Some(VolumeId(42)));
        assert!(mount.is_fuse_device(52) && mount.has_option("ro") && !mount.has_option("rw"));
    }
}
