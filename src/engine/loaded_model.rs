//! The model that the device thread is working with, under the Mixer's mix and in that mix's prompt format.

use std::sync::Arc;

use tracing::info;

use super::{
    accepted::{Accepted, or_general, probes_of},
    jobs::results::chosen_set,
    protocol::{ChatFormat, Event, MixerState, RowProbe, views::AdapterView},
    served_mixes::ServedMixes,
    shared::SharedState,
};
use crate::{
    adapter::Registry,
    config::{self, Experiment, Mix},
    data::Encoder,
    error::{Error, Result, bail, without_panic},
    eval::{SetList, SetLoader},
    infer::{AdaptedModel, Probe},
    report::{Reporter, Silent},
    runs::{turn_off_included_adapters, warn_of_repeated_adapters},
    serve::{Catalog, PartEncoders},
    session::{Prompted, adapters_that_decide, encoders_of_parts},
};

/// An accepted config with its loaded adapters. The base weights are loaded only when they are needed.
pub struct LoadedModel {
    pub accepted: Accepted,
    pub adapted: AdaptedModel,
    /// If a graph.yaml has added new modules, which the base has no weights for, the same model with those untrained.
    /// See [`Self::base`].
    untrained: Option<AdaptedModel>,
    pub prompts: Prompts,
    /// Whether loading the weights has failed. It is not tried again until the config changes or a run is launched.
    pub has_failed_to_load: bool,
    /// The adapters that the viewers have been told of.
    published_registry: Option<Arc<Registry>>,
    row_probe: Option<ChosenRow>,
    /// The named mixes, which are loaded when the server first needs them.
    served_mixes: Option<ServedMixes>,
}

/// How the mix is prompted.
pub struct Prompts {
    /// The paths of the adapters that have decided this, or `None` if it is still the config's.
    decided_by: Option<Vec<String>>,
    /// The paths of the applied adapters of whose formats the user has been told.
    reported_for: Vec<String>,
    pub experiment: Experiment,
    pub encoder: Arc<Encoder>,
    /// The example prompts, if the format is not the config's.
    probes: Option<Vec<Probe>>,
    /// The encoders for the base model and for each adapter alone. They are made when the server first needs them.
    of_parts: Option<Arc<PartEncoders>>,
}

/// The row that is the Mixer's probe, with its tokens. They are kept because an edit of its file may move the row.
struct ChosenRow {
    row: RowProbe,
    /// The adapters in whose prompt format it is.
    format_of: Option<Vec<String>>,
    probe: Probe,
}

impl Prompts {
    fn of_config(accepted: &Accepted) -> Self {
        let setup = &accepted.setup;
        Self {
            decided_by: None,
            reported_for: Vec::new(),
            experiment: setup.experiment.clone(),
            encoder: setup.encoder.clone(),
            probes: None,
            of_parts: None,
        }
    }
}

impl LoadedModel {
    pub fn new(accepted: Accepted) -> Self {
        Self {
            adapted: AdaptedModel::new(accepted.setup.model.clone()),
            untrained: None,
            prompts: Prompts::of_config(&accepted),
            has_failed_to_load: false,
            published_registry: None,
            row_probe: None,
            served_mixes: None,
            accepted,
        }
    }

    /// Takes a newer config for the same model, and keeps the adapters.
    pub fn reconfigure(&mut self, accepted: Accepted) {
        self.prompts = Prompts::of_config(&accepted);
        self.accepted = accepted;
        self.has_failed_to_load = false;
        self.served_mixes = None;
    }

    pub fn has_weights(&self) -> bool {
        self.adapted.model.has_weights()
    }

    /// Makes [`Self::base`] ready. The weights must be loaded.
    pub fn prepare_base(&mut self) -> Result<()> {
        if self.untrained.is_none() && self.adapted.has_new_modules() {
            self.untrained = Some(self.adapted.without_training(&self.accepted.setup.experiment)?);
        }
        Ok(())
    }

    /// The model that is the base when it has no adapter. The mix's own is not if it has new modules, since their weights
    /// are the mix's.
    pub fn base(&self) -> &AdaptedModel {
        self.untrained.as_ref().unwrap_or(&self.adapted)
    }

