//! Decides what one step computes, so that a prefix that several prompts share is computed once.
//!
//! A kept sequence is an entry of the prefix cache. A draft is a guess at a row's next tokens, which a step verifies.
//!
//! A row first reuses the longest prefix that another row, or a kept sequence, has already computed under the same adapters.
//! If an earlier row is about to compute more of that prefix, it waits a step. A row stops where another prompt diverges
//! from it, so that the state there can be kept: a recurrent model could not go back to it.

use std::sync::Arc;

use super::row::{DecoderRow, Sequence};
use crate::{infer::cached_forward::common_length, model::Model};

/// A shorter prefix is not worth a step of its own.
const MIN_SHARED_TOKENS: usize = 8;
/// The most tokens of prompts that get their log-probabilities in one step. Each needs a whole row of logits.
pub const MAX_PROMPT_LOGITS: usize = 128;

/// The tokens up to which one row is computed in a step.
pub struct Advance {
    pub row: usize,
    pub end: usize,
    /// Whether another prompt diverges from the row's at `end`.
    pub is_branch: bool,
}

/// Plans a step of the rows at the indices `due`, which computes at most `budget` tokens of prompts. A kept sequence
/// that is used moves to the end of `kept`.
pub fn plan_step(
    model: &Model,
    rows: &mut [DecoderRow],
    due: &[usize],
    kept: &mut [Sequence],
    mut budget: usize,
) -> Vec<Advance> {
    let mut plan: Vec<Advance> = Vec::new();
    let mut prompt_logits_left = MAX_PROMPT_LOGITS;
    for &index in due {
        let length = rows[index].sequence.ids.len();
        let needs_only_next_token = rows[index].tokens_to_compute() == 1;
        if needs_only_next_token {
            plan.push(Advance { row: index, end: length, is_branch: false });
            continue;
        }
        if budget == 0 {
            continue;
        }

        let shared = shared_lengths(model, rows, kept, index);
        reuse_longest_prefix(rows, kept, index, &shared);
        let done = rows[index].sequence.state.tokens();
        if should_wait(&plan, rows, &shared, done) {
            continue;
        }

        let row = &rows[index];
        let first_branch = first_branch(model, row, &shared);
        let mut end = first_branch.unwrap_or(length).min(done + budget);
        if row.is_scoring_prompt() {
            end = end.min(row.unread_prompt_logits.end).min(row.first_logit() + prompt_logits_left);
            prompt_logits_left -= row.logits_up_to(end);
        } else if end > row.first_logit() {
            // The tokens that need their logits are computed in one pass, even beyond the budget.
            end = length;
        }
        if end == done {
            continue;
        }

        budget = budget.saturating_sub(end - done);
        plan.push(Advance { row: index, end, is_branch: first_branch == Some(end) });
    }

    // The pass is fastest if the rows with one new token come first. The sort is stable, and puts `false` first.
    let has_several_new_tokens = |advance: &Advance| advance.end > rows[advance.row].sequence.state.tokens() + 1;
    plan.sort_by_key(has_several_new_tokens);
    plan
}

/// Gives each of the rows at the indices `due` that has not begun the longest prefix that has been computed of it.
pub fn reuse_prefixes(model: &Model, rows: &mut [DecoderRow], due: &[usize], kept: &mut [Sequence]) {
    for &index in due {
        if rows[index].sequence.state.tokens() == 0 {
            let shared = shared_lengths(model, rows, kept, index);
            reuse_longest_prefix(rows, kept, index, &shared);
        }
    }
}

/// The first place at which a row should stop, so that the state there is kept. `shared` has the lengths of the prefixes
/// that it has in common with other sequences.
fn first_branch(model: &Model, row: &DecoderRow, shared: &[usize]) -> Option<usize> {
    let done = row.sequence.state.tokens();
    let mut branches: Vec<usize> = shared.iter().copied().filter(|&end| is_worth_sharing(done, end)).collect();

    // A draft may be wrong, and a scored row's prompt is often continued in another way afterwards.
    let may_go_back = row.logit_count() > 1;
    if model.is_recurrent && may_go_back && done < row.first_logit() {
        branches.push(row.first_logit());
    }
    branches.into_iter().min()
}

/// The sequences of the rows, and then the kept ones.
fn all_sequences<'a>(rows: &'a [DecoderRow], kept: &'a [Sequence]) -> impl Iterator<Item = &'a Sequence> {
    rows.iter().map(|row| &row.sequence).chain(kept)
}

/// For each of [`all_sequences`], how long a prefix it could supply to the row at `index`.
fn shared_lengths(model: &Model, rows: &[DecoderRow], kept: &[Sequence], index: usize) -> Vec<usize> {
    let row = &rows[index];
    let mut lengths: Vec<_> = all_sequences(rows, kept).map(|other| shared_length(model, row, other)).collect();
    // The row cannot supply itself.
    lengths[index] = 0;
    lengths
}

/// The length of the prefix of a row that `other` could supply. It has none of the tokens whose logits are needed.
fn shared_length(model: &Model, row: &DecoderRow, other: &Sequence) -> usize {
    let sequence = &row.sequence;
    let is_alike =
        Arc::ptr_eq(&sequence.attached, &other.attached) && model.has_same_rope(sequence.ids.len(), other.ids.len());
    if !is_alike || other.is_stale {
        return 0;
    }
    common_length(&sequence.ids[..row.first_logit()], &other.ids)
}

/// Gives the row at `index` the longest state that another sequence has of its prefix, if that is longer than its own.
fn reuse_longest_prefix(rows: &mut [DecoderRow], kept: &mut [Sequence], index: usize, shared: &[usize]) {
    let candidates = all_sequences(rows, kept).enumerate();
    let Some((place, source)) = candidates.max_by_key(|(place, other)| other.state.reusable(shared[*place])) else {
        return;
    };
    if source.state.reusable(shared[place]) <= rows[index].sequence.state.tokens() {
        return;
    }

    rows[index].sequence.state = source.state.beginning(shared[place]);
    if let Some(place_in_kept) = place.checked_sub(rows.len()) {
        // The kept sequence moves to the end, as the one that was used last.
        kept[place_in_kept..].rotate_left(1);
    }
}

/// Whether a row that has `done` tokens should wait, because one that is already planned will compute more of its
/// prefix.
fn should_wait(plan: &[Advance], rows: &[DecoderRow], shared: &[usize], done: usize) -> bool {
    for advance in plan {
        // What a row that is ahead has computed was on offer to `reuse_longest_prefix`, so it is not waited for.
        let is_ahead_already = rows[advance.row].sequence.state.tokens() > done;
        if !is_ahead_already && is_worth_sharing(done, shared[advance.row]) {
            return true;
        }
    }
    false
}

/// Whether a prefix that ends at `end` would save enough for a row that has `done` tokens.
fn is_worth_sharing(done: usize, end: usize) -> bool {
    end >= done + MIN_SHARED_TOKENS
}
