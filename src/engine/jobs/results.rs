//! The Results view's losses and replies, for two models on one set.
//!
//! Both go through the rows together and in order, so the figures are always of the same rows. Adapters are read from
//! their files, so that a run in training is judged by one checkpoint. Earlier outcomes are kept, and going back to a set
//! or a model computes nothing twice.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use super::{Jobs, Slot, Workspace};
use crate::{
    adapter::file::WEIGHTS,
    cache::Cache,
    config::Mix,
    data::{self, LoadedSet},
    engine::{
        accepted::Accepted,
        loaded_model::LoadedModel,
        protocol::{Comparison, ResultsPage, Scored, hash_of_mix},
        scheduler::{Job, JobStatus, Priority},
        shared::SharedState,
    },
    error::{Error, Result, input_error, without_panic},
    eval::{
        CheckedSet, Compared, Criterion, Evaluation, Examples, NamedSet, Outcome, Scope, SetList, SetObjective, Side,
        Table,
    },
    graph::Pause,
    infer::AdaptedModel,
    random::Key,
    report::{Recorder, Reporter, Silent},
    runs::adapter_path,
    session::{Prompted, is_model_chosen, other_model_of_runs},
    text::{display_path, quote},
};

const PUBLISH_INTERVAL: Duration = Duration::from_millis(250);

/// What the Results view has computed.
#[derive(Default)]
pub struct Memory {
    /// The outcomes of tables that are no longer shown, by the versions of the model and the set.
    outcomes: Cache<Vec<Outcome>, 16>,
    /// By the version of the set, and the adapters whose labels they may have.
    examples: Cache<Arc<Examples>, 1>,
    /// The keys of the outcomes in the table that is shown.
    shown_keys: Option<Compared<Key>>,
    /// A hash of that table's set and mixes, without the times of the adapters' files.
    shown_choice: Key,
}

struct ResultsJob {
    evaluations: Compared<Evaluation>,
    criterion: Criterion,
    published_at: Instant,
}

/// Starts a new table if the comparison that is asked for has changed, or the rows or the adapters in it have.
pub fn follow(jobs: &mut Jobs, workspace: &mut Workspace, loaded: &LoadedModel) {
    let shared = workspace.shared.clone();
    let reporter = shared.reporter_for_sets();
    let comparison = shared.results().request.comparison.clone();
    let mixes = mixes_of(&comparison, &loaded.adapted.mix);

    // The Mixer's mix decides which sets there are. They are checked against the judged model's adapters, or against
    // the baseline's if it has none.
    let mut list = SetList::new(&loaded.prompts.experiment, &loaded.adapted.model.tokenizer, &loaded.adapted.mix);
    list.mix = if mixes.judged.adapters.is_empty() { mixes.baseline.clone() } else { mixes.judged.clone() };
    workspace.sets.keep_only(&list);
    workspace.sets.remove_absent(&mut list, &reporter);

    let set = chosen_set(&list, comparison.set.as_deref());
    let name = set.as_ref().map_or(comparison.set.clone().unwrap_or_default(), |set| set.name.clone());
    let inputs = TableInputs { loaded, list: &list, mixes: &mixes, reporter: &reporter };
    if let Err(error) = without_panic(|| inputs.show(set?, jobs, workspace)) {
        jobs.cancel(Slot::Results);
        put_table_aside(workspace);
        shared.results().heading = ResultsPage { failure: Some(error.to_string()), ..ResultsPage::default() };
    }

    let mut results = shared.results();
    results.comparison = Some(comparison);
    results.heading.set = name;
    results.heading.sets = list.sets.iter().map(|set| set.name.clone()).collect();
    drop(results);
    shared.publish_results();
}

fn mixes_of(comparison: &Comparison, mixer_mix: &Mix) -> Compared<Mix> {
    comparison.models.map(|model| match model {
        Scored::Base => Mix::default(),
        Scored::Mix => mixer_mix.clone(),
        Scored::Other(_, mix) => Mix::clone(mix),
    })
}

/// The set of this name, or with `None` the first.
pub fn chosen_set<'a>(list: &'a SetList, name: Option<&str>) -> Result<&'a NamedSet> {
    match name {
        Some(name) => list.named(name).ok_or_else(|| input_error!("there is no set {} any more", quote(name))),
        None => list.sets.first().ok_or_else(|| {
            input_error!("there are no rows to score: open the workbench on a config, or add a set in the Mixer")
        }),
    }
}

