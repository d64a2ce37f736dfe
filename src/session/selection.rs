//! Decides which experiment and which mix the user means.
//!
//! Flags come first. What they leave open is taken from the folder: the experiment from its train file, and the mix
//! from mix.yaml or else from the newest run or sweep. No weights are read here.

use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::{
    commits::{hold_model_to_newest, hold_to_adapters, update_adapters},
    run_model::on_model_of_runs,
};
use crate::{
    adapter::file::AdapterFiles,
    config::{Experiment, Mix, MixEntry, MixName, NamedMixes, ScaleSetting, Selector, Setting, Source, find_here},
    error::{FileResult, Result, bail, input_error},
    files::{Repo, absolute},
    model::{Model, may_bring_vocabulary},
    report::{Reporter, Silent},
    runs::{self, DefaultRun, ListedRun, Merit, Status, adapter_path, run_of},
    text::{display_path, quote, shell_word},
};

/// What the user has said about the experiment and the mix.
#[derive(Default)]
pub struct Choice {
    /// An experiment's folder or train file, or a mix.yaml.
    pub config: Option<PathBuf>,
    pub overrides: Vec<Setting>,
    /// A mix's file, or the name under which one is saved.
    pub mix_file: Option<PathBuf>,
    pub adapters: Vec<NamedPath>,
    /// Each is as `--scale` takes it.
    pub scales: Vec<String>,
}

/// A path, to which the user may have given a name.
pub struct NamedPath {
    pub name: Option<String>,
    pub path: String,
}

impl NamedPath {
    /// Reads `[NAME=]PATH`. A path may contain `=` too, as the runs of a sweep do.
    pub fn parse(text: &str) -> Self {
        if let Some((name, path)) = text.split_once('=')
            && !name.contains('/')
            && !Path::new(text).exists()
        {
            return Self { name: Some(name.into()), path: path.into() };
        }
        Self { name: None, path: text.into() }
    }
}

/// The experiment and the mix that are meant.
pub struct Selection {
    pub experiment: Experiment,
    pub mix: Mix,
    origin: MixOrigin,
}

/// Where a mix is from.
enum MixOrigin {
    Flags,
    /// The experiment's mix.yaml. `newer_run` has been trained since that was saved, and is not in it.
    Saved {
        newer_run: Option<PathBuf>,
    },
    /// The experiment's default run, for this reason. The mix is empty if there is none, or if a sweep has no winner.
    DefaultRun(Result<Option<Merit>>),
}

impl Choice {
    /// A model with no CONFIG means just that model with the defaults, whatever the current folder holds.
    pub fn is_model_only(&self) -> bool {
        let names_model = self.overrides.iter().any(|setting| setting.key == "base_model");
        names_model && self.config.is_none()
    }
}

impl Selection {
    /// Returns `None` if the choice names no config, model or adapter, and the current folder has no train file or
    /// mix.yaml.
    pub fn resolve(choice: &Choice, reporter: &dyn Reporter) -> Result<Option<Self>> {
        let mut mix = match &choice.mix_file {
            Some(given) => runs::with_winners(read_mix(given, choice, reporter)?)?,
            None => Mix::default(),
        };
        for adapter in &choice.adapters {
            add_adapter(&mut mix, adapter, reporter)?;
        }

        let is_model_only = choice.is_model_only();
        let experiment = if is_model_only {
            Experiment::bare(&absolute("."), choice.overrides.clone())?
        } else if let Some(found) = find_experiment(choice, &mix, reporter)? {
            found
        } else {
            return Ok(None);
        };

        // A model that is named alone takes no mix from the folder either.
        let is_mix_from_flags = is_model_only || choice.mix_file.is_some() || !mix.adapters.is_empty();
        let mut selection = if is_mix_from_flags {
            Self { experiment, mix, origin: MixOrigin::Flags }
        } else {
            Self::of_experiment(experiment)?
        };

        let has_train_file = selection.experiment.train_file().is_some();
        // A mix names its model only where no train file does.
        selection.mix.model = if has_train_file { None } else { selection.experiment.train.base_model.clone() };
        update_adapters(&selection.mix, reporter)?;
        hold_to_adapters(&mut selection.experiment, &selection.mix, reporter);

        for scale in &choice.scales {
            set_scale(&mut selection.mix, scale).map_err(|error| error.within("--scale"))?;
        }
        Ok(Some(selection))
    }

