//! Handles the Mixer's grid, and the steps that make a slider from words: asking for its sentences, showing in the grid
//! what they do, and training it.

use super::{context::Update, training::ANOTHER_RUN};
use crate::{
    config::SliderSentences,
    engine::protocol::{Command, GridRequest, Launch},
    error::{Result, bail},
    tui::dialog::{Dialog, InputPurpose},
};

impl Update<'_> {
    pub(super) fn toggle_grid(&mut self) {
        let grid = &mut self.state.mixer_state.grid;
        *grid = if grid.is_some() { None } else { Some(GridRequest::default()) };
    }

    /// Asks for a new slider's first sentence. Any that were typed before and not trained are offered again.
    pub(super) fn ask_for_sentences(&mut self) {
        if self.is_busy_with_run() {
            self.state.show_toast(ANOTHER_RUN);
            return;
        }
        self.show_dialog(Dialog::input(InputPurpose::MoreSentence, self.state.slider_draft.more.clone()));
    }

    pub(super) fn take_more_sentence(&mut self, text: &str) -> Result<()> {
        if text.is_empty() {
            bail!("type a sentence, or press esc");
        }
        self.state.slider_draft.more = text.into();
        self.show_dialog(Dialog::input(InputPurpose::LessSentence, self.state.slider_draft.less.clone()));
        Ok(())
    }

    /// Takes the second sentence, which may be empty, and shows what the base model does with the two.
    pub(super) fn take_less_sentence(&mut self, text: &str) -> Result<()> {
        let draft = &mut self.state.slider_draft;
        if text == draft.more {
            bail!("the two ends need different sentences");
        }
        draft.less = text.into();

        let less = if text.is_empty() { None } else { Some(text.into()) };
        let sentences = SliderSentences { more: draft.more.clone(), less };
        self.state.mixer_state.grid = Some(GridRequest { page: 0, sentences: Some(sentences) });
        Ok(())
    }

    /// Trains the slider whose sentences are in the grid. The grid then shows that slider.
    pub(super) fn train_slider(&mut self) {
        let Some(sentences) = self.state.tried_sentences().cloned() else {
            self.state.show_toast("press n to describe a slider first");
            return;
        };
        if self.is_busy_with_run() {
            self.state.show_toast(ANOTHER_RUN);
            return;
        }

        self.send(Command::Launch(Launch::Slider(sentences)));
        self.state.mixer_state.grid = Some(GridRequest::default());
        // A run's adapter joins the mix as its first.
        self.state.list_mut().cursor = 0;
    }

    /// Whether the worker is training a run or starting one. Launching another would stop it.
    pub(super) fn is_busy_with_run(&self) -> bool {
        self.state.active_run().is_some() || self.state.worker.launching.is_some()
    }
}
