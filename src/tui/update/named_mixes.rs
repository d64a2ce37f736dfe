//! Handles saving the mix under a name, and bringing such a mix back.

use std::path::PathBuf;

use super::context::Update;
use crate::{
    config::{Mix, MixName},
    error::Result,
    text::display_path,
    tui::message::Effect,
};

impl Update<'_> {
    pub(super) fn save_mix_as(&mut self, text: &str) -> Result<()> {
        let name = MixName::parse(text)?;
        name.ensure_free_in(&self.state.mixer_state.mix)?;

        self.effects.push(Effect::SaveNamedMix(name, Box::new(self.mix_with_losses())));
        Ok(())
    }

    /// `backup` is where the mix that had this name is kept, if there was one.
    pub(super) fn named_mix_saved(&mut self, name: &MixName, backup: Option<PathBuf>) {
        self.state.history.named = Some(self.state.mixer_state.mix.clone());
        match backup {
            Some(backup) => self.state.show_toast(format!("saved as {name}; the old one is {}", display_path(&backup))),
            None => self.state.show_toast(format!("saved as {name}; press b to bring it back")),
        }
    }

    /// Puts a named mix in the Mixer, as a step that can be undone.
    pub(super) fn named_mix_loaded(&mut self, loaded: Mix) {
        // The mix keeps naming the model that is loaded, whichever one the file names.
        self.change_mix(|mix| *mix = Mix { model: mix.model.take(), ..loaded });
        self.state.history.named = Some(self.state.mixer_state.mix.clone());
        self.state.show_toast("the mix is loaded; press u to undo");
    }
}
