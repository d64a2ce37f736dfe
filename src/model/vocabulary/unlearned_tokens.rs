//! Finds the tokens that the base model has never been trained on, such as the stop token of a base model that comes with
//! a chat template.
//!
//! Such a token's row of the output head is zero, or is the same as those of other unused tokens. LoRA does not change
//! that matrix, so it cannot make the token likelier than those, and the model never learns to write it.

use std::collections::{HashMap, hash_map::Entry};

use crate::{
    error::{Error, Result},
    model::{
        Base, Model, Tokenizer, Weights,
        weights::{INDEX, WHOLE},
    },
    report::{Level, ProgressReport, Reporter},
};

/// How many ordinary tokens, and how many of the last or added ones, a token is compared with.
const SAMPLED_ROWS: usize = 64;
/// Two rows count as the same if their distance is below this share of a typical row's distance from the mean.
const SAME_ROW: f32 = 0.05;

impl Model {
    /// Those of the `candidates` that the base model seems never to have learned to write. It is `None` if its weights
    /// cannot be read, and this never downloads them. Any but a standard pretrained model is taken to have none.
    pub(crate) fn unlearned_tokens(&self, candidates: &[u32]) -> Option<Vec<u32>> {
        let (Some(base), Some(head)) = (&self.base, self.base_modules.head()) else { return Some(Vec::new()) };
        if !self.is_standard() || candidates.is_empty() {
            return Some(Vec::new());
        }
        if !base.repo.is_on_disk(WHOLE) && !base.repo.is_on_disk(INDEX) {
            return None;
        }

        let vocabulary = base.stored_vocabulary.unwrap_or(self.vocabulary());
        find_unlearned(base, head.weight.name(), vocabulary, candidates).ok()
    }

    /// Downloads the base model's weights, unless they are on disk.
    pub(crate) fn fetch_weights(&self, reporter: &dyn Reporter) -> Result<()> {
        if let Some(base) = &self.base {
            Weights::open(base, reporter)?;
        }
        Ok(())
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

/// The candidates whose row of the head is nearly zero, the mean row, or the row of a token that is likely unused.
fn find_unlearned(base: &Base, head_name: &str, vocabulary: usize, candidates: &[u32]) -> Result<Vec<u32>> {
    let weights = Weights::open(base, &Impatient)?;
    let ordinary_rows = read_rows(&weights, head_name, ordinary_ids(&base.tokenizer).filter(|&id| id < vocabulary))?;
    let width = ordinary_rows.first().map_or(0, Vec::len);
    let mean = mean_row(&ordinary_rows, width);
    let total_distance: f32 = ordinary_rows.iter().map(|row| distance(row, &mean)).sum();
    let typical_distance = total_distance / ordinary_rows.len() as f32;
    let zero = vec![0.0; width];

    let added_ids: Vec<_> = base.tokenizer.inner.get_added_tokens_decoder().keys().map(|&id| id as usize).collect();
    // The candidates are compared with mostly the same rows, so each is read once.
    let mut unused_rows = HashMap::new();
    let mut unlearned = Vec::new();
    for id in candidates.iter().map(|&id| id as usize).filter(|&id| id < vocabulary) {
        let row = weights.read_row(head_name, id)?;
        let is_like = |other: &[f32]| distance(&row, other) < SAME_ROW * typical_distance;

        let mut is_unlearned = is_like(&zero) || is_like(&mean);
        for other in likely_unused_ids(&added_ids, vocabulary, id) {
            if let Entry::Vacant(entry) = unused_rows.entry(other) {
                entry.insert(weights.read_row(head_name, other)?);
            }
            is_unlearned |= is_like(&unused_rows[&other]);
        }
        if is_unlearned {
            unlearned.push(id as u32);
        }
    }
    Ok(unlearned)
}

/// Ids that are spread evenly over the tokenizer's.
fn ordinary_ids(tokenizer: &Tokenizer) -> impl Iterator<Item = usize> {
    let stride = tokenizer.size.div_ceil(SAMPLED_ROWS).max(1);
    (0..tokenizer.size).step_by(stride)
}

/// The ids of the added tokens that are nearest to `id`, and of the head's last rows, without `id` itself.
fn likely_unused_ids(added_ids: &[usize], vocabulary: usize, id: usize) -> Vec<usize> {
    let mut ids = added_ids.to_vec();
    ids.sort_by_key(|other| (other.abs_diff(id), *other));
    ids.truncate(SAMPLED_ROWS);

    ids.extend((0..vocabulary).rev().take(SAMPLED_ROWS));
    ids.retain(|&other| other != id && other < vocabulary);
    ids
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
