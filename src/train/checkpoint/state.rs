//! The contents of a checkpoint's state.json. A field that older checkpoints lack has a default.

use std::{collections::BTreeMap, path::Path};

use serde::{Deserialize, Serialize};

use crate::{
    config::Metric,
    files::{entries, file_name, is_temporary, read_json},
    runs::{Best, ObjectiveFigures, RewardProgram, STATE, TrainedOn, first_changed_file, metrics::MetricsRow},
    train::{
        folder::{JournalPosition, LiveEdit},
        objective::Rollout,
        step::LossScale,
    },
};

pub const OPTIMIZER_FILE: &str = "optimizer.safetensors";

/// The training loop's own state, which a checkpoint stores.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LoopState {
    /// The number of finished steps.
    pub step: usize,
    pub best: Option<Best>,
    /// The evaluation before the first step.
    #[serde(default)]
    pub baseline: Option<MetricsRow>,
    /// The evaluation of the best checkpoint if `adapter/` has that, and otherwise the latest.
    #[serde(default)]
    pub evaluation: Option<MetricsRow>,
    /// How many evaluations in a row have not beaten the best by more than `early_stopping_threshold`.
    #[serde(default)]
    pub evaluations_without_gain: usize,
    /// The step of the latest evaluation.
    pub evaluated_at: Option<usize>,
    /// Whether this step is still to be evaluated. A checkpoint is saved before its evaluation.
    #[serde(default)]
    pub evaluation_is_due: bool,
    /// Whether the latest evaluation ended in an error, which says nothing about the weights.
    #[serde(default)]
    pub evaluation_failed: bool,
    /// The steps since the last row of metrics.
    pub window: LogWindow,
    pub last_loss: Option<f64>,
    /// For each step in the current streak of non-finite steps, the line numbers of its rows in the data file.
    pub not_finite: Vec<Vec<usize>>,
    /// The reward programs that have scored its evaluations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reward_programs: Vec<RewardProgram>,
}

impl LoopState {
    /// Takes note of the reward programs from here on. Rewards from a program that has since changed cannot be compared
    /// with those to come, so the best checkpoint is then chosen anew.
    pub fn go_on_with(&mut self, programs: &[RewardProgram]) {
        let has_changed = first_changed_file(&self.reward_programs, programs).is_some();
        self.reward_programs = programs.to_vec();
        if !has_changed {
            return;
        }

        if let Some(baseline) = &mut self.baseline {
            baseline.eval_reward = None;
        }
        if self.best.as_ref().is_some_and(|best| best.metric == Metric::Reward) {
            self.best = None;
            self.evaluation = None;
            self.evaluated_at = None;
            self.evaluations_without_gain = 0;
        }
    }
}

/// The figures of the steps since the last row of metrics. The gradient norm and the rate are those of the latest step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LogWindow {
    pub steps: usize,
    pub loss_sum: f64,
    pub tokens: usize,
    pub grad_norm: f64,
    pub learning_rate: f64,
    #[serde(default)]
    pub figure_sums: ObjectiveFigures,
}

impl LogWindow {
    /// The mean loss of its steps, if it has any.
    pub fn mean_loss(&self) -> Option<f64> {
        if self.steps == 0 {
            return None;
        }
        Some(self.loss_sum / self.steps as f64)
    }
}

/// How far a run has come, apart from its tensors.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RunProgress {
    pub position: LoopState,
    pub journal: JournalPosition,
    /// The live edits that have been applied. They are here too in case edits.json could not be written.
    #[serde(default)]
    pub applied_edits: Vec<LiveEdit>,
    /// Whether the checkpoint was saved only as a precaution, and goes as soon as there is a newer one.
    #[serde(default)]
    pub is_temporary: bool,
    /// The sampled replies that the next step trains on again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout: Option<Rollout>,
}

/// The SHA-256 of each file of a checkpoint other than state.json, by name.
pub type FileHashes = BTreeMap<String, String>;

/// All of state.json.
#[derive(Serialize, Deserialize)]
pub struct CheckpointState {
    #[serde(flatten)]
    pub progress: RunProgress,
    /// The optimiser's count of applied updates, which leaves out skipped steps.
    pub updates: usize,
    pub loss_scale: LossScale,
    #[serde(flatten)]
    pub trained_on: TrainedOn,
    pub files: FileHashes,
}

impl CheckpointState {
    /// The state of the checkpoint in `folder`, if it can be read.
    pub fn of(folder: &Path) -> Option<Self> {
        read_json(&folder.join(STATE)).ok()
    }

    /// Whether the checkpoint's `folder` holds only what was saved there, so that removing it loses nothing else.
    pub fn has_only_own_files_in(&self, folder: &Path) -> bool {
        if folder.is_symlink() {
            return false;
        }
        let Ok(found) = entries(folder) else { return false };
        found.iter().all(|path| self.was_saved_with(&file_name(path)) || is_temporary(path))
    }

    fn was_saved_with(&self, file: &str) -> bool {
        file == STATE || self.files.contains_key(file)
    }
}
