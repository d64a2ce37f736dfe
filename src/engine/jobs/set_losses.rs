//! The Mixer's figures on each set: for the mix and the base model, and along the selected slider.
//!
//! The quickest come first: the losses, the drift and a coarse curve. Then come the figures for which a mix must write
//! replies, and last the rest of the curve.

use std::{cell::OnceCell, rc::Rc};

use tracing::error;

use super::{
    Jobs, Slot, Workspace,
    curve::{CurvePoint, curve_points},
    mixer_sets::{MixerSet, Sample, SetChoice},
};
use crate::{
    cache::Cache,
    config::Mix,
    engine::{
        loaded_model::LoadedModel,
        protocol::{Event, MixFigures, MixerState, ScaleFigures, SetFigures, charted_quantity},
        scheduler::{Job, JobStatus, Priority},
    },
    error::{Error, ErrorKind, Result},
    eval::{Measurement, Observed, Quantity},
    graph::Pause,
    infer::{AdaptedModel, Runner},
    random::Key,
};

/// How many of a curve's first points give it a shape.
const COARSE_POINTS: usize = 4;

/// What outlives the jobs.
#[derive(Default)]
pub struct Memory {
    /// By the versions of the set and of the model, and by the quantity. `None` is a value that is not finite.
    values: Cache<Option<Observed>, 16384>,
    /// Why a set's reward has failed, by the set's version.
    reward_failures: Cache<String>,
    /// Whether the last state asked for reward programs.
    runs_programs: bool,
    /// A key that leaves the mix as it is starts new jobs, which go on with this.
    under_way: Option<UnderWay>,
}

struct UnderWay {
    key: Key,
    measurement: Measurement,
}

/// What the two jobs that [`follow`] starts both show.
struct Panel {
    adapted: AdaptedModel,
    choice: SetChoice,
    state: MixerState,
    points: Vec<CurvePoint>,
    /// They are read at the first step, so that the preview does not wait for them.
    sets: OnceCell<Vec<MixerSet>>,
}

/// Some quantities that are to be measured of one mix, on every set that has them.
struct Wish {
    mix: Mix,
    quantities: Vec<Quantity>,
}

/// The quantities that are not known yet of one mix on one set.
struct Missing<'a> {
    mix: &'a Mix,
    sample: &'a Sample,
    /// The versions of the set and of the model.
    key: Key,
    quantities: Vec<Quantity>,
}

/// Which of the two jobs it is. The example's curve is computed between them.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Losses,
    Rest,
}

struct SetFiguresJob {
    panel: Rc<Panel>,
    part: Part,
    /// They are listed once the sets have been read.
    wishes: Option<Vec<Wish>>,
    /// Whether the figures that were known at its start have been shown. Only that first step is urgent.
    has_shown_known: bool,
}

/// Starts the jobs that measure the sets for the Mixer's `state`.
pub fn follow(jobs: &mut Jobs, workspace: &mut Workspace, loaded: &LoadedModel, state: &MixerState) {
    let memory = &mut workspace.set_figures;
    if memory.runs_programs && !state.runs_programs {
        memory.under_way = None;
        memory.reward_failures = Cache::default();
        workspace.samples.forget_programs();
    }
    memory.runs_programs = state.runs_programs;

    let encoder = &loaded.prompts.encoder;
    let choice = SetChoice {
        experiment: loaded.prompts.experiment.clone(),
        mix: state.mix.clone(),
        base: loaded.base().clone(),
        template_version: Key::default().named(&format!("{:?} {:?}", encoder.template_source(), encoder.template_args)),
    };
    let points = curve_points(state, &loaded.adapted);
    let panel =
        Rc::new(Panel { adapted: loaded.adapted.clone(), choice, state: state.clone(), points, sets: OnceCell::new() });

    // Both jobs publish the whole panel, so only the first has to show what is known already.
    let rest = SetFiguresJob { panel: panel.clone(), part: Part::Rest, wishes: None, has_shown_known: true };
    jobs.start(Slot::SetCurves, rest);
    jobs.start(Slot::SetLosses, SetFiguresJob { panel, part: Part::Losses, wishes: None, has_shown_known: false });
}

/// Takes the Mixer's unfinished replies out of the decoder, where they would slow those of another view.
pub fn stop(workspace: &mut Workspace) {
    workspace.set_figures.under_way = None;
    workspace.samples.stop_writing();
}

