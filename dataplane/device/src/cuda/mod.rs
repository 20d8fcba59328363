//! [`Device`](crate::Device) on CUDA's driver API.

/// Makes a driver call, and names it in the error.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::cuda::driver::check(stringify!($name), cudarc::driver::sys::$name($($argument),*))
    };
}

mod context;
mod driver;
mod gpu;
mod sharing;
mod stream;

pub use driver::devices;
pub(crate) use driver::owner;