    /// An experiment with its mix.yaml, or else with the adapter of its default run, or else with none. The default run
    /// is the newest, or the best of the newest sweep.
    pub fn of_experiment(experiment: Experiment) -> Result<Self> {
        let default = runs::default_run(&runs::runs_of(&experiment));

        if let Some(mix) = runs::saved_mix(&experiment)? {
            let mut newer_run = None;
            if let Ok(Some(default)) = default
                && is_newer_and_missing_from(&mix, &experiment.mix_file(), &default)?
            {
                newer_run = Some(default.run.folder);
            }
            return Ok(Self { experiment, mix, origin: MixOrigin::Saved { newer_run } });
        }

        let mut mix = Mix::default();
        if let Ok(Some(default)) = &default {
            let name = if Mix::check_name(&experiment.name()).is_ok() { experiment.name() } else { "run".into() };
            mix.adapters.insert(name, MixEntry::new(default.run.folder.to_string_lossy()));
        }
        let merit = default.map(|default| default.map(|default| default.merit));
        Ok(Self { experiment, mix, origin: MixOrigin::DefaultRun(merit) })
    }

    /// A run with its adapter, if it has saved one. Its experiment is the one that it was made from, or if those files are
    /// gone or broken, its own copy.
    pub fn of_run(run: &Path) -> Result<Self> {
        let mut experiment = match runs::Record::read(run)?.experiment.map(Experiment::load) {
            Some(Ok(original)) => original,
            _ => runs::portable_experiment(run)?,
        };
        experiment.commits = runs::commits(run).unwrap_or_default();

        let mut mix = Mix::default();
        let path = run.to_string_lossy();
        if adapter_path(&path).is_ok() {
            mix.adapters.insert(mix.name_for(&path), MixEntry::new(path));
        }
        Ok(Self { experiment, mix, origin: MixOrigin::Flags })
    }

    /// Tells the user where the mix is from, if they have not said. Fails if they may well mean another.
    pub fn explain_mix(&self, reporter: &dyn Reporter) -> Result<()> {
        let mix_file = display_path(&self.experiment.mix_file());
        match &self.origin {
            MixOrigin::Flags => {}
            MixOrigin::Saved { newer_run: None } => reporter.note(&format!("using the mix in {mix_file}")),
            MixOrigin::Saved { newer_run: Some(run) } => {
                let run = display_path(run);
                let error = input_error!("{run} is newer than {mix_file} and is not in it, so either could be meant");
                return Err(error.note(format_args!(
                    "Say which, with `--adapter {}` or `--mix {}`. Saving the mix again, or removing it, settles this.",
                    shell_word(&run),
                    shell_word(&mix_file)
                )));
            }
            MixOrigin::DefaultRun(merit) => self.explain_default_run(merit.clone()?, reporter)?,
        }
        Ok(())
    }

    fn explain_default_run(&self, merit: Option<Merit>, reporter: &dyn Reporter) -> Result<()> {
        let has_train_file = self.experiment.train_file().is_some();
        if has_train_file {
            runs::ensure_newest_is_readable(&self.experiment)?;
        }

        if let Some(merit) = merit
            && let Some((name, entry)) = self.mix.adapters.first()
        {
            let which = match merit {
                Merit::Newest => "the newest run",
                Merit::Winner => "the newest sweep's winner",
                Merit::Leader => "the best run so far of an unfinished sweep",
            };
            let run = display_path(entry.path.as_ref());
            reporter.note(&format!("using the adapter of {which}, {run}, as {}", quote(name)));
        } else if has_train_file {
            reporter.note("this experiment has no run with an adapter yet, so this is the base model alone");
        }
        Ok(())
    }

    /// Takes the model that the mix's runs were trained on, if the train file names another and the user has not. It is
    /// at the commit that the adapters record, or else at the newest.
    ///
    /// A workbench with a train file does not call this, since that file's model is the one to train next. Its worker
    /// follows the mix instead.
    pub fn settle_model(&mut self, reporter: &dyn Reporter) -> Result<()> {
        if let Some(adjusted) = on_model_of_runs(&self.experiment, &self.mix, reporter)? {
            let model = adjusted.train.base_model.as_deref().unwrap_or_default();
            reporter.note(&format!("using {}, which the adapter was trained on", display_path(model.as_ref())));
            self.experiment = adjusted;
        }
        hold_model_to_newest(&mut self.experiment, reporter).map_err(|error| self.experiment.locate(error))
    }

    /// For the workbench, which opens its model in another process: gives the experiment the vocabulary of the mix's
    /// adapters. With a train file, the vocabulary is also the one to train with, so that file alone decides it.
    pub fn adopt_vocabulary(&mut self) -> Result<()> {
        let may_differ = self.mix.adapters.values().any(|entry| may_bring_vocabulary(&entry.path));
        if self.experiment.train_file().is_some() || !may_differ {
            return Ok(());
        }

        // A model that cannot be read is left for the workbench to report.
        let Ok(model) = Model::plan(&self.experiment, &Silent) else {
            return Ok(());
        };
        if let Some(with_their_vocabulary) = model.experiment_for(&self.experiment, &self.mix, &Silent)? {
            self.experiment = with_their_vocabulary;
        }
        Ok(())
    }
}

