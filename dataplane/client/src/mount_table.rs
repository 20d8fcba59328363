//! Where this process has mounts. The agent resolves names in the volume, and cannot see one that
//! covers them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::process::PerProcess;

static TABLE: PerProcess<Option<Table>> = PerProcess::new();

struct Table {
    namespace: u64,
    /// Polling it tells of a change.
    source: File,
    mountpoints: Vec<Vec<u8>>,
}

/// The mountpoints below `directory`, relative to it.
pub fn mounts_below(directory: &File) -> io::Result<Vec<Vec<u8>>> {
    let path = fs::read_link(format!("/proc/thread-self/fd/{}", directory.as_raw_fd()))?.join("");
    let namespace = fs::metadata("/proc/thread-self/ns/mnt")?.ino();
    let mut cached = TABLE.lock();
    let table =
        match cached.take().filter(|table| table.namespace == namespace && table.is_current()) {
            Some(table) => table,
            None => Table::read(namespace)?,
        };
    let below = cached
        .insert(table)
        .mountpoints
        .iter()
        .filter_map(|it| it.strip_prefix(path.as_os_str().as_bytes()));
    Ok(below.map(<[u8]>::to_vec).collect())
}

impl Table {
    fn read(namespace: u64) -> io::Result<Table> {
        let (mut source, mut text) = (File::open("/proc/thread-self/mountinfo")?, Vec::new());
        source.read_to_end(&mut text)?;
        let lines = text.split(|byte| *byte == b'\n');
        let mountpoints = lines
            .filter_map(|line| line.split(|byte| *byte == b' ').nth(4))
            .map(unescape)
            .collect();
        Ok(Table { namespace, source, mountpoints })
    }

    fn is_current(&self) -> bool {
        poll(&mut [PollFd::new(&self.source, PollFlags::PRI)], Some(&Timespec::default())) == Ok(0)
    }
}

/// The kernel writes a space, a tab, a newline or a backslash as `\ooo`.
fn unescape(field: &[u8]) -> Vec<u8> {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut plain = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        plain.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        plain.extend(rest);
    }
    plain
}
