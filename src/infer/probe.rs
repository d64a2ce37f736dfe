//! The evidence beside a slider: how likely a mix finds one reference reply, and how far it is from the base.

use candle_core::{D, DType, Tensor};

use super::{Decoder, Sampling};
use crate::{
    config,
    data::{Content, Dataset, Encoder, Sequence},
    error::{Result, input_error},
    graph::Pause,
};

/// Longer references are scored on their beginning, so that a slider stays quick.
const LONGEST_REFERENCE: usize = 96;

#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    /// What the user said.
    pub input: String,
    pub prompt: Vec<u32>,
    /// Empty if nobody has said what the reply should be.
    pub reference: Vec<u32>,
}

/// A model's log-probabilities at each token of a reference, and its loss on it.
pub struct Baseline {
    logs: Tensor,
    own: Vec<f32>,
    pub loss: f32,
}

pub struct Assessment {
    pub probabilities: Vec<f32>,
    pub loss: f32,
    /// KL(mix ‖ base), as a mean over the reference's tokens.
    pub divergence: f32,
    /// The greedy reply, for as long as it follows the reference and one token more.
    pub greedy: Vec<u32>,
}

impl Probe {
    fn of(input: &str, sequence: Sequence) -> Self {
        let ids = sequence.ids();
        let reply = sequence.reply();
        Self {
            input: input.into(),
            prompt: ids[..reply.start].into(),
            reference: ids[reply].iter().copied().take(LONGEST_REFERENCE).collect(),
        }
    }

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
                    .ok_or_else(|| input_error!("the probe is longer than `max_seq_length`"))?;
                Ok(Self::of(prompt, sequence))
            }
        }
    }

    /// A dataset's first rows.
    pub fn among(data: &Dataset) -> impl Iterator<Item = Self> {
        data.samples.iter().filter_map(|sample| Some(Self::of(&sample.input, data.sequence(sample.sequence?))))
    }

    /// `reference` is the probe's own, or in its place the base model's reply. It is not empty.
    pub fn baseline(&self, reference: &[u32], decoder: &mut Decoder, pause: Pause) -> Result<Baseline> {
        let ids = [&self.prompt, &reference[..reference.len().saturating_sub(1)]].concat();
        let logits = decoder.logits(&ids, self.prompt.len() - 1, pause)?.to_dtype(DType::F32)?;
        let logs = candle_nn::ops::log_softmax(&logits, D::Minus1)?;
        let own: Vec<f32> =
            logs.gather(&Tensor::new(reference, logs.device())?.unsqueeze(1)?, 1)?.squeeze(1)?.to_vec1()?;
        Ok(Baseline { loss: -own.iter().sum::<f32>() / own.len() as f32, logs, own })
    }

    pub fn assess(
        &self,
        reference: &[u32],
        base: &Baseline,
        decoder: &mut Decoder,
        pause: Pause,
    ) -> Result<Assessment> {
        let Baseline { logs, own, loss } = self.baseline(reference, decoder, pause)?;
        let divergence = (logs.exp()? * (&logs - &base.logs)?)?.sum(1)?.mean(0)?.to_scalar::<f32>()?;
        let mut greedy = Sampling::greedy(0).choose(&logs, 0)?;
        greedy.truncate(1 + greedy.iter().zip(reference).take_while(|(a, b)| a == b).count());
        Ok(Assessment {
            probabilities: own.into_iter().map(f32::exp).collect(),
            loss,
            divergence: divergence.max(0.0),
            greedy,
        })
    }
}
