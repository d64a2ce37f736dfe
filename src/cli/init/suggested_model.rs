//! Picks the current model that `init` suggests for this machine.

use crate::{config::Experiment, model::device::Placement, report::Silent, text::bytes};

/// On a CPU, speed is the limit long before memory is.
const FOR_A_CPU: &str = "ibm-granite/granite-4.0-350m";
/// Models for a GPU, from the largest to the smallest.
const FOR_A_GPU: [GpuModel; 5] = [
    GpuModel { id: "Qwen/Qwen3.5-27B", free_gigabytes: 84 },
    GpuModel { id: "Qwen/Qwen3.5-9B", free_gigabytes: 30 },
    GpuModel { id: "Qwen/Qwen3.5-4B", free_gigabytes: 15 },
    GpuModel { id: "Qwen/Qwen3.5-2B", free_gigabytes: 7 },
    GpuModel { id: "Qwen/Qwen3.5-0.8B", free_gigabytes: 3 },
];
const GIGABYTE: u64 = 1_000_000_000;

struct GpuModel {
    id: &'static str,
    /// The free memory from which it is suggested. That holds its weights in bf16, and leaves at least half as much
    /// again for a batch.
    free_gigabytes: u64,
}

pub struct SuggestedModel {
    /// Its hub id.
    pub id: &'static str,
    /// The device that it suits, in words.
    pub device: String,
}

impl SuggestedModel {
    /// The suggestion for the device that a default config would train on.
    pub fn for_this_machine() -> Self {
        Self::for_gpu_memory(free_gpu_memory())
    }

    /// The suggestion for a GPU with these `free` bytes, or for a CPU if there is no GPU.
    fn for_gpu_memory(free: Option<u64>) -> Self {
        let Some(free) = free else {
            return Self { id: FOR_A_CPU, device: "this CPU".into() };
        };

        let largest_fitting = FOR_A_GPU.iter().find(|model| free >= model.free_gigabytes * GIGABYTE);
        // The CPU's model is the smallest, so it also serves a GPU that fits none of these.
        let id = largest_fitting.map_or(FOR_A_CPU, |model| model.id);
        Self { id, device: format!("a GPU with {} free", bytes(free)) }
    }
}

/// The free bytes of the GPU that a default config would train on, if it would use one.
fn free_gpu_memory() -> Option<u64> {
    let defaults = Experiment::bare(".".as_ref(), Vec::new()).ok()?;
    let placement = Placement::choose(&defaults.train, &Silent).ok()?;
    let is_on_gpu = placement.ordinal.is_some();
    if is_on_gpu { placement.free_memory() } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size with which the suggested model's id ends.
    fn suggested_size(free_gigabytes: Option<u64>) -> &'static str {
        let free = free_gigabytes.map(|count| count * 1_000_000_000);
        let id = SuggestedModel::for_gpu_memory(free).id;
        id.rsplit('-').next().unwrap()
    }

    #[test]
    fn a_larger_gpu_gets_a_larger_model() {
        let sizes = [None, Some(2), Some(8), Some(24), Some(80), Some(140)].map(suggested_size);
        assert_eq!(sizes, ["350m", "350m", "2B", "4B", "9B", "27B"]);
    }
}
