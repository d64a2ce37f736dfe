//! Says on which devices the scheduler may start a run.

use std::path::Path;

use crate::{
    config::DeviceChoice,
    engine::GpuLock,
    model::gpu::Gpu,
    ops::cuda,
    runs::{self, ListedRun, Record, Status, Worker},
};

/// The devices that a queue uses.
pub enum Devices {
    /// One run on each of these GPUs, whatever else they do. With none, one run at a time, where its config says.
    Given(Vec<usize>),
    /// One run on each device that is free.
    Free,
}

/// The place for one run: a GPU by its ordinal, or `None` for the device that the run's config chooses.
pub type Slot = Option<usize>;

/// Which slots a run may go in.
#[derive(Clone, Copy)]
pub enum SlotRule {
    Any,
    /// Those that suit the `device` in its config, on a machine with this many GPUs.
    ByConfig {
        gpus: usize,
    },
}

impl Devices {
    /// The slots in which a run may start now, apart from those that the scheduler has `taken` itself. `runs` is the
    /// folder of the queue's runs.
    pub(super) fn free_slots(&self, taken: &[Slot], runs: &Path) -> Vec<Slot> {
        let mut slots = match self {
            Self::Given(gpus) if gpus.is_empty() => vec![None],
            Self::Given(gpus) => gpus.iter().copied().map(Some).collect(),
            Self::Free => idle_slots(runs),
        };

        // Each taken slot removes only one entry, because a GPU that is given twice takes two runs.
        for slot in taken {
            if let Some(index) = slots.iter().position(|free| free == slot) {
                slots.remove(index);
            }
        }
        slots
    }

    pub(super) fn slot_rule(&self) -> SlotRule {
        match self {
            Self::Given(_) => SlotRule::Any,
            Self::Free => SlotRule::ByConfig { gpus: cards().len() },
        }
    }
}

impl SlotRule {
    /// Whether a run whose config has this `device` may go in the slot.
    pub fn allows(self, device: DeviceChoice, slot: Slot) -> bool {
        let Self::ByConfig { gpus } = self else { return true };
        match device {
            DeviceChoice::Cuda(Some(ordinal)) if ordinal < gpus => slot == Some(ordinal),
            DeviceChoice::Auto | DeviceChoice::Cuda(None) if gpus > 0 => slot.is_some(),
            // A run that wants a GPU which is not there starts all the same, and fails with the reason.
            _ => slot.is_none(),
        }
    }
}

fn cards() -> Vec<cuda::Card> {
    if cfg!(feature = "cuda") { cuda::cards().unwrap_or_default() } else { Vec::new() }
}

/// A slot for each GPU that is free, and then one for the CPU if that is.
fn idle_slots(runs: &Path) -> Vec<Slot> {
    let cards = cards();
    let is_cpu_free = !is_cpu_busy(runs, &cards);

    let mut slots = Vec::new();
    for card in &cards {
        if is_gpu_free(card) {
            slots.push(Some(card.ordinal));
        }
    }
    if is_cpu_free {
        slots.push(None);
    }
    slots
}

/// Whether no run of this user trains on the GPU, and half of its memory is unused.
fn is_gpu_free(card: &cuda::Card) -> bool {
    if GpuLock::is_taken(card.ordinal) {
        return false;
    }
    let gpu = Gpu::of(card);
    2 * gpu.free >= gpu.total
}

/// Whether any run in the folder `runs` trains on the CPU of this host, which has these GPUs. Without any, every run
/// does, even one that is still loading and has no record to say so.
fn is_cpu_busy(runs: &Path, cards: &[cuda::Card]) -> bool {
    let has_only_cpu = cards.is_empty();
    if has_only_cpu && !runs::starting(runs).is_empty() {
        return true;
    }

    for ListedRun { record, .. } in runs::readable_runs(runs) {
        if is_running_here(&record) && (has_only_cpu || record.setting("device") == "cpu") {
            return true;
        }
    }
    false
}

fn is_running_here(record: &Record) -> bool {
    record.status == Status::Running && record.worker.as_ref().is_none_or(Worker::is_here)
}