impl Memory {
    fn figures(&self, sample: &Sample, model_version: Key) -> MixFigures {
        let key = model_version.with(sample.version.0);
        let mut figures = MixFigures::default();
        for quantity in sample.set.quantities() {
            let Some(known) = self.values.get(key.named(quantity.name())) else { continue };
            figures.measured.push(quantity);
            if let Some(observed) = known {
                figures.values.insert(*observed);
            }
        }
        figures
    }
}

impl Panel {
    /// Whether a mix is the base model. With every slider at 0 it is, unless it brings weights for new modules.
    fn is_base(&self, mix: &Mix) -> bool {
        mix.adapters.is_empty() || (mix.active().next().is_none() && !self.adapted.has_new_modules())
    }

    fn version_at(&self, mix: &Mix) -> Key {
        if self.is_base(mix) { self.choice.base.base_version() } else { self.adapted.version_at(mix) }
    }

    fn runner_at(&self, mix: &Mix) -> Result<Runner> {
        if self.is_base(mix) { Ok(self.choice.base.base_runner()) } else { self.adapted.runner_at(mix) }
    }

    fn awaits_program(&self, sample: &Sample) -> bool {
        sample.set.has_program() && !self.state.runs_programs
    }

    /// If several adapters are active, the name of each, and the mix with the others turned off.
    fn adapters_alone(&self) -> Vec<(String, Mix)> {
        let mix = &self.state.mix;
        if mix.active().count() < 2 {
            return Vec::new();
        }

        let mut mixes = Vec::new();
        for (name, _) in mix.active() {
            let mut alone = mix.clone();
            for (other, entry) in &mut alone.adapters {
                entry.solo = other == name;
            }
            mixes.push((name.clone(), alone));
        }
        mixes
    }

    /// What a job measures, in its order.
    fn wishes(&self, part: Part, charted: Quantity) -> Vec<Wish> {
        let of_mix_and_base = |quantities: &[Quantity]| {
            [self.state.mix.clone(), Mix::default()].map(|mix| Wish { mix, quantities: quantities.into() })
        };
        if part == Part::Losses {
            return of_mix_and_base(&[Quantity::Loss]).into();
        }

        let mut curve = Vec::new();
        for point in &self.points {
            curve.push(Wish { mix: point.mix.clone(), quantities: vec![charted] });
        }
        let is_quick = matches!(charted, Quantity::Loss | Quantity::Drift);
        let early_points = if is_quick { COARSE_POINTS.min(curve.len()) } else { 0 };

        let mut wishes = Vec::from(of_mix_and_base(&[Quantity::Drift]));
        wishes.extend(curve.drain(..early_points));
        for (_, mix) in self.adapters_alone() {
            wishes.push(Wish { mix, quantities: vec![Quantity::Loss] });
        }
        wishes.extend(of_mix_and_base(&[Quantity::Length]));
        wishes.extend(of_mix_and_base(&[Quantity::Metric, Quantity::Reward]));
        wishes.extend(curve);
        wishes
    }

    /// The first thing that is wished for and is not known.
    fn first_missing<'a>(&self, wishes: &'a [Wish], sets: &'a [MixerSet], memory: &Memory) -> Option<Missing<'a>> {
        for wish in wishes {
            let model_version = self.version_at(&wish.mix);
            for sample in sets.iter().flat_map(|set| &set.sample) {
                let mut unknown = sample.set.quantities();
                let measured = memory.figures(sample, model_version).measured;
                unknown.retain(|quantity| !measured.contains(quantity));
                if self.awaits_program(sample) || memory.reward_failures.get(sample.version).is_some() {
                    unknown.retain(|&quantity| quantity != Quantity::Reward);
                }
                let Some(&wished) = wish.quantities.iter().find(|quantity| unknown.contains(quantity)) else {
                    continue;
                };

                // The same pass gives the others of its kind.
                unknown.retain(|&quantity| sample.set.needs_replies(quantity) == sample.set.needs_replies(wished));
                let key = model_version.with(sample.version.0);
                return Some(Missing { mix: &wish.mix, sample, key, quantities: unknown });
            }
        }
        None
    }

    fn figures(&self, sets: &[MixerSet], memory: &Memory) -> Vec<SetFigures> {
        sets.iter().map(|set| self.figures_of(set, memory)).collect()
    }

