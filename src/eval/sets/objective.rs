//! Chooses the objective by which a set is judged, so that an adapter gets the figures that its run has logged.
//!
//! The settings are those of the run that has trained an adapter of the mix, since a sweep, a `--set` or an edit may have
//! made them other than the config's. Without such a run they are those of the set's experiment.
//!
//! A run's folder may come from anybody, so a program that only its record names is never started.

use std::{path::Path, rc::Rc};

use super::{NamedSet, SetList, list::is_run_of};
use crate::{
    config::{Experiment, ObjectiveName, Reward, Setting, TrainConfig, flatten},
    data::Dataset,
    error::{Error, Result, input_error},
    eval::{
        Criterion,
        preference::Preference,
        rewards::{SetRewards, programs_version},
        teaching::TeacherJudge,
    },
    random::Key,
    report::Reporter,
    runs::{self, Record, run_of},
    text::{display_path, quote},
};

/// The keys on which an objective's figures depend. A `--set` of one comes before the run's value.
const OBJECTIVE_KEYS: [&str; 9] = [
    "objective",
    "beta",
    "loss_type",
    "simpo_gamma",
    "reference_model",
    "init_adapter",
    "rewards",
    "reward_weights",
    "max_completion_length",
];

/// A set's criterion, with a hash that changes whenever its figures may.
#[derive(Default)]
pub struct SetObjective {
    pub criterion: Criterion,
    pub version: Key,
}

/// A run that has trained one of the mix's applied adapters by an objective that suits the set.
struct TrainingRun {
    experiment: Experiment,
    /// Whether it was trained for the set's experiment.
    is_of_set: bool,
}

impl SetList {
    /// The objective for a set, whose rows are `data`. If it has one that cannot be computed, the user is told why.
    pub fn objective_of(&self, set: &NamedSet, data: &Dataset, reporter: &dyn Reporter) -> SetObjective {
        let Ok(source) = &set.source else {
            return SetObjective::default();
        };

        let has_pairs = data.rejected(0).is_some();
        let found = if has_pairs {
            self.preference_for(source.experiment())
        } else if data.side_count() > 0 {
            self.teacher_for(source.experiment())
        } else {
            self.rewards_for(source.experiment(), data)
        };
        match found {
            Ok(objective) => objective.unwrap_or_default(),
            Err(error) => {
                reporter.warn(&format!("{} is judged without its objective: {}", set.name, error.headline()));
                SetObjective::default()
            }
        }
    }

    fn preference_for(&self, of_set: &Experiment) -> Result<Option<SetObjective>> {
        let runs = self.training_runs(of_set, ObjectiveName::takes_pairs)?;
        // A preference objective can judge any pairs, so a run on other data serves if none is of this set.
        let run = runs.iter().find(|run| run.is_of_set).or(runs.first());
        let config = &run.map_or(of_set, |run| &run.experiment).train_at_commits();

        let Some(preference) = Preference::of(config) else {
            return Ok(None);
        };
        Ok(Some(SetObjective { criterion: Criterion::Preference(Rc::new(preference)), version: version_of(config)? }))
    }

    /// The rows have been read with the prompts of their experiment's teachers, so those judge them, whichever run the
    /// adapter is from. Only the settings of the divergence are the run's.
    fn teacher_for(&self, of_set: &Experiment) -> Result<Option<SetObjective>> {
        let mut config = of_set.train_at_commits();
        if let Some(run) = self.training_runs(of_set, ObjectiveName::has_teacher)?.iter().find(|run| run.is_of_set) {
            config.beta = run.experiment.train.beta;
            config.max_completion_length = run.experiment.train.max_completion_length;
        }

        let version = version_of(&config)?.named(&format!("{:?}", config.teachers_of_sources()));
        Ok(Some(SetObjective { criterion: Criterion::Teacher(Rc::new(TeacherJudge::new(&config))), version }))
    }

