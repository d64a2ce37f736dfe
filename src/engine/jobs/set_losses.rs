//! The Mixer's loss on a small sample of each set's rows: for the mix and the base model, and along the selected slider.

use std::{cell::OnceCell, rc::Rc};

use tracing::error;

use super::{
    Jobs, Slot, Workspace,
    curve::{CurvePoint, curve_points, known_curve},
};
use crate::{
    cache::Cache,
    config::{Experiment, Mix},
    data::Split,
    engine::{
        loaded_model::LoadedModel,
        protocol::{Event, MixLoss, MixerState, SetLoss},
        scheduler::{Job, JobStatus, Priority},
    },
    error::{Error, Result},
    eval::{CheckedSet, Evaluation, Scope, SetList, SetObjective, SetRole, spread},
    graph::Pause,
    infer::AdaptedModel,
    model::Model,
    random::Key,
    report::Silent,
};

/// The losses that are known, by the versions of the set and of the model.
pub type Losses = Cache<f64, 4096>;

/// How many rows of each set the Mixer scores and tunes on.
/// They are scored for each new position of a slider, so they are few, and fewest on the slower CPU.
pub fn sample_rows(model: &Model) -> usize {
    let is_on_gpu = model.compute().is_ok_and(|compute| !compute.device.is_cpu());
    if is_on_gpu { 128 } else { 16 }
}

/// A set that the Mixer shows.
struct MixerSet {
    name: String,
    /// Its rows, or why they cannot be read.
    rows: Result<CheckedSet>,
    objective: SetObjective,
}

impl MixerSet {
    /// The key of the loss on these rows of a model with this version.
    fn key_of_loss(&self, rows: &CheckedSet, model_version: Key) -> Key {
        model_version.with(rows.version.0).with(self.objective.version.0)
    }
}

/// What the two jobs that [`follow`] starts both show.
struct Panel {
    adapted: AdaptedModel,
    base: AdaptedModel,
    experiment: Experiment,
    state: MixerState,
    points: Vec<CurvePoint>,
    /// They are read at the first step, so that the preview does not wait for them.
    sets: OnceCell<Vec<MixerSet>>,
}

/// The evaluation of one mix on one set.
struct Scoring {
    key: Key,
    evaluation: Evaluation,
}

/// Scores some mixes on every set.
struct SetLossesJob {
    panel: Rc<Panel>,
    mixes: Vec<Mix>,
    scoring: Option<Scoring>,
    /// Whether the losses that were known at its start have been shown. Only that first step is urgent.
    has_shown_known: bool,
}

/// Starts two jobs for the Mixer's `state`. One scores the mixes along the selected slider, and the other the current
/// mix and the base model.
pub fn follow(jobs: &mut Jobs, loaded: &LoadedModel, state: &MixerState) {
    let panel = Rc::new(Panel {
        adapted: loaded.adapted.clone(),
        base: loaded.base().clone(),
        experiment: loaded.prompts.experiment.clone(),
        state: state.clone(),
        points: curve_points(state, &loaded.adapted),
        sets: OnceCell::new(),
    });

    // Both jobs publish the whole panel, so only the second has to show what is known already.
    let along_slider = panel.points.iter().map(|point| point.mix.clone()).collect();
    jobs.start(
        Slot::SetCurves,
        SetLossesJob { panel: panel.clone(), mixes: along_slider, scoring: None, has_shown_known: true },
    );

    let mix_and_base = vec![state.mix.clone(), Mix::default()];
    jobs.start(Slot::SetLosses, SetLossesJob { panel, mixes: mix_and_base, scoring: None, has_shown_known: false });
}

impl Panel {
    /// The model that computes a mix. An empty one stands for the base model.
    fn model_for(&self, mix: &Mix) -> &AdaptedModel {
        if mix.adapters.is_empty() { &self.base } else { &self.adapted }
    }

