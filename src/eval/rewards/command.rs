//! Runs the user's own reward: a program that stays running, reads a line of JSON for each reply, and answers each with
//! a line that holds a number.
//!
//! No shell is involved, and a reply reaches the program only on its stdin. Threads do the writing and the reading, so
//! a program that hangs can neither block the run nor keep it from being stopped.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::{fs::FileExt, process::CommandExt},
    path::PathBuf,
    process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender},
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
/// How many of its lines may wait to be taken.
const MAX_WAITING_ANSWERS: usize = 1024;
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
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }

        let scored = self.start_and_ask(attempts, pause);
        if let Err(error) = &scored
            && error.kind() != ErrorKind::Cancelled
        {
            self.failure = Some(error.clone());
        }
        scored
    }

    /// Asks the process, which is started first if it is not running.
    fn start_and_ask(&mut self, attempts: &[Attempt], pause: Pause) -> Result<Vec<f64>> {
        let mut process = match self.process.take() {
            Some(process) => process,
            None => self.start()?,
        };

        // After any error the process is dropped, since it may still owe answers.
        let rewards = process.ask(attempts, self.timeout, pause).map_err(|error| process.with_stderr(error))?;
        self.process = Some(process);
        Ok(rewards)
    }

    fn start(&self) -> Result<Process> {
        let Some((program, arguments)) = self.words.split_first() else {
            return Err(Error::failure("its command is empty"));
        };

        // As in a shell, a bare name is looked up in PATH.
        let path = if program.contains('/') { self.directory.join(program) } else { program.into() };
        let mut command = Command::new(path);
        command.args(arguments).current_dir(&self.directory).env("PYTHONUNBUFFERED", "1");
        // In a group of its own, it does not get the terminal's Ctrl-C before the run has saved.
        command.process_group(0);

        Process::spawn(command).map_err(|error| {
            Error::failure(format!("cannot run {} in {}: {error}", quote(program), display_path(&self.directory)))
        })
    }
}

/// Writes each question to the program, until there are no more or it has stopped reading.
fn write_questions(mut stdin: ChildStdin, questions: Receiver<String>) {
    for line in questions {
        if stdin.write_all(line.as_bytes()).is_err() {
            return;
        }
    }
}

/// Sends on each line that the program prints, until it has closed its stdout or nobody waits for answers.
fn read_answers(stdout: ChildStdout, answers: SyncSender<Vec<u8>>) {
    let mut reader = BufReader::new(stdout);
    loop {
        let mut line = Vec::new();
        let read = reader.by_ref().take(MAX_ANSWER_BYTES).read_until(b'\n', &mut line);
        if read.is_err() || line.is_empty() {
            return;
        }
        if answers.send(line).is_err() {
            return;
        }
    }
}

/// The line that the program gets for an attempt.
fn question_line(attempt: &Attempt) -> String {
    let problem = attempt.problem;
    let reference = if problem.reference.is_empty() { None } else { Some(&problem.reference) };
    let question = json!({
        "prompt": problem.input,
        "completion": attempt.text,
        "reference": reference,
        "tokens": attempt.tokens,
        "row": problem.columns,
    });
    format!("{question}\n")
}

/// The reward on a line that has a number, a boolean, or an object with one of those as `reward`.
fn parse_answer(line: &[u8]) -> Result<f64> {
    let answer: Value = serde_json::from_slice(line).unwrap_or_default();
    let reward = match answer.get("reward").unwrap_or(&answer) {
        Value::Bool(flag) => Some(f64::from(*flag)),
        value => value.as_f64(),
    };

    match reward {
        Some(reward) if (reward as f32).is_finite() => Ok(reward),
        _ => Err(Error::failure(format!("it answered {}, which is not a finite number", quote_line(line)))),
    }
}

fn quote_line(line: &[u8]) -> String {
    quote(String::from_utf8_lossy(line).trim())
}

impl Process {
    /// Starts the program, and the threads that write to it and read from it.
    fn spawn(mut command: Command) -> io::Result<Self> {
        let stderr = tempfile::tempfile()?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.try_clone()?);
        let mut child = command.spawn()?;

        let (questions, unwritten_questions) = mpsc::channel();
        if let Some(stdin) = child.stdin.take() {
            std::thread::spawn(move || write_questions(stdin, unwritten_questions));
        }
        let (answer_sender, answers) = mpsc::sync_channel(MAX_WAITING_ANSWERS);
        if let Some(stdout) = child.stdout.take() {
            std::thread::spawn(move || read_answers(stdout, answer_sender));
        }
        Ok(Self { child, questions: Some(questions), answers, stderr })
    }

    fn ask(&mut self, attempts: &[Attempt], timeout: Duration, pause: Pause) -> Result<Vec<f64>> {
        if let Ok(line) = self.answers.try_recv() {
            let extra = quote_line(&line);
            return Err(Error::failure(format!("it printed more lines than it was given replies, such as {extra}")));
        }

        if let Some(questions) = &self.questions {
            for attempt in attempts {
                // If it has ended, waiting for its answer says so.
                let _ = questions.send(question_line(attempt));
            }
        }

        let mut rewards = Vec::with_capacity(attempts.len());
        for _ in attempts {
            rewards.push(self.next_answer(timeout, pause)?);
        }
        Ok(rewards)
    }

    fn next_answer(&mut self, timeout: Duration, pause: Pause) -> Result<f64> {
        // Time that the run is paused for does not count.
        let mut waited = Duration::ZERO;
        while waited < timeout {
            match self.answers.recv_timeout(POLL_INTERVAL) {
                Ok(line) => return parse_answer(&line),
                Err(RecvTimeoutError::Timeout) => pause()?,
                Err(RecvTimeoutError::Disconnected) => {
                    let how = match self.close_and_wait() {
                        Some(status) => format!("ended with {status}"),
                        None => "closed its stdout".into(),
                    };
                    return Err(Error::failure(format!("it {how} before it had answered")));
                }
            }
            waited += POLL_INTERVAL;
        }

        let error = Error::failure(format!("it gave no answer in {} seconds", timeout.as_secs_f64()));
        Err(error.note("It must print and flush one line for each line that it reads. `timeout` gives it longer."))
    }

    /// Closes its stdin, and returns its exit status if it ends soon.
    fn close_and_wait(&mut self) -> Option<ExitStatus> {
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
        if length == 0 {
            return error;
        }

        let start = length.saturating_sub(STDERR_BYTES_SHOWN);
        let mut tail = vec![0; (length - start) as usize];
        if self.stderr.read_exact_at(&mut tail, start).is_err() {
            return error;
        }
        error.note(format_args!("Its stderr ends with:\n{}", String::from_utf8_lossy(&tail).trim_end()))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.close_and_wait().is_none() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
