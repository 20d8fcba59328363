//! The verbs, behind safe owners.
//!
//! Each owner keeps alive what its resource depends on. libibverbs is thread-safe.

mod device;
mod queue_pair;
mod registration;

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

pub use device::{Device, open_devices};
pub use queue_pair::QueuePair;
pub use registration::Registration;

/// For the verbs that return an errno. A few providers negate it.
fn check(errno: c_int) -> io::Result<()> {
    if errno == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(errno.abs())) }
}

fn doing(what: &str) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot {what}: {error}"))
}

/// A verbs object, and the verb that releases it.
struct Owned<T> {
    object: NonNull<T>,
    release: Option<unsafe extern "C" fn(*mut T) -> c_int>,
}

// SAFETY: verbs objects may be used and released from any thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: the library locks what it must, and the fields that are read here never change.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// A verb has just returned `object`, `release` is its counterpart, and whatever the object
    /// was made from outlives the result.
    unsafe fn new(
        object: *mut T,
        release: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let object = NonNull::new(object).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { object, release: Some(release) })
    }

    fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    /// # Safety
    /// The object is not used afterwards.
    unsafe fn release(&mut self) -> io::Result<()> {
        let Some(release) = self.release.take() else { return Ok(()) };
        // SAFETY: this is the verb that `new` was given, and it runs only once.
        match check(unsafe { release(self.as_ptr()) }) {
            // The device was removed, and the kernel has already released all that it had.
            Err(error) if error.raw_os_error() == Some(rustix::io::Errno::IO.raw_os_error()) => {
                Ok(())
            }
            outcome => outcome,
        }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: nothing follows a drop.
        if let Err(error) = unsafe { self.release() } {
            tracing::error!("cannot release {}: {error}", std::any::type_name::<T>());
        }
    }
}
