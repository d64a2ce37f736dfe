//! Handles the paths that are typed and chosen in a picker.

use std::path::Path;

use super::context::Update;
use crate::{
    config::{Mix, MixEntry},
    engine::protocol::{Command, Launch, Scored},
    runs::{checkpoint_step, run_by_name},
    text::clip,
    tui::{
        action::View,
        dialog::{Dialog, PathUse},
        rows,
        state::MAX_MODEL_NAME_CHARS,
    },
};

impl Update<'_> {
    pub(super) fn show_completions(&mut self, paths: Vec<String>) {
        if let Some(Dialog::Picker(picker)) = self.state.dialogs.front_mut() {
            picker.completions = paths;
        }
    }

    /// Takes an absolute path or a hub id that the user has chosen.
    pub(super) fn use_path(&mut self, path_use: PathUse, path: String) {
        match path_use {
            PathUse::Adapter => self.add_adapter(path),
            PathUse::NewRun => {
                let launch = Launch::New { from: Some(path.into()), ignore_memory: false };
                self.send(Command::Launch(launch));
            }
            PathUse::Set => self.add_set(path.into()),
            PathUse::Results(side) => self.score(side, adapter_alone(path)),
        }
    }

    /// Puts an adapter in the mix, and selects it in the Mixer view. It takes the place and the sliders of another
    /// checkpoint of the same run, since the two would add up.
    fn add_adapter(&mut self, path: String) {
        self.state.view = View::Mixer;

        let mix = &self.state.mixer_state.mix;
        if let Some((name, _)) = mix.adapters.iter().find(|(_, entry)| entry.path == path) {
            self.state.show_toast(format!("that is in the mix already, as {name}"));
            return;
        }

        let run = run_by_name(Path::new(&path));
        let of_same_run = mix.adapters.iter().find(|(_, other)| run_by_name(Path::new(&other.path)) == run);
        let name;
        let entry;
        if let Some((old_name, old_entry)) = of_same_run {
            name = old_name.clone();
            entry = MixEntry { path, muted: false, ..old_entry.clone() };
            self.state.show_toast(format!("replaced the checkpoint of {name}; press u to undo"));
        } else {
            name = mix.name_for(&path);
            entry = MixEntry::new(path);
        }
        self.change_mix(|mix| {
            mix.adapters.insert(name.clone(), entry);
        });

        let first_row = rows::tree_rows(self.state).iter().position(|row| row.adapter.as_ref() == Some(&name));
        self.state.list_mut().cursor = first_row.unwrap_or(0);
    }
}

/// A model for the Results view that has only the adapter at `path`.
fn adapter_alone(path: String) -> Scored {
    let mut mix = Mix::default();
    let name = mix.name_for(&path);
    let label = match checkpoint_step(Path::new(&path)) {
        Some(step) => format!("step {step}"),
        None => clip(&name, MAX_MODEL_NAME_CHARS).into_owned(),
    };

    mix.adapters.insert(name, MixEntry::new(path));
    Scored::Other(label, mix.into())
}
