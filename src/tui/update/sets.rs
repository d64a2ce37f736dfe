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
        let (mix, shown) = (&self.state.mixer_state.mix, &self.state.worker.set_losses);
        if let Some((name, _)) =
            self.state.config().train.eval_sets.iter().chain(&mix.sets).find(|(_, set)| set.settings().path == path)
        {
            return self.state.show_toast(format!("that is a set already, named {name}"));
        }
        let name =
            EvalSet::name_for(&path, |name| mix.sets.contains_key(name) || shown.iter().any(|set| set.name == name));
        self.change_mix(|mix| drop(mix.sets.insert(name, EvalSet::Path(path))));
    }

    pub(super) fn remove_set(&mut self, name: &str) {
        self.change_mix(|mix| drop((mix.sets.shift_remove(name), mix.weights.shift_remove(name))));
    }

    /// Offers to change each set's weight, and to remove those that were added to the mix.
    pub(super) fn pick_set(&mut self) {
        let mix = &self.state.mixer_state.mix;
        let weigh = self.state.worker.set_losses.iter().map(|set| PickerItem {
            label: format!("change the weight of {}", set.name),
            detail: format!("now {}", mix.weight(&set.name)),
            action: DialogAction::AskWeight(set.name.clone()),
        });
        let remove = mix.sets.keys().map(|name| PickerItem {
            label: format!("remove {name}"),
            detail: String::new(),
            action: DialogAction::RemoveSet(name.clone()),
        });
        let items: Vec<_> = weigh.chain(remove).collect();
        if items.is_empty() {
            return self.state.show_toast("there is no set yet: press O to add one");
        }
        self.show_dialog(Dialog::picker("Sets", items, None));
    }

    pub(super) fn set_weight(&mut self, set: &str, text: &str) -> Result<()> {
        let mut weighted = self.state.mixer_state.mix.clone();
        weighted.set_weight(set, text)?;
        self.change_mix(|mix| *mix = weighted);
        Ok(())
    }
}
