//! The versions of the mix other than the one in use, and what is known of that one.

use std::time::Instant;

use super::State;
use crate::{
    config::{Mix, Selector},
    engine::protocol::SetLoss,
};

/// The other versions of the mix: those for undo and redo, the A/B alternative, and the saved one.
#[derive(Default)]
pub struct MixHistory {
    pub undo: Vec<Mix>,
    pub redo: Vec<Mix>,
    /// Moves of one slider in quick succession are undone together.
    pub last_move: Option<SliderMove>,
    /// Whichever of the mixes A and B is not in use. It is `None` until they are first swapped.
    pub other: Option<Mix>,
    /// The mix in use is B.
    pub on_b: bool,
    /// What mix.yaml holds.
    pub saved: Option<Mix>,
    /// The mix that was last saved under a name, or brought back by one.
    pub named: Option<Mix>,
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
    pub fn mix_loss(&self, set: &SetLoss) -> Option<f64> {
        let scored = set.mix?;
        if scored.mix_hash == self.mixer_state.mix_hash() { Some(scored.loss) } else { None }
    }
}
