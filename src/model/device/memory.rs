//! Asks the chosen device how much memory is free and in use. For the CPU, that takes any cgroup limit into account.

use sysinfo::{CGroupLimits, ProcessRefreshKind, ProcessesToUpdate, System};

use super::{gpu::Gpu, placement::Placement};
use crate::ops::cuda;

impl Placement {
    /// The current state of the chosen GPU, or `None` on the CPU.
    pub fn gpu(&self) -> Option<Gpu> {
        self.ordinal.and_then(|_| self.card().ok()).map(|card| Gpu::of(&card))
    }

    /// The bytes that are free for this process, within any cgroup's limit.
    pub fn free_memory(&self) -> Option<u64> {
        if let Some(ordinal) = self.ordinal {
            return Some(self.gpu()?.free + cuda::kept_memory(ordinal).unwrap_or(0));
        }
        let mut system = System::new().ok()?;
        let limits = memory_limits(&mut system);
        let allowed = limits.map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
        Some(system.available_memory().min(allowed)).filter(|&free| free > 0)
    }

    /// The bytes that this process could have if it were alone, within any cgroup's limit.
    pub fn total_memory(&self) -> Option<u64> {
        if self.ordinal.is_some() {
            return Some(self.card().ok()?.total_bytes);
        }
        let mut system = System::new().ok()?;
        let allowed = memory_limits(&mut system).map_or(u64::MAX, |limits| limits.total_memory);
        Some(system.total_memory().min(allowed)).filter(|&total| total > 0)
    }

    /// The bytes in use: on a GPU by all processes, and on the CPU by this process.
    pub fn used_memory(&self) -> u64 {
        self.gpu().map_or_else(
            || System::new().ok().and_then(|mut system| Some(this_process(&mut system)?.memory())).unwrap_or(0),
            |gpu| gpu.total - gpu.free,
        )
    }
}

/// Reads the system's memory, and gives the limits of this process's cgroup.
fn memory_limits(system: &mut System) -> Option<CGroupLimits> {
    system.refresh_memory();
    this_process(system).and_then(sysinfo::Process::cgroup_limits).or_else(|| system.cgroup_limits())
}

fn this_process(system: &mut System) -> Option<&sysinfo::Process> {
    let pid = sysinfo::get_current_pid().ok()?;
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        false,
        ProcessRefreshKind::nothing().with_memory(),
    );
    system.process(pid)
}
