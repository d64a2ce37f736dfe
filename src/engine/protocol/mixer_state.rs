//! The state of the mixer, which every viewer of a worker shares. It travels in both directions: a viewer sends it as a
//! command, and the worker repeats it to all viewers as an event.

use serde::{Deserialize, Serialize};

use super::grid::GridRequest;
use crate::{
    config::{Mix, Selector},
    eval::Quantity,
    random::Key,
};

/// The adapters with their scales, and what to compute previews for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MixerState {
    pub mix: Mix,
    /// The index of the probe (an example prompt) to preview. It wraps around.
    pub probe: usize,
    /// A prompt that the user typed, which is previewed in place of the probe.
    pub typed: Option<String>,
    /// A row that was chosen in the Results view, which is previewed in place of the probe.
    pub row: Option<RowProbe>,
    /// The selected slider, along which the loss curve is computed.
    pub slider: Option<Selector>,
    /// What the sets' curves along that slider are of.
    pub charted: Quantity,
    /// Whether the user has asked for the rewards that programs give.
    pub runs_programs: bool,
    pub focus: Focus,
    /// While the Mixer shows its grid in place of all else, what that has.
    pub grid: Option<GridRequest>,
    /// The id of the viewer that set this state, so that it can ignore its own echo. 0 stands for the worker.
    pub author: u64,
}

/// A row of a set that is used as the example prompt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RowProbe {
    /// The name of a split or a set.
    pub set: String,
    /// An index among its sequences.
    pub sequence: usize,
    /// How many of the sequence's replies come after the chosen one.
    #[serde(default)]
    pub later_replies: usize,
    pub input: String,
    pub reference: String,
}

/// Which view is on screen. The worker computes only what that view shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Focus {
    /// A view that needs nothing computed.
    #[default]
    Elsewhere,
    /// The Mixer view, which shows a preview and a loss curve.
    Mixer,
    /// The Targets view, which shows the norm of each target's weight change.
    Targets,
    /// The Chat view, whose last reply follows the sliders.
    Chat,
    /// The Results view, whose rows are computed only while it is shown.
    Results,
}

/// A hash of a mix's adapters and their scales.
pub fn hash_of_mix(mix: &Mix) -> Key {
    MixerState { mix: mix.clone(), ..MixerState::default() }.state_hash()
}

impl MixerState {
    /// A hash of everything here on which a preview depends. A preview that carries another hash is out of date.
    pub fn state_hash(&self) -> Key {
        let mut hash = Key(self.probe as u64);
        for setting in self.mix.settings() {
            hash = hash.named(&setting);
        }
        for entry in self.mix.adapters.values() {
            hash = hash.named(&entry.path);
        }
        if let Some(typed) = &self.typed {
            hash = hash.named(typed);
        }
        if let Some(row) = &self.row {
            hash = hash.named(&format!("{} {}", row.sequence, row.set));
        }
        hash
    }

    /// A hash of everything here on which the grid depends, or `None` if there is no grid to compute.
    pub fn grid_hash(&self) -> Option<Key> {
        let request = self.grid.as_ref()?;
        let of_request = Key::default().named(&format!("{request:?} {:?}", self.typed));
        // Sentences are tried on the base model alone.
        if request.sentences.is_some() { Some(of_request) } else { Some(of_request.with(self.curve_hash()?.0)) }
    }

    /// A hash of the adapters and their scales alone.
    pub fn mix_hash(&self) -> Key {
        hash_of_mix(&self.mix)
    }

    /// A hash of everything here on which the loss curve depends, which excludes the selected slider's own value. It is
    /// `None` if no valid slider is selected.
    pub fn curve_hash(&self) -> Option<Key> {
        let slider = self.slider.as_ref()?;
        let mut with_fixed_slider = self.clone();
        // The slider is set to a fixed value. At 0, the hash would be the same whether or not the adapter is muted.
        with_fixed_slider.mix.set(slider, 1.0).ok()?;
        Some(with_fixed_slider.state_hash().named(&slider.to_string()))
    }
}
