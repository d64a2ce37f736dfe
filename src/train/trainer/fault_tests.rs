//! Makes each write, sync and rename of a run fail in turn, and checks that nothing is lost.

use std::{collections::BTreeMap, fs, path::Path};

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
        let edits = (self.steps == 1).then(|| Setting::new("learning_rate", 0.02)).into_iter().collect();
        StepRequest { stop: self.steps == self.stop_at, edits, wants_diagnostics: false }
    }

    fn on_event(&mut self, event: TrainEvent) {
        if let TrainEvent::Step { step, .. } = event {
            self.steps = step;
        }
    }
}

/// Trains until a stop after step 2, or else resumes to the end. An error is returned only if the run did not open.
fn train(plan: &RunPlan, run: &Path, is_resume: bool) -> Result<()> {
    let (trainer, stop_at) = match is_resume {
        false => (Trainer::start(plan.clone(), folder::claim(&plan.experiment, Some(run))?.into(), None, &Silent)?, 2),
        true => (Trainer::resume(plan.clone(), folder::RunLock::take(run)?.into(), &[], None, &Silent)?, usize::MAX),
    };
    let mut script = Script { steps: trainer.steps_done(), stop_at };
    trainer.run(None, &mut script).expect("a fault that passes ends no run");
    assert_eq!(crate::runs::Record::stored(run).unwrap().step, script.steps, "a trained step is not saved");
    Ok(())
}

/// The contents of each file of a run, by its relative path, except those that hold times or paths.
fn files_of(run: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for path in entries(run).unwrap() {
        let name = file_name(&path);
        if path.is_dir() {
            files.extend(files_of(&path).into_iter().map(|(inner, bytes)| (format!("{name}/{inner}"), bytes)));
        } else {
            let mut bytes = fs::read(&path).unwrap();
            if name.starts_with("events") {
                bytes = bytes.len().to_string().into();
            }
            files.insert(name.clone(), if ["run.json", "worker.log"].contains(&&*name) { Vec::new() } else { bytes });
        }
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
    let with_faults = |failing| {
        let run = tempfile::tempdir().unwrap();
        faults::inject(failing);
        // A run that cannot even be opened has trained nothing, and the same command works once the fault has passed.
        for is_resume in [false, true] {
            let again = |_| train(&plan, run.path(), is_resume || run.path().join("run.json").exists());
            train(&plan, run.path(), is_resume).or_else(again).or_else(again).or_else(again).unwrap();
        }
        let calls = faults::inject(0..0);
        assert!(plan_to_resume(run.path(), &[], &Silent).is_ok());
        (files_of(run.path()), calls)
    };
    let (expected, calls) = with_faults(0..0);
    assert!(calls > 100 && expected.contains_key("checkpoint-3/optimizer.safetensors"), "{calls} calls");
    // A disk that is full for a moment fails several calls in a row.
    for failing in (0..calls).map(|call| call..call + 1).chain((0..calls).step_by(7).map(|call| call..call + 3)) {
        let (found, _) = with_faults(failing.clone());
        let names = expected.keys().chain(found.keys());
        let differing: Vec<_> = names.filter(|name| found.get(*name) != expected.get(*name)).collect();
        assert!(differing.is_empty(), "with faults at {failing:?}, {differing:?} differ");
    }
}
