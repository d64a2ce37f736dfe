//! `--detach`: starts training in a background process, and waits briefly to report an error at its start.

use std::{ffi::OsString, path::Path, time::Duration};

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

/// Runs the current command line again without `--detach`, in a new Unix session, logging to the folder `run`. Set
/// `add_run_dir_flag` when the command line does not name that folder itself.
pub fn detach(run: &Path, add_run_dir_flag: bool, output: &Output) -> Result<Exit> {
    folder::ensure_no_writer(run)?;
    let is_folder_new = add_run_dir_flag || !run.exists();
    std::fs::create_dir_all(run).writing(run)?;
    let mut arguments: Vec<OsString> = std::env::args_os().skip(1).filter(|argument| argument != "--detach").collect();
    arguments.extend(["--run-dir".into(), run.into()].into_iter().filter(|_| add_run_dir_flag));
    let log = run.join(runs::LOG);
    let start = std::time::Instant::now();
    let is_log_new = !log.exists();
    let mut command = detached_command(arguments, &log)?;
    let child_error = ChildError::capture(&mut command)?;
    let mut child = command.spawn().map_err(|error| Error::failure(format!("cannot start the run: {error}")))?;
    let pid = child.id();
    let run_argument = shell_word(&display_path(run));
    // Most mistakes show within moments, and are better reported here than left in the log. The wait is limited,
    // because the run may begin with a long download.
    // But it lasts until the run has its lock, so that `stop` finds it as soon as this returns.
    let is_child = |worker: Option<Worker>| worker.is_some_and(|worker| worker.pid == pid);
    let has_begun = || Record::stored(run).is_ok_and(|record| is_child(record.worker));
    while !has_begun() && (start.elapsed() < STARTUP_WAIT || !is_child(Worker::named_in_lock(run))) {
        match child.try_wait().map_err(Error::failure)? {
            Some(status) if status.success() => break,
            Some(_) => {
                // Remove the folder if it holds nothing but the log of this failed start.
                if is_log_new && entries(run).is_ok_and(|found| found == [log.clone()]) {
                    let _ = (std::fs::remove_file(&log), is_folder_new.then(|| std::fs::remove_dir(run)));
                }
                return Err(child_error.read().unwrap_or_else(|| Error::failure("the run was killed as it started")));
            }
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
    let text = format!(
        "training in the background, in {}\n  loradeck attach {run_argument}\n  loradeck stop {run_argument}",
        display_path(run)
    );
    output.result(&json!({"run_dir": run, "pid": pid}), text).map(|()| Exit::Success)
}
