//! Submits a sweep as Slurm job arrays, with one task for each point. The script is piped to `sbatch`.

use std::{
    io::Write,
    path::Path,
    process::{Command, Stdio},
};

use serde_json::json;

use crate::{
    cli::output::Output,
    error::{Error, Result},
    queue::Point,
    text::{display_path, list, plural, shell_word},
};

/// The shell command that trains a point with this same binary.
pub fn command_line(point: &Point) -> Result<String> {
    let program = crate::files::this_program()?.to_string_lossy().into_owned();
    Ok(std::iter::once(&program).chain(&point.arguments).map(|word| shell_word(word)).collect::<Vec<_>>().join(" "))
}

/// Slurm's default `MaxArraySize`, for when its configuration cannot be read.
const DEFAULT_MAX_ARRAY_SIZE: usize = 1001;

/// What follows the start of a task's trainer. Slurm's own `--requeue` does not cover a time limit, so the task gets
/// SIGUSR1 shortly before it, has the trainer save, and requeues itself. One that saved no new step is not requeued,
/// since it would never finish.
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
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"#;

/// One job array's script. Each command has `--resume`, so a requeued task continues from its checkpoint.
fn script(points: &[&Point]) -> Result<String> {
    let last = points.len() - 1;
    let mut script = format!(
        "#!/bin/sh\n#SBATCH --job-name=loradeck\n#SBATCH --array=0-{last}\n\
         #SBATCH --requeue\n#SBATCH --open-mode=append\n#SBATCH --signal=B:USR1@60\n"
    );
    script += "case \"$SLURM_ARRAY_TASK_ID\" in\n";
    for (index, point) in points.iter().enumerate() {
        let run = shell_word(&point.run.to_string_lossy());
        script += &format!("{index}) run={run}; set -- {} ;;\n", command_line(point)?);
    }
    script +=
        "esac\nsaved() { ls \"$run\" 2>/dev/null | grep '^checkpoint-[1-9]'; }\nbefore=$(saved)\nis_late=\n\"$@\" &\n";
    Ok(script + SUPERVISION)
}

/// The most tasks that this cluster takes in one array.
fn max_array_size() -> usize {
    let config = Command::new("scontrol").args(["show", "config"]).stdin(Stdio::null()).output();
    let config = config.map(|config| String::from_utf8_lossy(&config.stdout).into_owned()).unwrap_or_default();
    let words: Vec<_> =
        config.split(|c: char| c.is_whitespace() || "=,".contains(c)).filter(|word| !word.is_empty()).collect();
    let limits = words.windows(2).filter(|pair| ["MaxArraySize", "max_array_tasks"].contains(&pair[0]));
    limits.filter_map(|pair| pair[1].parse().ok()).min().unwrap_or(DEFAULT_MAX_ARRAY_SIZE).max(1)
}

/// Submits the points with the user's `options` for `sbatch`, in as many arrays as they need, and prints the jobs' ids.
/// A dry run prints the scripts.
pub fn submit(points: &[&Point], folder: &Path, options: &[String], dry_run: bool, output: &Output) -> Result<()> {
    let scripts = points.chunks(max_array_size()).map(script).collect::<Result<Vec<_>>>()?;
    if dry_run {
        if scripts.len() > 1 {
            output.note(format_args!("the runs need {} arrays, and each has a script of its own", scripts.len()));
        }
        return output.result(&json!({"script": scripts.first(), "scripts": scripts}), scripts.join("\n"));
    }
    let mut jobs = Vec::new();
    for script in &scripts {
        let job = sbatch(script, folder, options).map_err(|error| match jobs.is_empty() {
            true => error,
            false => error.note(format_args!("The runs before these were submitted as job {}.", list(&jobs))),
        })?;
        jobs.push(job);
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
    let mut sbatch = Command::new("sbatch");
    sbatch.arg("--parsable").arg("--chdir").arg(folder).args(options);
    let response =
        sbatch.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().and_then(|mut child| {
            // If sbatch refuses its options it reads nothing, and its own message is the one to show.
            let _ = child.stdin.take().map(|mut input| input.write_all(script.as_bytes()));
            child.wait_with_output()
        });
    let response = response.map_err(|error| Error::failure(format!("cannot run sbatch: {error}")))?;
    if !response.status.success() {
        return Err(Error::failure(format!(
            "sbatch refused the job: {}",
            String::from_utf8_lossy(&response.stderr).trim()
        )));
    }
    Ok(String::from_utf8_lossy(&response.stdout).trim().split(';').next().unwrap_or_default().to_owned())
}
