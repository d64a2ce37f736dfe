//! Computes the Mixer's loss on each set, for the mix and along the selected slider.
//!
//! A loss is taken on a small sample of the set's rows, and is kept for as long as the adapters' weights stay the same.
//! So a computation that a slider has interrupted goes on where it was.

use std::collections::HashMap;

use super::{
    preview_context::{CURVE_SCALES, PreviewContext},
    protocol::{Curve, Event, MixerState, SetLoss, hash_of_mix},
};
use crate::{
    adapter::Scales,
    config::Mix,
    data::LoadedSet,
    error::Result,
    eval::count_trained_rows,
    infer::{Runner, spread},
    model::Model,
    random::Key,
};

/// The most losses that are kept.
const MAX_KEPT: usize = 4096;

/// How many rows of each set the Mixer scores and tunes on.
pub fn sample_rows(model: &Model) -> usize {
    if model.compute().is_ok_and(|compute| !compute.device.is_cpu()) { 128 } else { 16 }
}

/// A set's name and version, with its rows or why they cannot be read.
pub type MixerSet = (String, Key, Result<LoadedSet>);

#[derive(Default)]
pub struct SetLosses {
    /// The losses that are known, by the version of the set and the hash of the mix.
    losses: HashMap<(Key, Key), f64>,
    /// Whether an adapter was trained on some of a set's rows, by the version of the set and the adapter's path.
    trained_on: HashMap<(Key, String), bool>,
}

impl SetLosses {
    /// Publishes what is known, and then if `idle` computes and publishes the rest: first the losses of the mix and of
    /// the base model, and with `with_curves` those along the slider.
    pub fn update(&mut self, context: &PreviewContext, sets: &[MixerSet], idle: bool, with_curves: bool) -> Result<()> {
        let MixerState { mix, slider, .. } = context.mixer_state;
        let at_scale = |scale: f64| {
            let mut moved = mix.clone();
            moved.set(slider.as_ref()?, scale).ok().map(|()| (scale, moved))
        };
        let along: Vec<_> = CURVE_SCALES.into_iter().filter_map(at_scale).collect();
        for (version, set) in sets.iter().filter_map(|(_, version, set)| Some((*version, set.as_ref().ok()?))) {
            for entry in mix.adapters.values().filter(|_| idle) {
                let count = || count_trained_rows(entry, &set.data) > 0;
                self.trained_on.entry((version, entry.path.clone())).or_insert_with(count);
            }
        }
        self.publish(context, sets, &along);
        let (base, model) = (Mix::default(), &context.adapted.model);
        let curve_mixes = along.iter().map(|(_, mix)| mix).filter(|_| with_curves);
        for mix in [mix, &base].into_iter().chain(curve_mixes).filter(|_| idle) {
            for (_, version, set) in sets {
                let (Ok(set), false) = (set, self.losses.contains_key(&(*version, hash_of_mix(mix)))) else { continue };
                let scales = if mix.adapters.is_empty() {
                    Scales::default()
                } else {
                    Scales::of(context.adapted.scales.registry(), mix)?
                };
                let rows: Vec<_> = spread(set.data.len(), sample_rows(model)).collect();
                let batch_size = context.setup.experiment.train.eval_batch_size.get();
                let pause = &mut || context.check_cancelled();
                let (loss, _) = Runner::new(model, &scales).loss(&set.data, &rows, batch_size, pause)?;
                if self.losses.len() >= MAX_KEPT {
                    self.losses.clear();
                }
                self.losses.insert((*version, hash_of_mix(mix)), loss);
                self.publish(context, sets, &along);
            }
        }
        Ok(())
    }

    fn publish(&self, context: &PreviewContext, sets: &[MixerSet], along: &[(f64, Mix)]) {
        let state = context.mixer_state;
        let view = |(name, version, set): &MixerSet| {
            let loss =
                |mix: &Mix| self.losses.get(&(*version, hash_of_mix(mix))).copied().filter(|loss| loss.is_finite());
            let mut points: Vec<_> = along.iter().filter_map(|(scale, mix)| Some((*scale, loss(mix)?))).collect();
            points.sort_by(|a, b| a.0.total_cmp(&b.0));
            SetLoss {
                name: name.clone(),
                rows: set.as_ref().map_or(0, |set| set.data.len().min(sample_rows(&context.adapted.model))),
                base: loss(&Mix::default()),
                mix: loss(&state.mix).map(|loss| (state.mix_hash(), loss)),
                curve: Curve { state_hash: state.curve_hash().unwrap_or_default(), points },
                is_trained_on: (state.mix.adapters.values())
                    .any(|entry| self.trained_on.get(&(*version, entry.path.clone())) == Some(&true)),
                failure: set.as_ref().err().map(|error| error.headline()),
            }
        };
        context.shared.publish(Event::SetLosses(sets.iter().map(view).collect()));
    }
}
