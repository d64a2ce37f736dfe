//! The user's own reward: a program that stays running, reads a line of JSON for each reply, and answers each with a line
//! that holds a number.
//!
//! No shell runs it, and a reply reaches it only on its stdin.

use std::{path::PathBuf, process::Command, time::Duration};

use serde_json::{Value, json};

use super::{attempt::Attempt, dialogue::Dialogue, digest::digest_program, process::Process};
use crate::{
    config::Reward,
    error::{Error, ErrorKind, Result},
    graph::Pause,
    runs::{RewardProgram, first_changed_file},
    text::{display_path, quote},
};

const DEFAULT_TIMEOUT_SECONDS: f64 = 60.0;

pub struct RewardCommand {
    reward: Reward,
    words: Vec<String>,
    directory: PathBuf,
    timeout: Duration,
    /// It is `None` while the program is not running.
    dialogue: Option<Dialogue>,
    /// Once it has failed, it is not started again, and the run ends with this.
    failure: Option<Error>,
    has_misled: bool,
    /// The program as it was when it was first started.
    first_started: Option<RewardProgram>,
    /// Whether it reads ahead, and has been ended to confirm its answers.
    was_ended_early: bool,
}

impl RewardCommand {
    pub fn new(reward: &Reward) -> Self {
        let Reward(settings) = reward;
        Self {
            reward: reward.clone(),
            words: settings.command.as_deref().and_then(shlex::split).unwrap_or_default(),
            directory: settings.directory.clone().unwrap_or(".".into()),
            timeout: Duration::from_secs_f64(settings.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS)),
            dialogue: None,
            failure: None,
            has_misled: false,
            first_started: None,
            was_ended_early: false,
        }
    }

    /// A reward for each attempt.
    pub fn score(&mut self, attempts: &[Attempt], pause: Pause) -> Result<Vec<f64>> {
        self.ensure_has_not_failed()?;

        self.start_and_ask(attempts, pause).inspect_err(|error| self.note_failure(error))
    }

    /// Ends the program. It fails if the program has failed at any time.
    pub fn finish(&mut self, pause: Pause) -> Result<()> {
        self.ensure_has_not_failed()?;

        if let Some(dialogue) = &mut self.dialogue {
            dialogue.finish(pause).inspect_err(|error| self.note_failure(error))?;
        }
        self.dialogue = None;
        Ok(())
    }

    /// Fails if rewards that it has given may have been those of other replies. A program that reads ahead is ended to
    /// find that out, and started again when it is next needed. `pause` cannot cancel this.
    pub fn ensure_were_matched(&mut self, pause: Pause) -> Result<()> {
        if self.has_misled {
            return Err(Error::failure("after its line too many, recent rewards may have gone to the wrong replies"));
        }
        let Some(dialogue) = &mut self.dialogue else { return Ok(()) };

        let reads_ahead = dialogue.reads_ahead();
        let mut pause_without_stop = || pause().or(Ok(()));
        let checked = if reads_ahead { dialogue.finish(&mut pause_without_stop) } else { dialogue.ensure_silent() };
        if let Err(error) = checked {
            // Any other failure has spoiled no reward, and is reported when the program is next needed.
            self.note_failure(&error);
            return if self.has_misled { Err(error) } else { Ok(()) };
        }

        if reads_ahead {
            self.dialogue = None;
            self.was_ended_early = true;
        }
        Ok(())
    }

    /// Ends the program for good, unless the work was only cancelled.
    fn note_failure(&mut self, error: &Error) {
        if error.kind() == ErrorKind::Cancelled {
            return;
        }
        self.failure = Some(error.clone());
        if let Some(dialogue) = self.dialogue.take() {
            self.has_misled = dialogue.has_misled();
        }
    }

    fn ensure_has_not_failed(&self) -> Result<()> {
        match &self.failure {
            Some(failure) => Err(failure.clone()),
            None => Ok(()),
        }
    }

    /// Asks the program, which is started first if it is not running.
    fn start_and_ask(&mut self, attempts: &[Attempt], pause: Pause) -> Result<Vec<f64>> {
        let dialogue = match self.dialogue.take() {
            Some(dialogue) => dialogue,
            None => self.begin_dialogue()?,
        };

        let questions: Vec<_> = attempts.iter().map(question_about).collect();
        self.dialogue.insert(dialogue).ask(&questions, pause)
    }

    /// Starts the program. One that goes on from an early end must be the same, or the rewards would change unnoticed.
    fn begin_dialogue(&mut self) -> Result<Dialogue> {
        let program = digest_program(&self.reward)?;
        if !self.was_ended_early {
            self.first_started = program;
            return Ok(Dialogue::new(self.start()?, self.timeout));
        }

        if let Some(file) = first_changed_file(self.first_started.as_slice(), program.as_slice()) {
            let error = Error::failure(format!("its file {} has changed during the run", quote(file)));
            return Err(error.note("A program that reads ahead is started again after each checkpoint and evaluation."));
        }
        Ok(Dialogue::reading_ahead(self.start()?, self.timeout))
    }

    fn start(&self) -> Result<Process> {
        let Some((program, arguments)) = self.words.split_first() else {
            return Err(Error::failure("its command is empty"));
        };

        // As in a shell, a bare name is looked up in PATH.
        let path = if program.contains('/') { self.directory.join(program) } else { program.into() };
        let mut command = Command::new(path);
        command.args(arguments).current_dir(&self.directory).env("PYTHONUNBUFFERED", "1");

        Process::spawn(command).map_err(|error| {
            Error::failure(format!("cannot run {} in {}: {error}", quote(program), display_path(&self.directory)))
        })
    }
}

fn question_about(attempt: &Attempt) -> Value {
    let problem = attempt.problem;
    let parts = &attempt.reply.parts;
    let reference = if problem.reference.is_empty() { None } else { Some(&problem.reference) };
    json!({
        "prompt": problem.input,
        "completion": attempt.text,
        "reasoning": parts.reasoning,
        "content": parts.content,
        "tool_calls": parts.tool_calls,
        "finish_reason": attempt.reply.finish_reason(),
        "reference": reference,
        "reference_content": attempt.reference.content,
        "reference_tool_calls": attempt.reference.tool_calls,
        "tokens": attempt.tokens,
        "row": problem.columns,
    })
}