    /// The sets by which mixes are judged. An experiment with no validation rows shows its training rows in their place.
    fn read_sets(&self, workspace: &mut Workspace) -> Vec<MixerSet> {
        let reporter = workspace.shared.reporter_for_sets();
        let mut list = SetList::new(&self.experiment, &self.adapted.model.tokenizer, &self.state.mix);
        workspace.sets.keep_only(&list);
        workspace.sets.remove_absent(&mut list, &reporter);

        let mut shown = list.for_judging_mixes();
        if list.split(Split::Val).is_none() {
            shown.extend(list.sets.iter().filter(|set| set.role == SetRole::Split(Split::Train)).cloned());
        }

        let mut sets = Vec::new();
        for set in shown {
            let rows = workspace.sets.load(&set, &list, &reporter);
            let mut objective = match &rows {
                Ok(checked) => list.objective_of(&set, &checked.rows.data, &Silent),
                Err(_) => SetObjective::default(),
            };
            // Rewards would need whole replies and the user's program for each move of a slider.
            objective.criterion = objective.criterion.without_rewards();
            sets.push(MixerSet { name: set.name, rows, objective });
        }
        sets
    }

    fn publish(&self, sets: &[MixerSet], workspace: &Workspace) {
        let views = sets.iter().map(|set| self.view_of(set, &workspace.set_losses)).collect();
        workspace.shared.publish(Event::SetLosses(views));
    }

    fn view_of(&self, set: &MixerSet, losses: &Losses) -> SetLoss {
        let name = set.name.clone();
        let checked = match &set.rows {
            Ok(checked) => checked,
            Err(error) => return SetLoss { name, failure: Some(error.headline()), ..SetLoss::default() },
        };

        let loss_at =
            |version: Key| losses.get(set.key_of_loss(checked, version)).copied().filter(|loss| loss.is_finite());
        let of_mix = loss_at(self.model_for(&self.state.mix).version_at(&self.state.mix));
        SetLoss {
            name,
            rows: checked.rows.data.len().min(sample_rows(&self.adapted.model)),
            base: loss_at(self.base.version_at(&Mix::default())),
            mix: of_mix.map(|loss| MixLoss { mix_hash: self.state.mix_hash(), loss }),
            curve: known_curve(self.state.curve_hash().unwrap_or_default(), &self.points, loss_at),
            is_trained_on: checked.is_trained_on(),
            failure: None,
        }
    }
}

impl SetLossesJob {
    /// The evaluation of the first loss that is not known.
    fn next_scoring(&self, sets: &[MixerSet], losses: &Losses) -> Result<Option<Scoring>> {
        for mix in &self.mixes {
            let adapted = self.panel.model_for(mix);
            for set in sets {
                let Ok(checked) = &set.rows else { continue };
                let key = set.key_of_loss(checked, adapted.version_at(mix));
                if losses.get(key).is_some() {
                    continue;
                }

                let sequences = spread(checked.rows.data.len(), sample_rows(&adapted.model));
                let batch_size = self.panel.experiment.train.eval_batch_size.get();
                let runner = adapted.runner_at(mix)?;
                let evaluation = Evaluation::of_sequences(runner, &checked.rows, sequences, Scope::Loss, batch_size)
                    .judged_by(&set.objective.criterion);
                return Ok(Some(Scoring { key, evaluation }));
            }
        }
        Ok(None)
    }
}

impl Job<Workspace> for SetLossesJob {
    fn priority(&self) -> Priority {
        if self.has_shown_known { Priority::Idle } else { Priority::Urgent }
    }

    fn step(&mut self, workspace: &mut Workspace, pause: Pause) -> Result<JobStatus> {
        let panel = self.panel.clone();
        let sets = panel.sets.get_or_init(|| panel.read_sets(workspace));
        if !self.has_shown_known {
            self.has_shown_known = true;
            panel.publish(sets, workspace);
            return Ok(JobStatus::Unfinished);
        }

        if self.scoring.is_none() {
            self.scoring = self.next_scoring(sets, &workspace.set_losses)?;
        }
        let Some(Scoring { key, evaluation }) = &mut self.scoring else {
            return Ok(JobStatus::Finished);
        };

        evaluation.step(&mut workspace.decoder, pause)?;
        if evaluation.is_finished() {
            workspace.set_losses.insert(*key, evaluation.mean_loss());
            self.scoring = None;
            panel.publish(sets, workspace);
        }
        Ok(JobStatus::Unfinished)
    }

    fn fail(&mut self, workspace: &mut Workspace, error: Error) {
        error!("the loss on a set failed: {error}");

        let mut views = Vec::new();
        for set in self.panel.sets.get().into_iter().flatten() {
            views.push(SetLoss { name: set.name.clone(), failure: Some(error.headline()), ..SetLoss::default() });
        }
        workspace.shared.publish(Event::SetLosses(views));
    }
}
