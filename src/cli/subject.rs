//! The flags that commands share, and how they pick an experiment and a mix.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use super::Output;
use crate::{
    adapter::file::{Files, in_run},
    config::{Channel, DeviceChoice, Experiment, Mix, Selector, Setting, Source, find_here, flatten},
    data::{self, Dataset, Encoder, Reader, Split, Splits},
    error::{FileResult, Result, bail, input_error},
    files::{Repo, absolute, file_name},
    infer::Deck,
    model::{Model, device::Placement},
    text::{display_path, list, quote, shell_word},
    train::folder,
};

#[derive(clap::Args, Default)]
pub struct Settings {
    /// Change a config key, such as lora.r=8
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// The base model: a hub id or a folder
    #[arg(long, value_name = "ID_OR_DIR")]
    pub model: Option<String>,
    /// auto, cpu, cuda or cuda:N
    #[arg(long)]
    pub device: Option<DeviceChoice>,
}

impl Settings {
    pub fn all(&self) -> Result<Vec<Setting>> {
        let named = [
            self.model.as_deref().map(|model| Setting::new("base_model", model)),
            self.device.map(|device| Setting::new("device", device.to_string())),
        ];
        self.set
            .iter()
            .map(|set| set.parse().map_err(|error: crate::Error| error.within("--set")))
            .chain(named.into_iter().flatten().map(Ok))
            .collect()
    }
}

#[derive(clap::Args)]
pub struct Config {
    /// A train file, or the folder of a train.yaml [default: train.yaml or configs/train.yaml here]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub settings: Settings,
}

impl Config {
    /// CONFIG, or the current folder.
    fn place(&self) -> Result<&Path> {
        let place = self.config.as_deref().unwrap_or(".".as_ref());
        // JSON is YAML too.
        if Reader::ending(place).is_some_and(|ending| ending != "json") && !place.is_dir() {
            bail!(
                "{} holds rows, and is no config; `loradeck init --data {}` writes one",
                display_path(place),
                shell_word(&display_path(place))
            );
        }
        Ok(place)
    }

    /// An experiment that has a train file.
    pub fn experiment(&self) -> Result<Experiment> {
        Experiment::open(self.place()?, self.settings.all()?)
    }
}

#[derive(clap::Args)]
pub struct Mixed {
    #[command(flatten)]
    pub config: Config,
    /// Load an adapter: a folder, file, run or hub id [default: mix.yaml, else the newest run]
    #[arg(long, value_name = "[NAME=]PATH")]
    pub adapter: Vec<String>,
    /// Set an adapter's slider, or a factor for its targets that match GLOB
    #[arg(long, value_name = "NAME[:GLOB]=VALUE")]
    pub scale: Vec<String>,
}

/// A model with its mix, without weights yet.
pub struct Subject {
    pub experiment: Experiment,
    pub model: Arc<Model>,
    mix: Mix,
    remark: Option<String>,
    output: Output,
}

impl Mixed {
    /// The experiment and the mix that the flags name. `None` if they name nothing, and nothing is here.
    /// The remark says where the mix came from, if not from the flags.
    pub fn find(&self) -> Result<Option<(Experiment, Mix, Option<String>)>> {
        let Config { config, settings } = &self.config;
        let mut mix = Mix::default();
        for given in &self.adapter {
            let named = given.split_once('=').filter(|(name, _)| !name.contains('/') && !Path::new(given).exists());
            let path = Repo::resolve(".".as_ref(), named.map_or(given, |(_, path)| path));
            let name = named.map_or_else(|| mix.name_for(&path), |(name, _)| name.into());
            Mix::check_name(&name)?;
            if mix.adapters.insert(name.clone(), Channel::new(path)).is_some() {
                bail!("two adapters are named {}", quote(&name));
            }
        }
        let place = absolute(self.config.place()?);
        let mut overrides = settings.all()?;
        let is_modelled = config.is_none() && overrides.iter().any(|setting| setting.key == "base_model");
        let lone_mix = Some(if place.is_dir() { place.join("mix.yaml") } else { place.clone() })
            .filter(|file| file.ends_with("mix.yaml") && file.exists());
        let experiment = match (find_here(&place), lone_mix) {
            _ if is_modelled => Experiment::bare(&place, overrides)?,
            (None, Some(file)) if !file.with_file_name("train.yaml").exists() => {
                let root = file.with_file_name("");
                let model = Mix::parse(&Source::read(&file)?, &root)?.model.ok_or_else(|| {
                    input_error!("{} names no `model`, and has no train.yaml beside it", display_path(&file))
                })?;
                overrides.insert(0, Setting::new("base_model", model));
                Experiment::bare(&root, overrides)?
            }
            (None, Some(file)) => Experiment::open(&file.with_file_name("train.yaml"), overrides)?,
            (None, None) if config.is_none() => {
                let Some(first) = mix.adapters.values().next() else { return Ok(None) };
                let model = Files::find(&in_run(&first.path)?, &mut |_| Ok(()))?.base_model();
                overrides.push(Setting::new(
                    "base_model",
                    model.ok_or_else(|| input_error!("the adapter does not name its model: give `--model`"))?,
                ));
                Experiment::bare(&place, overrides)?
            }
            _ => Experiment::open(&place, overrides)?,
        };
        let mut remark = None;
        if mix.adapters.is_empty() && !is_modelled {
            (mix, remark) = default_mix(&experiment)?;
        }
        mix.model = experiment.train.base_model.clone().filter(|_| experiment.file().is_none());
        for scale in &self.scale {
            Selector::parse_setting(scale)
                .and_then(|(slider, value)| mix.set(&slider, value))
                .map_err(|error| error.within("--scale"))?;
        }
        Ok(Some((experiment, mix, remark)))
    }

