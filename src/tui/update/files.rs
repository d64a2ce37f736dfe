//! Handles the config, the mix and the theme once the runtime has read or written their files.
//!
//! A file that does not load changes nothing, and its error is shown until it loads again.

use super::context::Update;
use crate::{
    config::{Experiment, Mix, Timing, changes},
    error::Result,
    text::{display_path, list},
    tui::{
        Theme,
        dialog::Dialog,
        message::{Effect, LiveEdit},
        state::WatchedFile,
    },
};

impl Update<'_> {
    /// Records or clears the file's error, and returns its content if it loaded.
    fn record_load<T>(&mut self, file: WatchedFile, loaded: Result<T>) -> Option<T> {
        self.state.file_errors.remove(&file);
        self.state.toast.take_if(|_| loaded.is_err());
        loaded.map_err(|error| self.state.file_errors.insert(file, error)).ok()
    }

    /// Takes a reloaded config, and passes it to the worker with the live edits that this save made.
    pub(super) fn config_loaded(&mut self, loaded: Result<Experiment>) {
        let Some(experiment) = self.record_load(WatchedFile::Config, loaded) else { return };
        // Only what this save changed is applied. What differed before it stays pending.
        let changed = changes(self.state.config(), &experiment);
        let keys = list(changed.iter().map(|change| &change.key));
        self.state.show_toast(if changed.is_empty() {
            "files reloaded".into()
        } else {
            format!("config reloaded: {keys}")
        });
        // The worker may not have accepted the last save yet, and this one may take it back.
        let since_last = changes(&std::mem::replace(&mut self.state.experiment, experiment), &self.state.experiment);
        let changed: indexmap::IndexMap<_, _> =
            changed.into_iter().chain(since_last).map(|change| (change.key.clone(), change)).collect();
        let live = changed.into_values().filter(|change| change.timing() == Timing::Live);
        let settings = live.map(|change| change.setting()).collect();
        self.effects.push(Effect::ResolveLiveEdit(LiveEdit { settings, is_from_reload: true }));
    }

    /// Takes the adapters of a changed mix.yaml, as a step that can be undone. Our own saves are ignored.
    pub(super) fn mix_loaded(&mut self, loaded: Result<Option<Mix>>) {
        let Some(saved) = self.record_load(WatchedFile::Mix, loaded).filter(|saved| *saved != self.state.history.saved)
        else {
            return;
        };
        self.state.history.saved = saved.clone();
        if let Some(saved) = saved {
            self.change_mix(|mix| *mix = Mix { model: mix.model.take(), ..saved });
            self.state.show_toast("mix.yaml reloaded");
        }
    }

    pub(super) fn mix_saved(&mut self, saved: Result<Mix>) {
        match saved {
            Ok(mix) => {
                let mut sets = self.state.worker.set_losses.iter();
                let lacks_loss = sets.any(|set| set.failure.is_none() && !mix.losses.contains_key(&set.name));
                let lack = if lacks_loss { ", without the losses that are not shown yet" } else { "" };
                self.state.history.saved = Some(mix.without_losses());
                self.state.show_toast(format!("saved {}{lack}", display_path(&self.state.experiment.mix_file())));
            }
            Err(error) => self.show_dialog(Dialog::error("The mix was not saved", error, Vec::new())),
        }
    }

    pub(super) fn theme_loaded(&mut self, loaded: Result<Theme>) {
        if let Some(theme) = self.record_load(WatchedFile::Theme, loaded) {
            self.state.theme = theme;
        }
    }
}
