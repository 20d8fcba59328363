//! Errors, as the kernel hears of them.

use fuser::Errno;
use tierline_node::Throttle;
use tierline_proto::InvalidName;
use tierline_store::StoreError;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// An errno. One that does not explain itself leaves its cause in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure(pub i32);

impl From<Failure> for Errno {
    fn from(Failure(errno): Failure) -> Self {
        Self::from_i32(errno)
    }
}

impl From<tierline_node::Error> for Failure {
    fn from(error: tierline_node::Error) -> Self {
        let errno = error.errno();
        static FAILURES: Throttle = Throttle::new();
        if errno == libc::EIO && FAILURES.admits() {
            tracing::warn!(%error, "a file call failed");
        }
        Self(errno)
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        static FAILURES: Throttle = Throttle::new();
        if FAILURES.admits() {
            tracing::error!(%error, "cannot write the journal of open files");
        }
        Self(libc::EIO)
    }
}

impl From<InvalidName> for Failure {
    fn from(error: InvalidName) -> Self {
        Self(if error == InvalidName::TooLong { libc::ENAMETOOLONG } else { libc::EINVAL })
    }
}
