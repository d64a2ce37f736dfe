//! Asks a reward program a batch of questions, and makes sure that each answer belongs to its question.
//!
//! Answers are matched only by their order. After one stray line, we would have as many lines as questions while a slow
//! program is still working on the last. So no answers are used until the program is known to have finished:
//!
//! - We send the `{` with which the next question will begin. A program that reads a line, answers it and reads again takes
//!   that byte only when it has printed all else. Any line too many is in the pipe by then.
//! - A program that reads ahead, as one behind `ssh` or with a pool of threads does, would take the byte at once. It shows
//!   itself by taking the last question, which is held back, while earlier ones have no answer. So that a quick program
//!   shows that too, its first answers find the pipe full for a moment.
//! - Such a program is listened to for longer than any answer has taken, and must stay silent between batches. But the last
//!   answer may be slower still, and only the program's end rules that out. So before anything that rests on its answers is
//!   saved, its input is ended and its lines are counted. With a line too many that is found so late, it has *misled* us,
//!   and no step since the last checkpoint may be saved.

use std::time::Duration;

use serde_json::Value;

use super::process::Process;
use crate::{
    error::{Error, Result},
    graph::Pause,
    text::quote,
};

/// What every question begins with.
const OPENING: &str = "{";
/// How long any program is listened to after a batch, since its output may pass through another process.
const MIN_TIME_TO_LISTEN: Duration = Duration::from_millis(20);
/// How long its first answers are blocked, to see whether it goes on reading without them.
const TIME_TO_BLOCK: Duration = Duration::from_millis(100);
/// How long it may take to end by itself once its stdin is closed.
const TIME_TO_END: Duration = Duration::from_millis(500);
/// The most that a slow program gets for that. Slurm by default waits only half a minute for us to end.
const MAX_TIME_TO_END: Duration = Duration::from_secs(10);
/// The least that a wait counts for, since it ends at once while the program keeps printing.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);

/// What a batch is waiting for.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// The program is to read all the questions but the last.
    ReadingFirst,
    ReadingLast,
    Answering,
    /// The program is to read the opening of the next question.
    ReadingOpening,
    /// It is to stay silent for a while.
    Listening,
    Done,
}

pub struct Dialogue {
    process: Process,
    timeout: Duration,
    stage: Stage,
    /// The number of questions in the batch.
    asked: usize,
    answers: Vec<f64>,
    /// The last question of the batch, without its opening.
    last_question: String,
    /// Whether the program has the opening of a question, and not the rest.
    has_opening: bool,
    reads_ahead: bool,
    /// Whether its answers have been blocked once, to find that out.
    has_been_blocked: bool,
    /// Whether the answers to any batch have been given out.
    has_given_answers: bool,
    has_misled: bool,
    /// How long we have waited since its last line. Time that the run is paused for does not count.
    silence: Duration,
    /// The longest that we have waited for an answer of the batch.
    longest_silence: Duration,
}

impl Dialogue {
    pub fn new(process: Process, timeout: Duration) -> Self {
        Self {
            process,
            timeout,
            // It begins with a batch of no questions, which is done when the program has started and waits for input.
            stage: Stage::Answering,
            asked: 0,
            answers: Vec::new(),
            last_question: String::new(),
            has_opening: false,
            reads_ahead: false,
            has_been_blocked: false,
            has_given_answers: false,
            has_misled: false,
            silence: Duration::ZERO,
            longest_silence: Duration::ZERO,
        }
    }

    /// A dialogue with a program that has read ahead before, and has been started again.
    pub fn reading_ahead(process: Process, timeout: Duration) -> Self {
        let mut dialogue = Self::new(process, timeout);
        dialogue.reads_ahead = true;
        dialogue
    }

    /// An answer to each question, which is a JSON object. If `pause` cancels this, it can be called again.
    pub fn ask(&mut self, questions: &[Value], pause: Pause) -> Result<Vec<f64>> {
        let Some((last, others)) = questions.split_last() else {
            return Ok(Vec::new());
        };
        // The answers to a batch that was cancelled are still to come.
        self.complete_batch(pause)?;
        self.ensure_silent()?;

        // It takes two questions to see a program read ahead.
        if !self.reads_ahead && !self.has_been_blocked && !others.is_empty() {
            self.process.block_output().map_err(Error::failure)?;
            self.has_been_blocked = true;
        }

        for question in others {
            self.send(&line_after_opening(question));
        }
        self.last_question = line_after_opening(last);
        self.asked = questions.len();
        self.answers.clear();
        self.longest_silence = Duration::ZERO;
        self.enter(Stage::ReadingFirst);

        self.complete_batch(pause)?;
        self.has_given_answers = true;
        Ok(self.answers.clone())
    }

