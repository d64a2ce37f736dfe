//! What the command line gives the workbench when it starts, and what it gets back when it exits.

use std::path::PathBuf;

use super::theme::Theme;
use crate::{
    config::{Experiment, Mix},
    error::Result,
};

/// Writes the example that needs no download, and returns its config and its mix.
pub type MakeOfflineExample = fn() -> Result<(Experiment, Mix)>;

/// What the workbench opens with.
pub struct StartOptions {
    pub experiment: Experiment,
    pub mix: Mix,
    /// The mix came from flags, so it replaces the mix of a worker that is already running.
    pub overrides_shared_mix: bool,
    /// The run to show. With `None`, the experiment's running or default run is shown.
    pub run: Option<PathBuf>,
    pub theme: Theme,
    /// If given, this example is offered when the model hub cannot be reached.
    pub offline: Option<MakeOfflineExample>,
}

/// How the workbench ended.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExitInfo {
    /// Text to print once the terminal has been restored, such as the command that attaches to the run again.
    pub message: Option<String>,
    /// The signal that ended it, if one did.
    pub signal: Option<i32>,
}
