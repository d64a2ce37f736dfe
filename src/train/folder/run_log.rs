//! The lines that the trainer writes to a run's worker.log.

use std::{fs::File, io::Write, path::Path};

use crate::{
    error::Result,
    report::{Level, ProgressReport, Reporter},
    runs::LOG,
    text::printable,
};

/// Appends a timestamped line to the run's log. A failure to write is ignored.
pub fn log_line(run: &Path, line: &str) {
    let line = format!("{} {}\n", crate::data::now().strftime("%F %T"), printable(line));
    if let Ok(mut log) = File::options().create(true).append(true).open(run.join(LOG)) {
        let _ = log.write_all(line.as_bytes());
    }
}

/// The reporter that writes messages to the log of the run in this folder.
pub struct RunLog<'a>(pub &'a Path);

impl Reporter for RunLog<'_> {
    fn progress(&self, _: ProgressReport) -> Result<()> {
        Ok(())
    }

    fn tell(&self, level: Level, text: &str) {
        match level {
            Level::Note => log_line(self.0, text),
            Level::Warning | Level::Alarm => log_line(self.0, &format!("warning: {text}")),
        }
    }
}
