//! Computes the preview that is shown beside a slider: how likely a mix finds one reference reply, and how far its
//! predictions are from the base model's. Both come from one teacher-forced forward pass, so they can follow a slider
//! as it moves. A *probe* is the prompt and the reference reply that a preview is computed on.

use candle_core::{D, DType, Tensor};

use super::{Runner, SharedDecoder, cached_forward::common_length};
use crate::{
    config,
    data::{Content, Dataset, Encoder, Record, Sequence},
    error::{Result, bail},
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
    /// The first token ids of the expected reply, which are scored. It is empty if none was given.
    pub reference: Vec<u32>,
    /// All of them.
    pub whole_reference: Vec<u32>,
}

/// A model's predictions along a reference reply.
pub struct Predictions {
    /// The log-probabilities at each position, `[reference tokens, vocab]`.
    log_probs: Tensor,
    /// The log-probability of each of the reference's own tokens.
    reference_log_probs: Vec<f32>,
    pub loss: f32,
}

/// How a mix does on a probe.
pub struct Assessment {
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
        let mut prompt = sequence.ids();
        let reply = sequence.reply();
        let mut whole_reference = prompt.split_off(reply.start);
        whole_reference.truncate(reply.len());
        let reference = whole_reference.iter().copied().take(MAX_REFERENCE_TOKENS).collect();
        Self { input: input.into(), prompt, reference, whole_reference }
    }

    /// Fails if a probe that the user wrote lacks a field of the prompt.
    pub fn check_fields(probe: &config::Probe, encoder: &Encoder) -> Result<()> {
        let (config::Probe::Prompt(message) | config::Probe::Pair { prompt: message, .. }) = probe;
        encoder.form.fill(message, &Record::new())?;
        Ok(())
    }

    /// Encodes a probe that the user wrote.
    pub fn given(probe: &config::Probe, encoder: &Encoder) -> Result<Self> {
        match probe {
            config::Probe::Prompt(text) => {
                let prompt = encoder.prompt(text, &Record::new())?;
                Ok(Self { input: text.clone(), prompt, reference: Vec::new(), whole_reference: Vec::new() })
            }
            config::Probe::Pair { prompt, completion } => {
                let filled = encoder.form.fill(prompt, &Record::new())?;
                let content = Content::Pair { system: None, prompt: filled, completion: completion.clone() };
                let encoded = encoder.encode(&content)?;
                let Some(sequence) = encoded.sequences().next() else {
                    bail!("an example prompt in `probes` is longer than `max_seq_length`");
                };
                Ok(Self::from_sequence(prompt, sequence))
            }
        }
    }

    /// A probe for each of a dataset's sample rows, except those that were dropped.
    pub fn among(data: &Dataset) -> Vec<Self> {
        let mut probes = Vec::new();
        for sample in &data.samples {
            if let Some(index) = sample.sequence {
                probes.push(Self::from_sequence(&sample.input, data.sequence(index)));
            }
        }
        probes
    }

    /// Leaves it without a reference if that stands for the missing reply of a row that is only a prompt.
    pub fn drop_absent_reference(&mut self, encoder: &Encoder) {
        let parts = encoder.read_reply(&self.prompt, &self.whole_reference);
        if encoder.is_missing_reply(&parts) {
            self.reference.clear();
            self.whole_reference.clear();
        }
    }

    /// Runs the model along `reference`, which must not be empty. It is the probe's own reference, or the
    /// base model's reply if the probe has none.
    pub fn predict(
        &self,
        reference: &[u32],
        runner: &Runner,
        decoder: &mut SharedDecoder,
        pause: Pause,
    ) -> Result<Predictions> {
        // The logits at a token predict the next, so the prompt's last token predicts the reference's first.
        let all_but_last = &reference[..reference.len().saturating_sub(1)];
        let ids = [&self.prompt, all_but_last].concat();
        let logits = decoder.logits(runner, &ids, self.prompt.len() - 1, pause)?.to_dtype(DType::F32)?;
        let log_probs = candle_nn::ops::log_softmax(&logits, D::Minus1)?;

        let targets = Tensor::new(reference, log_probs.device())?.unsqueeze(1)?;
        let reference_log_probs: Vec<f32> = log_probs.gather(&targets, 1)?.squeeze(1)?.to_vec1()?;
        let loss = -reference_log_probs.iter().sum::<f32>() / reference_log_probs.len() as f32;
        Ok(Predictions { log_probs, reference_log_probs, loss })
    }

    /// Runs the model along `reference`, and compares it with `base`, the base model's predictions on the
    /// same tokens.
    pub fn assess(
        &self,
        reference: &[u32],
        base: &Predictions,
        runner: &Runner,
        decoder: &mut SharedDecoder,
        pause: Pause,
    ) -> Result<Assessment> {
        let Predictions { log_probs, reference_log_probs, loss } = self.predict(reference, runner, decoder, pause)?;

        let log_ratios = (&log_probs - &base.log_probs)?;
        let divergence: f32 = (log_probs.exp()? * log_ratios)?.sum(1)?.mean(0)?.to_scalar()?;

        let mut greedy: Vec<u32> = log_probs.argmax(D::Minus1)?.to_vec1()?;
        greedy.truncate(1 + common_length(&greedy, reference));

        let probabilities = reference_log_probs.into_iter().map(f32::exp).collect();
        // Rounding can take the divergence a little below 0.
        Ok(Assessment { probabilities, loss, divergence: divergence.max(0.0), greedy })
    }
}
