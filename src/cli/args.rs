//! The groups of flags that several commands share. Each group contains the one before it.
//!
//! The doc comments on the fields are the `--help` text.

use std::path::{Path, PathBuf};

use super::output::Output;
use crate::{
    config::{DeviceChoice, Experiment, Setting},
    data::data_extension,
    error::{Result, bail, input_error},
    files::absolute,
    session::{Choice, NamedPath, Selection, Session},
    text::{display_path, shell_word},
};

/// The flags that override config keys for one command.
#[derive(clap::Args, Default)]
pub struct OverrideArgs {
    /// Change a config key, such as lora.r=8
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// The base model: a hub id or a folder
    #[arg(long, value_name = "ID_OR_DIR")]
    pub model: Option<String>,
    /// Where to compute: auto, cpu, cuda or cuda:N
    #[arg(long)]
    pub device: Option<DeviceChoice>,
}

impl OverrideArgs {
    /// The overrides as config settings. `--model` and `--device` come last, so they win over `--set`.
    pub fn settings(&self) -> Result<Vec<Setting>> {
        let mut settings = Vec::new();
        for text in &self.set {
            settings.push(text.parse::<Setting>().map_err(|error| error.within("--set"))?);
        }

        if let Some(model) = &self.model {
            settings.push(Setting::new("base_model", model.as_str()));
        }
        if let Some(device) = self.device {
            settings.push(Setting::new("device", device.to_string()));
        }
        Ok(settings)
    }
}

/// The flags that choose an experiment: the path of its config, and overrides.
#[derive(clap::Args)]
pub struct ExperimentArgs {
    /// An experiment: a folder with a train.yaml, or such a file [default: train.yaml or configs/train.yaml here]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub overrides: OverrideArgs,
}

impl ExperimentArgs {
    /// The CONFIG argument, or else the current folder. Fails if CONFIG is a data file.
    pub fn path(&self) -> Result<&Path> {
        let path = self.config.as_deref().unwrap_or(".".as_ref());
        // A .json file may be a config, because JSON is valid YAML.
        if data_extension(path).is_some_and(|extension| extension != "json") && !path.is_dir() {
            let file = display_path(path);
            bail!("{file} is a data file, and not a config; `loradeck init --data {}` writes one", shell_word(&file));
        }
        Ok(path)
    }

    /// Loads the experiment with the overrides applied. Fails if there is no train file.
    pub fn load(&self) -> Result<Experiment> {
        Experiment::open(self.path()?, self.overrides.settings()?)
    }
}

/// The flags that choose an experiment and a mix, which is a set of adapters with their scales.
#[derive(clap::Args)]
pub struct MixArgs {
    #[command(flatten)]
    pub experiment_args: ExperimentArgs,
    /// Take the adapters and their scales from this named mix or file, in place of the experiment's mix.yaml
    #[arg(long, value_name = "NAME_OR_FILE")]
    pub mix: Option<PathBuf>,
    /// Load an adapter: a folder, file, run, sweep, experiment or hub id [default: mix.yaml, else the newest run or sweep's winner]
    #[arg(long, value_name = "[NAME=]PATH")]
    pub adapter: Vec<String>,
    /// Set an adapter's scale, as a=0.5; or a further factor for some of its modules, as 'a:*.mlp.*=0'
    #[arg(long, value_name = "NAME[:PATTERN]=VALUE")]
    pub scale: Vec<String>,
}

impl MixArgs {
    pub fn choice(&self) -> Result<Choice> {
        // This refuses a data file.
        self.experiment_args.path()?;

        Ok(Choice {
            config: self.experiment_args.config.clone(),
            overrides: self.experiment_args.overrides.settings()?,
            mix_file: self.mix.clone(),
            adapters: self.adapter.iter().map(|text| NamedPath::parse(text)).collect(),
            scales: self.scale.clone(),
        })
    }

    /// Whether the flags name only a model and PEFT folders, and no experiment or run. That is how a loss is checked
    /// against PEFT's, which knows of no system prompt.
    pub fn names_what_peft_loads(&self) -> bool {
        let is_peft_folder = |text: &String| absolute(NamedPath::parse(text).path).join("adapter_config.json").exists();
        let is_model_only = self.experiment_args.config.is_none() && self.experiment_args.overrides.model.is_some();
        is_model_only && self.mix.is_none() && !self.adapter.is_empty() && self.adapter.iter().all(is_peft_folder)
    }

    /// The experiment and the mix that the flags mean.
    pub fn selection(&self, output: &Output) -> Result<Selection> {
        let selection = Selection::resolve(&self.choice()?, output)?;
        selection.ok_or_else(|| input_error!("there is no train.yaml here: give a CONFIG, or `--model`"))
    }

    /// Runs a `command` on the model and the mix, after telling the user where the mix is from. An error that blames a
    /// config key gets that key's file and line.
    pub fn in_session<T>(&self, output: &Output, command: impl FnOnce(&Session) -> Result<T>) -> Result<T> {
        let mut selection = self.selection(output)?;
        selection.explain_mix(output)?;
        selection.settle_model(output)?;

        let session = Session::open(&selection, output)?;
        command(&session).map_err(|error| session.experiment.locate(error))
    }
}
