//! Handles the config, the mix and the theme once the runtime has read or written their files.
//!
//! A file that does not load changes nothing, and its error is shown until it loads again.

use indexmap::IndexMap;

use super::{config::live_settings, context::Update};
use crate::{
    config::{Experiment, Mix, changes},
    error::Result,
    eval::Quantity,
    text::{display_path, list},
    tui::{
        Theme,
        message::{Effect, LiveEdit},
        state::WatchedFile,
    },
};

impl Update<'_> {
    /// Records or clears the file's error, and returns its content if it loaded.
    fn record_load<T>(&mut self, file: WatchedFile, loaded: Result<T>) -> Option<T> {
        match loaded {
            Ok(content) => {
                self.state.file_errors.remove(&file);
                Some(content)
            }
            Err(error) => {
                self.state.file_errors.insert(file, error);
                self.state.toast = None;
                None
            }
        }
    }

    /// Takes a reloaded config, and passes it to the worker with the live edits that this save made.
    pub(super) fn config_loaded(&mut self, loaded: Result<Experiment>) {
        let Some(experiment) = self.record_load(WatchedFile::Config, loaded) else { return };

        // Only what this save changed is applied, so it is compared with the config before it and not with the run's.
        let since_accepted = changes(self.state.config(), &experiment);
        // If the worker has not accepted the last save yet and this one undoes it, only this comparison shows that.
        let since_last_save = changes(&self.state.experiment, &experiment);
        self.state.experiment = experiment;

        if since_accepted.is_empty() {
            self.state.show_toast("files reloaded");
        } else {
            let keys = list(since_accepted.iter().map(|change| &change.key));
            self.state.show_toast(format!("config reloaded: {keys}"));
        }

        // A key that is in both lists is sent once.
        let mut change_of_key = IndexMap::new();
        for change in since_accepted.into_iter().chain(since_last_save) {
            change_of_key.insert(change.key.clone(), change);
        }
        let settings = live_settings(change_of_key.into_values());
        self.effects.push(Effect::ResolveLiveEdit(LiveEdit { settings, is_from_reload: true }));
    }

    /// Takes the adapters of a changed mix.yaml, as a step that can be undone. Our own saves are ignored.
    pub(super) fn mix_loaded(&mut self, loaded: Result<Option<Mix>>) {
        let Some(saved) = self.record_load(WatchedFile::Mix, loaded) else { return };
        if saved == self.state.history.saved {
            return;
        }

        self.state.history.saved = saved.clone();
        if let Some(file_mix) = saved {
            // The mix keeps naming the model that is loaded, whichever one the file names.
            self.change_mix(|mix| *mix = Mix { model: mix.model.take(), ..file_mix });
            self.state.show_toast("mix.yaml reloaded");
        }
    }

    pub(super) fn mix_saved(&mut self, saved: Result<Mix>) {
        let mix = match saved {
            Ok(mix) => mix,
            Err(error) => {
                self.show_error("The mix was not saved", error);
                return;
            }
        };

        let sets = &self.state.worker.sets;
        let lacks_loss =
            sets.iter().any(|set| set.quantities.contains(&Quantity::Loss) && !mix.losses.contains_key(&set.name));
        let remark = if lacks_loss { ", without the losses that are not shown yet" } else { "" };
        let file = display_path(&self.state.experiment.mix_file());

        self.state.history.saved = Some(mix.without_losses());
        self.state.show_toast(format!("saved {file}{remark}"));
    }

    pub(super) fn theme_loaded(&mut self, loaded: Result<Theme>) {
        if let Some(theme) = self.record_load(WatchedFile::Theme, loaded) {
            self.state.theme = theme;
        }
    }
}
