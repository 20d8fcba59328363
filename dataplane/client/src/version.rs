//! Telling that a path has new contents.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use crate::{Error, Result};

const FIRST_PAUSE: Duration = Duration::from_micros(500);
/// How late a change can be noticed. Looking at an unchanged path does not leave the node.
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// Changes when the file at a path is replaced or written. It is the same on every node, and has
/// no order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Version(u128);

impl From<u128> for Version {
    fn from(number: u128) -> Version {
        Version(number)
    }
}

impl From<Version> for u128 {
    fn from(version: Version) -> u128 {
        version.0
    }
}

/// `None` if nothing is at `path`.
pub fn version(path: impl AsRef<Path>) -> Result<Option<Version>> {
    let path = path.as_ref();
    let found = match fs::metadata(path) {
        Ok(found) => found,
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(cause) => return Err(Error::io("examine", path, cause)),
    };
    let modified =
        found.mtime().wrapping_mul(1_000_000_000).wrapping_add(found.mtime_nsec()).cast_unsigned();
    // An odd multiplier spreads the size over all bits, so that it cannot cancel a nearby time.
    let contents = modified ^ found.len().wrapping_mul(0x9e37_79b9_7f4a_7c15);
    Ok(Some(Version(u128::from(found.ino()) << 64 | u128::from(contents))))
}

/// Waits until a file is at `path` whose version is not `since`. `None` if `timeout` passes first.
pub fn wait_for_change(
    path: impl AsRef<Path>,
    since: Option<Version>,
    timeout: Option<Duration>,
) -> Result<Option<Version>> {
    let started = Instant::now();
    let mut pause = FIRST_PAUSE;
    loop {
        let now = version(&path)?;
        if now.is_some() && now != since {
            return Ok(now);
        }
        let left = timeout.map_or(pause, |timeout| timeout.saturating_sub(started.elapsed()));
        if left.is_zero() {
            return Ok(None);
        }
        thread::sleep(pause.min(left));
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}
