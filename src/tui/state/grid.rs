//! What the workbench knows of sliders from words: the sentences that are being tried, and those of the mix's adapters.

use super::State;
use crate::{config::SliderSentences, tui::action::View};

/// The sentences that were last typed for a slider, until its run has begun. Each may be empty.
#[derive(Default)]
pub struct SliderDraft {
    pub more: String,
    pub less: String,
}

impl State {
    /// The sentences of a slider that is not trained yet, while the Mixer shows what the base model does with them.
    pub fn tried_sentences(&self) -> Option<&SliderSentences> {
        if self.view != View::Mixer {
            return None;
        }
        self.mixer_state.grid.as_ref()?.sentences.as_ref()
    }

    /// The sentences of the mix's adapter of this name, if it is a slider from words.
    pub fn sentences_of(&self, adapter: &str) -> Option<&SliderSentences> {
        self.worker.adapters.iter().find(|loaded| loaded.name == adapter)?.sentences.as_ref()
    }
}