    /// Fails if the program has printed anything since its last batch was done.
    pub fn ensure_silent(&mut self) -> Result<()> {
        let is_between_batches = self.stage == Stage::Done && self.asked > 0;
        if !is_between_batches {
            return Ok(());
        }
        let Some(line) = self.process.next_line() else {
            return Ok(());
        };

        // A line that is no answer has shifted none.
        self.has_misled = self.has_given_answers && parse_answer(&line).is_ok();
        Err(self.process.with_stderr(too_many_lines()))
    }

    /// After a failure, whether answers that have been given out may have been those to other questions.
    pub fn has_misled(&self) -> bool {
        self.has_misled
    }

    /// Whether the program has been seen to read ahead, so that only [`Self::finish`] can confirm its answers.
    pub fn reads_ahead(&self) -> bool {
        self.reads_ahead
    }

    fn send(&mut self, line_after_opening: &str) {
        if !self.has_opening {
            self.process.send(OPENING);
        }
        self.process.send(line_after_opening);
        self.has_opening = false;
    }

    fn enter(&mut self, stage: Stage) {
        self.stage = stage;
        if matches!(stage, Stage::ReadingFirst | Stage::Listening) {
            self.silence = Duration::ZERO;
        }
    }

    fn complete_batch(&mut self, pause: Pause) -> Result<()> {
        while self.stage != Stage::Done {
            if let Some(stage) = self.next_stage().map_err(|error| self.process.with_stderr(error))? {
                self.enter(stage);
                continue;
            }
            self.silence += self.process.wait();
            pause()?;
        }
        Ok(())
    }

    /// Takes the new answers. If the batch can go on, this sends what comes next and returns the stage after that.
    fn next_stage(&mut self) -> Result<Option<Stage>> {
        // This is looked at first, so that all that the program has printed before it read is among the answers.
        let has_read_all = self.process.has_read_all();
        let keeps_blocking = self.process.is_output_blocked() && !self.reads_ahead && self.silence < TIME_TO_BLOCK;
        if !keeps_blocking {
            self.take_answers()?;
        }
        let missing = self.asked - self.answers.len();

        if self.process.has_closed_stdout() {
            return if missing == 0 { Ok(Some(Stage::Done)) } else { Err(self.early_end()) };
        }
        match self.stage {
            Stage::ReadingFirst if has_read_all => {
                self.send(&self.last_question.clone());
                Ok(Some(Stage::ReadingLast))
            }
            Stage::ReadingLast if has_read_all => {
                // A program that does not read ahead has by now answered all but the last question.
                self.reads_ahead |= missing > 1;
                Ok(Some(Stage::Answering))
            }
            Stage::Answering if missing == 0 && self.reads_ahead => Ok(Some(Stage::Listening)),
            Stage::Answering if missing == 0 => {
                self.process.send(OPENING);
                self.has_opening = true;
                Ok(Some(Stage::ReadingOpening))
            }
            Stage::ReadingOpening if has_read_all => Ok(Some(Stage::Listening)),
            Stage::Listening => Ok((self.silence >= self.time_to_listen()).then_some(Stage::Done)),
            _ if self.silence >= self.timeout => Err(self.timed_out(missing)),
            _ => Ok(None),
        }
    }

    fn take_answers(&mut self) -> Result<()> {
        while let Some(line) = self.process.next_line() {
            let answer = parse_answer(&line)?;
            if self.answers.len() == self.asked {
                // The stray line of a program that reads ahead may have been in an earlier batch.
                self.has_misled = self.has_given_answers && self.reads_ahead;
                return Err(too_many_lines());
            }
            self.answers.push(answer);
            self.longest_silence = self.longest_silence.max(self.silence);
            self.silence = Duration::ZERO;
        }
        Ok(())
    }

    /// A program that reads ahead gets half as long again as its slowest answer took, since the last may be slower.
    fn time_to_listen(&self) -> Duration {
        if self.reads_ahead { MIN_TIME_TO_LISTEN + self.longest_silence.mul_f64(1.5) } else { MIN_TIME_TO_LISTEN }
    }

    /// Lets the program end. It fails if only now the program turns out to have printed a line too many.
    pub fn finish(&mut self, pause: Pause) -> Result<()> {
        self.ensure_silent()?;
        if self.reads_ahead {
            return self.count_answers_to_end(pause);
        }

        // The answers to a batch that was cancelled have not been used.
        if self.stage != Stage::Done {
            return Ok(());
        }
        // This program's answers are known to be right, so what it prints at its end does not matter.
        self.let_end(MAX_TIME_TO_END.min(TIME_TO_END + 2 * self.longest_silence), pause)
    }

