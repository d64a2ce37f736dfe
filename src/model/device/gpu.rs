//! The GPUs that this process may use.
//!
//! CUDA says which cards there are, in which order, and what they can do, so every form of `CUDA_VISIBLE_DEVICES` and
//! of `CUDA_DEVICE_ORDER` works. NVML is asked only for a card's load and free memory, by the card's UUID, because it
//! can tell those without opening the card. Where it does not answer, as under MIG, CUDA gives the free memory.

use std::sync::LazyLock;

use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

use crate::ops::cuda::{self, AMPERE, Card};

/// The environment variable that limits which GPUs a process sees.
pub const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());

/// A GPU's properties, and its current memory (in bytes) and load.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    /// Its index among the visible GPUs.
    pub ordinal: usize,
    pub name: String,
    pub free: u64,
    pub total: u64,
    /// Its recent utilisation in percent, or 0 if NVML does not say.
    pub load: u32,
    pub has_bf16: bool,
    /// Its compute capability, as major and minor version. An older worker may not send it.
    #[serde(default)]
    pub capability: (u32, u32),
}

impl Gpu {
    /// Queries the current state of a CUDA device.
    pub fn of(card: &Card) -> Self {
        let monitored = NVML.as_ref().and_then(|nvml| nvml.device_by_uuid(uuid(card)).ok());
        let memory = monitored.as_ref().and_then(|device| Memory::from_nvml(device, card));
        let memory = memory.unwrap_or_else(|| Memory::from_cuda(card));
        let utilization = monitored.and_then(|device| device.utilization_rates().ok());

        Self {
            ordinal: card.ordinal,
            name: card.name.clone(),
            free: memory.free,
            total: memory.total,
            load: utilization.map_or(0, |rates| rates.gpu),
            has_bf16: card.capability >= AMPERE,
            capability: card.capability,
        }
    }
}

/// A card's memory, in bytes.
struct Memory {
    free: u64,
    total: u64,
}

impl Memory {
    fn from_nvml(device: &Device, card: &Card) -> Option<Self> {
        let memory = device.memory_info().ok()?;
        // For a MIG instance, NVML may give the figures of the whole card. A total that is a fifth away from CUDA's is
        // taken for that.
        let tolerance = card.total_bytes / 5;
        let disagrees_with_cuda = memory.total.abs_diff(card.total_bytes) >= tolerance;
        if disagrees_with_cuda {
            return None;
        }
        Some(Self { free: memory.free, total: memory.total })
    }

    fn from_cuda(card: &Card) -> Self {
        // A card that cannot even be opened has no memory to give.
        let free = cuda::free_memory(card.ordinal).unwrap_or(0);
        Self { free, total: card.total_bytes }
    }
}

/// A card's UUID as NVML and `nvidia-smi` write it.
pub fn uuid(card: &Card) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(card.uuid));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

/// The driver's version, such as 580.65.06.
pub fn driver() -> Option<String> {
    NVML.as_ref()?.sys_driver_version().ok()
}

/// The name of the first visible GPU, according to NVML. A build without CUDA uses it to warn that the GPU is idle.
pub fn unused_card() -> Option<String> {
    let list = std::env::var(VISIBLE).unwrap_or_else(|_| "0".into());
    let first = list.split(',').next()?.trim();
    let hides_all = first.is_empty() || first.starts_with('-');
    if hides_all {
        return None;
    }

    // For a card that is named by its UUID, the first one stands in.
    let index = first.parse().unwrap_or(0);
    let device = NVML.as_ref()?.device_by_index(index).ok()?;
    device.name().ok()
}
