//! A mounted volume's use and health.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use rustix::fs::StatFs;
use tierline_keeper::touch;

use crate::csi::volume_usage::Unit;
use crate::csi::{NodeGetVolumeStatsResponse, VolumeCondition, VolumeUsage};
use crate::request::signed;

/// Longer than an agent's restart, which is no fault of the volume.
const DEADLINE: Duration = Duration::from_secs(5);

/// Blocks. A mount that fails or does not answer is abnormal, which is not an error.
pub fn measure(mountpoint: &Path) -> NodeGetVolumeStatsResponse {
    let (usage, problem) = match touch(mountpoint, DEADLINE, |path| Ok(rustix::fs::statfs(path)?)) {
        Ok(stats) => (usage(&stats), None),
        // The kubelet ignores a condition that comes with no usage.
        Err(error) => (vec![count(Unit::Bytes, 0, 0, 0)], Some(diagnose(&error))),
    };
    let condition = VolumeCondition {
        abnormal: problem.is_some(),
        message: problem.unwrap_or_else(|| "the mount answers".into()),
    };
    NodeGetVolumeStatsResponse { usage, volume_condition: Some(condition) }
}

fn usage(stats: &StatFs) -> Vec<VolumeUsage> {
    let bytes = |blocks: u64| blocks.saturating_mul(stats.f_frsize.unsigned_abs());
    vec![
        count(Unit::Bytes, bytes(stats.f_blocks), bytes(stats.f_bfree), bytes(stats.f_bavail)),
        count(Unit::Inodes, stats.f_files, stats.f_ffree, stats.f_ffree),
    ]
}

fn count(unit: Unit, total: u64, free: u64, available: u64) -> VolumeUsage {
    VolumeUsage {
        unit: unit.into(),
        total: signed(total),
        used: signed(total.saturating_sub(free)),
        available: signed(available),
    }
}

fn diagnose(error: &io::Error) -> String {
    let advice = match error.kind() {
        ErrorKind::TimedOut => "check this node's agent and the meta server",
        ErrorKind::NotConnected | ErrorKind::ConnectionAborted => {
            "the plugin and the agent were both down; delete the pod to mount the volume again"
        }
        _ => "see the log of this node's agent",
    };
    format!("{error}; {advice}")
}
