//! What the Mixer has measured on its sets, as it is sent to viewers.

use serde::{Deserialize, Serialize};

use crate::{
    eval::{Measure, Observations, Quantity},
    random::Key,
};

/// The figures of a sample of one set's rows, or of the general prompts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SetFigures {
    pub name: String,
    /// Whether it is the built-in general prompts, and not a set of the user's.
    pub is_general: bool,
    /// How many rows the sample has.
    pub rows: usize,
    /// All that can be measured on it.
    pub quantities: Vec<Quantity>,
    /// What its metric is.
    pub metric: Option<Measure>,
    pub base: MixFigures,
    pub mix: MixFigures,
    /// The `MixerState::mix_hash` of that mix.
    pub mix_hash: Key,
    /// The loss with each of that mix's active adapters alone, by its name, as far as that is known. One adapter has none.
    pub losses_alone: Vec<(String, f64)>,
    /// The figures along the selected slider, sorted by scale.
    pub curve: Vec<ScaleFigures>,
    /// The `MixerState::curve_hash` of the state for which those were computed.
    pub curve_hash: Key,
    /// Whether an adapter of the mix was trained on some of the set's rows.
    pub is_trained_on: bool,
    /// Whether its reward needs a program that the user has not asked to run.
    pub awaits_program: bool,
    /// Why its reward could not be computed.
    pub reward_failure: Option<String>,
    /// Why the set could not be read or measured.
    pub failure: Option<String>,
}

/// What is known so far of one mix on one set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MixFigures {
    pub values: Observations,
    /// The quantities that have been measured. One of them has no value if that is not finite.
    pub measured: Vec<Quantity>,
}

/// The figures of the mix with the selected slider at one scale.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScaleFigures {
    pub scale: f64,
    pub values: Observations,
}

impl SetFigures {
    /// The adapter that the others spoil on this set: alone it improves on the base model, and is clearly better than the mix.
    pub fn spoilt_adapter(&self) -> Option<&str> {
        /// The mix's loss must be higher by both of these, since the sample is small.
        const MIN_RATIO: f64 = 1.2;
        const MIN_DIFFERENCE: f64 = 0.05;

        let (name, alone) = self.losses_alone.iter().min_by(|(_, a), (_, b)| a.total_cmp(b))?;
        let of_base = self.base.values.value(Quantity::Loss)?;
        let of_mix = self.mix.values.value(Quantity::Loss)?;
        let is_spoilt = *alone < of_base && of_mix > alone * MIN_RATIO && of_mix > alone + MIN_DIFFERENCE;
        if is_spoilt { Some(name) } else { None }
    }
}

/// What the curves are of: the `chosen` quantity, or if no set has that, the length, which they all have.
pub fn charted_quantity(chosen: Quantity, sets: &[SetFigures]) -> Quantity {
    let is_known = sets.is_empty() || sets.iter().any(|set| set.quantities.contains(&chosen));
    if is_known { chosen } else { Quantity::Length }
}
