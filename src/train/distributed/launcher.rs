//! What a job scheduler or an MPI launcher tells this process, through its environment and through signals.

use std::fs;

/// The signals on which a run saves and stops: those of a keyboard, and those with which schedulers announce a kill.
pub const STOP_SIGNALS: [i32; 7] =
    [libc::SIGINT, libc::SIGTERM, libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2, libc::SIGXCPU, libc::SIGALRM];

/// The variables from which [`launched_ranks`] may take its number. A process that is to train alone must not inherit them.
pub const RANK_COUNT_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

fn env_number(variable: &str) -> Option<usize> {
    std::env::var(variable).ok()?.parse().ok()
}

/// The number of ranks that a launcher says it started. `SLURM_NTASKS` is ignored, because `sbatch` sets it even when
/// only one process runs.
pub fn launched_ranks() -> usize {
    // mpirun and mpiexec set a variable of their own, also inside a Slurm shell.
    if let Some(ranks) = env_number("OMPI_COMM_WORLD_SIZE") {
        return ranks;
    }
    let Some(ranks) = env_number("PMI_SIZE").or(env_number("SLURM_STEP_NUM_TASKS")) else { return 1 };

    // Both Slurm and MPICH's mpiexec set `PMI_SIZE`, but only mpiexec sets this variable.
    let is_from_slurm = env_number("MPI_LOCALNRANKS").is_none();
    let is_inherited = is_from_slurm && (is_in_batch_script() || is_in_slurm_shell());
    if is_inherited { 1 } else { ranks }
}

/// Whether a job's script has started this process without `srun`. Any number of tasks is then that of the step from
/// which the job was submitted. The process of Slurm that runs a script is titled `slurmstepd: [JOB.batch]`.
fn is_in_batch_script() -> bool {
    let Some(task_pid) = env_number("SLURM_TASK_PID") else { return false };
    proc_file_of_parent(task_pid, "cmdline").is_some_and(|title| title.contains(".batch]"))
}

/// Whether this process was started by hand in the shell of `srun --pty`, whose number of tasks it has only inherited.
fn is_in_slurm_shell() -> bool {
    if env_number("SLURM_PTY_PORT").is_none() {
        return false;
    }

    // An `srun` inside that shell passes the variable on, but its tasks are children of Slurm without a terminal.
    let Some(task_pid) = env_number("SLURM_TASK_PID") else { return true };
    let is_the_task_itself = task_pid == std::process::id() as usize;
    !is_the_task_itself && !is_batch_task(task_pid)
}

/// Whether the process `pid` is a child of Slurm that has no terminal.
fn is_batch_task(pid: usize) -> bool {
    let has_terminal = fs::read_link(format!("/proc/{pid}/fd/0")).is_ok_and(|input| input.starts_with("/dev/pts"));
    !has_terminal && proc_file_of_parent(pid, "comm").is_some_and(|name| name.trim() == "slurmstepd")
}

/// A `file` from the folder in /proc of the program that has started the process `pid`.
fn proc_file_of_parent(pid: usize, file: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim();
    fs::read_to_string(format!("/proc/{parent}/{file}")).ok()
}

/// A warning if Open MPI has bound this rank to one core while others stay idle, as it does by default for two ranks.
pub fn single_core_notice() -> Option<String> {
    let ranks_here = env_number("OMPI_COMM_WORLD_LOCAL_SIZE")?;
    let cores = sysinfo::System::physical_core_count().ok()?;
    let threads = std::thread::available_parallelism().ok()?.get();

    // A core may have two hardware threads.
    let has_one_core = threads <= 2;
    let could_have_twice_as_many = cores >= 2 * threads * ranks_here;
    if !has_one_core || !could_have_twice_as_many {
        return None;
    }
    Some(format!(
        "mpirun has bound each process to one of this host's {cores} cores; `mpirun --bind-to none` lets them use all"
    ))
}
