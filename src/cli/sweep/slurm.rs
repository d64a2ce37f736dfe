//! Submits a sweep as Slurm job arrays, with one task for each point, which is one run of the sweep. The script is
//! piped to `sbatch`.

use std::{
    io::{self, Write},
    path::Path,
    process::{self, Command, Stdio},
};

use serde_json::json;

use crate::{
    cli::output::Output,
    error::{Error, Result},
    files::this_program,
    queue::Point,
    text::{display_path, list, plural, shell_word},
    train::RANK_COUNT_VARIABLES,
};

/// Slurm's default `MaxArraySize`, for when its configuration cannot be read.
const DEFAULT_MAX_ARRAY_SIZE: usize = 1001;

/// What follows the start of a task's trainer. Slurm's own `--requeue` does not cover a time limit, so the task gets
/// SIGUSR1 shortly before it, has the trainer save, and requeues itself. One that saved no new step is not requeued,
/// since it would never finish. The task is named by its array and its index, because one task's `SLURM_JOB_ID` is
/// also the id of the whole array.
///
/// A trapped signal ends `wait` early, so it is repeated while the trainer lives. A status above 128 means that a signal
/// stopped the trainer.
const SUPERVISION: &str = r#"trainer=$!
trap 'is_late=1; kill -USR1 "$trainer"' USR1
trap 'kill -TERM "$trainer"' TERM
status=0
wait "$trainer" || status=$?
while kill -0 "$trainer" 2>/dev/null; do
  status=0
  wait "$trainer" || status=$?
done
if [ -n "$is_late" ] && [ "$status" -gt 128 ] && [ "$(saved)" != "$before" ]; then
  scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
fi
exit "$status"
"#;

/// The shell command that trains a point with this same binary.
pub fn command_line(point: &Point) -> Result<String> {
    let mut words = vec![shell_word(&this_program()?.to_string_lossy())];
    for argument in &point.arguments {
        words.push(shell_word(argument));
    }
    Ok(words.join(" "))
}

/// One job array's script. Each command has `--resume`, so a requeued task continues from its checkpoint.
fn script(points: &[&Point]) -> Result<String> {
    let last_task = points.len() - 1;
    // `B:USR1@60` sends SIGUSR1 to the script's own shell about 60 seconds before the time limit.
    let mut script = format!(
        "#!/bin/sh\n#SBATCH --job-name=loradeck\n#SBATCH --array=0-{last_task}\n\
         #SBATCH --requeue\n#SBATCH --open-mode=append\n#SBATCH --signal=B:USR1@60\n"
    );

    // sbatch passes on its whole environment. In the shell of `srun --pty`, that has the shell's number of tasks.
    // A trainer would take that for the number of ranks in its run, and each of these is to train alone.
    script += &format!("unset {}\n", RANK_COUNT_VARIABLES.join(" "));

    // Each task sets its run's folder, and makes its command the script's arguments, which `"$@"` starts below.
    script += "case \"$SLURM_ARRAY_TASK_ID\" in\n";
    for (index, point) in points.iter().enumerate() {
        let run = shell_word(&point.run.to_string_lossy());
        script += &format!("{index}) run={run}; set -- {} ;;\n", command_line(point)?);
    }
    script += "esac\n";

    // `saved` lists the run's checkpoints after step 0. `SUPERVISION` compares that list with the one from `before`.
    script += "saved() { ls \"$run\" 2>/dev/null | grep '^checkpoint-[1-9]'; }\n";
    script += "before=$(saved)\nis_late=\n\"$@\" &\n";
    Ok(script + SUPERVISION)
}

/// The scripts of as many arrays as the points need.
fn scripts(points: &[&Point]) -> Result<Vec<String>> {
    points.chunks(max_array_size()).map(script).collect()
}

/// The most tasks that this cluster takes in one array.
fn max_array_size() -> usize {
    let Ok(response) = Command::new("scontrol").args(["show", "config"]).stdin(Stdio::null()).output() else {
        return DEFAULT_MAX_ARRAY_SIZE;
    };
    let config = String::from_utf8_lossy(&response.stdout);
    // The limits appear as `MaxArraySize = 1001`, and as `max_array_tasks=100` in a list with commas.
    let is_separator = |c: char| c.is_whitespace() || c == '=' || c == ',';
    let words: Vec<_> = config.split(is_separator).filter(|word| !word.is_empty()).collect();

    let mut limits: Vec<usize> = Vec::new();
    for [name, value] in words.array_windows() {
        if matches!(*name, "MaxArraySize" | "max_array_tasks")
            && let Ok(limit) = value.parse()
        {
            limits.push(limit);
        }
    }
    let lowest = limits.into_iter().min().unwrap_or(DEFAULT_MAX_ARRAY_SIZE);
    // A cluster that takes no arrays has a limit of 0, and `chunks` would panic on that.
    lowest.max(1)
}

/// Prints the scripts that [`submit`] would submit.
pub fn print_scripts(points: &[&Point], output: &Output) -> Result<()> {
    let scripts = scripts(points)?;
    if scripts.len() > 1 {
        output.note(format_args!("the runs need {} arrays, and each has a script of its own", scripts.len()));
    }
    output.exact_result(&json!({"script": scripts.first(), "scripts": scripts}), &scripts.join("\n"))
}

/// Submits the points with the user's `options` for `sbatch`, in as many arrays as they need, and prints the jobs' ids.
pub fn submit(points: &[&Point], folder: &Path, options: &[String], output: &Output) -> Result<()> {
    let mut jobs = Vec::new();
    for script in scripts(points)? {
        match sbatch(&script, folder, options) {
            Ok(job) => jobs.push(job),
            Err(error) if jobs.is_empty() => return Err(error),
            Err(error) => {
                return Err(error.note(format_args!("The runs before these were submitted as job {}.", list(&jobs))));
            }
        }
    }

    let text = format!(
        "submitted {} as job {}\nTo see them: loradeck runs {}",
        plural(points.len(), "run"),
        list(&jobs),
        shell_word(&display_path(folder))
    );
    output.result(&json!({"job_id": jobs.first(), "job_ids": jobs, "folder": folder, "points": points.len()}), text)
}

/// Submits one script, and returns its job's id.
fn sbatch(script: &str, folder: &Path, options: &[String]) -> Result<String> {
    // The jobs start in the sweep's folder, so their logs go there and no path passes through sbatch's patterns.
    let mut command = Command::new("sbatch");
    command.arg("--parsable").arg("--chdir").arg(folder).args(options);

    let response =
        pipe_to(&mut command, script).map_err(|error| Error::failure(format!("cannot run sbatch: {error}")))?;
    if !response.status.success() {
        let reason = String::from_utf8_lossy(&response.stderr);
        return Err(Error::failure(format!("sbatch refused the job: {}", reason.trim())));
    }

    // The id may be followed by a semicolon and the cluster's name.
    let answer = String::from_utf8_lossy(&response.stdout);
    let job = answer.trim().split(';').next().unwrap_or_default();
    Ok(job.into())
}

/// Runs `sbatch` to its end with the script on its stdin, and collects what it prints.
fn pipe_to(sbatch: &mut Command, script: &str) -> io::Result<process::Output> {
    let mut child = sbatch.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    if let Some(mut input) = child.stdin.take() {
        // If sbatch refuses its options it reads nothing, and its own message is the one to show.
        let _ = input.write_all(script.as_bytes());
    }
    child.wait_with_output()
}
