//! The versions of the mix other than the one in use, and what is known of that one.

use std::time::Instant;

use super::State;
use crate::{
    config::{Mix, Selector},
    engine::protocol::{MixFigures, Preview, SetFigures, charted_quantity},
    eval::Quantity,
};

/// The other versions of the mix: those for undo and redo, the one to compare with, and the saved one.
#[derive(Default)]
pub struct MixHistory {
    pub undo: Vec<Mix>,
    pub redo: Vec<Mix>,
    /// Moves of one slider in quick succession are undone together.
    pub last_move: Option<SliderMove>,
    /// Whichever of the mixes 1 and 2 is not in use. It is `None` until they are first swapped.
    pub other: Option<Mix>,
    /// The mix in use is mix 2.
    pub is_on_second: bool,
    /// What mix.yaml holds.
    pub saved: Option<Mix>,
    /// The mix that was last saved under a name, or brought back by one.
    pub named: Option<Mix>,
    /// The goal that the mix was last tuned to, as it was typed.
    pub goal: String,
}

/// Which slider was moved, and when.
pub struct SliderMove {
    pub slider: Selector,
    pub moved_at: Instant,
}

impl State {
    /// Whether mix.yaml holds the present mix, whichever model it names.
    pub fn is_mix_saved(&self) -> bool {
        let Some(saved) = &self.history.saved else { return false };
        let mix = &self.mixer_state.mix;
        let saved_for_same_model = Mix { model: mix.model.clone(), ..saved.clone() };
        saved_for_same_model == *mix
    }

    /// The present mix's loss on a set, once that has been computed.
    pub fn mix_loss(&self, set: &SetFigures) -> Option<f64> {
        self.figures_of_mix(set)?.values.value(Quantity::Loss)
    }

    /// A set's figures of the mix, unless they are those of an earlier one.
    pub fn figures_of_mix<'a>(&self, set: &'a SetFigures) -> Option<&'a MixFigures> {
        if set.mix_hash == self.mixer_state.mix_hash() { Some(&set.mix) } else { None }
    }

    /// The quantities that any of the Mixer's sets has.
    pub fn measured_quantities(&self) -> Vec<Quantity> {
        let is_measured = |quantity: &Quantity| self.worker.sets.iter().any(|set| set.quantities.contains(quantity));
        Quantity::ALL.into_iter().filter(is_measured).collect()
    }

    /// What the Mixer's curves are of.
    pub fn charted_quantity(&self) -> Quantity {
        charted_quantity(self.mixer_state.charted, &self.worker.sets)
    }

    /// The preview, if it is that of the present mix and prompt.
    pub fn current_preview(&self) -> Option<&Preview> {
        let preview = self.worker.preview.as_ref()?;
        let is_current = self.worker.ready && preview.state_hash == self.mixer_state.state_hash();
        is_current.then_some(preview)
    }
}
