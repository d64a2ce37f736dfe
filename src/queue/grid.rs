//! Expands the `--grid` flags into points, and names the folders of the sweep and of each point.
//! A point is one combination of the flags' values, and gets one run.
//!
//! The names are hashes of the settings and the data, which is how a repeated sweep finds its finished points. Changing
//! what is hashed would make users' existing sweeps start again. So the other files that the runs read are not in the
//! hash: where a run has recorded other digests of them, the sweep takes the next folder.

use std::{
    collections::{BTreeSet, HashMap},
    path::{Path, PathBuf},
};

use indexmap::IndexMap;
use jiff::Timestamp;
use serde_json::json;

use super::{
    axes::combinations,
    commits::BegunCommits,
    halving::Halving,
    point::{COMMITS_FLAG, HASH_FLAG, INPUTS_FLAG, Point, hash_of, hash_of_inputs},
    review::{Combination, review},
};
use crate::{
    config::{Experiment, TrainConfig},
    data::fingerprint,
    error::{Result, bail},
    files::{BranchFinder, file_name, write_json},
    random::short_hash,
    report::Reporter,
    runs::{self, HALVING_PREFIX, LATEST_GRID, LatestGrid, Record, SWEEP_PREFIX},
    session::at_newest_commits,
    text::{display_path, quote},
    train::{StopAt, folder::input_digests},
};

/// The most characters of a point's label that go into its folder's name.
const MAX_NAME_CHARS: usize = 100;

/// A sweep's folder, and the points whose runs go in it.
pub struct Grid {
    pub folder: PathBuf,
    pub points: Vec<Point>,
}

/// What a grid's runs are for.
#[derive(Clone, Copy)]
pub enum GridUse<'a> {
    /// The best is to be found. The worse half is dropped at each of `halve_at`.
    Ranked { halve_at: &'a [StopAt] },
    /// Every combination is trained, even if the runs are equal or cannot be compared.
    Unranked,
}

impl<'a> GridUse<'a> {
    /// Where the runs are halved.
    pub fn halve_at(self) -> &'a [StopAt] {
        match self {
            Self::Ranked { halve_at } => halve_at,
            Self::Unranked => &[],
        }
    }
}

impl Grid {
    /// Builds the combinations of `axes`, each of which is `KEY=A,B,…`. Fails if any gives an invalid config.
    pub fn new(experiment: &Experiment, axes: &[String], grid_use: GridUse, reporter: &dyn Reporter) -> Result<Self> {
        let halve_at = grid_use.halve_at();
        if !halve_at.is_sorted_by(is_before) {
            bail!(
                "the values to halve at must rise, and be all steps (100,200) or all fractions of the run (0.25,0.5)"
            );
        }

        // An initial or a teacher's adapter that is named by a sweep or an experiment becomes one run for the whole grid.
        let experiment = &runs::with_runs_named(experiment)?;
        // A combination may name another model or other data, so each is held to its own newest commits on the hub.
        let mut combinations = combinations_over(&experiment.at_no_commits(), axes)?;
        let mut finder = BranchFinder::default();
        for combination in &mut combinations {
            combination.experiment = at_newest_commits(&combination.experiment, &mut finder, reporter)?;
        }
        if let GridUse::Ranked { .. } = grid_use {
            // This refuses runs that cannot be ranked, and drops those that would only repeat another.
            combinations = review(combinations, reporter)?;
        }

        let mut digests = FileDigests::default();
        let data_hash = digests.of_data(experiment);
        let mut planned = plan_runs(combinations, &data_hash, &mut digests);
        let name = format!("{SWEEP_PREFIX}{}-{}", experiment.name(), hash_of(experiment, &data_hash)?);
        let folder = first_fitting_folder(&experiment.train.output_dir, &name, &planned, reporter);
        keep_begun_commits(&folder, &mut planned, reporter);

        let mut points = Vec::new();
        for run in planned {
            points.push(run.into_point(&folder)?);
        }

        if !halve_at.is_empty() {
            let halving = Halving { at: halve_at.into(), file: folder.join(halving_file_name(halve_at, &points)) };
            for point in &mut points {
                point.halving = Some(halving.clone());
            }
        }
        Ok(Self { folder, points })
    }

