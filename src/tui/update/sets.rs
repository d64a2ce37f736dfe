//! Handles the Mixer's sets: the rows on which a mix is scored and tuned, and how much each counts.

use std::path::PathBuf;

use super::context::Update;
use crate::{
    config::EvalSet,
    error::Result,
    tui::dialog::{Dialog, DialogAction, PickerItem},
};

impl Update<'_> {
    pub(super) fn add_set(&mut self, path: PathBuf) {
        let mix = &self.state.mixer_state.mix;
        let mut known_sets = self.state.config().train.eval_sets.iter().chain(&mix.sets);
        if let Some((name, _)) = known_sets.find(|(_, set)| set.settings().path == path) {
            self.state.show_toast(format!("that is a set already, named {name}"));
            return;
        }

        let scored_sets = &self.state.worker.sets;
        let is_taken = |name: &str| {
            mix.sets.contains_key(name) || scored_sets.iter().any(|set| set.name == name && !set.is_general)
        };
        let name = EvalSet::name_for(&path, is_taken);
        self.change_mix(|mix| {
            mix.sets.insert(name, EvalSet::Path(path));
        });
    }

    pub(super) fn remove_set(&mut self, name: &str) {
        self.change_mix(|mix| {
            mix.sets.shift_remove(name);
            mix.weights.shift_remove(name);
        });
    }

    /// Offers to change each set's weight, and to remove those that were added to the mix.
    pub(super) fn pick_set(&mut self) {
        let mix = &self.state.mixer_state.mix;
        let mut items = Vec::new();
        for set in self.state.worker.sets.iter().filter(|set| !set.is_general) {
            items.push(PickerItem {
                label: format!("change the weight of {}", set.name),
                detail: format!("now {}", mix.weight(&set.name)),
                action: DialogAction::AskWeight(set.name.clone()),
            });
        }
        for name in mix.sets.keys() {
            items.push(PickerItem::new(format!("remove {name}"), "", DialogAction::RemoveSet(name.clone())));
        }

        if items.is_empty() {
            self.state.show_toast("there is no set yet: press O to add one");
        } else {
            self.show_dialog(Dialog::picker("Sets", items, None));
        }
    }

    pub(super) fn chart_next_quantity(&mut self) {
        let quantities = self.state.measured_quantities();
        let charted = self.state.charted_quantity();
        if let Some(place) = quantities.iter().position(|&quantity| quantity == charted) {
            self.state.mixer_state.charted = quantities[(place + 1) % quantities.len()];
        }
    }

    pub(super) fn toggle_programs(&mut self) {
        if self.state.mixer_state.runs_programs {
            self.state.mixer_state.runs_programs = false;
            self.state.show_toast("reward programs no longer run");
        } else if self.state.worker.sets.iter().any(|set| set.awaits_program) {
            self.state.mixer_state.runs_programs = true;
            self.state.show_toast("reward programs now judge each mix: press P to stop them");
        } else {
            self.state.show_toast("no set has a reward program: name one in eval_rewards");
        }
    }

    pub(super) fn set_weight(&mut self, set: &str, text: &str) -> Result<()> {
        let mut weighted = self.state.mixer_state.mix.clone();
        weighted.set_weight(set, text)?;
        self.change_mix(|mix| *mix = weighted);
        Ok(())
    }
}
