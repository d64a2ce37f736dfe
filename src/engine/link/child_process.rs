//! Starts `loradeck` as a child process that outlives its terminal, and receives a child's error as data.
//!
//! A child that is given [`ChildError::FLAG`] prints its error on stdout as one line of JSON, so the parent never reads
//! a message. Its stdout is a file with no name, so nothing is left behind when the child outlives its parent.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, BufRead, BufReader, Seek},
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
};

use crate::error::{Error, FileResult, Result};

/// The parent's side: the file that receives one child's stdout.
pub struct ChildError(File);

impl ChildError {
    /// The hidden flag that makes a child print its error as JSON.
    pub const FLAG: &str = "error-as-json";

    /// Adds the flag to `command` after its other arguments, and takes over its stdout.
    pub fn capture(command: &mut Command) -> Result<Self> {
        let file =
            tempfile::tempfile().map_err(|error| Error::failure(format!("cannot make a temporary file: {error}")))?;
        let stdout = file.try_clone().map_err(Error::failure)?;
        command.arg(format!("--{}", Self::FLAG)).stdout(stdout);
        Ok(Self(file))
    }

    /// The error with which the child ended, or `None` if it reported none, as when it was killed.
    pub fn read(mut self) -> Option<Error> {
        self.0.rewind().ok()?;
        let last_line = BufReader::new(self.0).lines().map_while(Result::ok).last()?;
        serde_json::from_str(&last_line).ok()
    }
}

/// A command that starts this program again with `arguments`, in a new session and with its stderr appended to `log`.
pub fn detached_command(arguments: impl IntoIterator<Item = impl AsRef<OsStr>>, log: &Path) -> Result<Command> {
    let errors = File::options().create(true).append(true).open(log).writing(log)?;
    let mut command = Command::new(crate::files::this_program()?);
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors);
    // SAFETY: `setsid` is a bare system call, which is safe between fork and exec.
    unsafe { command.pre_exec(start_new_session) };
    Ok(command)
}

fn start_new_session() -> io::Result<()> {
    rustix::process::setsid()?;
    Ok(())
}
