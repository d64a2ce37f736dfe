//! Judges a model's pairs by a preference objective, without a gradient.

use std::{
    cell::{OnceCell, RefCell},
    sync::Arc,
};

use super::{
    Formula, ReferenceLogProbs, ReferenceScores, ScoredPair, batch::pair_batch, formula_of, reference_adapters,
};
use crate::{config::TrainConfig, data::Dataset, error::Result, graph::Pause, infer::Runner, nn::Attached};

/// So many pairs are judged at once, whatever `eval_batch_size` is. A figure's last bits depend on what shares its batch.
pub const PAIRS_IN_A_BATCH: usize = 4;

/// An objective on the pairs of one dataset. The reference model scores each pair once, however many models are judged.
pub struct Preference {
    config: TrainConfig,
    pub formula: Formula,
    /// The adapters of the reference model, if the formula has one. They are read when they are first needed.
    reference: OnceCell<Option<Arc<Attached>>>,
    reference_scores: RefCell<ReferenceScores>,
}

impl Preference {
    /// The config's objective, if that is one on pairs.
    pub fn of(config: &TrainConfig) -> Option<Self> {
        let formula = formula_of(config.objective)?;
        Some(Self { config: config.clone(), formula, reference: OnceCell::new(), reference_scores: RefCell::default() })
    }

    /// Makes it use the reference model that a run has loaded.
    pub fn with_reference(self, adapters: Option<Arc<Attached>>) -> Self {
        Self { reference: OnceCell::from(adapters), ..self }
    }

    /// Judges the pairs at these indices in `data`, in one pass.
    pub fn judge(&self, runner: &Runner, data: &Dataset, pairs: &[usize], pause: Pause) -> Result<Vec<ScoredPair>> {
        self.score_reference(runner, data, pairs, pause)?;

        let batch = pair_batch(&runner.model, &self.config, data, pairs);
        let temperature = 1.0;
        let losses = runner.token_losses(&batch, temperature, pause)?;
        let reference = self.reference_scores.borrow();
        Ok(ScoredPair::all(self.formula, &self.config, data, pairs, &batch.by_sequence(&losses), &reference))
    }

    /// Has the reference model score these pairs, unless it has.
    ///
    /// It gets the same batch as the judged model. That may be the reference itself, and only equal batches then give it a
    /// margin of exactly 0.
    fn score_reference(&self, runner: &Runner, data: &Dataset, pairs: &[usize], pause: Pause) -> Result<()> {
        let Some(attached) = self.reference_adapters(runner)? else {
            return Ok(());
        };
        if pairs.iter().all(|index| self.reference_scores.borrow().contains_key(index)) {
            return Ok(());
        }

        let losses = Runner { attached, ..runner.clone() }.pair_losses(data, pairs, pause)?;
        let mut scores = self.reference_scores.borrow_mut();
        for (&index, pair) in pairs.iter().zip(losses) {
            scores.insert(index, ReferenceLogProbs::of(pair));
        }
        Ok(())
    }

    fn reference_adapters(&self, runner: &Runner) -> Result<Option<Arc<Attached>>> {
        if let Some(adapters) = self.reference.get() {
            return Ok(adapters.clone());
        }
        let adapters = reference_adapters(&self.config, &runner.model)?;
        Ok(self.reference.get_or_init(|| adapters).clone())
    }
}
