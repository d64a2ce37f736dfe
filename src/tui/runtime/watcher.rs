//! Hot reload: watches the files that the state was read from, and reads them again when they change.

use std::{collections::BTreeSet, path::PathBuf};

use crate::{
    config::{DataDir, Watch},
    data::own_files,
    runs::saved_mix,
    tui::{message::Message, state::State, theme::Theme},
};

/// Watches the config files, the data files, mix.yaml and the theme's files.
#[derive(Default)]
pub struct FileWatcher {
    watch: Option<Watch>,
    /// The watched files other than data files.
    files: Vec<PathBuf>,
    /// The `data_dir` in which `data_files` were found.
    data_dir: Option<DataDir>,
    /// Every data file seen so far. One that was deleted stays here, since it may come back.
    data_files: BTreeSet<PathBuf>,
}

impl FileWatcher {
    /// Starts watching afresh if the state now names other files. `on_change` is given the files that change.
    pub fn sync(&mut self, state: &State, on_change: impl Fn(Vec<PathBuf>) + Send + 'static) {
        let files = settings_files(state);
        let data_dir = &state.experiment.train.data_dir;
        if files != self.files || *data_dir != self.data_dir {
            *self = Self { files, data_dir: data_dir.clone(), ..Self::default() };
            self.add_new_data_files(state, on_change);
        }
    }

    /// Looks for data files that are not watched yet, and restarts the watch if there are any or if it is not running.
    pub fn add_new_data_files(&mut self, state: &State, on_change: impl Fn(Vec<PathBuf>) + Send + 'static) {
        let count_before = self.data_files.len();
        self.data_files.extend(own_files(&state.experiment));
        let has_found_more = self.data_files.len() > count_before;

        if self.watch.is_none() || has_found_more {
            let watched = self.files.iter().chain(&self.data_files).cloned().collect();
            self.watch = Some(Watch::new(watched, on_change));
        }
    }

    /// Reads again whichever of the config, the mix and the theme depends on the `changed` files.
    pub fn reload(&self, state: &State, changed: &[PathBuf]) -> Vec<Message> {
        let State { experiment, theme, .. } = state;
        let any_changed = |files: &[PathBuf]| files.iter().any(|file| changed.contains(file));
        let has_data_changed = changed.iter().any(|file| self.data_files.contains(file));

        let mut messages = Vec::new();
        if any_changed(&experiment.watched()) || has_data_changed {
            messages.push(Message::ConfigLoaded(Box::new(experiment.reload())));
        }
        if changed.contains(&experiment.mix_file()) {
            messages.push(Message::MixLoaded(saved_mix(experiment)));
        }
        if any_changed(&theme.files) {
            messages.push(Message::ThemeLoaded(Theme::load(&theme.name)));
        }
        messages
    }
}

/// The files that the config, the mix and the theme are read from.
pub fn settings_files(state: &State) -> Vec<PathBuf> {
    let mut files = state.experiment.watched();
    files.push(state.experiment.mix_file());
    files.extend_from_slice(&state.theme.files);
    files
}
