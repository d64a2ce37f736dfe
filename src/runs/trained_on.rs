//! Tells which graph a checkpoint was trained on.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{RECORD, STATE, checkpoints};
use crate::{
    files::read_json,
    graph::{Fingerprint, Graph},
};

/// The part of a checkpoint's state.json that says which graph it was trained on.
#[derive(Clone, Serialize, Deserialize)]
pub struct TrainedOn {
    /// A checkpoint without one is taken to be of any graph that its tensors fit.
    fingerprint: Option<Fingerprint>,
}

impl TrainedOn {
    pub fn new(graph: &Graph) -> Self {
        Self { fingerprint: Some(Fingerprint::of(graph)) }
    }

    /// Reads it from the newest checkpoint of the run that contains this adapter folder, if there is such a run.
    pub fn of_adapter(adapter: &Path) -> Option<Self> {
        let run = adapter.parent()?;
        if !run.join(RECORD).exists() {
            return None;
        }

        let newest = checkpoints(run).ok()?.pop()?;
        read_json(&newest.folder.join(STATE)).ok()
    }

    /// Whether the checkpoint was trained on `graph`, or `None` if its fingerprint is of a version too new to compare.
    pub fn is(&self, graph: &Graph) -> Option<bool> {
        match &self.fingerprint {
            Some(fingerprint) => fingerprint.matches(graph),
            None => Some(true),
        }
    }
}
