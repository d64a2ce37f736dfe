//! Passes the error of a `loradeck` child process to its parent as data, so that the parent never reads a message.
//!
//! A child that is given [`FLAG`] prints its error on stdout as one line of JSON. Its stdout is a file with no name, so
//! nothing is left behind when the child outlives its parent.

use std::{
    fs::File,
    io::{BufRead, BufReader, Seek},
    process::Command,
};

use super::output::Output;
use crate::error::{Error, Result};

/// The hidden flag that makes a child call [`report`].
pub const FLAG: &str = "error-as-json";

/// The parent's side: the file that receives one child's stdout.
pub struct ChildError(File);

impl ChildError {
    /// Adds the flag to `command` after its other arguments, and takes over its stdout.
    pub fn capture(command: &mut Command) -> Result<Self> {
        let file =
            tempfile::tempfile().map_err(|error| Error::failure(format!("cannot make a temporary file: {error}")))?;
        command.arg(format!("--{FLAG}")).stdout(file.try_clone().map_err(Error::failure)?);
        Ok(Self(file))
    }

    /// The error with which the child ended, or `None` if it reported none, as when it was killed.
    pub fn read(mut self) -> Option<Error> {
        self.0.rewind().ok()?;
        serde_json::from_str(&BufReader::new(self.0).lines().map_while(Result::ok).last()?).ok()
    }
}

/// The child's side: prints the error for the parent.
pub fn report(error: &Error, output: &Output) {
    if let Ok(line) = serde_json::to_string(error) {
        let _ = output.write_stdout(&format!("{line}\n"));
    }
}
