//! Tests of what is done for Slurm, against scripts that stand in for its commands.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    process::{Command, Stdio},
};

use crate::support::*;

/// A value for `PATH` that has the project's `bin` first.
fn search_path(project: &Project) -> String {
    format!("{}/bin:{}", project.path("").display(), std::env::var("PATH").unwrap())
}

/// A project whose `sbatch` keeps each script in `jobs/`, and whose `scontrol` logs requeues and allows arrays of two.
fn cluster(config: &str) -> Project {
    let project = Project::new(config);
    let root = project.path("").display().to_string();
    project.write("jobs/.keep", "");
    project.write("bin/sbatch", format!("#!/bin/sh\nid=$(ls {root}/jobs | wc -l); cat > {root}/jobs/$id; echo $id"));
    project.write(
        "bin/scontrol",
        format!("#!/bin/sh\necho 'MaxArraySize   = 2'; [ $1 = show ] || echo \"$@\" >> {root}/asked"),
    );
    for name in ["bin/sbatch", "bin/scontrol"] {
        fs::set_permissions(project.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    let path = search_path(&project);
    project.with(&[("PATH", &path)])
}

#[test]
fn a_sweep_is_cut_into_arrays_whose_tasks_save_and_requeue_before_their_time_limit() {
    let project = cluster("max_steps: 1000000\nval_rows: 0");
    let submitted = project.json("sweep --grid seed=1,2,3 --unranked --slurm");
    assert_eq!(submitted["job_ids"], serde_json::json!(["0", "1"]));
    assert!(project.read("jobs/0").contains("--array=0-1\n"));
    assert!(project.read("jobs/1").contains("--signal=B:USR1@"));

    let run = format!("{}/seed=3", project.only_run());
    for (name, asked) in [("USR1", "requeue 77_0\n"), ("TERM", "requeue 77_0\n")] {
        let mut command = Command::new("sh");
        command.arg(project.path("jobs/1")).envs(PROCESSOR).env("PATH", search_path(&project));
        command.envs([("SLURM_ARRAY_TASK_ID", "0"), ("SLURM_JOB_ID", "77"), ("SLURM_ARRAY_JOB_ID", "77")]);
        // The sweep has been submitted from the shell of a job with several tasks.
        command.envs([("SLURM_STEP_NUM_TASKS", "4"), ("PMI_SIZE", "4")]);
        let mut task = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let step = project.record(&run)["step"].as_u64().unwrap_or(0);
        project.await_step(&run, step + 2);

        signal(task.id(), name);
        task.wait().unwrap();
        assert_eq!(project.read("asked"), asked);
        assert_eq!(project.record(&run)["status"], "stopped");
    }
}

#[test]
fn a_lone_train_in_the_shell_of_a_job_with_several_tasks_is_one_process() {
    let shell = std::process::id().to_string();
    let variables = [("SLURM_STEP_NUM_TASKS", "4"), ("SLURM_PTY_PORT", "4000"), ("SLURM_TASK_PID", &shell)];
    let project = Project::new("max_steps: 1\nval_rows: 0").with(&variables);
    assert_eq!(project.json("train")["status"], "finished");
}

#[cfg(target_os = "linux")]
#[test]
fn a_jobs_script_and_a_sweeps_runs_do_not_inherit_a_number_of_tasks() {
    use std::os::unix::process::CommandExt;

    let project = Project::new("max_steps: 1\nval_rows: 0").with(&[("SLURM_STEP_NUM_TASKS", "4")]);
    assert_eq!(project.json("sweep --grid seed=1")["runs"][0]["status"], "finished");

    // The first shell stands for Slurm, and the second for the job's script.
    project.write("job.sh", format!("export SLURM_TASK_PID=$$\n'{BINARY}' train --json"));
    let mut slurm = project.command_of("sh".as_ref(), "-c");
    slurm.arg0("slurmstepd: [77.batch]").arg("sh job.sh; exit $?");
    assert_eq!(json_of(&mut slurm)["status"], "finished");
}