    /// Loads the mix's adapters and sets their scales. If that fails, it tells the viewers why, takes the shared mix back
    /// to one that may work, and returns the error.
    pub fn apply_mix(&mut self, mix: &Mix, shared: &Arc<SharedState>) -> Result<()> {
        let reporter = shared.reporter(Event::Loading);
        // This is compared before `apply` replaces the model's mix.
        let changes_which_apply = applied_names(mix) != applied_names(&self.adapted.mix);
        if !self.adapted.is_up_to_date_with(mix)
            && let Err(error) = without_panic(|| self.adapted.apply(mix, &reporter))
        {
            shared.alert(&error);
            // A task that is waiting was meant for the mix that has failed.
            shared.inbox().task = None;

            let fallback = self.mix_after_failure(mix, &error);
            // An edit makes the device thread apply the mix again, so falling back to the same one would never end.
            if fallback != *mix {
                shared.edit_mixer_state(|state| state.mix = fallback);
            }
            return Err(error);
        }

        let registry = self.adapted.scales.registry();
        let is_published = self.published_registry.as_ref().is_some_and(|published| Arc::ptr_eq(published, registry));
        if !is_published {
            self.published_registry = Some(registry.clone());
            info!("the mix has the adapters {:?}", mix.adapters.keys());
            shared.publish(Event::Adapters(AdapterView::all(&self.adapted)));
            shared.publish(Event::Reports(self.adapted.reports.clone()));
        }
        if !is_published || changes_which_apply {
            turn_off_repeated_adapters(mix, shared, &reporter);
        }
        Ok(())
    }

    /// The last mix that has worked. If there is none, it is the wanted mix without the adapter at fault, or without
    /// any adapter if the error blames none.
    fn mix_after_failure(&self, wanted: &Mix, error: &Error) -> Mix {
        let has_working_mix = self.adapted.has_its_adapters() && !self.adapted.mix.adapters.is_empty();
        if has_working_mix {
            return self.adapted.mix.clone();
        }

        let mut mix = wanted.clone();
        let blamed_name = error.key().and_then(|key| key.strip_prefix("adapters."));
        let removed = blamed_name.and_then(|name| mix.adapters.shift_remove(name));
        if removed.is_none() {
            mix.adapters.clear();
        }
        mix
    }

    /// Takes on the prompt format of the applied adapters, if those have changed.
    pub fn adopt_prompts(&mut self, sets: &mut SetLoader, shared: &Arc<SharedState>) {
        let paths = adapters_that_decide(&self.adapted.mix);
        if self.prompts.decided_by.as_ref() == Some(&paths) {
            return;
        }

        // A slider that passes 0 can change the format too, and must not bring up the same warnings each time.
        let applied: Vec<_> = self.adapted.mix.applied().map(|(_, entry)| entry.path.clone()).collect();
        let to_viewers = shared.reporter(Event::Loading);
        // While a slider from words trains, the config is that slider's, and is not meant to fit the other adapters.
        let is_slider_training = self.adapted.is_in_training() && self.accepted.setup.experiment.train.slider.is_some();
        let is_silent = is_slider_training || self.prompts.reported_for == applied;
        let reporter: &dyn Reporter = if is_silent { &Silent } else { &to_viewers };

        self.prompts = without_panic(|| self.prompts_of_mix(sets, reporter)).unwrap_or_else(|error| {
            shared.alert(error.within("the adapter's prompt format cannot be used"));
            Prompts::of_config(&self.accepted)
        });
        self.prompts.decided_by = Some(paths);
        self.prompts.reported_for = applied;
        shared.publish(Event::ChatFormat(ChatFormat::of(&self.prompts.encoder).into()));
    }

    /// What the server offers. [`Self::prepare_base`] must have been called.
    pub fn catalog(&mut self, shared: &Arc<SharedState>) -> Catalog {
        let known_mixes = self.served_mixes.take();
        let served_mixes = ServedMixes::current(known_mixes, &self.adapted, &self.accepted.setup.experiment, shared);
        let named = self.served_mixes.insert(served_mixes).loaded.clone();

        let base = self.base().model.clone();
        let Self { accepted, adapted, prompts, .. } = self;
        let has_every_adapter =
            |known: &PartEncoders| adapted.mix.adapters.values().all(|entry| known.by_path.contains_key(&entry.path));
        // The encoders are made again if the mix has gained an adapter.
        prompts.of_parts.take_if(|known| !has_every_adapter(known));

        let make = || encoders_of_parts(&adapted.mix, &accepted.setup.experiment, &adapted.model.tokenizer).into();
        Catalog::new(adapted, base, prompts.encoder.clone(), prompts.of_parts.get_or_insert_with(make).clone())
            .with_named_mixes(named)
    }

