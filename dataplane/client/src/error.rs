//! What can go wrong, as a kind for programs and a sentence for people.

use std::path::{Path, PathBuf};
use std::{fmt, io};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The file system refused, with this `errno`.
    Io(i32),
    InvalidArgument,
    NoGpu,
    GpuFull,
    Gpu,
    /// The volume does not allow mapping the GPU tier's copy.
    SharingOff,
    /// The node's agent cannot be reached, or does not speak this library's protocol.
    Agent,
    /// The object belongs to the process that this one was forked from.
    Forked,
}

#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    path: Option<PathBuf>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
        Error { kind, message: message.into(), path: None }
    }

    pub(crate) fn io(action: &str, path: &Path, cause: impl Into<io::Error>) -> Error {
        let cause = cause.into();
        let kind = match cause.raw_os_error() {
            Some(libc::EFAULT) => {
                let cause = "the buffer is not mapped, or its protection forbids this";
                return Error::about(ErrorKind::InvalidArgument, action, path, cause);
            }
            Some(errno) => ErrorKind::Io(errno),
            None if cause.kind() == io::ErrorKind::InvalidInput => ErrorKind::InvalidArgument,
            None => ErrorKind::Io(libc::EIO),
        };
        Error::about(kind, action, path, cause)
    }

    /// `action` completes "cannot ... PATH".
    pub(crate) fn about(
        kind: ErrorKind,
        action: &str,
        path: &Path,
        cause: impl fmt::Display,
    ) -> Error {
        let message = format!("cannot {action} {}: {cause}", path.display());
        Error { kind, message, path: Some(path.to_owned()) }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The file that the error is about, if it is about one.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
