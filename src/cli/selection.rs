//! Decides which experiment and which mix the flags mean.
//!
//! Flags come first. What they leave open is taken from the folder: the experiment from its train file, and the mix
//! from mix.yaml or else from the newest run. No weights are read here.

use std::path::Path;

use super::{
    args::{ExperimentArgs, MixArgs, name_and_path},
    find_run::newest_run_with_adapter,
};
use crate::{
    adapter::file::{self, AdapterFiles},
    config::{Experiment, Mix, MixEntry, Selector, Setting, Source, find_here},
    error::{Error, FileResult, Result, bail, input_error},
    files::{Repo, absolute},
    report::Silent,
    runs::{self, adapter_path},
    text::{display_path, quote},
};

/// The experiment and the mix that a command works on.
pub struct Selection {
    pub experiment: Experiment,
    pub mix: Mix,
    /// Tells the user where the mix came from, if not from the flags.
    pub mix_note: Option<String>,
    /// Why the mix may not be the one that is meant: the newest run cannot be read.
    pub mix_error: Option<Error>,
}

impl Selection {
    /// Resolves the flags. Returns `None` if they name no config, model or adapter, and the current folder has no
    /// train file or mix.yaml.
    pub fn from_args(args: &MixArgs) -> Result<Option<Self>> {
        let mix_file = args.mix.as_ref().map(absolute);
        let saved = mix_file.as_deref().map(Mix::load).transpose()?;
        let mut mix = with_adapter_flags(saved.unwrap_or_default(), &args.adapter)?;
        let ExperimentArgs { config, overrides } = &args.experiment_args;
        let path = absolute(args.experiment_args.path()?);
        let overrides = overrides.settings()?;
        // A model with no CONFIG means just that model, whatever the current folder holds.
        let is_model_only = config.is_none() && overrides.iter().any(|setting| setting.key == "base_model");
        // With no experiment here, a saved mix is for the one beside it.
        let beside_mix = mix_file.as_ref().and_then(|file| find_here(file.parent()?));
        let path = beside_mix.filter(|_| config.is_none() && find_here(&path).is_none()).unwrap_or(path);
        let experiment = match is_model_only {
            true => Some(Experiment::bare(&absolute("."), overrides)?),
            false => find_experiment(&path, config.is_some() || path.is_file(), overrides, &mix)?,
        };
        let Some(experiment) = experiment else { return Ok(None) };
        let (mut mix_note, mut mix_error) = (None, None);
        if mix.adapters.is_empty() && mix_file.is_none() && !is_model_only {
            (mix, mix_note) = default_mix(&experiment)?;
            mix_error = unreadable_newest_run(&experiment);
        }
        mix.model = experiment.train.base_model.clone().filter(|_| experiment.file().is_none());
        for scale in &args.scale {
            Selector::parse_setting(scale)
                .and_then(|(slider, value)| mix.set(&slider, value))
                .map_err(|error| error.within("--scale"))?;
        }
        Ok(Some(Self { experiment, mix, mix_note, mix_error }))
    }
}

/// Adds the values of `--adapter` to a mix. Each is `PATH` or `NAME=PATH`, and an experiment's folder stands for its newest run.
fn with_adapter_flags(mut mix: Mix, flags: &[String]) -> Result<Mix> {
    for flag in flags {
        let (name, path) = name_and_path(flag);
        let mut path = Repo::resolve(".".as_ref(), path);
        let name = name.map_or_else(|| mix.name_for(&path), String::from);
        Mix::check_name(&name)?;
        let folder = Path::new(&path);
        if folder.is_absolute() && find_here(folder).is_some() && !folder.join(file::CONFIG).exists() {
            path = newest_run_with_adapter(folder)?.to_string_lossy().into();
        }
        if mix.adapters.insert(name.clone(), MixEntry::new(path)).is_some() {
            bail!("two adapters are named {}", quote(&name));
        }
    }
    Ok(mix)
}

