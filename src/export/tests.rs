//! Tests that an export can be interrupted at any step, and that one that does not finish leaves nothing behind.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use candle_core::Device;

use super::{Export, Exported, Format, Precision, Request};
use crate::{
    data::{self, Encoder},
    error::{Error, ErrorKind, Result},
    files::{entries, relative},
    infer::AdaptedModel,
    model::Model,
    report::{Level, ProgressReport, Reporter, Silent},
    testing::{case, experiment},
};

/// A tiny model with a LoRA.
struct Subject {
    adapted: AdaptedModel,
    encoder: Arc<Encoder>,
}

impl Subject {
    fn new(model: &str, adapter: &str) -> Self {
        let model = Model::load(&case(model), &Device::Cpu).unwrap();
        let encoder = Encoder::new(&model.tokenizer, &experiment("llama", &[]).train, data::now()).unwrap();
        let mut adapted = AdaptedModel::new(model);
        adapted.load("a", case(adapter), &Silent).unwrap();
        Self { adapted, encoder: Arc::new(encoder) }
    }

    fn llama() -> Self {
        Self::new("models/llama", "adapters/llama-lora")
    }

    fn with_experts() -> Self {
        Self::new("../families/models/qwen3moe", "../families/adapters/qwen3moe-lora")
    }

    /// An export into `folder`. It is in 16 bits, so that what rounding loses is measured.
    fn export(&self, format: Format, folder: &Path) -> Export {
        let out = folder.join(if format.is_file() { "mix.gguf" } else { "mix" });
        let request = Request { format, out, dtype: Some(Precision::Bf16), quant: None, force: false };
        Export::new(self.adapted.clone(), self.encoder.clone(), request).unwrap()
    }
}

/// A reporter that cancels whatever reports to it.
struct Cancelling;

impl Reporter for Cancelling {
    fn progress(&self, _: ProgressReport) -> Result<()> {
        Err(Error::cancelled())
    }

    fn tell(&self, _: Level, _: &str) {}
}

/// An export that has run to its end.
struct Finished {
    exported: Exported,
    steps: usize,
}

fn step(export: &mut Export) -> Option<Exported> {
    export.step(&mut || Ok(()), &Silent).unwrap()
}

fn finish(mut export: Export, mut take_step: impl FnMut(&mut Export) -> Option<Exported>) -> Finished {
    let mut steps = 0;
    loop {
        steps += 1;
        if let Some(exported) = take_step(&mut export) {
            return Finished { exported, steps };
        }
    }
}

/// Takes one step, after the reporter has cancelled it, and after a pause has too if it is a forward pass.
fn step_after_interruptions(export: &mut Export, cancelled_passes: &mut usize) -> Option<Exported> {
    let error = export.step(&mut || Ok(()), &Cancelling).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);

    let mut pauses = 0;
    let mut cancel_midway = || {
        pauses += 1;
        if pauses == 2 { Err(Error::cancelled()) } else { Ok(()) }
    };
    match export.step(&mut cancel_midway, &Silent) {
        Ok(exported) => exported,
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::Cancelled);
            *cancelled_passes += 1;
            step(export)
        }
    }
}

/// The bytes of each file in `root` and in its folders, by its relative path.
fn files_under(root: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    let mut unread = entries(root).unwrap();
    while let Some(path) = unread.pop() {
        if path.is_dir() {
            unread.extend(entries(&path).unwrap());
        } else {
            files.insert(relative(root, &path), fs::read(&path).unwrap());
        }
    }
    files
}

fn is_empty(folder: &Path) -> bool {
    entries(folder).unwrap().is_empty()
}

#[test]
fn an_export_that_is_interrupted_at_every_step_has_the_same_bytes() {
    for subject in [Subject::llama(), Subject::with_experts()] {
        for format in [Format::Merged, Format::Gguf] {
            let plain_folder = tempfile::tempdir().unwrap();
            let plain = finish(subject.export(format, plain_folder.path()), step);

            let folder = tempfile::tempdir().unwrap();
            let mut cancelled_passes = 0;
            let interrupted = finish(subject.export(format, folder.path()), |export| {
                step_after_interruptions(export, &mut cancelled_passes)
            });

            assert_eq!(cancelled_passes, 2, "{format:?}");
            assert_eq!(interrupted.steps, plain.steps, "{format:?}");
            assert_eq!(interrupted.exported.max_logit_difference, plain.exported.max_logit_difference, "{format:?}");
            assert_eq!(interrupted.exported.warning, plain.exported.warning, "{format:?}");
            assert!(interrupted.exported.path.exists(), "{format:?}");
            assert!(files_under(folder.path()) == files_under(plain_folder.path()), "{format:?}");
        }
    }
}

#[test]
fn an_export_that_is_dropped_midway_leaves_its_folder_empty() {
    let subject = Subject::llama();
    for format in [Format::Peft, Format::GgufAdapter, Format::Merged, Format::Gguf] {
        let finished_folder = tempfile::tempdir().unwrap();
        let all_steps = finish(subject.export(format, finished_folder.path()), step).steps;

        for steps in [0, all_steps / 2, all_steps - 1] {
            let folder = tempfile::tempdir().unwrap();
            let mut export = subject.export(format, folder.path());
            for _ in 0..steps {
                assert_eq!(step(&mut export), None);
            }

            drop(export);
            assert!(is_empty(folder.path()), "{format:?} after {steps} steps");
        }
    }
}

#[test]
fn an_export_that_has_failed_leaves_nothing_and_cannot_go_on() {
    let folder = tempfile::tempdir().unwrap();
    let mut export = Subject::llama().export(Format::Merged, folder.path());
    while let Ok(exported) = export.step(&mut || Err(Error::failure("the device is lost")), &Silent) {
        assert_eq!(exported, None);
    }

    assert!(is_empty(folder.path()));
    let error = export.step(&mut || Ok(()), &Silent).unwrap_err();
    assert_eq!(error.to_string(), "the export has already ended");
}