    fn figures_of(&self, set: &MixerSet, memory: &Memory) -> SetFigures {
        let named = SetFigures { name: set.name.clone(), is_general: set.is_general, ..SetFigures::default() };
        let sample = match &set.sample {
            Ok(sample) => sample,
            Err(error) => return SetFigures { failure: Some(error.headline()), ..named },
        };

        let mut curve = Vec::new();
        for point in &self.points {
            let values = memory.figures(sample, self.version_at(&point.mix)).values;
            curve.push(ScaleFigures { scale: point.scale, values });
        }
        curve.sort_by(|a, b| a.scale.total_cmp(&b.scale));

        let mut losses_alone = Vec::new();
        for (name, mix) in self.adapters_alone() {
            if let Some(loss) = memory.figures(sample, self.version_at(&mix)).values.value(Quantity::Loss) {
                losses_alone.push((name, loss));
            }
        }

        SetFigures {
            losses_alone,
            rows: sample.set.rows(),
            quantities: sample.set.quantities(),
            metric: sample.set.metric(),
            base: memory.figures(sample, self.version_at(&Mix::default())),
            mix: memory.figures(sample, self.version_at(&self.state.mix)),
            mix_hash: self.state.mix_hash(),
            curve,
            curve_hash: self.state.curve_hash().unwrap_or_default(),
            is_trained_on: sample.is_trained_on,
            awaits_program: self.awaits_program(sample),
            reward_failure: memory.reward_failures.get(sample.version).cloned(),
            ..named
        }
    }

    fn publish(&self, sets: &[MixerSet], workspace: &Workspace) {
        workspace.shared.publish(Event::SetFigures(self.figures(sets, &workspace.set_figures)));
    }

    /// Takes a step of the measurement of what is `missing`, and says whether that has ended it.
    fn step_towards(&self, missing: &Missing, workspace: &mut Workspace, pause: Pause) -> Result<bool> {
        let memory = &mut workspace.set_figures;
        let key = missing.key.named(&format!("{:?}", missing.quantities));
        let under_way = match memory.under_way.take() {
            Some(under_way) if under_way.key == key => under_way,
            _ => {
                let measurement = missing.sample.set.measure(self.runner_at(missing.mix)?, &missing.quantities);
                UnderWay { key, measurement }
            }
        };

        let measurement = &mut memory.under_way.insert(under_way).measurement;
        measurement.step(&mut workspace.decoder, pause)?;
        if !measurement.is_finished() {
            return Ok(false);
        }
        if missing.quantities.contains(&Quantity::Reward) {
            missing.sample.set.finish(pause)?;
        }

        for &quantity in &missing.quantities {
            memory.values.insert(missing.key.named(quantity.name()), measurement.observations().get(quantity));
        }
        memory.under_way = None;
        Ok(true)
    }
}

impl Job<Workspace> for SetFiguresJob {
    fn priority(&self) -> Priority {
        if self.has_shown_known { Priority::Idle } else { Priority::Urgent }
    }

    fn step(&mut self, workspace: &mut Workspace, pause: Pause) -> Result<JobStatus> {
        let panel = &self.panel;
        let sets = panel.sets.get_or_init(|| panel.choice.read(workspace));
        if !self.has_shown_known {
            self.has_shown_known = true;
            panel.publish(sets, workspace);
            return Ok(JobStatus::Unfinished);
        }

        let wishes = self.wishes.get_or_insert_with(|| {
            let charted = charted_quantity(panel.state.charted, &panel.figures(sets, &workspace.set_figures));
            panel.wishes(self.part, charted)
        });
        let Some(missing) = panel.first_missing(wishes, sets, &workspace.set_figures) else {
            if self.part == Part::Rest {
                workspace.set_figures.under_way = None;
            }
            return Ok(JobStatus::Finished);
        };

        match panel.step_towards(&missing, workspace, pause) {
            Ok(false) => {}
            Ok(true) => panel.publish(sets, workspace),
            // The set's other figures are measured without the reward.
            Err(error) if error.kind() != ErrorKind::Cancelled && missing.quantities.contains(&Quantity::Reward) => {
                error!("a reward failed: {error}");
                workspace.set_figures.reward_failures.insert(missing.sample.version, error.headline());
                panel.publish(sets, workspace);
            }
            Err(error) => return Err(error),
        }
        Ok(JobStatus::Unfinished)
    }

    fn fail(&mut self, workspace: &mut Workspace, error: Error) {
        error!("measuring a set failed: {error}");
        stop(workspace);

        let sets = self.panel.sets.get().map_or(&[][..], Vec::as_slice);
        let mut figures = self.panel.figures(sets, &workspace.set_figures);
        for set in &mut figures {
            set.failure.get_or_insert(error.headline());
        }
        workspace.shared.publish(Event::SetFigures(figures));
    }
}