    /// Makes the sweep's folder, with copies of the experiment's config files, and has every point read those.
    pub fn create_folder(&mut self, experiment: &Experiment) -> Result<()> {
        let copies = experiment.copy_files(&self.folder)?;
        for point in &mut self.points {
            point.use_copies(&copies);
        }

        let runs: Vec<_> = self.points.iter().map(|point| file_name(&point.run)).collect();
        // All the points have the same halving.
        if let Some(first) = self.points.first()
            && let Some(halving) = &first.halving
        {
            halving.begin(runs.clone())?;
        }
        write_json(&self.folder.join(LATEST_GRID), &LatestGrid { asked: Timestamp::now(), runs })
    }
}

/// Whether `first` comes before `second` in any run. A step and a fraction have no such order.
fn is_before(first: &StopAt, second: &StopAt) -> bool {
    match (first, second) {
        (StopAt::Step(first), StopAt::Step(second)) => first < second,
        (StopAt::Share(first), StopAt::Share(second)) => first < second,
        _ => false,
    }
}

/// The name of the file of decisions. Other grids and other stops in the same folder get another.
fn halving_file_name(halve_at: &[StopAt], points: &[Point]) -> String {
    let runs: BTreeSet<_> = points.iter().map(|point| file_name(&point.run)).collect();
    let hash = short_hash(&json!([halve_at, runs]).to_string());
    format!("{HALVING_PREFIX}{hash}.json")
}

/// Each combination of the axes' values, with the experiment that it gives.
fn combinations_over(experiment: &Experiment, axes: &[String]) -> Result<Vec<Combination>> {
    let mut found = Vec::new();
    for mut settings in combinations(axes)? {
        // The label names the run's folder, which must not depend on the order of the flags.
        settings.sort_by(|a, b| a.key.cmp(&b.key));
        let spelled_settings: Vec<_> = settings.iter().map(ToString::to_string).collect();

        let overridden = experiment.overridden(settings.clone()).map_err(|error| error.within("a point of --grid"))?;
        let experiment = runs::with_runs_named(&overridden)?;
        found.push(Combination { label: spelled_settings.join(","), settings, experiment });
    }
    Ok(found)
}

/// The digests of the files that the points read, each computed once.
#[derive(Default)]
struct FileDigests {
    data: HashMap<String, String>,
    inputs: HashMap<String, IndexMap<String, String>>,
}

impl FileDigests {
    /// Unreadable data gets an empty hash, so that only the points that use it fail, when they are trained.
    fn of_data(&mut self, experiment: &Experiment) -> String {
        let cache_key = format!("{:?} {:?}", experiment.train.data_dir, experiment.inputs());
        self.data.entry(cache_key).or_insert_with(|| fingerprint(experiment).unwrap_or_default()).clone()
    }

    /// The digests of the other files that a run reads, by the key that names them.
    fn of_inputs(&mut self, experiment: &Experiment) -> IndexMap<String, String> {
        let TrainConfig { base_model, tokenizer, init_adapter, eval_sets, chat_template, rewards, .. } =
            &experiment.train;
        let cache_key = json!([base_model, tokenizer, init_adapter, eval_sets, chat_template, rewards]).to_string();
        self.inputs.entry(cache_key).or_insert_with(|| input_digests(experiment)).clone()
    }
}

/// A run of the grid, before its sweep has a folder.
struct PlannedRun {
    combination: Combination,
    /// The name of its own folder.
    name: String,
    data_hash: String,
    inputs: IndexMap<String, String>,
}

impl PlannedRun {
    fn into_point(self, sweep: &Path) -> Result<Point> {
        let Combination { label, experiment, .. } = self.combination;
        let mut point = Point::new(label, &experiment, sweep.join(self.name));
        // With these two flags, the run refuses to start if its settings or its files have changed since now.
        point.arguments.push(format!("--{HASH_FLAG}={}", hash_of(&experiment, &self.data_hash)?));
        point.arguments.push(format!("--{INPUTS_FLAG}={}", hash_of_inputs(&self.inputs)));
        if !experiment.commits.is_empty() {
            point.arguments.push(format!("--{COMMITS_FLAG}={}", json!(experiment.commits)));
        }
        Ok(point)
    }

