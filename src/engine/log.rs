//! The worker's log: `tracing` events, filtered by `RUST_LOG` and appended to the active run's `worker.log`.
//!
//! While no run is active, the latest lines wait in memory for the next one. Nothing goes to the terminal, and a failed
//! write is ignored. Only a `Worker` starts the log, so `loradeck::train` installs no subscriber in a library user's
//! process.
//!
//! The trainer appends its own lines to the same file, and so does the stderr of a detached `loradeck train`. Each
//! event is therefore written as one whole line in one call, and the file is closed before the process prints its final
//! error.

use std::{
    collections::VecDeque,
    fmt,
    fs::File,
    io::{self, Write},
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tracing::{debug, info, level_filters::LevelFilter};
use tracing_subscriber::{
    EnvFilter,
    fmt::{format::Writer, time::FormatTime},
};

use super::protocol::Command;
use crate::{config::Setting, data, runs::LOG, text::one_line};

/// How many lines are kept while no run is active. The oldest are dropped first.
const MAX_BUFFERED_LINES: usize = 500;
/// Where a line is cut off, so that the buffer's size is bounded too.
const MAX_LINE_CHARS: usize = 2000;

/// A handle on the destination of the process's `tracing` events.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Destination>>);

/// The active run's log file, or the lines that wait for one.
#[derive(Default)]
struct Destination {
    file: Option<File>,
    buffered: VecDeque<String>,
    /// How many lines did not fit in the buffer.
    dropped: usize,
}

/// Keeps the log going to a run's file until it is dropped.
pub struct LogFileGuard(Log);

impl Log {
    /// Installs the global `tracing` subscriber, unless the process has one already.
    pub fn start() -> Self {
        let log = Self::default();
        let writer = log.clone();

        // The lossy way to read RUST_LOG would report a bad value on stderr.
        let from_env = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env();
        let filter = from_env.unwrap_or_else(|_| EnvFilter::new("info"));

        let subscriber = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_timer(LocalTime)
            .with_target(false)
            .log_internal_errors(false)
            .with_writer(move || writer.clone())
            .finish();
        let _ = tracing::subscriber::set_global_default(subscriber);
        log
    }

    /// Appends the buffered lines to the log file in the folder `run`, and sends later lines there too.
    pub fn write_to_run(&self, run: &Path) -> LogFileGuard {
        if let Ok(file) = File::options().create(true).append(true).open(run.join(LOG)) {
            self.destination().switch_to(file);
        }
        LogFileGuard(self.clone())
    }

    fn destination(&self) -> MutexGuard<'_, Destination> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Destination {
    /// Writes the buffered lines to `file`, which then gets every later line.
    fn switch_to(&mut self, mut file: File) {
        let mut text = String::new();
        if self.dropped > 0 {
            text = format!("{}  WARN {} earlier lines were dropped\n", timestamp(), self.dropped);
            self.dropped = 0;
        }
        text.extend(self.buffered.drain(..));

        let _ = file.write_all(text.as_bytes());
        self.file = Some(file);
    }

    fn add_line(&mut self, line: String) {
        if let Some(file) = &mut self.file {
            let _ = file.write_all(line.as_bytes());
            return;
        }

        if self.buffered.len() == MAX_BUFFERED_LINES {
            self.buffered.pop_front();
            self.dropped += 1;
        }
        self.buffered.push_back(line);
    }
}

impl Drop for LogFileGuard {
    fn drop(&mut self) {
        self.0.destination().file = None;
    }
}

impl Write for Log {
    /// Takes one whole event, which is how the subscriber writes, and stores it as one line that is safe to print.
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = one_line(String::from_utf8_lossy(event).trim_end());
        let mut line: String = text.chars().take(MAX_LINE_CHARS).collect();
        line.push('\n');

        self.destination().add_line(line);
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The local time, in the format of the trainer's own lines in the same file.
fn timestamp() -> String {
    data::now().strftime("%F %T").to_string()
}

/// Begins each of the subscriber's lines with a [`timestamp`].
struct LocalTime;

impl FormatTime for LocalTime {
    fn format_time(&self, writer: &mut Writer<'_>) -> fmt::Result {
        writer.write_str(&timestamp())
    }
}

/// Logs a command that the worker has received. Mixer states arrive with every slider move, so they are at debug level.
pub fn command(command: &Command) {
    match command {
        Command::MixerState(state) => {
            debug!(scales = ?state.mix.settings(), probe = state.probe, focus = ?state.focus, "command: MixerState");
        }
        Command::Configure { experiment, live, load } => {
            info!("command: Configure({}, live: [{}], load: {load})", experiment.name(), describe(live));
        }
        Command::Edit(settings) => info!("command: Edit({})", describe(settings)),
        // Neither a conversation nor a key belongs in a log.
        Command::Chat(request) => {
            let messages = request.as_ref().map_or(0, |request| request.messages.len());
            info!("command: Chat({messages} messages)");
        }
        Command::Results(request) => debug!(set = request.comparison.set, first = request.first, "command: Results"),
        Command::Serve(options) => {
            let port = options.as_ref().map(|options| options.port);
            info!("command: Serve(port {port:?})");
        }
        Command::Launch(_)
        | Command::Pause
        | Command::Unpause
        | Command::Stop
        | Command::Task(_)
        | Command::CancelTask => {
            info!("command: {command:?}");
        }
    }
}

fn describe(settings: &[Setting]) -> String {
    let texts: Vec<_> = settings.iter().map(|setting| format!("{}={}", setting.key, setting.value)).collect();
    texts.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_buffer_keeps_the_latest_lines_for_the_next_run() {
        let run = tempfile::tempdir().unwrap();
        let mut log = Log::default();

        let unwritable = log.write_to_run(&run.path().join("missing"));
        for number in 0..MAX_BUFFERED_LINES + 2 {
            log.write_all(format!("line {number}\n").as_bytes()).unwrap();
        }
        drop(unwritable);

        let guard = log.write_to_run(run.path());
        log.write_all(b"two\nlines\x1b\n").unwrap();
        drop(guard);
        log.write_all(b"after the run\n").unwrap();

        let written = std::fs::read_to_string(run.path().join(LOG)).unwrap();
        assert!(written.contains("2 earlier lines were dropped\nline 2\n"), "{written}");
        assert!(written.ends_with("\ntwo↵lines␛\n"), "{written}");
    }
}
