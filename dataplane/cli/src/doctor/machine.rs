//! What the kernel, the limits and the drivers allow.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use tierline_proto::{ByteSize, NodeReport};

use super::trial::Trial;
use super::{Check, Verdict};

const TRIAL_TIERS: ByteSize = ByteSize(64 << 20);
/// An agent's transfer buffers and its queues, for each RDMA device.
const LOCKED_PER_DEVICE: ByteSize = ByteSize(176 << 20);

pub fn check(needs_gpu: bool) -> Vec<Check> {
    let trial = mount();
    let agent = || trial.as_ref().map_err(|_| anyhow!("not checked, since no volume mounts"));
    let mounted = trial.as_ref().map(|_| "a volume mounts".into()).map_err(|it| anyhow!("{it:#}"));
    vec![
        Check::new("FUSE", mounted, Verdict::Failed),
        Check::new("passthrough", agent().and_then(passthrough), Verdict::Off),
        Check::new("memlock", memlock(), Verdict::Off),
        Check::new("verbs", agent().and_then(verbs), Verdict::Off),
        Check::new("CUDA", cuda(), if needs_gpu { Verdict::Failed } else { Verdict::Off }),
        Check::new("dma-buf", dma_buf(), Verdict::Off),
    ]
}

fn mount() -> Result<NodeReport> {
    ensure!(
        Path::new("/dev/fuse").exists(),
        "there is no /dev/fuse; run `modprobe fuse`, or give the container that device"
    );
    Trial::start(1, TRIAL_TIERS, &[])?.report(0)
}

fn passthrough(agent: &NodeReport) -> Result<String> {
    match &agent.passthrough.off {
        Some(reason) => bail!("{reason}"),
        None => Ok("the kernel reads large local files straight from the DRAM tier".into()),
    }
}

fn verbs(agent: &NodeReport) -> Result<String> {
    match &agent.network.rdma_off {
        Some(reason) => bail!("{reason}"),
        None => Ok(agent.network.rdma_ports.join(", ")),
    }
}

fn memlock() -> Result<String> {
    let granted = capabilities(None).context("cannot read this process's capabilities")?.effective;
    let devices = std::fs::read_dir("/sys/class/infiniband").map_or(0, Iterator::count);
    let need = ByteSize(LOCKED_PER_DEVICE.0 * devices.max(1) as u64);
    match getrlimit(Resource::Memlock).current.map(ByteSize) {
        None => Ok("unlimited".into()),
        Some(limit) if limit >= need => Ok(format!("{limit}, of which RDMA needs {need}")),
        Some(_) if granted.contains(CapabilitySet::IPC_LOCK) => Ok("lifted by CAP_IPC_LOCK".into()),
        Some(limit) => bail!(
            "the limit is {limit}, and RDMA needs {need}; raise it (ulimit -l unlimited, or \
             LimitMEMLOCK=infinity for the container runtime), or grant CAP_IPC_LOCK"
        ),
    }
}

fn cuda() -> Result<String> {
    let infos = tierline_device::devices()?.iter().map(|device| device.info());
    let names = infos.map(|it| format!("GPU {}: {} ({})", it.ordinal, it.name, it.uuid));
    Ok(names.collect::<Vec<_>>().join(", "))
}

fn dma_buf() -> Result<String> {
    let devices = tierline_device::devices().map_err(|_| anyhow!("not checked, without CUDA"))?;
    match devices.iter().map(|device| device.info()).find(|info| !info.exports_dma_buf) {
        Some(info) => bail!(
            "GPU {} exports no dma-buf, so remote reads are staged; install NVIDIA's open kernel \
             modules",
            info.ordinal
        ),
        None => Ok("each GPU can show its memory to a NIC".into()),
    }
}