    fn rewards_for(&self, of_set: &Experiment, data: &Dataset) -> Result<Option<SetObjective>> {
        // Rewards are made for one task. A set of other data, such as one of `eval_sets`, has only a loss, as in a run.
        let is_other_data = of_set.train_file() == self.experiment.train_file()
            && of_set.train.data_dir != self.experiment.train.data_dir;
        if is_other_data {
            return Ok(None);
        }

        let runs = self.training_runs(of_set, |objective| objective == ObjectiveName::Grpo)?;
        let run = runs.iter().find(|run| run.is_of_set);
        let mut config = run.map_or(of_set, |run| &run.experiment).train.clone();
        if config.objective != ObjectiveName::Grpo {
            return Ok(None);
        }

        for reward in &mut config.rewards {
            ensure_has_references(reward, data)?;
            if let Some(command) = &reward.0.command {
                *reward = self.own_program(command)?;
            }
        }
        let version = version_of(&config)?.with(programs_version(&config).0);
        Ok(Some(SetObjective { criterion: Criterion::Rewards(Rc::new(SetRewards::new(config)?)), version }))
    }

    /// The reward of the user's own experiment that has this command.
    fn own_program(&self, command: &str) -> Result<Reward> {
        if !is_stored_in_a_run(&self.experiment) {
            for reward in self.experiment.train.rewards.iter() {
                if reward.0.command.as_deref() == Some(command) {
                    return Ok(reward.clone());
                }
            }
        }
        Err(input_error!(
            "the program {} is not among this experiment's `rewards`, so it is not started",
            quote(command)
        ))
    }

    /// The runs of the applied adapters whose objective `suits`, in the order of the mix.
    fn training_runs(&self, of_set: &Experiment, suits: fn(ObjectiveName) -> bool) -> Result<Vec<TrainingRun>> {
        let flags = self.objective_flags(of_set);
        let chosen_by_flag = flags.iter().find(|flag| flag.key == "objective");

        let mut found = Vec::new();
        for (_, entry) in self.mix.applied() {
            let Some(run) = run_of(entry.path.as_ref()) else { continue };
            let Ok(record) = Record::stored(&run) else { continue };
            let objective = record.setting("objective");
            let is_overruled = chosen_by_flag.is_some_and(|flag| flag.value != objective);
            if is_overruled || !serde_json::from_value(objective).is_ok_and(suits) {
                continue;
            }

            // The weights may have been edited while it trained.
            let latest_weights = Setting::new("reward_weights", record.setting("reward_weights"));
            let settings = std::iter::once(latest_weights).chain(flags.iter().cloned());
            let experiment = runs::portable_experiment(&run)?.overridden(settings)?;
            let is_of_set = is_run_of(of_set, &run, &record) || experiment.train.data_dir == of_set.train.data_dir;
            found.push(TrainingRun { experiment, is_of_set });
        }
        Ok(found)
    }

    /// What the user's flags say about the objective, if the set is of the experiment that they were given for.
    fn objective_flags(&self, of_set: &Experiment) -> Vec<Setting> {
        if of_set.train_file() != self.experiment.train_file() || is_stored_in_a_run(&self.experiment) {
            return Vec::new();
        }

        let is_set = |key: &str| self.experiment.overrides().iter().any(|flag| flag.covers(key));
        let mut flags = Vec::new();
        for (key, value) in flatten(&self.experiment) {
            // Other rewards bring their own weights.
            let goes_with_rewards = key == "reward_weights" && is_set("rewards");
            if OBJECTIVE_KEYS.contains(&key.as_str()) && (is_set(&key) || goes_with_rewards) {
                flags.push(Setting::new(&key, value));
            }
        }
        flags
    }
}

pub(super) fn is_stored_in_a_run(experiment: &Experiment) -> bool {
    let mut folders = experiment.train_file().into_iter().flat_map(Path::ancestors);
    folders.any(|folder| Record::stored(folder).is_ok())
}

fn ensure_has_references(reward: &Reward, data: &Dataset) -> Result<()> {
    match data.line_without_reference(reward) {
        Some(line) => Err(input_error!(
            "line {line} of {} has no reference for the reward {}",
            display_path(&data.path),
            quote(&reward.name())
        )),
        None => Ok(()),
    }
}

fn version_of(config: &TrainConfig) -> Result<Key> {
    let settings = serde_json::to_value(config).map_err(Error::failure)?;
    let values = OBJECTIVE_KEYS.map(|key| &settings[key]);
    Ok(Key::default().named(&format!("{values:?}")))
}
