use std::io::IsTerminal;

use super::{Exit, init, subject::Mixed};
use crate::{
    config::{Experiment, Mix},
    error::{Result, input_error},
    tui::{self, StartOptions, Theme},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    mixed: Mixed,
    #[command(flatten)]
    look: Look,
}

#[derive(clap::Args)]
pub struct Look {
    /// default, dark, light, contrast, mono, or a YAML file
    #[arg(long, value_name = "NAME_OR_FILE", default_value = "default")]
    theme: String,
}

impl Look {
    pub fn load(&self) -> Result<Theme> {
        let theme = Theme::load(&self.theme)?;
        if !std::io::stdout().is_terminal() || !std::io::stdin().is_terminal() {
            return Err(input_error!("the workbench needs a terminal")
                .note("`loradeck train CONFIG` trains without one, and `loradeck --help` lists the rest."));
        }
        Ok(theme)
    }
}

pub fn run(mut args: Args) -> Result<Exit> {
    let mut found = args.mixed.find()?;
    let theme = args.look.load()?;
    let is_demo = found.is_none();
    if is_demo {
        init::write_demo(init::DEMO.as_ref())?;
        args.mixed.config.config = Some(init::DEMO.into());
        found = args.mixed.find()?;
    }
    let (experiment, mix, _) = found.ok_or_else(|| input_error!("the demo has no train.yaml"))?;
    let insists = !args.mixed.adapter.is_empty() || !args.mixed.scale.is_empty();
    open(StartOptions { experiment, mix, insists, run: None, theme, offline: is_demo.then_some(offline as fn() -> _) })
}

/// The example that needs no download.
fn offline() -> Result<(Experiment, Mix)> {
    let experiment = Experiment::load(init::write_offline_demo()?)?;
    super::subject::default_mix(&experiment).map(|(mix, _)| (experiment, mix))
}

pub fn open(opening: StartOptions) -> Result<Exit> {
    let parting = tui::run(opening)?;
    if let Some(words) = &parting.words {
        super::Output::new(false).note(words);
    }
    Ok(parting.signal.map_or(Exit::Done, Exit::Signal))
}
