//! The results of running the model on a probe, as they are sent to viewers. A probe is an example prompt, usually with
//! a reference reply.

use serde::{Deserialize, Serialize};

use crate::{data::ReplyParts, random::Key};

/// A generated reply, which is sent repeatedly as it grows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub parts: ReplyParts,
    pub done: bool,
    /// Whether it was cut off before its end.
    pub is_cut: bool,
}

/// How the base model and the mix of adapters respond to one probe.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Preview {
    /// The `MixerState::state_hash` of the state for which this was computed.
    pub state_hash: Key,
    /// How many probes there are. With no probe and no typed prompt, the other fields are empty.
    pub probes: usize,
    pub input: String,
    pub base: Reply,
    pub mix: Reply,
    /// The reference's first tokens, each with its probability under the mix.
    pub reference: Vec<(String, f32)>,
    /// How many of those are its reasoning, with the markers.
    pub reasoning_tokens: usize,
    /// All of the reference.
    pub reference_parts: ReplyParts,
    /// Whether the probe has a reference. If not, the base model's reply is used as one.
    pub has_reference: bool,
    /// `None` until the reference has been scored.
    pub scores: Option<ProbeScores>,
    /// Why the preview could not be computed.
    pub failure: Option<String>,
}

/// How well the mix and the base model predict a probe's reference.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbeScores {
    /// The cross-entropy under the mix.
    pub loss: f32,
    /// The cross-entropy under the base model.
    pub base_loss: f32,
    /// KL(mix ‖ base).
    pub divergence: f32,
}

/// A probe's loss as a function of the selected slider's value.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Curve {
    /// The `MixerState::curve_hash` of the state for which this was computed.
    pub state_hash: Key,
    /// The `(scale, loss)` pairs that have been computed so far, sorted by scale.
    pub points: Vec<(f64, f64)>,
}

/// The reply to the first probe from the adapter in training, alone and at scale 1.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub step: usize,
    pub input: String,
    pub output: Reply,
    /// The probe's reference.
    pub reference: ReplyParts,
}
