//! Runs the user's own reward: a program that stays running, reads a line of JSON for each reply, and answers each with
//! a line that holds a number.
//!
//! No shell is involved, and a reply reaches the program only on its stdin. Threads do the writing and the reading, so
//! a program that hangs can neither block the run nor keep it from being stopped.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read, Write},
    os::unix::{fs::FileExt, process::CommandExt},
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

use super::attempt::Attempt;
use crate::{
    config::Reward,
    error::{Error, ErrorKind, Result},
    graph::Pause,
    text::{display_path, quote},
};

const DEFAULT_TIMEOUT_SECONDS: f64 = 60.0;
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The longest line that is read as an answer.
const MAX_ANSWER_BYTES: u64 = 1 << 20;
/// How much of the end of its stderr an error shows.
const STDERR_BYTES_SHOWN: u64 = 1500;
/// How long it may take to end by itself once its stdin is closed.
const TIME_TO_END: Duration = Duration::from_millis(500);

pub struct RewardCommand {
    words: Vec<String>,
    directory: PathBuf,
    timeout: Duration,
    process: Option<Process>,
    /// Once it has failed, it is not started again, and the run ends with this.
    failure: Option<Error>,
}

struct Process {
    child: Child,
    questions: Option<Sender<String>>,
    answers: Receiver<Vec<u8>>,
    stderr: File,
}

impl RewardCommand {
    pub fn new(Reward(settings): &Reward) -> Self {
        Self {
            words: settings.command.as_deref().and_then(shlex::split).unwrap_or_default(),
            directory: settings.directory.clone().unwrap_or(".".into()),
            timeout: Duration::from_secs_f64(settings.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS)),
            process: None,
            failure: None,
        }
    }

    /// A reward for each attempt.
    pub fn score(&mut self, attempts: &[Attempt], pause: Pause) -> Result<Vec<f64>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        // After any error the process is dropped, since it may still owe answers.
        let scored = self.process.take().map_or_else(|| self.start(), Ok).and_then(|mut process| {
            let rewards = process.ask(attempts, self.timeout, pause).map_err(|error| process.with_stderr(error))?;
            self.process = Some(process);
            Ok(rewards)
        });
        self.failure = scored.as_ref().err().filter(|error| error.kind() != ErrorKind::Cancelled).cloned();
        scored
    }

    fn start(&self) -> Result<Process> {
        let (program, arguments) = self.words.split_first().ok_or_else(|| Error::failure("its command is empty"))?;
        let spawn = || {
            let stderr = tempfile::tempfile()?;
            let mut command =
                Command::new(if program.contains('/') { self.directory.join(program) } else { program.into() });
            // In a group of its own, it does not get the terminal's Ctrl-C before the run has saved.
            command.args(arguments).current_dir(&self.directory).env("PYTHONUNBUFFERED", "1").process_group(0);
            Ok((command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.try_clone()?).spawn()?, stderr))
        };
        let (mut child, stderr) = spawn().map_err(|error: std::io::Error| {
            Error::failure(format!("cannot run {} in {}: {error}", quote(program), display_path(&self.directory)))
        })?;
        let (stdin, stdout) = (child.stdin.take(), child.stdout.take());
        let ((questions, unwritten), (read, answers)) = (mpsc::channel::<String>(), mpsc::sync_channel(1024));
        std::thread::spawn(move || {
            stdin.map(|mut stdin| unwritten.iter().try_for_each(|line| stdin.write_all(line.as_bytes())))
        });
        std::thread::spawn(move || {
            let Some(mut stdout) = stdout.map(BufReader::new) else { return };
            let mut line = Vec::new();
            while matches!(stdout.by_ref().take(MAX_ANSWER_BYTES).read_until(b'\n', &mut line), Ok(1..))
                && read.send(std::mem::take(&mut line)).is_ok()
            {}
        });
        Ok(Process { child, questions: Some(questions), answers, stderr })
    }
}

/// The reward on a line that has a number, a boolean, or an object with one of those as `reward`.
fn parse_answer(line: &[u8]) -> Result<f64> {
    let value: Value = serde_json::from_slice(line).unwrap_or_default();
    let value = value.get("reward").unwrap_or(&value);
    value.as_f64().or(value.as_bool().map(f64::from)).filter(|reward| (*reward as f32).is_finite()).ok_or_else(|| {
        Error::failure(format!(
            "it answered {}, which is not a finite number",
            quote(String::from_utf8_lossy(line).trim())
        ))
    })
}

impl Process {
    fn ask(&mut self, attempts: &[Attempt], timeout: Duration, pause: Pause) -> Result<Vec<f64>> {
        if let Ok(line) = self.answers.try_recv() {
            let extra = quote(String::from_utf8_lossy(&line).trim());
            return Err(Error::failure(format!("it printed more lines than it was given replies, such as {extra}")));
        }
        for (Attempt { problem, text, tokens }, questions) in
            attempts.iter().flat_map(|attempt| Some(attempt).zip(self.questions.as_ref()))
        {
            let reference = Some(&problem.reference).filter(|reference| !reference.is_empty());
            let question = json!({"prompt": problem.input, "completion": text, "reference": reference, "tokens": tokens, "row": problem.columns});
            // If it has ended, waiting for its answer says so.
            let _ = questions.send(format!("{question}\n"));
        }
        attempts.iter().map(|_| self.next_answer(timeout, pause)).collect()
    }

    fn next_answer(&mut self, timeout: Duration, pause: Pause) -> Result<f64> {
        // Time that the run is paused for does not count.
        let mut waited = Duration::ZERO;
        while waited < timeout {
            match self.answers.recv_timeout(POLL_INTERVAL) {
                Ok(line) => return parse_answer(&line),
                Err(RecvTimeoutError::Timeout) => pause()?,
                Err(RecvTimeoutError::Disconnected) => {
                    let how =
                        self.wait_briefly().map_or("closed its stdout".into(), |status| format!("ended with {status}"));
                    return Err(Error::failure(format!("it {how} before it had answered")));
                }
            }
            waited += POLL_INTERVAL;
        }
        let error = Error::failure(format!("it gave no answer in {} seconds", timeout.as_secs_f64()));
        Err(error.note("It must print and flush one line for each line that it reads. `timeout` gives it longer."))
    }

    /// Closes its stdin, and returns its exit status if it ends soon.
    fn wait_briefly(&mut self) -> Option<std::process::ExitStatus> {
        let start = Instant::now();
        self.questions = None;
        while matches!(self.child.try_wait(), Ok(None)) && start.elapsed() < TIME_TO_END {
            std::thread::sleep(Duration::from_millis(2));
        }
        self.child.try_wait().ok().flatten()
    }

    /// Adds the end of what it has written to stderr to an error.
    fn with_stderr(&self, error: Error) -> Error {
        let length = self.stderr.metadata().map_or(0, |file| file.len());
        let mut end = vec![0; length.min(STDERR_BYTES_SHOWN) as usize];
        match self.stderr.read_exact_at(&mut end, length.saturating_sub(STDERR_BYTES_SHOWN)) {
            Ok(()) if length > 0 => {
                error.note(format_args!("Its stderr ends with:\n{}", String::from_utf8_lossy(&end).trim_end()))
            }
            _ => error,
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.wait_briefly().is_none() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
