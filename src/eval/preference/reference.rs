//! The frozen model with which DPO, and GRPO's KL term, compare the one that is trained.

use std::{collections::HashMap, sync::Arc};

use crate::{
    adapter::{
        Registry, Scales,
        file::{AdapterFiles, Purpose},
    },
    config::TrainConfig,
    error::Result,
    infer::PairLosses,
    model::Model,
    nn::Attached,
    report::Silent,
    runs::adapter_path,
};

/// The reference model's log-probability of each side of a pair.
#[derive(Clone, Copy, Default)]
pub struct ReferenceLogProbs {
    pub chosen: f64,
    pub rejected: f64,
}

/// The log-probabilities that have been computed, by the pair's index in its dataset.
pub type ReferenceScores = HashMap<usize, ReferenceLogProbs>;

impl ReferenceLogProbs {
    /// They pass between MPI ranks as f32, so they are rounded to that with a single rank too.
    pub fn of(PairLosses { chosen, rejected }: PairLosses) -> Self {
        Self { chosen: f64::from(-chosen.sum as f32), rejected: f64::from(-rejected.sum as f32) }
    }
}

/// The adapters of the reference model, if the objective has one: a frozen copy of `init_adapter`, or none. The base
/// weights are shared.
pub fn reference_adapters(config: &TrainConfig, model: &Model) -> Result<Option<Arc<Attached>>> {
    if !config.needs_reference() {
        return Ok(None);
    }
    let Some(source) = config.reference_adapter() else {
        let mut base = Attached::default();
        base.allows_untrained_tokens = true;
        return Ok(Some(base.into()));
    };

    let files = AdapterFiles::find(&adapter_path(source)?, &Silent)?;
    let adapter = files.load(&model.base_modules, &model.compute()?.device, Purpose::Inference)?;
    let scales = Scales::new(&Registry::new([("", &adapter)]));
    let dropout = 0.0;
    Ok(Some(scales.attached(dropout)))
}
