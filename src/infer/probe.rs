//! Computes the preview that is shown beside a slider: how likely a mix finds one reference reply, and how far its
//! predictions are from the base model's. Both come from one teacher-forced forward pass, so they can follow a slider
//! as it moves. A *probe* is the prompt and the reference reply that a preview is computed on.

use candle_core::{D, DType, Tensor};

use super::{SingleRow, cached_forward::common_length};
use crate::{
    config,
    data::{Content, Dataset, Encoder, Sequence},
    error::{Result, input_error},
    graph::Pause,
};

/// A longer reference is cut to this many tokens, so that a preview stays fast.
const MAX_REFERENCE_TOKENS: usize = 96;

/// One prompt to preview a mix on, and the reply that is expected.
#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    /// The user's message, for display.
    pub input: String,
    /// The token ids of the whole prompt, with the chat template applied.
    pub prompt: Vec<u32>,
    /// The token ids of the expected reply. It is empty if none was given.
    pub reference: Vec<u32>,
}

/// A model's predictions along a reference reply.
pub struct Baseline {
    /// The log-probabilities at each position, `[reference tokens, vocab]`.
    log_probs: Tensor,
    /// The log-probability of each of the reference's own tokens.
    reference_log_probs: Vec<f32>,
    pub loss: f32,
}

/// How a mix does on a probe.
pub struct ProbeResult {
    /// The probability that it gives to each token of the reference.
    pub probabilities: Vec<f32>,
    pub loss: f32,
    /// KL(mix ‖ base), as a mean over the reference's tokens.
    pub divergence: f32,
    /// The start of its greedy reply: the tokens that agree with the reference, and the first that does not.
    pub greedy: Vec<u32>,
}

impl Probe {
    /// The probe of a tokenized row, whose user's message is `input`.
    pub fn from_sequence(input: &str, sequence: Sequence) -> Self {
        let ids = sequence.ids();
        let reply = sequence.reply();
        Self {
            input: input.into(),
            prompt: ids[..reply.start].into(),
            reference: ids[reply].iter().copied().take(MAX_REFERENCE_TOKENS).collect(),
        }
    }

    /// Encodes a probe that the user wrote.
    pub fn given(probe: &config::Probe, encoder: &Encoder) -> Result<Self> {
        match probe {
            config::Probe::Prompt(text) => {
                Ok(Self { input: text.clone(), prompt: encoder.prompt(text)?, reference: Vec::new() })
            }
            config::Probe::Pair { prompt, completion } => {
                let encoded = encoder.encode(&Content::Pair {
                    system: None,
                    prompt: prompt.clone(),
                    completion: completion.clone(),
                })?;
                let sequence = encoded
                    .sequences()
                    .next()
                    .ok_or_else(|| input_error!("an example prompt in `probes` is longer than `max_seq_length`"))?;
                Ok(Self::from_sequence(prompt, sequence))
            }
        }
    }

    /// A probe for each of a dataset's sample rows, except those that were dropped.
    pub fn among(data: &Dataset) -> impl Iterator<Item = Self> {
        data.samples
            .iter()
            .filter_map(|sample| Some(Self::from_sequence(&sample.input, data.sequence(sample.sequence?))))
    }

    /// Runs the row's model along `reference`, which must not be empty. It is the probe's own reference, or the
    /// base model's reply if the probe has none.
    pub fn baseline(&self, reference: &[u32], row: &mut SingleRow, pause: Pause) -> Result<Baseline> {
        let ids = [&self.prompt, &reference[..reference.len().saturating_sub(1)]].concat();
        let logits = row.logits(&ids, self.prompt.len() - 1, pause)?.to_dtype(DType::F32)?;
        let log_probs = candle_nn::ops::log_softmax(&logits, D::Minus1)?;
        let reference_log_probs: Vec<f32> =
            log_probs.gather(&Tensor::new(reference, log_probs.device())?.unsqueeze(1)?, 1)?.squeeze(1)?.to_vec1()?;
        Ok(Baseline {
            loss: -reference_log_probs.iter().sum::<f32>() / reference_log_probs.len() as f32,
            log_probs,
            reference_log_probs,
        })
    }

    /// Runs the row's model along `reference`, and compares it with `base`, the base model's predictions on the
    /// same tokens.
    pub fn assess(&self, reference: &[u32], base: &Baseline, row: &mut SingleRow, pause: Pause) -> Result<ProbeResult> {
        let Baseline { log_probs, reference_log_probs, loss } = self.baseline(reference, row, pause)?;
        let divergence = (log_probs.exp()? * (&log_probs - &base.log_probs)?)?.sum(1)?.mean(0)?.to_scalar::<f32>()?;
        let mut greedy: Vec<u32> = log_probs.argmax(D::Minus1)?.to_vec1()?;
        greedy.truncate(1 + common_length(&greedy, reference));
        Ok(ProbeResult {
            probabilities: reference_log_probs.into_iter().map(f32::exp).collect(),
            loss,
            divergence: divergence.max(0.0),
            greedy,
        })
    }
}