    /// Runs a command on the subject, and shows its errors at their lines.
    pub fn with<T>(&self, output: &Output, command: impl FnOnce(&Subject) -> Result<T>) -> Result<T> {
        self.quietly(output, |subject| {
            if let Some(remark) = &subject.remark {
                output.note(remark);
            }
            command(subject)
        })
    }

    /// The same for a command that does not use the mix.
    pub fn quietly<T>(&self, output: &Output, command: impl FnOnce(&Subject) -> Result<T>) -> Result<T> {
        let found =
            self.find()?.ok_or_else(|| input_error!("there is no train.yaml here: give a CONFIG, or `--model`"));
        let (experiment, mix, remark) = found?;
        let model = Model::plan(&experiment, &mut output.progress()).map_err(|error| experiment.locate(error))?;
        let subject = Subject { experiment, model: model.into(), mix, remark, output: output.clone() };
        command(&subject).map_err(|error| subject.experiment.locate(error))
    }
}

/// The keys that shape a prompt. An adapter does well only on prompts like those that it was trained on.
const PROMPT_KEYS: [&str; 3] = ["system_prompt", "chat_template", "template_args"];

/// An experiment's mix.yaml, or else its newest run that has an adapter.
pub fn default_mix(experiment: &Experiment) -> Result<(Mix, Option<String>)> {
    let mut runs =
        folder::runs_of(experiment).into_iter().map(|(run, record)| (run.to_string_lossy().into_owned(), record));
    let newest = runs.find(|(run, _)| in_run(run).is_ok());
    if let Some(saved) = experiment.saved_mix()? {
        let file = experiment.mix_file();
        let written = file.metadata().and_then(|about| about.modified()).reading(&file)?;
        let mut remark = format!("using the mix in {}", display_path(&file));
        if let Some((run, _)) = newest
            .filter(|(_, record)| jiff::Timestamp::try_from(written).is_ok_and(|written| written < record.started))
        {
            remark +=
                &format!("\nwarning: {} is newer than that file; `--adapter` takes it", display_path(run.as_ref()));
        }
        return Ok((saved, Some(remark)));
    }
    let Some((newest, record)) = newest else { return Ok(Default::default()) };
    let name = Some(experiment.name()).filter(|name| Mix::check_name(name).is_ok()).unwrap_or("run".into());
    let mut remark =
        format!("using the adapter of the newest run, {}, as {}", display_path(newest.as_ref()), quote(&name));
    let settings = flatten(experiment);
    let differing: Vec<_> = PROMPT_KEYS.into_iter().filter(|key| record.setting(key) != settings[*key]).collect();
    if !differing.is_empty() {
        remark += &format!("\nwarning: it was trained with another {}", list(differing));
    }
    Ok((Mix { model: None, adapters: [(name, Channel::new(newest))].into() }, Some(remark)))
}

impl Subject {
    /// The adapters, for which the model needs no weights.
    pub fn deck(&self) -> Result<Deck> {
        let mut deck = Deck::new(self.model.clone());
        for warning in deck.apply(&self.mix, &mut self.output.progress())? {
            self.output.note(format_args!("warning: {warning}"));
        }
        Ok(deck)
    }

    /// The weights on their device, and then the adapters.
    pub fn loaded(&self) -> Result<Deck> {
        let (placement, notices) = Placement::choose(&self.experiment.train)?;
        for notice in notices {
            self.output.note(notice);
        }
        self.model.bind_for(&self.experiment.train, &placement, &mut self.output.progress())?;
        self.output.warn_of_kernels(self.model.compute()?);
        self.deck()
    }

    pub fn encoder(&self) -> Result<Encoder> {
        Encoder::new(&self.model.tokenizer, &self.experiment.train, data::now())
    }

    /// The rows of `file`, or else of the first of these splits that there is.
    pub fn rows(&self, file: Option<&Path>, splits: &[Split], encoder: &Encoder) -> Result<Option<Dataset>> {
        let progress = &mut self.output.progress();
        let found = match (file, &self.experiment.train.data_dir) {
            (Some(file), _) => Some(Dataset::of_file(&absolute(file), &self.experiment, encoder, progress)?),
            (None, Some(_)) => {
                let files = Splits::find(&self.experiment, progress)?;
                for notice in &files.notices {
                    self.output.note(notice);
                }
                splits.iter().find_map(|&split| files.load(split, encoder, progress).transpose()).transpose()?
            }
            (None, None) => None,
        };
        for warning in found.iter().flat_map(|data| data.stats.warnings(&file_name(&data.path))) {
            self.output.note(format_args!("warning: {warning}"));
        }
        Ok(found)
    }
}
