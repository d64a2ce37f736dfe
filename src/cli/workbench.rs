//! `loradeck` with no command: opens the terminal UI on the chosen experiment, or on the demo if there is none.

use std::io::IsTerminal;

use super::{
    args::MixArgs,
    demo,
    exit::Exit,
    output::{Output, ResultFormat},
};
use crate::{
    config::{Experiment, Mix},
    error::{Result, input_error},
    session::Selection,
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
            let error = input_error!("the workbench needs a terminal");
            return Err(error.note("`loradeck train CONFIG` trains without one, and `loradeck --help` lists the rest."));
        }
        Ok(theme)
    }
}

pub fn run(args: Args, output: &Output) -> Result<Exit> {
    let mut choice = args.mix_args.choice()?;
    let mut found = Selection::resolve(&choice, output)?;
    // This fails without a terminal, so it comes before the demo is written.
    let theme = args.theme_args.load()?;

    let mut make_offline_demo = None;
    if found.is_none() {
        demo::write_demo(demo::DEMO_FOLDER.as_ref())?;
        choice.config = Some(demo::DEMO_FOLDER.into());
        found = Selection::resolve(&choice, output)?;
        make_offline_demo = Some(offline_demo as fn() -> _);
    }
    let mut selection = found.ok_or_else(|| input_error!("the demo has no train.yaml"))?;
    // Without a train file, the model and its vocabulary are those that the mix's adapters were trained with.
    if selection.experiment.train_file().is_none() {
        selection.settle_model(output)?;
    }
    selection.adopt_vocabulary()?;
    output.clear_bar();

    let Selection { experiment, mix, .. } = selection;
    let overrides_shared_mix = choice.mix_file.is_some() || !choice.adapters.is_empty() || !choice.scales.is_empty();
    open(StartOptions { experiment, mix, overrides_shared_mix, run: None, theme, offline: make_offline_demo })
}

/// Writes and loads the demo that needs no download. The UI offers it when the hub cannot be reached.
fn offline_demo() -> Result<(Experiment, Mix)> {
    let folder = demo::write_offline_demo()?;
    let selection = Selection::of_experiment(Experiment::load(folder)?)?;
    Ok((selection.experiment, selection.mix))
}

/// Runs the terminal UI until it quits, and then prints its exit message.
pub fn open(options: StartOptions) -> Result<Exit> {
    let exit_info = tui::run(options)?;
    if let Some(message) = &exit_info.message {
        Output::new(ResultFormat::Text).note(message);
    }
    Ok(exit_info.signal.map_or(Exit::Success, Exit::Signal))
}
