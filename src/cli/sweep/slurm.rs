//! Submits a sweep as a Slurm job array, with one task for each point. The script is piped to `sbatch`.

use std::{
    io::Write,
    path::Path,
    process::{Command, Stdio},
};

use serde_json::json;

use super::grid::Point;
use crate::{
    cli::output::Output,
    error::{Error, FileResult, Result},
    text::{display_path, plural, shell_word},
};

/// The shell command that trains a point with this same binary.
pub fn command_line(point: &Point) -> Result<String> {
    let program = std::env::current_exe().map_err(Error::failure)?.to_string_lossy().into_owned();
    Ok(std::iter::once(&program).chain(&point.arguments).map(|word| shell_word(word)).collect::<Vec<_>>().join(" "))
}

/// The job array's script. `exec` lets Slurm's SIGTERM reach the trainer, which then saves. Each command has
/// `--resume`, so a requeued task continues from that checkpoint.
fn script(points: &[&Point]) -> Result<String> {
    let last = points.len() - 1;
    let mut script = format!(
        "#!/bin/sh\n#SBATCH --job-name=loradeck\n#SBATCH --array=0-{last}\n\
         #SBATCH --requeue\n#SBATCH --open-mode=append\n"
    );
    script += "case \"$SLURM_ARRAY_TASK_ID\" in\n";
    for (index, point) in points.iter().enumerate() {
        script += &format!("{index}) exec {} ;;\n", command_line(point)?);
    }
    Ok(script + "esac\n")
}

/// Submits the points with the user's `options` for `sbatch`, and prints the job's id. A dry run prints the script.
pub fn submit(points: &[&Point], folder: &Path, options: &[String], dry_run: bool, output: &Output) -> Result<()> {
    let script = script(points)?;
    if dry_run {
        return output.result(&json!({"script": script}), &script);
    }
    std::fs::create_dir_all(folder).writing(folder)?;
    // The jobs start in the sweep's folder, so their logs go there and no path passes through sbatch's patterns.
    let mut sbatch = Command::new("sbatch");
    sbatch
        .arg("--parsable")
        .arg("--chdir")
        .arg(folder)
        .args(options)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let response = sbatch.spawn().and_then(|mut child| {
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
    let job = String::from_utf8_lossy(&response.stdout).trim().split(';').next().unwrap_or_default().to_owned();
    let text = format!(
        "submitted {} as job {job}\nTo see them: loradeck runs {}",
        plural(points.len(), "point"),
        shell_word(&display_path(folder))
    );
    output.result(&json!({"job_id": job, "folder": folder, "points": points.len()}), text)
}
