//! Picks the current model that `init` suggests for this machine.

use crate::{config::Experiment, model::device::Placement, text::bytes};

/// On a CPU, speed is the limit long before memory is.
const FOR_A_CPU: &str = "ibm-granite/granite-4.0-350m";
/// Models for a GPU, each with the free gigabytes from which it is suggested. Those hold its weights in bf16, and leave
/// at least half as much again for a batch.
const FOR_A_GPU: [(u64, &str); 5] = [
    (84, "Qwen/Qwen3.5-27B"),
    (30, "Qwen/Qwen3.5-9B"),
    (15, "Qwen/Qwen3.5-4B"),
    (7, "Qwen/Qwen3.5-2B"),
    (3, "Qwen/Qwen3.5-0.8B"),
];

pub struct SuggestedModel {
    /// Its hub id.
    pub id: &'static str,
    /// The device that it suits, in words.
    pub device: String,
}

impl SuggestedModel {
    /// The suggestion for the device that a default config would train on.
    pub fn for_this_machine() -> Self {
        let chosen = Experiment::bare(".".as_ref(), Vec::new())
            .and_then(|defaults| Placement::choose(&defaults.train, &crate::report::Silent));
        let gpu = chosen.ok().filter(|placement| placement.ordinal.is_some());
        Self::for_gpu_memory(gpu.and_then(|placement| placement.free_memory()))
    }

    /// The suggestion for a GPU with these `free` bytes, or for a CPU if there is no GPU.
    fn for_gpu_memory(free: Option<u64>) -> Self {
        let fitting = FOR_A_GPU.into_iter().find(|(gigabytes, _)| free >= Some(gigabytes * 1_000_000_000));
        Self {
            id: fitting.map_or(FOR_A_CPU, |(_, id)| id),
            device: free.map_or("this CPU".into(), |free| format!("a GPU with {} free", bytes(free))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_larger_gpu_gets_a_larger_model() {
        let ids = [None, Some(2), Some(8), Some(24), Some(80), Some(140)]
            .map(|gigabytes| SuggestedModel::for_gpu_memory(gigabytes.map(|count| count * 1_000_000_000)).id);
        let sizes = ids.map(|id| id.rsplit('-').next().unwrap());
        assert_eq!(sizes, ["350m", "350m", "2B", "4B", "9B", "27B"]);
    }
}
