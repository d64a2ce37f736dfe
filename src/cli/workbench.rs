//! `loradeck` with no command: opens the terminal UI on the chosen experiment, or on the demo if there is none.

use std::io::IsTerminal;

use super::{
    args::MixArgs,
    demo,
    exit::Exit,
    output::Output,
    selection::{Selection, default_mix},
};
use crate::{
    config::{Experiment, Mix},
    error::{Result, input_error},
    report::Silent,
    tui::{self, StartOptions, Theme},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    mix_args: MixArgs,
    #[command(flatten)]
    theme_args: ThemeArgs,
}

/// The flag of the commands that open the terminal UI.
#[derive(clap::Args)]
pub struct ThemeArgs {
    /// The colours: default, dark, light, contrast, mono, or a YAML file
    #[arg(long, value_name = "NAME_OR_FILE", default_value = "default")]
    theme: String,
}

impl ThemeArgs {
    /// Loads the theme. Also fails unless stdin and stdout are a terminal, which the UI needs.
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
    let mut selection = Selection::from_args(&args.mix_args)?;
    let theme = args.theme_args.load()?;
    let is_demo = selection.is_none();
    if is_demo {
        demo::write_demo(demo::DEMO_FOLDER.as_ref())?;
        args.mix_args.experiment_args.config = Some(demo::DEMO_FOLDER.into());
        selection = Selection::from_args(&args.mix_args)?;
    }
    let Selection { mut experiment, mix, .. } = selection.ok_or_else(|| input_error!("the demo has no train.yaml"))?;
    // The same holds for the vocabulary. A model that cannot be read is left for the workbench to report.
    if experiment.file().is_none()
        && mix.adapters.values().any(|entry| crate::model::may_bring_vocabulary(&entry.path))
        && let Ok(model) = crate::Model::plan(&experiment, &Silent)
    {
        experiment = model.experiment_for(&experiment, &mix, &Silent)?.unwrap_or(experiment);
    }
    let is_mix_from_flags =
        args.mix_args.mix.is_some() || !args.mix_args.adapter.is_empty() || !args.mix_args.scale.is_empty();
    open(StartOptions {
        experiment,
        mix,
        overrides_shared_mix: is_mix_from_flags,
        run: None,
        theme,
        offline: is_demo.then_some(offline_demo as fn() -> _),
    })
}

/// Writes and loads the demo that needs no download. The UI offers it when the hub cannot be reached.
fn offline_demo() -> Result<(Experiment, Mix)> {
    let experiment = Experiment::load(demo::write_offline_demo()?)?;
    default_mix(&experiment).map(|(mix, _)| (experiment, mix))
}

/// Runs the terminal UI until it quits, and then prints its exit message.
pub fn open(options: StartOptions) -> Result<Exit> {
    let exit_info = tui::run(options)?;
    if let Some(message) = &exit_info.message {
        Output::new(false).note(message);
    }
    Ok(exit_info.signal.map_or(Exit::Success, Exit::Signal))
}
