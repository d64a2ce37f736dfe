//! What the computations of the Mixer's previews and of its losses on sets have in common.

use super::{protocol::MixerState, setup::Setup, shared::SharedState};
use crate::{error::Result, infer::AdaptedModel};

/// The scales at which the loss curve is evaluated, ordered so that a coarse curve appears first.
pub const CURVE_SCALES: [f64; 13] = [0.0, 1.0, -1.0, 2.0, 0.5, -0.5, 1.5, 0.25, 0.75, 1.25, -0.25, 1.75, -0.75];

/// The inputs of a preview computation.
pub struct PreviewContext<'a> {
    pub shared: &'a SharedState,
    /// The computation is cancelled once the inbox's version differs from this.
    pub inbox_version: u64,
    pub setup: &'a Setup,
    pub adapted: &'a AdaptedModel,
    pub mixer_state: &'a MixerState,
}

impl PreviewContext<'_> {
    /// Returns a cancellation error if a newer command has arrived.
    pub fn check_cancelled(&self) -> Result<()> {
        self.shared.ensure_unchanged(self.inbox_version)
    }
}
