//! The client's errors, as the exceptions of `tierline.errors`.

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::{PyErr, import_exception};
use tierline_client::{Error, ErrorKind};

import_exception!(tierline.errors, AgentError);
import_exception!(tierline.errors, BufferTooSmallError);
import_exception!(tierline.errors, ForkedError);
import_exception!(tierline.errors, GpuError);
import_exception!(tierline.errors, GpuFullError);
import_exception!(tierline.errors, NoGpuError);
import_exception!(tierline.errors, NotContiguousError);
import_exception!(tierline.errors, ReadOnlyBufferError);
import_exception!(tierline.errors, SharingOffError);
import_exception!(tierline.errors, UnsupportedError);

pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        // Given an errno, OSError becomes the matching subclass, such as FileNotFoundError.
        ErrorKind::Io(errno) => match error.path() {
            Some(path) => PyOSError::new_err((errno, message, path.as_os_str().to_owned())),
            None => PyOSError::new_err((errno, message)),
        },
        ErrorKind::InvalidArgument => PyValueError::new_err(message),
        ErrorKind::NoGpu => NoGpuError::new_err(message),
        ErrorKind::GpuFull => GpuFullError::new_err(message),
        ErrorKind::Gpu => GpuError::new_err(message),
        ErrorKind::SharingOff => SharingOffError::new_err(message),
        ErrorKind::Agent => AgentError::new_err(message),
        ErrorKind::Forked => ForkedError::new_err(message),
    }
}
