//! All of the driver's state, under one lock.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    env, process,
    str::FromStr,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU32, Ordering},
    },
};

use crate::{
    code::*,
    copies::Stream,
    memory::{Allocation, Mapping, Reservation},
};

#[derive(Default)]
pub struct Driver {
    pub gpus: Vec<Gpu>,
    pub reservations: BTreeMap<u64, Reservation>,
    pub mappings: BTreeMap<u64, Mapping>,
    pub handles: HashMap<u64, Arc<Allocation>>,
    pub streams: BTreeMap<u64, Stream>,
    /// Registered host memory: start to end.
    pub pinned: BTreeMap<u64, u64>,
    last_id: u64,
}

pub struct Gpu {
    /// The same in every process, unlike the ordinal.
    pub number: u8,
    pub retained: bool,
    /// What this process has allocated on it, and something still holds.
    pub allocations: Vec<std::sync::Weak<Allocation>>,
}

static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);
static STARTED_BY: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// Ordinals, of which the last is current.
    pub static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

impl Driver {
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn gpu(&mut self, ordinal: i32) -> Result<&mut Gpu> {
        self.gpus.get_mut(ordinal as usize).ok_or(INVALID_DEVICE)
    }
}

pub fn setting<T: FromStr>(name: &str, default: T) -> T {
    match env::var(format!("CUDA_STAND_IN_{name}")).map(|text| text.parse()) {
        Ok(Ok(value)) => value,
        Ok(Err(_)) => panic!("CUDA_STAND_IN_{name} is malformed"),
        Err(_) => default,
    }
}

/// Runs a call that needs cuInit.
pub fn started(call: impl FnOnce(&mut Driver) -> Result) -> Code {
    if STARTED_BY.load(Ordering::SeqCst) != process::id() {
        return NOT_INITIALIZED;
    }
    let mut driver = DRIVER.lock().unwrap_or_else(PoisonError::into_inner);
    code(driver.as_mut().ok_or(NOT_INITIALIZED).and_then(call))
}

/// Runs a call that needs a current context, and gives it that context's ordinal.
pub fn in_context(call: impl FnOnce(&mut Driver, usize) -> Result) -> Code {
    let current = CONTEXTS.with_borrow(|stack| stack.last().copied());
    started(|driver| call(driver, current.ok_or(INVALID_CONTEXT)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Code {
    if ![0, process::id()].contains(&STARTED_BY.load(Ordering::SeqCst)) {
        return NOT_INITIALIZED;
    }
    let visible = setting("DEVICES", "0".to_owned());
    let numbers = visible.split(',').map_while(|number| number.parse().ok());
    let gpus: Vec<_> =
        numbers.map(|number| Gpu { number, retained: false, allocations: Vec::new() }).collect();
    code(require(flags == 0, INVALID_VALUE).and(require(!gpus.is_empty(), NO_DEVICE)).map(|()| {
        let mut driver = DRIVER.lock().unwrap_or_else(PoisonError::into_inner);
        driver.get_or_insert(Driver { gpus, ..Driver::default() });
        STARTED_BY.store(process::id(), Ordering::SeqCst);
    }))
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<i32>) -> Code {
    code(give(version, setting("VERSION", 12_020)))
}
