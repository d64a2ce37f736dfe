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
    },
};

/// The longest name of a model in the Results view.
const MAX_NAME_CHARS: usize = 11;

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
                self.send(Command::Launch(Launch::New { from: Some(path.into()), ignore_memory: false }))
            }
            PathUse::Set => self.add_set(path.into()),
            PathUse::Results(side) => {
                let name = Mix::default().name_for(&path);
                let label = checkpoint_step(path.as_ref())
                    .map_or(clip(&name, MAX_NAME_CHARS).into(), |step| format!("step {step}"));
                self.score(
                    side,
                    Scored::Other(
                        label,
                        Mix { adapters: [(name, MixEntry::new(path))].into(), ..Mix::default() }.into(),
                    ),
                );
            }
        }
    }

    /// Puts an adapter in the mix, and selects it in the Mixer view. It takes the place and the sliders of another
    /// checkpoint of the same run, since the two would add up.
    fn add_adapter(&mut self, path: String) {
        self.state.view = View::Mixer;
        let adapters = &self.state.mixer_state.mix.adapters;
        if let Some((name, _)) = adapters.iter().find(|(_, entry)| entry.path == path) {
            return self.state.show_toast(format!("that is in the mix already, as {name}"));
        }
        let is_of_same_run = |entry: &MixEntry| run_by_name(Path::new(&entry.path)) == run_by_name(Path::new(&path));
        let replaced = adapters.iter().find(|(_, entry)| is_of_same_run(entry));
        let (name, entry) = match replaced {
            Some((name, old)) => (name.clone(), MixEntry { path, muted: false, ..old.clone() }),
            None => (self.state.mixer_state.mix.name_for(&path), MixEntry::new(path)),
        };
        if replaced.is_some() {
            self.state.show_toast(format!("replaced the checkpoint of {name}; press u to undo"));
        }
        self.change_mix(|mix| drop(mix.adapters.insert(name.clone(), entry)));
        let row = rows::tree_rows(self.state).iter().position(|row| row.adapter.as_ref() == Some(&name));
        self.state.list_mut().cursor = row.unwrap_or(0);
    }
}
