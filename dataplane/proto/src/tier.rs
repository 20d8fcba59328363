//! What an administrator says about a node's storage and its network.

use std::{fmt, path::PathBuf, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{ByteSize, TierName};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Medium {
    #[serde(rename = "DRAM")]
    Dram,
    #[serde(rename = "NVMe")]
    Nvme,
    /// Holds only copies of whole files, never a replica.
    #[serde(rename = "GPU")]
    Gpu,
}

impl Medium {
    /// Whether its contents survive a power cut.
    pub fn is_durable(self) -> bool {
        self == Self::Nvme
    }
}

impl fmt::Display for Medium {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Dram => "DRAM",
            Self::Nvme => "NVMe",
            Self::Gpu => "GPU",
        })
    }
}

impl FromStr for Medium {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        [Self::Dram, Self::Nvme, Self::Gpu]
            .into_iter()
            .find(|medium| medium.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| format!("{text:?} is not a medium; use GPU, DRAM or NVMe"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TierSpec {
    pub name: TierName,
    pub medium: Medium,
    /// On this node.
    pub capacity: ByteSize,
    /// The folder under which an NVMe tier keeps its data.
    #[serde(default)]
    pub path: Option<PathBuf>,
    /// The GPUs that share a GPU tier's capacity equally, by number or UUID; empty means all.
    #[serde(default)]
    pub devices: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RdmaMode {
    /// RDMA between nodes where it works, else TCP.
    #[default]
    Auto,
    /// An agent that cannot use RDMA does not start.
    Required,
    Off,
}

impl fmt::Display for RdmaMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Required => "required",
            Self::Off => "off",
        })
    }
}

impl FromStr for RdmaMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        [Self::Auto, Self::Required, Self::Off]
            .into_iter()
            .find(|mode| mode.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| format!("{text:?} is not an RDMA mode; use auto, required or off"))
    }
}