/// Loads the experiment at `path`. Without a train file, makes one from the defaults for the model that mix.yaml names.
/// Without that either, and unless the user gave the path, it uses the model that the first adapter of `mix` names.
fn find_experiment(
    path: &Path,
    is_path_given: bool,
    mut overrides: Vec<Setting>,
    mix: &Mix,
) -> Result<Option<Experiment>> {
    let mix_file = Some(if path.is_dir() { path.join("mix.yaml") } else { path.to_owned() })
        .filter(|file| file.ends_with("mix.yaml") && file.exists() && (is_path_given || mix.model.is_none()));
    let experiment = match (find_here(path), mix_file) {
        (None, Some(file)) if !file.with_file_name("train.yaml").exists() => {
            let root = file.with_file_name("");
            let model = Mix::parse(&Source::read(&file)?, &root)?.model.ok_or_else(|| {
                input_error!("{} names no `model`, and has no train.yaml beside it", display_path(&file))
            })?;
            overrides.insert(0, Setting::new("base_model", model));
            Experiment::bare(&root, overrides)?
        }
        (None, Some(file)) => Experiment::open(&file.with_file_name("train.yaml"), overrides)?,
        (None, None) if !is_path_given && let Some(model) = &mix.model => {
            overrides.insert(0, Setting::new("base_model", model.clone()));
            Experiment::bare(path, overrides)?
        }
        (None, None) if !is_path_given => {
            let Some(first) = mix.adapters.values().next() else { return Ok(None) };
            let files = AdapterFiles::find(&adapter_path(&first.path)?, &Silent)?;
            let mut model = files
                .base_model()
                .ok_or_else(|| input_error!("the adapter does not name its model: give `--model`"))?;
            let is_hub_id = !Path::new(&Repo::resolve(".".as_ref(), &model)).is_absolute() && !model.contains('@');
            model.extend(files.base_revision().filter(|_| is_hub_id).map(|revision| format!("@{revision}")));
            overrides.push(Setting::new("base_model", model));
            Experiment::bare(path, overrides)?
        }
        _ => Experiment::open(path, overrides)?,
    };
    Ok(Some(experiment))
}

/// The mix to use when no `--adapter` is given, and a note for the user that says where it came from. It is the
/// experiment's mix.yaml, or else the adapter of its newest run that has one, or else empty.
pub fn default_mix(experiment: &Experiment) -> Result<(Mix, Option<String>)> {
    let mut runs =
        runs::runs_of(experiment).into_iter().map(|(run, record)| (run.to_string_lossy().into_owned(), record));
    let newest = runs.find(|(run, _)| adapter_path(run).is_ok());
    if let Some(saved) = experiment.saved_mix()? {
        let file = experiment.mix_file();
        let saved_at = file.metadata().and_then(|metadata| metadata.modified()).reading(&file)?;
        let mut note = format!("using the mix in {}", display_path(&file));
        if let Some((run, _)) = newest
            .filter(|(_, record)| jiff::Timestamp::try_from(saved_at).is_ok_and(|saved_at| saved_at < record.started))
        {
            note += &format!("\nwarning: {} is newer than that file; `--adapter` takes it", display_path(run.as_ref()));
        }
        return Ok((saved, Some(note)));
    }
    let Some((newest, _)) = newest else {
        let note = "this experiment has no run with an adapter yet, so this is the base model alone";
        return Ok((Mix::default(), experiment.file().map(|_| note.into())));
    };
    let name = Some(experiment.name()).filter(|name| Mix::check_name(name).is_ok()).unwrap_or("run".into());
    let note = format!("using the adapter of the newest run, {}, as {}", display_path(newest.as_ref()), quote(&name));
    Ok((Mix { adapters: [(name, MixEntry::new(newest))].into(), ..Mix::default() }, Some(note)))
}

/// If there is no mix.yaml, the error of a run in `output_dir` that cannot be read and may be the experiment's newest.
fn unreadable_newest_run(experiment: &Experiment) -> Option<Error> {
    let output = Some(&experiment.train.output_dir)
        .filter(|_| experiment.file().is_some() && !experiment.mix_file().exists())?;
    let mut all = runs::list(output);
    all.extend(runs::without_record(output).into_iter().map(|run| (run.clone(), runs::Record::stored(&run))));
    let own = all
        .iter()
        .filter_map(|(run, record)| record.as_ref().ok().filter(|record| record.is_of(run, experiment.file())));
    let newest_start = own.map(|record| record.started).max();
    let may_be_newer = |run: &Path| {
        run.join(runs::RECORD)
            .metadata()
            .and_then(|file| file.modified())
            .map_or(true, |time| jiff::Timestamp::try_from(time).ok() >= newest_start)
    };
    let (run, error) =
        all.into_iter().find_map(|(run, record)| Some((run, record.err()?)).filter(|(run, _)| may_be_newer(run)))?;
    Some(error.note(format_args!(
        "{} may be the newest run. Repair or move it, or name an adapter with `--adapter`.",
        display_path(&run)
    )))
}
