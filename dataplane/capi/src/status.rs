//! Failures, as C hears of them.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{self, AssertUnwindSafe};

use tierline_client::{Error, ErrorKind};

/// The numbers never change. Take one that you do not know for a failure.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    TierlineOk = 0,
    TierlineInvalidArgument = 1,
    TierlineNotFound = 2,
    TierlinePermissionDenied = 3,
    TierlineNoSpace = 4,
    /// Any other refusal by the file system; see tierline_last_errno.
    TierlineIo = 5,
    TierlineNoGpu = 6,
    TierlineGpuFull = 7,
    /// The GPU's driver failed.
    TierlineGpu = 8,
    /// The volume does not allow mapping the GPU tier's copy.
    TierlineSharingOff = 9,
    /// The node's agent is out of reach, or of another version.
    TierlineAgent = 10,
    /// The object belongs to the process that this one was forked from.
    TierlineForked = 11,
    /// A bug in the library.
    TierlineInternal = 12,
}

thread_local! {
    static LAST_ERROR: RefCell<(CString, c_int)> = RefCell::default();
}

/// The cause of this thread's last failure. The text lasts until its next failure.
#[unsafe(no_mangle)]
pub extern "C" fn tierline_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().0.as_ptr()).unwrap_or(c"".as_ptr())
}

/// The errno of this thread's last failure, or 0 if it did not come from the file system.
#[unsafe(no_mangle)]
pub extern "C" fn tierline_last_errno() -> c_int {
    LAST_ERROR.try_with(|last| last.borrow().1).unwrap_or(0)
}

pub(crate) fn guard(call: impl FnOnce() -> Result<(), Error>) -> Status {
    let (status, text, errno) = match panic::catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => return Status::TierlineOk,
        Ok(Err(error)) => {
            let errno = if let ErrorKind::Io(errno) = error.kind() { errno } else { 0 };
            (status_of(error.kind()), error.to_string(), errno)
        }
        Err(_) => (
            Status::TierlineInternal,
            "libtierline has a bug; please report what it printed".into(),
            0,
        ),
    };
    // A thread that is exiting has nowhere to keep the text, and gets only the status.
    let _ = LAST_ERROR.try_with(|last| last.replace((c_text(&text), errno)));
    status
}

pub(crate) fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

fn status_of(kind: ErrorKind) -> Status {
    match kind {
        ErrorKind::Io(libc::ENOENT) => Status::TierlineNotFound,
        ErrorKind::Io(libc::EACCES | libc::EPERM) => Status::TierlinePermissionDenied,
        ErrorKind::Io(libc::ENOSPC | libc::EDQUOT) => Status::TierlineNoSpace,
        ErrorKind::Io(_) => Status::TierlineIo,
        ErrorKind::InvalidArgument => Status::TierlineInvalidArgument,
        ErrorKind::NoGpu => Status::TierlineNoGpu,
        ErrorKind::GpuFull => Status::TierlineGpuFull,
        ErrorKind::Gpu => Status::TierlineGpu,
        ErrorKind::SharingOff => Status::TierlineSharingOff,
        ErrorKind::Agent => Status::TierlineAgent,
        ErrorKind::Forked => Status::TierlineForked,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(guard(|| panic!("on purpose")), Status::TierlineInternal);
        assert!(LAST_ERROR.with_borrow(|(text, _)| text.to_string_lossy().contains("bug")));
    }
}
