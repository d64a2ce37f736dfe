//! Makes each write, sync and rename of a run fail in turn, and checks that nothing is lost.

use std::{collections::BTreeMap, fs, ops::Range, path::Path};

use super::{StepRequest, Supervisor, TrainEvent, Trainer};
use crate::{
    config::Setting,
    error::Result,
    files::{disk::faults, entries, file_name},
    report::Silent,
    testing::{case, experiment, is_alone},
    train::{RunPlan, folder, plan_to_resume},
};

/// Counts the steps, edits the learning rate after the first, and stops the run after the step `stop_at`.
struct Script {
    steps: usize,
    stop_at: usize,
}

impl Supervisor for Script {
    fn before_step(&mut self) -> StepRequest {
        let mut edits = Vec::new();
        if self.steps == 1 {
            edits.push(Setting::new("learning_rate", 0.02));
        }
        StepRequest { stop: self.steps == self.stop_at, edits, wants_diagnostics: false }
    }

    fn on_event(&mut self, event: TrainEvent) {
        if let TrainEvent::Step { step, .. } = event {
            self.steps = step;
        }
    }
}

/// A part of the scripted run, each with a trainer of its own.
#[derive(Clone, Copy)]
enum Phase {
    /// Starts the run, and stops it after step 2.
    Start,
    /// Resumes it, and trains to the end.
    Resume,
}

/// Trains one phase. An error is returned only if the run did not open.
fn train(plan: &RunPlan, run: &Path, phase: Phase) -> Result<()> {
    let trainer = match phase {
        Phase::Start => {
            Trainer::start(plan.clone(), folder::claim(&plan.experiment, Some(run))?.into(), None, &Silent)?
        }
        Phase::Resume => Trainer::resume(plan.clone(), folder::RunLock::take(run)?.into(), &[], None, &Silent)?,
    };
    let stop_at = match phase {
        Phase::Start => 2,
        Phase::Resume => usize::MAX,
    };

    let mut script = Script { steps: trainer.steps_done(), stop_at };
    trainer.run(None, &mut script).expect("a fault that passes ends no run");
    assert_eq!(crate::runs::Record::stored(run).unwrap().step, script.steps, "a trained step is not saved");
    Ok(())
}

/// A run that cannot even be opened has trained nothing, and the same command works once the fault has passed.
fn train_with_retries(plan: &RunPlan, run: &Path, phase: Phase) {
    let mut trained = train(plan, run, phase);
    for _ in 0..3 {
        if trained.is_ok() {
            break;
        }
        let phase = if run.join("run.json").exists() { Phase::Resume } else { phase };
        trained = train(plan, run, phase);
    }
    trained.unwrap();
}

/// What a whole run has left.
struct FinishedRun {
    files: BTreeMap<String, Vec<u8>>,
    /// How many writes, syncs and renames it has made.
    calls: usize,
}

/// Trains both phases in a new folder, while the writes, syncs and renames with these numbers fail.
fn run_with_faults(plan: &RunPlan, failing: Range<usize>) -> FinishedRun {
    let run = tempfile::tempdir().unwrap();
    faults::inject(failing);
    train_with_retries(plan, run.path(), Phase::Start);
    train_with_retries(plan, run.path(), Phase::Resume);
    let calls = faults::inject(0..0);

    assert!(plan_to_resume(run.path(), &[], &Silent).is_ok());
    FinishedRun { files: files_of(run.path()), calls }
}

/// The contents of each file of a run, by its relative path, except those that hold times or paths.
fn files_of(run: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for path in entries(run).unwrap() {
        let name = file_name(&path);
        if path.is_dir() {
            for (inner, bytes) in files_of(&path) {
                files.insert(format!("{name}/{inner}"), bytes);
            }
            continue;
        }

        let mut bytes = fs::read(&path).unwrap();
        if name.starts_with("events") {
            bytes = bytes.len().to_string().into();
        }
        if name == "run.json" || name == "worker.log" {
            bytes.clear();
        }
        files.insert(name, bytes);
    }
    files
}

#[test]
fn no_failed_write_sync_or_rename_loses_a_step_or_a_file() {
    if !is_alone("no_failed_write_sync_or_rename") {
        return;
    }

    let data = format!("data_dir={}", case("data/pairs/train.jsonl"));
    let settings = "max_steps=3 train_rows=3 train_batch_size=1 val_rows=1 eval_steps=2 save_total_limit=1 lora.r=1";
    let settings: Vec<_> = settings.split(' ').chain([&*data, r"lora.target_modules=.*0.self_attn.q_proj"]).collect();
    let plan = crate::testing::plan(&experiment("llama", &settings));
    plan.bind(&Silent).unwrap();

    let FinishedRun { files: expected, calls } = run_with_faults(&plan, 0..0);
    assert!(calls > 100 && expected.contains_key("checkpoint-3/optimizer.safetensors"), "{calls} calls");

    let single_faults = (0..calls).map(|call| call..call + 1);
    // A disk that is full for a moment fails several calls in a row.
    let bursts = (0..calls).step_by(7).map(|call| call..call + 3);
    for failing in single_faults.chain(bursts) {
        let found = run_with_faults(&plan, failing.clone()).files;
        let names = expected.keys().chain(found.keys());
        let differing: Vec<_> = names.filter(|name| found.get(*name) != expected.get(*name)).collect();
        assert!(differing.is_empty(), "with faults at {failing:?}, {differing:?} differ");
    }
}
