//! Notices a stop token that the base model has never been trained on, as in a base model that comes with a chat template.
//!
//! Such a token's row of the output head is zero, or is the same as those of other unused tokens. LoRA does not change
//! that matrix, so it cannot make the token likelier than those, and the model never learns to end a reply.

use crate::{
    error::{Error, Result},
    model::{
        Base, Model, Tokenizer, Weights,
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
        if !self.is_standard() {
            return None;
        }
        let base = self.base.as_ref()?;
        let stop = *stops.first()?;
        let head = self.base_modules.head()?;

        let vocabulary = base.stored_vocabulary.unwrap_or(self.vocabulary());
        if !looks_untrained(base, head.weight.name(), vocabulary, stop as usize).ok()? {
            return None;
        }

        Some(format!(
            "the stop token {} looks untrained in this base model, so LoRA cannot teach it to end a reply; \
             take the instruction-tuned model, or set `lora.modules_to_save: [{}]`",
            quote(&self.tokenizer.decode_with_special_tokens(&[stop])),
            head.leaf()
        ))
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

/// Whether the head's row for `stop` is nearly zero, the mean row, or the row of a token that is likely unused.
fn looks_untrained(base: &Base, head_name: &str, vocabulary: usize, stop: usize) -> Result<bool> {
    if stop >= vocabulary {
        return Ok(false);
    }
    if !base.repo.is_on_disk(WHOLE) && !base.repo.is_on_disk(INDEX) {
        return Ok(false);
    }

    let weights = Weights::open(base, &Impatient)?;
    let stop_row = weights.read_row(head_name, stop)?;
    let is_other = |id: &usize| *id != stop && *id < vocabulary;
    let ordinary_rows = read_rows(&weights, head_name, ordinary_ids(&base.tokenizer).filter(is_other))?;
    let unused_rows =
        read_rows(&weights, head_name, likely_unused_ids(&base.tokenizer, vocabulary, stop).filter(is_other))?;

    let mean = mean_row(&ordinary_rows, stop_row.len());
    let spread = ordinary_rows.iter().map(|row| distance(row, &mean)).sum::<f32>() / ordinary_rows.len() as f32;
    let zero = vec![0.0; stop_row.len()];

    let is_like_stop = |row: &[f32]| distance(&stop_row, row) < SAME_ROW * spread;
    Ok(unused_rows.iter().any(|row| is_like_stop(row)) || is_like_stop(&zero) || is_like_stop(&mean))
}

/// Ids that are spread evenly over the tokenizer's.
fn ordinary_ids(tokenizer: &Tokenizer) -> impl Iterator<Item = usize> {
    let stride = tokenizer.size.div_ceil(SAMPLED_ROWS).max(1);
    (0..tokenizer.size).step_by(stride)
}

/// The ids of the added tokens that are nearest to `stop`, and of the head's last rows.
fn likely_unused_ids(tokenizer: &Tokenizer, vocabulary: usize, stop: usize) -> impl Iterator<Item = usize> {
    let mut added: Vec<_> = tokenizer.inner.get_added_tokens_decoder().keys().map(|&id| id as usize).collect();
    added.sort_by_key(|id| id.abs_diff(stop));
    added.truncate(SAMPLED_ROWS);

    let last = (0..vocabulary).rev().take(SAMPLED_ROWS);
    added.into_iter().chain(last)
}

fn read_rows(weights: &Weights, head_name: &str, ids: impl Iterator<Item = usize>) -> Result<Vec<Vec<f32>>> {
    ids.map(|id| weights.read_row(head_name, id)).collect()
}

fn mean_row(rows: &[Vec<f32>], width: usize) -> Vec<f32> {
    let mut mean = Vec::with_capacity(width);
    for column in 0..width {
        let sum: f32 = rows.iter().map(|row| row[column]).sum();
        mean.push(sum / rows.len() as f32);
    }
    mean
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    let squares: f32 = a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum();
    squares.sqrt()
}
