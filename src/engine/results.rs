//! Computes the Results view's losses and replies, a little at a time, beside whatever else the device does.
//!
//! Both models go through the rows together and in order, so the figures are always of the same rows. Adapters are read
//! from their files, so that a run in training is judged by one checkpoint. Earlier outcomes are kept, and going back
//! to a set or a model computes nothing twice.

use std::{
    collections::HashMap,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use indexmap::IndexMap;

use super::{
    loaded_model::LoadedModel,
    protocol::{Comparison, Event, ResultsPage, Scored, hash_of_mix},
    sets::{NamedSet, find_set, list_sets},
    shared::SharedState,
};
use crate::{
    adapter::file::WEIGHTS,
    config::Mix,
    data::LoadedSet,
    error::{ErrorKind, Result, without_panic},
    eval::{Examples, Outcome, Table, score_batch, trained_row_warnings},
    infer::{Decoder, RowId, Runner, reply_request},
    model::Model,
    nn::Attached,
    random::Key,
    runs::adapter_path,
};

/// How far the losses go ahead of the replies.
const LOSSES_AHEAD: usize = 32;
/// How many models' outcomes on a set are kept, besides the two that are shown.
const MAX_KEPT: usize = 16;
const PUBLISH_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Results {
    /// Whether a viewer shows them, so that they are to be computed.
    pub is_shown: bool,
    /// For each of the table's two models, a hash of the set and of the model's adapters.
    keys: Option<[Key; 2]>,
    /// The same hashes without the times of the adapters' files.
    choice: Option<[Key; 2]>,
    work: Option<Work>,
    /// Outcomes by such a hash, the oldest first.
    kept: IndexMap<Key, Vec<Outcome>>,
    /// The last set's examples, with its version.
    examples: Option<(Key, Arc<Examples>)>,
}

/// The computation of the table's missing outcomes. Each pair has a value for each model.
struct Work {
    set: LoadedSet,
    attached: [Arc<Attached>; 2],
    batch_size: usize,
    /// How many of the first sequences have their loss.
    scored: [usize; 2],
    /// How many of the first sequences have their reply, or are in the decoder.
    requested: [usize; 2],
    decoder: Decoder,
    /// The model and the sequence of each of the decoder's rows.
    decoding: HashMap<RowId, (usize, usize)>,
    published: Instant,
}

/// A hash of a mix's scales, and of when its adapters' files were written.
fn version_of(mix: &Mix) -> Key {
    let written = |path: &str| {
        let path = adapter_path(path).ok()?;
        Path::new(&path).join(WEIGHTS).metadata().and_then(|file| file.modified()).ok()
    };
    let times: Vec<_> =
        mix.adapters.values().filter(|entry| mix.is_applied(entry)).map(|entry| written(&entry.path)).collect();
    hash_of_mix(mix).named(&format!("{times:?}"))
}

impl Results {
    pub fn has_work(&self) -> bool {
        self.is_shown && self.work.is_some()
    }

    /// Starts a new table if the comparison that is asked for, or the mix in it, has changed.
    pub fn follow(&mut self, loaded: &mut LoadedModel, shared: &SharedState) {
        let comparison = shared.results().request.comparison.clone();
        let sets = list_sets(&loaded.setup, &loaded.adapted.mix);
        loaded.sets.keep_only(&sets);
        let mixes = comparison.models.each_ref().map(|model| match model {
            Scored::Base => Mix::default(),
            Scored::Mix => loaded.adapted.mix.clone(),
            Scored::Other(_, mix) => (**mix).clone(),
        });
        let set = find_set(&sets, comparison.set.as_deref());
        let keys = set.as_ref().ok().map(|set| mixes.each_ref().map(|mix| version_of(mix).with(set.version.0)));
        let choice = set.as_ref().ok().map(|set| mixes.each_ref().map(|mix| hash_of_mix(mix).with(set.version.0)));
        // Starting again at each checkpoint of a run in training would never finish a large set.
        let may_change = std::mem::replace(&mut self.choice, choice) != choice || self.work.is_none();
        // A failure is not kept, since its cause may have gone.
        if keys != self.keys && may_change || keys.is_none() || shared.results().heading.failure.is_some() {
            self.put_table_aside(shared);
            let name = set.as_ref().map_or(comparison.set.clone().unwrap_or_default(), |set| set.name.clone());
            let mut heading = ResultsPage { set: name, ..ResultsPage::default() };
            let table =
                set.and_then(|set| without_panic(|| self.begin(set, &mixes, keys, loaded, shared, &mut heading)));
            heading.failure = table.as_ref().err().map(ToString::to_string);
            shared.publish(Event::Loading(None));
            let mut results = shared.results();
            (results.heading, results.table, self.keys) = (heading, table.ok(), keys);
        }
        Self::announce(comparison, &sets, shared);
    }

    /// Marks the table as the answer to `comparison`, and publishes its page.
    fn announce(comparison: Comparison, sets: &[NamedSet], shared: &SharedState) {
        let mut results = shared.results();
        results.comparison = Some(comparison);
        results.heading.sets = sets.iter().map(|set| set.name.clone()).collect();
        drop(results);
        shared.publish_results();
    }

    /// Stops computing the table, and keeps its outcomes in case they are asked for again.
    fn put_table_aside(&mut self, shared: &SharedState) {
        let table = {
            let mut results = shared.results();
            results.comparison = None;
            results.table.take()
        };
        self.work = None;
        if let Some((keys, table)) = self.keys.take().zip(table) {
            self.kept.extend(keys.into_iter().zip(table.into_outcomes()));
            self.kept.drain(..self.kept.len().saturating_sub(MAX_KEPT));
        }
    }

    /// Reads the set and the adapters, and returns a table with what is known already.
    fn begin(
        &mut self,
        named: &NamedSet,
        mixes: &[Mix; 2],
        keys: Option<[Key; 2]>,
        loaded: &mut LoadedModel,
        shared: &SharedState,
        heading: &mut ResultsPage,
    ) -> Result<Table> {
        let set = loaded.sets.load(named, &loaded.setup, shared)?;
        let examples = match self.examples.take().filter(|(version, _)| *version == named.version) {
            Some((_, examples)) => examples,
            None => {
                let stats = loaded.setup.plan.iter().map(|plan| &plan.corpus.train.stats);
                let stats = stats.filter(|stats| stats.unread_label_column.is_none());
                let labels: Vec<_> = stats.flat_map(|stats| stats.labels.keys()).map(String::as_str).collect();
                Examples::read(&set, &labels)?.into()
            }
        };
        self.examples = Some((named.version, examples.clone()));
        let attached = |mix: &Mix| {
            loaded.adapted.runner_from_files(mix, &shared.reporter(Event::Loading)).map(|runner| runner.attached)
        };
        let attached = [attached(&mixes[0])?, attached(&mixes[1])?];
        let known = keys.unwrap_or_default().map(|key| self.kept.shift_remove(&key).unwrap_or_default());
        let mut table = Table::new(examples, known);
        (heading.total, heading.summary) = (set.data.len(), table.summary());
        heading.warnings = trained_row_warnings(&mixes[0], &set.data);
        if set.data.text_rows == set.data.stats.rows {
            heading.warnings.push("these rows are plain text, so each reference is the second half of its text".into());
        }
        self.work = Some(Work {
            set,
            attached,
            batch_size: loaded.setup.experiment.train.eval_batch_size.get(),
            scored: [0, 1].map(|side| table.outcomes(side).partition_point(|outcome| outcome.loss.is_some())),
            requested: [0; 2],
            decoder: Decoder::default(),
            decoding: HashMap::new(),
            published: Instant::now(),
        });
        Ok(table)
    }

    /// Scores a batch or generates a token for each reply. A failure ends only the results.
    pub fn step(&mut self, model: &Arc<Model>, shared: &SharedState) {
        let Some(work) = &mut self.work else { return };
        let stepped = without_panic(|| work.step(model, shared));
        let is_over = !stepped.as_ref().map_or_else(|error| error.kind() == ErrorKind::Cancelled, |has_more| *has_more);
        if !is_over && work.published.elapsed() < PUBLISH_INTERVAL {
            return;
        }
        work.published = Instant::now();
        {
            let results = &mut *shared.results();
            results.heading.summary = results.table.as_mut().map(Table::summary).unwrap_or_default();
            results.heading.failure = stepped.err().filter(|_| is_over).map(|error| error.to_string());
        }
        self.work.take_if(|_| is_over);
        shared.publish_results();
    }
}

impl Work {
    /// Returns false once there is nothing left to do.
    fn step(&mut self, model: &Arc<Model>, shared: &SharedState) -> Result<bool> {
        self.fill_decoder(model, shared);
        let (data, inbox_version) = (&self.set.data, shared.inbox_version());
        let side = usize::from(self.scored[1] < self.scored[0]);
        let store = |side, sequence, change: &mut dyn FnMut(&mut Outcome)| {
            shared.results().table.iter_mut().for_each(|table| change(table.outcome_mut(side, sequence)))
        };
        if self.scored[side] < data.len().min(self.requested[0].min(self.requested[1]) + LOSSES_AHEAD) {
            let batch: Vec<_> = (self.scored[side]..data.len()).take(self.batch_size).collect();
            let runner = Runner { model: model.clone(), attached: self.attached[side].clone(), compute: None };
            let pause = &mut || shared.ensure_unchanged(inbox_version);
            for (&sequence, scored) in batch.iter().zip(score_batch(&runner, data, &batch, pause)?) {
                store(side, sequence, &mut |outcome| {
                    (outcome.loss, outcome.rejected_loss) = (scored.loss, scored.rejected_loss)
                });
            }
            self.scored[side] += batch.len();
            return Ok(true);
        }
        let has_rows = !self.decoder.is_empty();
        for update in self.decoder.step(model, &mut || Ok(()))? {
            let Some(reply) = update.end else { continue };
            // A reply whose logits are not finite counts as empty.
            let mut text = Some(reply.map(|reply| reply.text).unwrap_or_default());
            if let Some((side, sequence)) = self.decoding.remove(&update.row) {
                store(side, sequence, &mut |outcome| outcome.reply = text.take());
            }
        }
        Ok(has_rows)
    }

    /// Adds the next sequences that have no reply to the decoder, for whichever model is behind.
    fn fill_decoder(&mut self, model: &Arc<Model>, shared: &SharedState) {
        let results = shared.results();
        let Some(table) = &results.table else { return };
        loop {
            let side = usize::from(self.requested[1] < self.requested[0]);
            let sequence = self.requested[side];
            let Some(outcome) = table.outcomes(side).get(sequence) else { return };
            if outcome.reply.is_none() {
                let request =
                    reply_request(&self.set.encoder, self.set.data.sequence(sequence), self.attached[side].clone());
                if !self.decoder.has_room_for(model, &request) {
                    return;
                }
                self.decoding.insert(self.decoder.add(model, request), (side, sequence));
            }
            self.requested[side] += 1;
        }
    }
}
