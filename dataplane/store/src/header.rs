//! The first line of each file that has a format, such as `tierline index 1`.

use std::path::Path;

use crate::error::{Result, StoreError};

pub(crate) struct Header {
    pub kind: &'static str,
    pub version: u32,
}

impl Header {
    pub fn line(&self) -> String {
        format!("tierline {} {}\n", self.kind, self.version)
    }

    /// What follows the header in `bytes`, which were read from the start of `path`.
    pub fn strip<'a>(&self, bytes: &'a [u8], path: &Path) -> Result<&'a [u8]> {
        let parsed = bytes.iter().position(|byte| *byte == b'\n').and_then(|end| {
            let line = str::from_utf8(&bytes[..end]).ok()?;
            let version = line.strip_prefix("tierline ")?.strip_prefix(self.kind)?;
            Some((version.trim().parse().ok()?, &bytes[end + 1..]))
        });
        match parsed {
            Some((found, rest)) if found == self.version => Ok(rest),
            Some((found, _)) if found > self.version => {
                Err(StoreError::NewerFormat { path: path.into(), found, known: self.version })
            }
            _ => Err(StoreError::Unreadable(path.into())),
        }
    }
}
