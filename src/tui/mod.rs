//! The workbench. A message changes the state and asks for effects; then the newest state is drawn.
//!
//! `update` and `view` touch no file, socket or terminal, and nothing here touches a tensor.

mod action;
mod curves;
mod dialog;
mod editor;
mod follow;
mod offers;
mod rows;
mod runtime;
mod state;
mod terminal;
#[cfg(test)]
mod tests;
mod theme;
mod update;
mod view;
mod widget;

use std::path::PathBuf;

pub use runtime::run;
pub use theme::Theme;

use crate::{
    config::{Experiment, Mix},
    error::Result,
};

/// Makes the example that needs no download.
pub type Offline = fn() -> Result<(Experiment, Mix)>;

pub struct StartOptions {
    pub experiment: Experiment,
    pub mix: Mix,
    /// The mix came from flags, so it replaces that of a worker that is there already.
    pub insists: bool,
    /// The run to show, if not the experiment's newest.
    pub run: Option<PathBuf>,
    pub theme: Theme,
    pub offline: Option<Offline>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExitInfo {
    /// To be printed once the terminal is back.
    pub words: Option<String>,
    pub signal: Option<i32>,
}