    /// A key whose files the `stored` run of this name has found with other contents.
    fn changed_input(&self, stored: &Record) -> Option<&str> {
        let is_changed = |&(key, digest): &(&String, &String)| stored.inputs.get(key).is_some_and(|old| old != digest);
        self.inputs.iter().find(is_changed).map(|(key, _)| key.as_str())
    }
}

/// Gives each combination its folder's name and its digests. `base_data_hash` is that of the experiment without the
/// grid.
fn plan_runs(combinations: Vec<Combination>, base_data_hash: &str, digests: &mut FileDigests) -> Vec<PlannedRun> {
    let mut planned = Vec::new();
    for combination in combinations {
        let label = &combination.label;
        let data_hash = digests.of_data(&combination.experiment);
        let inputs = digests.of_inputs(&combination.experiment);

        let mut name: String = label.chars().take(MAX_NAME_CHARS).map(safe_in_name).collect();
        // A hash keeps the name unique if the label has been cut or altered, or the point has other data.
        if name != *label || data_hash != base_data_hash {
            name = format!("{name}-{}", short_hash(&format!("{label}{data_hash}")));
        }
        planned.push(PlannedRun { combination, name, data_hash, inputs });
    }
    planned
}

/// The character, or an underscore if it does not belong in a folder's name.
fn safe_in_name(character: char) -> char {
    if character.is_ascii_alphanumeric() || "=,._-".contains(character) { character } else { '_' }
}

/// The first of `name`, `name-2`, … in `output` that has no runs, or only runs that can stand for the planned ones.
fn first_fitting_folder(output: &Path, name: &str, planned: &[PlannedRun], reporter: &dyn Reporter) -> PathBuf {
    let mut folder = output.join(name);
    let mut last_misfit = None;
    let mut number = 1;
    while let Some(cause) = misfit(&folder, planned) {
        last_misfit = Some(format!("the runs in {} are not used, since {cause}", display_path(&folder)));
        number += 1;
        folder = output.join(format!("{name}-{number}"));
    }

    // The user is told only when the sweep first moves to this folder.
    if let Some(note) = last_misfit
        && !folder.exists()
    {
        reporter.note(&note);
    }
    folder
}

/// Gives the planned runs the commits on which those in the sweep's folder have begun.
fn keep_begun_commits(sweep: &Path, planned: &mut [PlannedRun], reporter: &dyn Reporter) {
    let begun = BegunCommits::of(sweep);
    let mut has_moved = false;
    for run in planned {
        if let Some(older) = begun.commits_if_older(&run.combination.experiment, &run.name) {
            run.combination.experiment.commits = older;
            has_moved = true;
        }
    }
    if has_moved {
        reporter.note("this sweep is unfinished, so it keeps the commits on the hub with which it began");
    }
}

/// Why the runs that a sweep's folder has cannot stand for the planned ones, if they cannot.
fn misfit(sweep: &Path, planned: &[PlannedRun]) -> Option<String> {
    let mut with_older_split = 0;
    for run in planned {
        let Ok(stored) = Record::stored(&sweep.join(&run.name)) else { continue };
        if let Some(key) = run.changed_input(&stored) {
            return Some(format!("the files of {} have changed", quote(key)));
        }
        // The folder's name is the same for an unset limit as for one of 1024.
        if runs::has_other_length_than(&stored, &run.combination.experiment) {
            return Some("`max_seq_length` has changed".into());
        }
        with_older_split += usize::from(runs::has_older_split(&stored));
    }

    // A finished sweep is not reused after a new commit. An unfinished one is, and keeps the commits that it began with.
    let begun = BegunCommits::of(sweep);
    let has_moved = planned.iter().any(|run| begun.commits_if_older(&run.combination.experiment, &run.name).is_some());
    let names = planned.iter().map(|run| run.name.clone()).collect();
    if has_moved && !runs::has_runs_to_come(sweep, names) {
        return Some("the model or the data has a new commit on the hub".into());
    }

    // Runs of loradeck's first release have other validation rows, so they are of use only if no run is to join them.
    let would_mix_splits = 0 < with_older_split && with_older_split < planned.len();
    would_mix_splits.then(|| "new runs are validated on other rows".into())
}
