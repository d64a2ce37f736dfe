//! Asks the chosen device how much memory is free and in use. For the CPU, that takes any cgroup limit into account.

use sysinfo::{CGroupLimits, ProcessRefreshKind, ProcessesToUpdate, System};

use super::{gpu::Gpu, placement::Placement};
use crate::ops::cuda;

impl Placement {
    /// The current state of the chosen GPU, or `None` on the CPU.
    pub fn gpu(&self) -> Option<Gpu> {
        // On the CPU, CUDA is not even asked.
        self.ordinal?;

        let card = self.card().ok()?;
        Some(Gpu::of(&card))
    }

    /// The bytes that are free for this process, within any cgroup's limit.
    pub fn free_memory(&self) -> Option<u64> {
        if let Some(ordinal) = self.ordinal {
            let free = self.gpu()?.free;
            // The driver keeps what this process has freed in a pool for it. The card counts that pool as used.
            let kept = cuda::kept_memory(ordinal).unwrap_or(0);
            return Some(free + kept);
        }

        let mut system = System::new().ok()?;
        system.refresh_memory();
        let limits = memory_limits(&mut system);
        let mut free = system.available_memory();
        if let Some(limits) = limits {
            free = free.min(limits.total_memory.saturating_sub(limits.rss));
        }
        (free > 0).then_some(free)
    }

    /// The bytes that this process could have if it were alone, within any cgroup's limit.
    pub fn total_memory(&self) -> Option<u64> {
        if self.ordinal.is_some() {
            return Some(self.card().ok()?.total_bytes);
        }

        let mut system = System::new().ok()?;
        system.refresh_memory();
        let limits = memory_limits(&mut system);
        let mut total = system.total_memory();
        if let Some(limits) = limits {
            total = total.min(limits.total_memory);
        }
        (total > 0).then_some(total)
    }

    /// The bytes in use: on a GPU by all processes, and on the CPU by this process.
    pub fn used_memory(&self) -> u64 {
        if let Some(gpu) = self.gpu() {
            return gpu.total - gpu.free;
        }

        let Ok(mut system) = System::new() else { return 0 };
        this_process(&mut system).map_or(0, sysinfo::Process::memory)
    }
}

/// The limits of this process's cgroup, or else of the root one. The system's memory must have been read.
fn memory_limits(system: &mut System) -> Option<CGroupLimits> {
    this_process(system).and_then(sysinfo::Process::cgroup_limits).or_else(|| system.cgroup_limits())
}

fn this_process(system: &mut System) -> Option<&sysinfo::Process> {
    let pid = sysinfo::get_current_pid().ok()?;
    let remove_dead_processes = false;
    let only_memory = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), remove_dead_processes, only_memory);
    system.process(pid)
}