    /// Ends the program's input, and fails if it goes on to print more answers than it owes. One that does not end is
    /// waited for as long as an answer may take.
    fn count_answers_to_end(&mut self, pause: Pause) -> Result<()> {
        // A cancelled batch is counted too, since a line from before it may be among its answers.
        if self.stage == Stage::ReadingFirst {
            self.send(&self.last_question.clone());
        }
        self.enter(Stage::Listening);

        loop {
            self.process.close_stdin_if_written();
            // This is looked at first, so that all that the program has printed before its end is counted.
            let has_ended = self.process.exit_status().is_some();
            for answer in self.last_answers() {
                if self.answers.len() == self.asked {
                    self.has_misled = self.has_given_answers;
                    return Err(self.process.with_stderr(too_many_lines()));
                }
                self.answers.push(answer);
                self.silence = Duration::ZERO;
            }

            if has_ended || self.silence >= self.timeout {
                return Ok(());
            }
            self.silence += self.process.wait().max(SHORTEST_WAIT);
            pause()?;
        }
    }

    /// Ends the program's input, and waits until it has ended too or `limit` has passed.
    fn let_end(&mut self, limit: Duration, pause: Pause) -> Result<()> {
        // Half a line would make the program fail, so it is asked the last question once more.
        if self.has_opening {
            self.send(&self.last_question.clone());
        }

        let mut waited = Duration::ZERO;
        let mut has_ended = false;
        while !has_ended && waited < limit {
            self.process.close_stdin_if_written();
            has_ended = self.process.exit_status().is_some();
            // A full pipe would keep it from ending.
            drop(self.last_answers());
            waited += self.process.wait().max(SHORTEST_WAIT);
            pause()?;
        }
        Ok(())
    }

    /// The new answers of a program that is ending. Any other line, such as a summary, shifts none and is passed over.
    fn last_answers(&mut self) -> Vec<f64> {
        // A program may print without end.
        const MOST_LINES: usize = 1024;

        let limit = self.asked + MOST_LINES;
        let lines = std::iter::from_fn(|| self.process.next_line()).take(limit);
        lines.filter_map(|line| parse_answer(&line).ok()).collect()
    }

    fn early_end(&mut self) -> Error {
        let _ = self.let_end(TIME_TO_END, &mut || Ok(()));
        match self.process.exit_status() {
            Some(status) => Error::failure(format!("it ended with {status} before it had answered")),
            None => Error::failure("it closed its stdout before it had answered"),
        }
    }

    fn timed_out(&self, missing: usize) -> Error {
        let what = if missing > 0 { "gave no answer" } else { "did not read its input" };
        Error::failure(format!("it {what} in {} seconds", self.timeout.as_secs_f64()))
            .note("It must print and flush one line for each line that it reads. `timeout` gives it longer.")
    }
}

impl Drop for Dialogue {
    fn drop(&mut self) {
        let _ = self.let_end(TIME_TO_END, &mut || Ok(()));
    }
}

fn too_many_lines() -> Error {
    Error::failure("it printed more lines than it was given replies, so its rewards cannot be matched to them")
        .note("It must print one line for each line that it reads. Anything else belongs on stderr.")
}

