//! Keeps new tokens out of a model's predictions until an adapter that changes the embedding or the head is applied.
//!
//! With every slider at 0, a model whose vocabulary has grown therefore gives the base's probabilities.

use candle_core::Tensor;

use crate::{error::Result, graph::Context, model::Model, nn::Attached};

/// What is taken off the logit of an untrained token. In f32 its probability then adds nothing to a sum.
const UNTRAINED_PENALTY: f32 = 30.0;

impl Model {
    /// The size of the base's own vocabulary, if the tokens after it are new and these adapters have not trained them.
    pub(crate) fn trained_vocabulary(&self, attached: Option<&Attached>) -> Option<usize> {
        let stored_size = self.base.as_ref()?.stored_vocabulary?;
        if stored_size >= self.vocabulary() {
            return None;
        }
        if attached.is_some_and(|attached| self.may_predict_new_tokens(attached)) {
            return None;
        }
        Some(stored_size)
    }

    /// Whether these adapters change the embedding or the head, or allow untrained tokens all the same.
    fn may_predict_new_tokens(&self, attached: &Attached) -> bool {
        if attached.allows_untrained_tokens {
            return true;
        }
        self.base_modules.tables().any(|embedding_or_head| !attached.at(&embedding_or_head.path).is_empty())
    }

    /// Lowers the logits, `[tokens, vocabulary]`, of any untrained tokens.
    pub(in crate::model) fn without_untrained_tokens(&self, logits: Tensor, cx: &Context) -> Result<Tensor> {
        let attached = cx.attachment::<Attached>();
        let Some(stored_size) = self.trained_vocabulary(attached.as_deref()) else { return Ok(logits) };

        let penalties = (0..self.vocabulary()).map(|id| if id < stored_size { 0.0 } else { UNTRAINED_PENALTY });
        let penalties = Tensor::from_iter(penalties, logits.device())?.to_dtype(logits.dtype())?;
        Ok(logits.broadcast_sub(&penalties)?)
    }
}
