//! Starting a run in the background.

use std::{ffi::OsString, path::Path, time::Duration};

use serde_json::json;

use super::{Exit, Output};
use crate::{
    engine::spawn_detached,
    error::{Error, ErrorKind, FileResult, Result},
    text::{display_path, shell_word},
    train::folder::{self, Record},
};

/// How long `--detach` waits to see its run begin.
const PATIENCE: Duration = Duration::from_secs(2);

/// Runs this command again without `--detach`, in a session of its own.
pub fn detach(run: &Path, name_folder: bool, output: &Output) -> Result<Exit> {
    folder::ensure_no_writer(run)?;
    std::fs::create_dir_all(run).writing(run)?;
    let mut arguments: Vec<OsString> = std::env::args_os().skip(1).filter(|argument| argument != "--detach").collect();
    arguments.extend(["--run-dir".into(), run.into()].into_iter().filter(|_| name_folder));
    let log = run.join(folder::LOG);
    let start = std::time::Instant::now();
    let earlier = std::fs::metadata(&log).map_or(0, |log| log.len() as usize);
    let mut child = spawn_detached(arguments, &log)?;
    let pid = child.id();
    let shown = shell_word(&display_path(run));
    // Most mistakes show within moments, and are better heard here than found in a log. A download is not waited for.
    while start.elapsed() < PATIENCE
        && !Record::read(run).is_ok_and(|record| record.worker.is_some_and(|worker| worker.pid == pid))
    {
        match child.try_wait().map_err(Error::failure)? {
            Some(status) if status.success() => break,
            Some(status) => {
                let why = folder::error_in_log(run, earlier).unwrap_or("the run was killed as it started".into());
                let kind = if status.code() == Some(2) { ErrorKind::Input } else { ErrorKind::Failure };
                let _ = (earlier == 0 && !run.join(folder::RECORD).exists())
                    .then(|| std::fs::remove_file(&log).and_then(|()| std::fs::remove_dir(run)));
                return Err(Error::new(kind, why));
            }
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
    let text = format!(
        "training in the background, in {}\n  loradeck attach {shown}\n  loradeck stop {shown}",
        display_path(run)
    );
    output.result(&json!({"run_dir": run, "pid": pid}), text).map(|()| Exit::Done)
}