fn line_after_opening(question: &Value) -> String {
    let text = question.to_string();
    format!("{}\n", text.strip_prefix(OPENING).unwrap_or(&text))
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
        _ => {
            let text = quote(String::from_utf8_lossy(line).trim());
            Err(Error::failure(format!("it answered {text}, which is not a finite number")))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use serde_json::json;

    use super::*;

    /// It answers `{"n":7}` with 7, slowly, and runs `$1` first at the question whose number is `$2`.
    const SLOW: &str = r#"while read -r line; do n=${line#*:}; n=${n%\}}
                          if [ $n = $2 ]; then $1; fi; sleep 0.05; echo $n; done"#;

    fn dialogue(script: &str, arguments: &[&str]) -> Dialogue {
        let mut command = Command::new("sh");
        command.args(["-c", script, "reward"]).args(arguments);
        Dialogue::new(Process::spawn(command).unwrap(), Duration::from_secs(60))
    }

    fn ask(dialogue: &mut Dialogue, numbers: &[u32]) -> Result<Vec<f64>> {
        let questions: Vec<_> = numbers.iter().map(|n| json!({"n": n})).collect();
        dialogue.ask(&questions, &mut || Ok(()))
    }

    #[test]
    fn a_stray_line_fails_the_batch_that_it_is_in() {
        for stray_at in ["3", "4", "5"] {
            let mut dialogue = dialogue(SLOW, &["echo 0", stray_at]);
            assert_eq!(ask(&mut dialogue, &[1, 2]).unwrap(), [1.0, 2.0]);
            let error = ask(&mut dialogue, &[3, 4, 5]).unwrap_err();
            assert!(error.to_string().contains("more lines"), "{error}");
        }
    }

    #[test]
    fn a_stray_line_of_a_program_that_reads_ahead_is_found_too() {
        let script = format!("cat | {SLOW}");
        let mut clean = dialogue(&script, &["true", "0"]);
        assert_eq!(ask(&mut clean, &[1, 2, 3, 4]).unwrap(), [1.0, 2.0, 3.0, 4.0]);
        clean.finish(&mut || Ok(())).unwrap();

        let mut stray = dialogue(&script, &["echo 0", "4"]);
        let outcome = ask(&mut stray, &[1, 2, 3, 4]).and_then(|_| stray.finish(&mut || Ok(())));
        assert!(outcome.unwrap_err().to_string().contains("more lines"));
    }

    #[test]
    fn a_quick_program_is_seen_to_read_ahead_only_if_it_does() {
        const QUICK: &str = "while read -r line; do echo 1; done";
        for (script, reads_ahead) in [(QUICK.into(), false), (format!("cat | {QUICK}"), true)] {
            let mut dialogue = dialogue(&script, &[]);
            assert_eq!(ask(&mut dialogue, &[1, 2]).unwrap(), [1.0, 1.0]);
            assert_eq!(dialogue.reads_ahead(), reads_ahead, "{script}");
        }
    }

    #[test]
    fn an_answer_that_comes_after_its_batch_is_not_taken_for_one_to_the_next() {
        let folder = tempfile::tempdir().unwrap();
        let gate = folder.path().join("gate");
        let printed = folder.path().join("gate.printed");
        let script = r#"cat | while read -r line; do echo 0; until [ -e "$1" ]; do sleep 0.01; done
                        echo 1; touch "$1.printed"; exec sleep 600; done"#;
        let mut dialogue = dialogue(script, &[gate.to_str().unwrap()]);
        // Nothing can tell this stray line from an answer yet.
        assert_eq!(ask(&mut dialogue, &[1]).unwrap(), [0.0]);

        std::fs::write(gate, "").unwrap();
        while !printed.exists() {
            std::thread::sleep(Duration::from_millis(5));
        }
        let error = ask(&mut dialogue, &[2]).unwrap_err();
        assert!(error.to_string().contains("more lines") && dialogue.has_misled(), "{error}");
    }

    #[test]
    fn a_hidden_line_is_counted_at_the_end_even_after_a_cancelled_batch() {
        // It takes both questions of a batch at once, and keeps the last answer back until its input has ended.
        let script = r#"read -r first; read -r second; printf '0\n1\n'
                        rest=$(sed 's/.*/3/'); $1; [ -z "$rest" ] || echo "$rest"; echo Goodbye"#;
        for (late_answer, is_misleading) in [("true", false), ("echo 2", true)] {
            for is_cancelled in [false, true] {
                let mut dialogue = dialogue(script, &[late_answer]);
                dialogue.reads_ahead = true;
                assert_eq!(ask(&mut dialogue, &[1, 2]).unwrap(), [0.0, 1.0]);
                if is_cancelled {
                    let questions = [json!({"n": 3}), json!({"n": 4})];
                    assert!(dialogue.ask(&questions, &mut || Err(Error::cancelled())).is_err());
                }

                assert_eq!(dialogue.finish(&mut || Ok(())).is_err(), is_misleading);
                assert_eq!(dialogue.has_misled(), is_misleading);
            }
        }
    }

    #[test]
    fn a_cancelled_batch_shifts_no_later_answer() {
        let mut dialogue = dialogue(SLOW, &["true", "0"]);
        assert_eq!(ask(&mut dialogue, &[4]).unwrap(), [4.0]);
        assert!(dialogue.ask(&[json!({"n": 1}), json!({"n": 2})], &mut || Err(Error::cancelled())).is_err());
        assert_eq!(ask(&mut dialogue, &[3]).unwrap(), [3.0]);
    }

    #[test]
    fn a_program_gets_only_whole_lines_and_may_print_at_its_end() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("seen");
        let script = r#"while read -r line; do echo "$line" >> "$1"; echo 1; done; echo "end$line" >> "$1"; echo 9"#;
        let mut dialogue = dialogue(script, &[file.to_str().unwrap()]);

        let long = json!({"n": "x".repeat(70_000)});
        dialogue.ask(std::slice::from_ref(&long), &mut || Ok(())).unwrap();
        ask(&mut dialogue, &[2]).unwrap();
        dialogue.finish(&mut || Ok(())).unwrap();
        assert_eq!(std::fs::read_to_string(file).unwrap(), format!("{long}\n{{\"n\":2}}\n{{\"n\":2}}\nend\n"));
    }
}
