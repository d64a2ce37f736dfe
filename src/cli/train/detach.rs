//! `--detach`: starts training in a background process, and waits briefly to report an error at its start.

use std::{
    ffi::OsString,
    fs,
    path::Path,
    process::Child,
    time::{Duration, Instant},
};

use serde_json::json;

use crate::{
    cli::{exit::Exit, output::Output},
    engine::{ChildError, detached_command},
    error::{Error, FileResult, Result},
    files::entries,
    runs::{self, Record, Worker},
    text::{display_path, shell_word},
    train::folder,
};

/// How long `--detach` waits to see its run begin.
const STARTUP_WAIT: Duration = Duration::from_secs(2);

/// How the background process knows its run's folder.
#[derive(Clone, Copy, PartialEq)]
pub enum FolderOrigin {
    /// The command line leads to it as it is.
    CommandLine,
    /// This process has just made it, so it must be added to the command line.
    Reserved,
}

/// How the background process has fared in its first moments.
#[derive(PartialEq)]
enum Startup {
    /// It is still at work, or it has ended well.
    Succeeded,
    Failed,
}

/// Runs the current command line again without `--detach`, in a new Unix session, logging to the folder `run`.
pub fn detach(run: &Path, origin: FolderOrigin, output: &Output) -> Result<Exit> {
    folder::ensure_no_writer(run)?;
    let is_folder_new = origin == FolderOrigin::Reserved || !run.exists();
    fs::create_dir_all(run).writing(run)?;
    let log = run.join(runs::LOG);
    let is_log_new = !log.exists();

    let started = Instant::now();
    let mut command = detached_command(child_arguments(run, origin), &log)?;
    let child_error = ChildError::capture(&mut command)?;
    let mut child = command.spawn().map_err(|error| Error::failure(format!("cannot start the run: {error}")))?;

    if wait_for_startup(&mut child, run, started)? == Startup::Failed {
        // A start that has left nothing but its own log is undone. A folder that was there before stays.
        let holds_only_log = entries(run).is_ok_and(|found| found == [log.as_path()]);
        if is_log_new && holds_only_log {
            let _ = fs::remove_file(&log);
            if is_folder_new {
                let _ = fs::remove_dir(run);
            }
        }
        return Err(child_error.read().unwrap_or_else(|| Error::failure("the run was killed as it started")));
    }

    let shown = display_path(run);
    let argument = shell_word(&shown);
    let text =
        format!("training in the background, in {shown}\n  loradeck attach {argument}\n  loradeck stop {argument}");
    output.result(&json!({"run_dir": run, "pid": child.id()}), text)?;
    Ok(Exit::Success)
}

fn child_arguments(run: &Path, origin: FolderOrigin) -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().skip(1).filter(|argument| argument != "--detach").collect();
    if origin == FolderOrigin::Reserved {
        arguments.push("--run-dir".into());
        arguments.push(run.into());
    }
    arguments
}

/// Waits until the child has begun its run, or has ended.
///
/// Most mistakes show within moments, and are better reported here than left in the log. The wait is limited, because
/// the run may begin with a long download. But it lasts until the run has its lock, so that `stop` finds it as soon as
/// this returns.
fn wait_for_startup(child: &mut Child, run: &Path, started: Instant) -> Result<Startup> {
    let pid = child.id();
    loop {
        if is_recorded_by(run, pid) {
            return Ok(Startup::Succeeded);
        }
        if started.elapsed() >= STARTUP_WAIT && is_locked_by(run, pid) {
            return Ok(Startup::Succeeded);
        }

        match child.try_wait().map_err(Error::failure)? {
            Some(status) if status.success() => return Ok(Startup::Succeeded),
            Some(_) => return Ok(Startup::Failed),
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

/// Whether the run's record names this process as its worker.
fn is_recorded_by(run: &Path, pid: u32) -> bool {
    let Ok(record) = Record::stored(run) else { return false };
    record.worker.is_some_and(|worker| worker.pid == pid)
}

fn is_locked_by(run: &Path, pid: u32) -> bool {
    Worker::named_in_lock(run).is_some_and(|worker| worker.pid == pid)
}