    /// The format in which the mix's adapters were trained, with example prompts in it. This also frees the rows in
    /// `sets` that the mix no longer uses.
    fn prompts_of_mix(&self, sets: &mut SetLoader, reporter: &dyn Reporter) -> Result<Prompts> {
        let setup = &self.accepted.setup;
        let tokenizer = &setup.model.tokenizer;
        let prompted = Prompted::new(&self.adapted.mix, &setup.experiment, tokenizer, reporter)?;
        if let Err(error) = prompted.ensure_rows_fit() {
            reporter.warn(&error.headline());
        }
        let encoder = Arc::new(prompted.encoder(tokenizer)?);
        let experiment = prompted.experiment;
        let mut list = SetList::new(&experiment, tokenizer, &self.adapted.mix);
        sets.keep_only(&list);

        // `is_for_runs` means that the model is the one that the mix's runs were trained on, and not the config's.
        // There is then no plan to take rows from, so they are loaded below.
        let has_format_of_config = experiment.train == setup.experiment.train;
        if has_format_of_config && !self.accepted.is_for_runs {
            if let Some(plan) = &setup.plan {
                sets.take_from(&plan.corpus, &list);
            }
            // The rows are as the config has them, but the user's own probes are messages.
            let mut prompts = Prompts { encoder, ..Prompts::of_config(&self.accepted) };
            let given = probes_of(&experiment, &prompts.encoder, None)?;
            if !given.is_empty() || setup.plan.is_none() {
                prompts.probes = Some(or_general(given, &prompts.encoder));
            }
            return Ok(prompts);
        }

        let mut rows = None;
        if setup.plan.is_some() || self.accepted.is_for_runs {
            sets.remove_absent(&mut list, reporter);
            if let Some(first_set) = list.sets.first() {
                rows = Some(sets.load(first_set, &list, reporter)?.rows.data);
            }
        }
        let probes = or_general(probes_of(&experiment, &encoder, rows.as_deref())?, &encoder);
        Ok(Prompts { experiment, encoder, probes: Some(probes), ..Prompts::of_config(&self.accepted) })
    }

    /// The example prompts for the Mixer's previews.
    pub fn probes(&self) -> &[Probe] {
        self.prompts.probes.as_ref().unwrap_or(&self.accepted.probes)
    }

    /// The probe that the Mixer previews: a prompt that the user has typed, a row that they have chosen, or an example.
    pub fn chosen_probe(
        &mut self,
        state: &MixerState,
        sets: &mut SetLoader,
        reporter: &dyn Reporter,
    ) -> Result<Option<Probe>> {
        if let Some(text) = &state.typed {
            return Probe::given(&config::Probe::Prompt(text.clone()), &self.prompts.encoder).map(Some);
        }
        if let Some(row) = &state.row {
            return self.probe_of_row(row, sets, reporter).map(Some);
        }

        let probes = self.probes();
        if probes.is_empty() {
            return Ok(None);
        }
        Ok(Some(probes[state.probe % probes.len()].clone()))
    }

    /// The probe for a row of the Results view. Its set is read only if the row or the prompt format has changed.
    fn probe_of_row(&mut self, row: &RowProbe, sets: &mut SetLoader, reporter: &dyn Reporter) -> Result<Probe> {
        if let Some(chosen) = &self.row_probe
            && chosen.row == *row
            && chosen.format_of == self.prompts.decided_by
        {
            return Ok(chosen.probe.clone());
        }

        let list = SetList::new(&self.prompts.experiment, &self.adapted.model.tokenizer, &self.adapted.mix);
        let data = sets.load(chosen_set(&list, Some(&row.set))?, &list, reporter)?.rows.data;
        if row.sequence >= data.len() {
            bail!("that row is no longer in {}: choose another in the Results view", row.set);
        }

        let sequence = data.sequence(row.sequence).without_last_replies(row.later_replies);
        let probe = Probe::from_sequence(&row.input, sequence);
        let format_of = self.prompts.decided_by.clone();
        self.row_probe = Some(ChosenRow { row: row.clone(), format_of, probe: probe.clone() });
        Ok(probe)
    }
}

/// The names of the adapters that are neither muted nor left out by another's solo.
fn applied_names(mix: &Mix) -> Vec<&String> {
    mix.applied().map(|(name, _)| name).collect()
}

/// Moves to 0 the slider of each adapter that another includes, and warns of any that still counts more than once.
fn turn_off_repeated_adapters(mix: &Mix, shared: &SharedState, reporter: &dyn Reporter) {
    let mut adjusted = mix.clone();
    turn_off_included_adapters(&mut adjusted, reporter);
    warn_of_repeated_adapters(&adjusted, reporter);

    if adjusted != *mix {
        shared.edit_mixer_state(|state| {
            // A viewer may have sent a newer mix meanwhile.
            if state.mix == *mix {
                state.mix = adjusted;
            }
        });
    }
}
