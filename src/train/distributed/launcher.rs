//! What a job scheduler or an MPI launcher tells this process, through its environment and through signals.

use std::{fs, path::PathBuf};

/// The signals on which a run saves and stops: those of a keyboard, and those with which schedulers announce a kill.
pub const STOP_SIGNALS: [i32; 7] =
    [libc::SIGINT, libc::SIGTERM, libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2, libc::SIGXCPU, libc::SIGALRM];

fn number(variable: &str) -> Option<usize> {
    std::env::var(variable).ok()?.parse().ok()
}

/// The number of ranks that a launcher says it started. `SLURM_NTASKS` is ignored, because `sbatch` sets it even when
/// only one process runs.
pub fn launched_ranks() -> usize {
    // mpirun and mpiexec set a variable of their own, also inside a Slurm shell.
    let is_from_slurm = number("MPI_LOCALNRANKS").is_none();
    let inherited = || is_from_slurm && is_in_slurm_shell();
    let other = || number("PMI_SIZE").or(number("SLURM_STEP_NUM_TASKS")).filter(|_| !inherited());
    number("OMPI_COMM_WORLD_SIZE").or_else(other).unwrap_or(1)
}

/// Whether this process was started by hand in the shell of `srun --pty`, whose number of tasks it has only inherited.
fn is_in_slurm_shell() -> bool {
    // An `srun` inside that shell passes the variable on, but its tasks are children of Slurm without a terminal.
    let is_batch_task = |task: usize| {
        let parent = || {
            let status = fs::read_to_string(format!("/proc/{task}/status")).ok()?;
            let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned();
            fs::read_to_string(format!("/proc/{parent}/comm")).ok()
        };
        let has_terminal =
            fs::read_link(format!("/proc/{task}/fd/0")).is_ok_and(|input: PathBuf| input.starts_with("/dev/pts"));
        !has_terminal && parent().is_some_and(|name| name.trim() == "slurmstepd")
    };
    number("SLURM_PTY_PORT").is_some()
        && number("SLURM_TASK_PID").is_none_or(|task| task != std::process::id() as usize && !is_batch_task(task))
}

/// A warning if Open MPI has bound this rank to one core while others stay idle, as it does by default for two ranks.
pub fn single_core_notice() -> Option<String> {
    let ranks_here = number("OMPI_COMM_WORLD_LOCAL_SIZE")?;
    let system = sysinfo::System::physical_core_count().ok()?;
    let own = std::thread::available_parallelism().ok()?.get();
    // A core may have two hardware threads.
    (own <= 2 && system >= 2 * own * ranks_here).then(|| {
        format!("mpirun has bound each process to one of this host's {system} cores; `mpirun --bind-to none` lets them use all")
    })
}
