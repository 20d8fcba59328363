//! Runs every path into and out of each GPU, on a trial volume of two nodes.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tierline_client::{File, Route, Transfer, copy};
use tierline_device::{Device, Memory};
use tierline_proto::ByteSize;

use super::trial::Trial;
use super::{Check, Verdict};

/// Room for a tier's own records, and for a GPU's rounding.
const SLACK: usize = 32 << 20;
/// Read first, so that connecting is not timed.
const WARM_UP_BYTES: usize = 512 << 10;

pub fn check(len: usize) -> Vec<Check> {
    let run = || {
        let devices = tierline_device::devices()?;
        let bytes = noise(len);
        let mut checks = Vec::new();
        for &device in devices {
            let gpu = (devices.len() * (len + SLACK)).to_string();
            let tiers = ByteSize((2 * len + SLACK) as u64);
            let trial = Trial::start(2, tiers, &["--gpu", &gpu, "--gpu-sharing"])?;
            let bench = Bench { device, bytes: &bytes, memory: device.allocate(len)?, trial };
            checks.extend(bench.run());
        }
        Ok(checks)
    };
    run().unwrap_or_else(|error| vec![Check::new("GPU paths", Err(error), Verdict::Failed)])
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}

/// How long a path took, and what to say of it.
type Timed = Result<(Duration, String)>;

struct Bench<'a> {
    device: &'static dyn Device,
    bytes: &'a [u8],
    memory: Memory,
    trial: Trial,
}

impl Bench<'_> {
    /// In this order: a read fills the GPU tier, and a copy that was shared serves no read.
    fn run(&self) -> [Check; 6] {
        let (here, there) = (self.trial.mount(0), self.trial.mount(1));
        [
            self.row("pinned copy", self.pinned_copy()),
            self.row("write", self.write(&here, &there)),
            self.row("local read", self.local_read(&here)),
            self.row("remote read", self.remote_read(&here, &there)),
            self.row("GPU tier", self.tier_read(&here)),
            self.row("shared map", self.shared_map(&here)),
        ]
    }

    fn row(&self, path: &str, timed: Timed) -> Check {
        let time = timed.as_ref().ok().map(|(time, _)| time.as_secs_f64());
        let name = format!("GPU {} {path}", self.device.info().ordinal);
        let check = Check::new(&name, timed.map(|(_, detail)| detail), Verdict::Failed);
        Check { gigabytes_per_second: time.map(|it| self.bytes.len() as f64 / it / 1e9), ..check }
    }

    fn pinned_copy(&self) -> Timed {
        let mut host = self.bytes.to_vec();
        // SAFETY: `host` is dropped after the pin, and does not grow.
        let _pinned = unsafe { self.device.pin(host.as_mut_ptr(), host.len())? };
        let (time, ()) = timed(|| Ok(self.memory.write(0, &host)?))?;
        self.verify(self.pointer())?;
        Ok((time, "plain CUDA, host to GPU: the figure to compare with".into()))
    }

    fn write(&self, here: &Path, there: &Path) -> Timed {
        self.memory.write(0, self.bytes)?;
        let (time, transfer) = timed(|| {
            let file = File::create(here.join("written"))?;
            // SAFETY: the memory is that long, and is used by nothing else.
            let transfer = unsafe { file.write_raw(0, self.pointer(), self.bytes.len())? };
            Ok(file.close().map(|()| transfer)?)
        })?;
        ensure!(fs::read(there.join("written"))? == self.bytes, "the file has the wrong bytes");
        fs::remove_file(here.join("written"))?;
        Ok((time, describe(&transfer)))
    }

    fn local_read(&self, here: &Path) -> Timed {
        let (time, transfer) = self.read(&self.place(here, "local")?)?;
        fs::remove_file(here.join("local"))?;
        Ok((time, transfer.route.name().into()))
    }

    fn remote_read(&self, here: &Path, there: &Path) -> Timed {
        self.place(there, "model")?;
        let (time, transfer) = self.read(&here.join("model"))?;
        let report = self.trial.report(0)?;
        let wire = if report.network.tcp.received_bytes == 0 { "RDMA" } else { "TCP" };
        let why = report.gpu.direct_off.filter(|_| transfer.route != Route::GpuDirect);
        let why = why.map_or(String::new(), |why| format!("; GPUDirect is off: {why}"));
        Ok((time, format!("{} over {wire}{why}", transfer.route.name())))
    }

    fn tier_read(&self, here: &Path) -> Timed {
        File::open(here.join("model"))?.warm("gpu", false, drop)?;
        match self.read(&here.join("model"))? {
            (time, Transfer { route: Route::GpuTier, .. }) => {
                Ok((time, "copied within the GPU".into()))
            }
            (_, other) => bail!("the read was {}", describe(&other)),
        }
    }

    fn shared_map(&self, here: &Path) -> Timed {
        let file = File::open(here.join("model"))?;
        let (time, mapping) = timed(|| Ok(file.map_shared(self.device.info().ordinal)?))?;
        ensure!(mapping.len() == self.bytes.len(), "the mapping has {} bytes", mapping.len());
        self.verify(mapping.as_ptr())?;
        Ok((time, "the tier's own memory, not copied".into()))
    }

    fn place(&self, mount: &Path, name: &str) -> Result<PathBuf> {
        let file = File::create(mount.join(name))?;
        file.write_at(0, self.bytes)?;
        file.close()?;
        Ok(mount.join(name))
    }

    fn read(&self, path: &Path) -> Result<(Duration, Transfer)> {
        let file = File::open(path)?;
        // SAFETY: the memory is at least that long, and is used by nothing else.
        let read = |len| Ok(unsafe { file.read_raw(0, self.pointer(), len)? });
        read(WARM_UP_BYTES.min(self.bytes.len() / 4))?;
        self.memory.write(0, &vec![0; self.bytes.len()])?;
        let outcome = timed(|| read(self.bytes.len()))?;
        self.verify(self.pointer()).with_context(|| describe(&outcome.1))?;
        Ok(outcome)
    }

    fn verify(&self, on_gpu: *const u8) -> Result<()> {
        let mut found = vec![0; self.bytes.len()];
        // SAFETY: both have that many bytes.
        unsafe { copy(found.as_mut_ptr(), on_gpu, found.len())? };
        match found.iter().zip(self.bytes).position(|(found, wanted)| found != wanted) {
            Some(at) => bail!("byte {at} on the GPU is wrong; please report this"),
            None => Ok(()),
        }
    }

    fn pointer(&self) -> *mut u8 {
        std::ptr::without_provenance_mut(self.memory.address() as usize)
    }
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(Duration, T)> {
    let started = Instant::now();
    work().map(|outcome| (started.elapsed(), outcome))
}

fn describe(transfer: &Transfer) -> String {
    let why = transfer.slower_because.as_ref().map_or(String::new(), |why| format!(": {why}"));
    format!("{}{why}", transfer.route.name())
}