/// A hash of a mix's scales, of when its adapters' files were written, and of the base model's weights.
fn version_on_disk(mix: &Mix, adapted: &AdaptedModel) -> Key {
    let times: Vec<_> = mix.applied().map(|(_, entry)| written_at(&entry.path)).collect();
    hash_of_mix(mix).named(&format!("{times:?}")).with(adapted.base_version().0)
}

fn written_at(adapter: &str) -> Option<SystemTime> {
    let weights = Path::new(&adapter_path(adapter).ok()?).join(WEIGHTS);
    weights.metadata().ok()?.modified().ok()
}

/// Takes the table away from the viewers, and keeps its outcomes in case they are asked for again.
fn put_table_aside(workspace: &mut Workspace) {
    let mut results = workspace.shared.results();
    results.comparison = None;

    let memory = &mut workspace.results;
    if let Some(table) = results.table.take()
        && let Some(keys) = memory.shown_keys.take()
    {
        let Compared { judged, baseline } = table.into_outcomes();
        memory.outcomes.insert(keys.judged, judged);
        memory.outcomes.insert(keys.baseline, baseline);
    }
}

/// What a table is made from, besides its set.
struct TableInputs<'a> {
    loaded: &'a LoadedModel,
    list: &'a SetList,
    mixes: &'a Compared<Mix>,
    reporter: &'a dyn Reporter,
}

impl TableInputs<'_> {
    /// Makes the table the one that is shown, and starts to compute what it lacks. If it is that already, nothing changes.
    fn show(&self, set: &NamedSet, jobs: &mut Jobs, workspace: &mut Workspace) -> Result<()> {
        let checked = workspace.sets.load(set, self.list, self.reporter)?;
        let caveats = Recorder::new(self.reporter);
        let SetObjective { criterion, version } = self.list.objective_of(set, &checked.rows.data, &caveats);
        let set_version = checked.version.with(version.0);

        let outcome_keys = self.mixes.map(|mix| version_on_disk(mix, &self.loaded.adapted).with(set_version.0));
        let job_key = outcome_keys.judged.with(outcome_keys.baseline.0);
        // Unlike those keys, this stays the same when an adapter's files are written again.
        let choice = set_version.with(hash_of_mix(&self.mixes.judged).0).with(hash_of_mix(&self.mixes.baseline).0);

        // Starting again at each checkpoint of a run in training would never finish a large set.
        let is_under_way = jobs.is_running(Slot::Results) && workspace.results.shown_choice == choice;
        if is_under_way || jobs.has(Slot::Results, job_key) {
            return Ok(());
        }

        jobs.cancel(Slot::Results);
        put_table_aside(workspace);
        let examples = self.examples(&checked, workspace)?;
        let mut evaluation_of = |side: Side| -> Result<Evaluation> {
            let rows = self.rows_for(&self.mixes[side], set, &checked.rows, &caveats)?;
            // A preference criterion keeps the reference model's scores, which hold only for the tokens that they were
            // computed on. So a side with other tokens gets a criterion of its own, whereas rewards serve both sides.
            let can_share = criterion.has_rewards() || Arc::ptr_eq(&rows.data, &checked.rows.data);
            let of_side =
                if can_share { criterion.clone() } else { self.list.objective_of(set, &rows.data, &Silent).criterion };

            let known = workspace.results.outcomes.take(outcome_keys[side]).unwrap_or_default();
            Ok(self.evaluation(&self.mixes[side], &rows)?.judged_by(&of_side).resuming(known))
        };
        let evaluations = Compared { judged: evaluation_of(Side::Judged)?, baseline: evaluation_of(Side::Baseline)? };

        let mut table = Table::new(examples, evaluations.map(|evaluation| evaluation.outcomes().to_vec()));
        checked.report_caveats(&self.mixes.judged, &caveats);

        let mut results = workspace.shared.results();
        let total = checked.rows.data.len();
        results.heading =
            ResultsPage { total, summary: table.summary(), warnings: caveats.texts(), ..ResultsPage::default() };
        results.table = Some(table);
        workspace.results.shown_keys = Some(outcome_keys);
        workspace.results.shown_choice = choice;
        jobs.start_keyed(Slot::Results, job_key, ResultsJob { evaluations, criterion, published_at: Instant::now() });
        Ok(())
    }

    fn examples(&self, checked: &CheckedSet, workspace: &mut Workspace) -> Result<Arc<Examples>> {
        let key = self.list.key_with_adapters(checked.version);
        if let Some(examples) = workspace.results.examples.get(key) {
            return Ok(examples.clone());
        }

        let judge = workspace.sets.judge(&checked.rows, self.list, self.reporter);
        let examples = Arc::new(Examples::read(&checked.rows, judge)?);
        workspace.results.examples.insert(key, examples.clone());
        Ok(examples)
    }

    /// The set's rows in the prompt format of one side's mix. `shown` has them in that of the Mixer's, in which the base
    /// model is prompted too.
    fn rows_for(&self, mix: &Mix, set: &NamedSet, shown: &LoadedSet, caveats: &dyn Reporter) -> Result<LoadedSet> {
        if mix.adapters.is_empty() {
            return Ok(shown.clone());
        }

        let tokenizer = &self.loaded.adapted.model.tokenizer;
        let prompted = Prompted::new(mix, &self.loaded.accepted.setup.experiment, tokenizer, &Silent)?;
        if let Err(error) = prompted.ensure_rows_fit() {
            caveats.warn(&error.headline());
        }
        let list = SetList::new(&prompted.experiment, tokenizer, &self.loaded.adapted.mix);
        let source = chosen_set(&list, Some(&set.name))?.source.clone()?;
        if source.version() == set.source.clone()?.version() {
            return Ok(shown.clone());
        }

        let rows = source.load(tokenizer, data::now(), self.reporter)?;
        let lines = |set: &LoadedSet| (0..set.data.len()).map(|index| set.data.line_of(index)).collect::<Vec<_>>();
        if lines(&rows) != lines(shown) {
            caveats
                .warn("in the other model's own prompt format the set has other rows, so it is prompted as the mix is");
            return Ok(shown.clone());
        }
        Ok(rows)
    }

    /// Refuses runs that were trained on another model than the Mixer's, unless the user has chosen that one.
    fn ensure_is_for_loaded_model(&self, mix: &Mix) -> Result<()> {
        let Accepted { setup, is_for_runs, .. } = &self.loaded.accepted;
        // With `is_for_runs`, the loaded model came from the mix's runs, and so is not the user's choice.
        if !is_for_runs && is_model_chosen(&setup.experiment) {
            return Ok(());
        }
        let Some(model) = other_model_of_runs(&setup.experiment, mix) else { return Ok(()) };

        let error = input_error!("one side was trained on {}, which is not loaded", display_path(model.as_ref()));
        Err(error.note("`loradeck eval --adapter RUN` scores each run on its own model."))
    }

    fn evaluation(&self, mix: &Mix, rows: &LoadedSet) -> Result<Evaluation> {
        let experiment = &self.loaded.prompts.experiment;
        let runner = if mix.adapters.is_empty() {
            self.loaded.base().base_runner()
        } else {
            self.ensure_is_for_loaded_model(mix)?;
            self.loaded.adapted.runner_from_files(mix, self.reporter)?
        };
        Ok(Evaluation::new(runner, rows, Scope::Everything, experiment.train.eval_batch_size.get()))
    }
}

