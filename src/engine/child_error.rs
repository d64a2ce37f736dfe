//! Passes the error of a `loradeck` child process to its parent as data, so that the parent never reads a message.
//!
//! A child that is given [`ChildError::FLAG`] prints its error on stdout as one line of JSON. Its stdout is a file with no name, so
//! nothing is left behind when the child outlives its parent.

use std::{
    fs::File,
    io::{BufRead, BufReader, Seek},
    process::Command,
};

use crate::error::{Error, Result};

/// The parent's side: the file that receives one child's stdout.
pub struct ChildError(File);

impl ChildError {
    /// The hidden flag that makes a child print its error as JSON.
    pub const FLAG: &str = "error-as-json";

    /// Adds the flag to `command` after its other arguments, and takes over its stdout.
    pub fn capture(command: &mut Command) -> Result<Self> {
        let file =
            tempfile::tempfile().map_err(|error| Error::failure(format!("cannot make a temporary file: {error}")))?;
        command.arg(format!("--{}", Self::FLAG)).stdout(file.try_clone().map_err(Error::failure)?);
        Ok(Self(file))
    }

    /// The error with which the child ended, or `None` if it reported none, as when it was killed.
    pub fn read(mut self) -> Option<Error> {
        self.0.rewind().ok()?;
        serde_json::from_str(&BufReader::new(self.0).lines().map_while(Result::ok).last()?).ok()
    }
}
