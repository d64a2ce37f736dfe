//! Says on which devices the scheduler may start a run.

use std::path::Path;

use crate::{
    config::DeviceChoice,
    engine::GpuLock,
    model::gpu::Gpu,
    ops::cuda,
    runs::{self, Record, Status, Worker},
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

fn cards() -> Vec<cuda::Card> {
    if cfg!(feature = "cuda") { cuda::cards().unwrap_or_default() } else { Vec::new() }
}

impl Devices {
    /// The slots in which a run may start now, apart from those that the scheduler has `taken` itself.
    ///
    /// A GPU is free if no run of this user trains on it and half of its memory is unused. The CPU is free if no run in
    /// the folder `runs` trains on this host's CPU.
    pub(super) fn free_slots(&self, taken: &[Slot], runs: &Path) -> Vec<Slot> {
        let mut slots: Vec<Slot> = match self {
            Self::Given(gpus) if gpus.is_empty() => vec![None],
            Self::Given(gpus) => gpus.iter().copied().map(Some).collect(),
            Self::Free => {
                let cards = cards();
                let has_room = |gpu: Gpu| 2 * gpu.free >= gpu.total;
                let free = cards.iter().filter(|card| !GpuLock::is_taken(card.ordinal) && has_room(Gpu::of(card)));
                let uses_cpu = |record: &Record| {
                    record.status == Status::Running
                        && record.worker.as_ref().is_none_or(Worker::is_here)
                        && (cards.is_empty() || record.setting("device") == "cpu")
                };
                let is_cpu_busy = cards.is_empty() && !runs::starting(runs).is_empty()
                    || runs::list(runs).iter().any(|(_, record)| record.as_ref().is_ok_and(uses_cpu));
                free.map(|card| Some(card.ordinal)).chain((!is_cpu_busy).then_some(None)).collect()
            }
        };
        // A GPU that is given twice takes two runs.
        for slot in taken {
            if let Some(index) = slots.iter().position(|free| free == slot) {
                slots.remove(index);
            }
        }
        slots
    }

    /// A test of whether a run whose config has a `device` may go in a slot.
    pub(super) fn fit(&self) -> impl Fn(DeviceChoice, Slot) -> bool {
        let gpus = matches!(self, Self::Free).then(|| cards().len());
        move |device, slot| match (gpus, device) {
            (None, _) => true,
            (Some(count), DeviceChoice::Cuda(Some(ordinal))) if ordinal < count => slot == Some(ordinal),
            (Some(1..), DeviceChoice::Auto | DeviceChoice::Cuda(None)) => slot.is_some(),
            // A run that wants a GPU which is not there starts all the same, and fails with the reason.
            _ => slot.is_none(),
        }
    }
}
