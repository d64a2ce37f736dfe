//! Notices a stop token that the base model has never been trained on, as in a base model that comes with a chat template.
//!
//! Such a token's row of the output head is zero, or is the same as those of other unused tokens. LoRA does not change
//! that matrix, so it cannot make the token likelier than those, and the model never learns to end a reply.

use crate::{
    error::{Error, Result},
    model::{
        Base, Model, Weights,
        weights::{INDEX, WHOLE},
    },
    report::{Level, ProgressReport, Reporter},
    text::quote,
};

/// How many ordinary tokens, and how many of the last or added ones, the stop token is compared with.
const SAMPLED_ROWS: usize = 64;
/// Two rows count as the same if their distance is below this share of a typical row's distance from the mean.
const SAME_ROW: f32 = 0.05;

impl Model {
    /// A warning if the first of `stops` looks untrained. There is none if the weights are not on disk, as this never
    /// downloads them.
    pub(crate) fn untrained_stop_warning(&self, stops: &[u32]) -> Option<String> {
        let (base, &stop) = (self.base.as_ref().filter(|_| self.is_standard())?, stops.first()?);
        let head = self.base_modules.head()?;
        let vocabulary = base.stored_vocabulary.unwrap_or(self.vocabulary());
        looks_untrained(base, head.weight.name(), vocabulary, stop as usize).ok()?.then(|| {
            format!(
                "the stop token {} looks untrained in this base model, so LoRA cannot teach it to end a reply; \
                 take the instruction-tuned model, or set `lora.modules_to_save: [{}]`",
                quote(&self.tokenizer.decode_with_special_tokens(&[stop])),
                head.leaf()
            )
        })
    }
}

/// Gives up on anything that takes long enough to report progress, such as a download.
struct Impatient;

impl Reporter for Impatient {
    fn progress(&self, _: ProgressReport) -> Result<()> {
        Err(Error::cancelled())
    }

    fn tell(&self, _: Level, _: &str) {}
}

fn looks_untrained(base: &Base, head: &str, vocabulary: usize, stop: usize) -> Result<bool> {
    if stop >= vocabulary || ![WHOLE, INDEX].iter().any(|file| base.repo.is_on_disk(file)) {
        return Ok(false);
    }
    let weights = Weights::open(base, &Impatient)?;
    let rows = |ids: &mut dyn Iterator<Item = usize>| {
        ids.filter(|&id| id != stop && id < vocabulary).map(|id| weights.read_row(head, id)).collect::<Result<Vec<_>>>()
    };
    let own = weights.read_row(head, stop)?;
    let ordinary = rows(&mut (0..base.tokenizer.size).step_by(base.tokenizer.size.div_ceil(SAMPLED_ROWS).max(1)))?;
    let mut added: Vec<_> = base.tokenizer.inner.get_added_tokens_decoder().keys().map(|&id| id as usize).collect();
    added.sort_by_key(|id| id.abs_diff(stop));
    let unused = rows(&mut added.into_iter().take(SAMPLED_ROWS).chain((0..vocabulary).rev().take(SAMPLED_ROWS)))?;

    let mean: Vec<f32> =
        (0..own.len()).map(|at| ordinary.iter().map(|row| row[at]).sum::<f32>() / ordinary.len() as f32).collect();
    let distance = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
    let spread = ordinary.iter().map(|row| distance(row, &mean)).sum::<f32>() / ordinary.len() as f32;
    let zero = vec![0.0; own.len()];
    Ok(unused.iter().chain([&zero, &mean]).any(|other| distance(&own, other) < SAME_ROW * spread))
}
