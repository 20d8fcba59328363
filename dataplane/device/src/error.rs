pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(
        "no NVIDIA driver: libcuda.so.1 cannot be loaded; install the driver, or give the \
         container a GPU"
    )]
    NoDriver,
    #[error("the NVIDIA driver is too old: {0}; install one for CUDA 12.0 or later (525 and up)")]
    OldDriver(String),
    #[error("the NVIDIA driver finds no GPU ({0}); check nvidia-smi and CUDA_VISIBLE_DEVICES")]
    NoDevice(String),
    #[error("there is no GPU {ordinal}: this process sees {count}, numbered from 0")]
    NoSuchDevice { ordinal: u32, count: usize },
    #[error("GPU {ordinal} has no room for {wanted} more bytes; free memory on it, or use another")]
    OutOfMemory { ordinal: u32, wanted: usize },
    #[error(
        "CUDA cannot be used in a process that was forked after it started; use the GPU from \
         the parent, or start workers with spawn"
    )]
    Forked,
    #[error("the {len} bytes at {address:#x} are neither host memory nor one GPU's memory")]
    BadPointer { address: u64, len: usize },
    #[error("{0}")]
    Unsupported(&'static str),
    #[error("{call} failed with {name} ({code})")]
    Driver { call: &'static str, code: u32, name: String },
}

impl Error {
    /// There is no such GPU to use, as opposed to one that failed.
    pub fn is_absent(&self) -> bool {
        use Error::{NoDevice, NoDriver, NoSuchDevice, OldDriver};
        matches!(self, NoDriver | OldDriver(_) | NoDevice(_) | NoSuchDevice { .. })
    }
}