/// The mix in the file `given`. If there is no such file, it is the experiment's mix of that name.
fn read_mix(given: &Path, choice: &Choice, reporter: &dyn Reporter) -> Result<Mix> {
    let file = absolute(given);
    let is_file = file.exists() && !file.is_dir();
    let name = match MixName::parse(&given.to_string_lossy()) {
        Ok(name) if !is_file => name,
        _ => return Mix::load(&file),
    };

    let mixes = match find_experiment(choice, &Mix::default(), reporter)? {
        Some(experiment) => experiment.named_mixes(),
        None => NamedMixes::beside(absolute("mix.yaml")),
    };
    mixes.read(&name)
}

/// Whether a run was started after the mix was saved in `file`, is no longer training, and is not in the mix.
fn is_newer_and_missing_from(mix: &Mix, file: &Path, default: &DefaultRun) -> Result<bool> {
    let ListedRun { folder, record } = &default.run;
    let saved_at = file.metadata().and_then(|metadata| metadata.modified()).reading(file)?;
    let is_newer = Timestamp::try_from(saved_at).is_ok_and(|saved_at| saved_at < record.started);

    let is_in_mix = mix.adapters.values().any(|entry| run_of(entry.path.as_ref()).as_ref() == Some(folder));
    Ok(is_newer && record.status != Status::Running && !is_in_mix)
}

fn set_scale(mix: &mut Mix, setting: &str) -> Result<()> {
    let ScaleSetting { slider, value } = Selector::parse_setting(setting)?;
    mix.set(&slider, value)
}

/// Adds an adapter that the user has named. An experiment's folder stands for its default run, and a sweep's for its
/// winner.
pub fn add_adapter(mix: &mut Mix, adapter: &NamedPath, reporter: &dyn Reporter) -> Result<()> {
    let mut path = Repo::resolve(".".as_ref(), &adapter.path);
    let name = adapter.name.clone().unwrap_or_else(|| mix.name_for(&path));
    Mix::check_name(&name)?;

    runs::replace_by_run(&mut path, reporter)?;

    if mix.adapters.contains_key(&name) {
        bail!("two adapters are named {}", quote(&name));
    }
    mix.adapters.insert(name, MixEntry::new(path));
    Ok(())
}

/// The experiment at the chosen path, or else here, or else beside the chosen mix. If there is none, it is made from the
/// defaults, for the model that a mix or its first adapter names.
fn find_experiment(choice: &Choice, mix: &Mix, reporter: &dyn Reporter) -> Result<Option<Experiment>> {
    let overrides = choice.overrides.clone();
    if let Some(config) = &choice.config {
        return open_path(&absolute(config), overrides).map(Some);
    }

    let here = absolute(".");
    let beside_mix = choice.mix_file.as_ref().and_then(|file| find_here(absolute(file).parent()?));
    if let Some(train_file) = find_here(&here).or(beside_mix) {
        return Experiment::open(&train_file, overrides).map(Some);
    }

    if let Some(model) = &mix.model {
        return for_model(&here, model, overrides).map(Some);
    }
    if here.join("mix.yaml").exists() {
        return open_path(&here, overrides).map(Some);
    }
    match mix.adapters.values().next() {
        Some(first) => for_model(&here, &model_of_adapter(&first.path, reporter)?, overrides).map(Some),
        None => Ok(None),
    }
}

/// The experiment of a train file or a folder. A mix.yaml with no train file beside it gives one for its `model`.
fn open_path(path: &Path, overrides: Vec<Setting>) -> Result<Experiment> {
    let mix_file = if path.is_dir() { path.join("mix.yaml") } else { path.to_owned() };
    let is_mix = mix_file.ends_with("mix.yaml") && mix_file.exists();
    if !is_mix || find_here(path).is_some() {
        return Experiment::open(path, overrides);
    }

    let train_file = mix_file.with_file_name("train.yaml");
    if train_file.exists() {
        return Experiment::open(&train_file, overrides);
    }

    let root = mix_file.with_file_name("");
    let Some(model) = Mix::parse(&Source::read(&mix_file)?, &root)?.model else {
        bail!("{} names no `model`, and has no train.yaml beside it", display_path(&mix_file));
    };
    for_model(&root, &model, overrides)
}

/// The default experiment for a model, unless the overrides name another.
fn for_model(root: &Path, model: &str, mut overrides: Vec<Setting>) -> Result<Experiment> {
    overrides.insert(0, Setting::new("base_model", model));
    Experiment::bare(root, overrides)
}

/// The model that an adapter names, at its revision if it names that too.
fn model_of_adapter(path: &str, reporter: &dyn Reporter) -> Result<String> {
    let files = AdapterFiles::find(&adapter_path(path)?, reporter)?;
    let model =
        files.base_model().ok_or_else(|| input_error!("the adapter does not name its model: give `--model`"))?;

    let is_hub_id = !Path::new(&Repo::resolve(".".as_ref(), &model)).is_absolute();
    match files.base_revision() {
        Some(revision) if is_hub_id && !model.contains('@') => Ok(format!("{model}@{revision}")),
        _ => Ok(model),
    }
}