impl ResultsJob {
    /// The model that is behind the other, unless both are finished.
    fn side_behind(&self) -> Option<Side> {
        let unfinished = Side::BOTH.into_iter().filter(|&side| !self.evaluations[side].is_finished());
        unfinished.min_by_key(|&side| self.evaluations[side].begun())
    }

    fn publish(&mut self, shared: &SharedState) {
        self.published_at = Instant::now();
        shared.results().update_summary();
        shared.publish_results();
    }
}

impl Job<Workspace> for ResultsJob {
    fn priority(&self) -> Priority {
        Priority::Shared
    }

    fn step(&mut self, workspace: &mut Workspace, pause: Pause) -> Result<JobStatus> {
        let Some(behind) = self.side_behind() else {
            self.publish(&workspace.shared);
            // This ends any reward programs, and fails if their answers turn out not to be trusted.
            self.criterion.finish(pause)?;
            return Ok(JobStatus::Finished);
        };
        self.evaluations[behind].step(&mut workspace.decoder, pause)?;

        for side in Side::BOTH {
            let evaluation = &mut self.evaluations[side];
            let changed = evaluation.take_changes()?;
            if let Some(table) = &mut workspace.shared.results().table {
                for sequence in changed {
                    table.set_outcome(side, sequence, evaluation.outcomes()[sequence].clone());
                }
            }
        }

        if self.published_at.elapsed() >= PUBLISH_INTERVAL {
            self.publish(&workspace.shared);
        }
        Ok(JobStatus::Unfinished)
    }

    fn fail(&mut self, workspace: &mut Workspace, error: Error) {
        // A reward program may have failed in a way that puts its earlier answers in doubt, so those are not kept.
        if self.criterion.has_rewards() {
            workspace.results.shown_keys = None;
        }
        workspace.shared.results().heading.failure = Some(error.to_string());
        self.publish(&workspace.shared);
    }
}
