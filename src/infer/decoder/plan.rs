//! Decides what one step computes, so that a prefix that several prompts share is computed once.
//!
//! A row first reuses the longest prefix that another row, or a kept sequence, has already computed under the same adapters.
//! If an earlier row is about to compute more of that prefix, it waits a step. A row stops where another prompt diverges
//! from it, so that the state there can be kept: a recurrent model could not go back to it.

use std::sync::Arc;

use super::row::{DecoderRow, Sequence};
use crate::{infer::cached_forward::common_length, model::Model};

/// A shorter prefix is not worth a step of its own.
const MIN_SHARED_TOKENS: usize = 8;

/// The tokens up to which one row is computed in a step.
pub struct Advance {
    pub row: usize,
    pub end: usize,
    /// Whether another prompt diverges from the row's at `end`.
    pub is_branch: bool,
}

/// The length of the prefix of `own` that `other` could supply. It never has the last token, whose logits are needed.
fn shared_length(model: &Model, own: &Sequence, other: &Sequence) -> usize {
    let is_alike = Arc::ptr_eq(&own.attached, &other.attached) && model.has_same_rope(own.ids.len(), other.ids.len());
    if is_alike && !other.is_stale { common_length(&own.ids[..own.ids.len() - 1], &other.ids) } else { 0 }
}

/// Plans a step with at most `budget` tokens of prompts, and the rows that need only their next token first. A kept
/// sequence that is used moves to the end of `kept`.
pub fn plan_step(model: &Model, rows: &mut [DecoderRow], kept: &mut [Sequence], mut budget: usize) -> Vec<Advance> {
    let mut plan: Vec<Advance> = Vec::new();
    for index in 0..rows.len() {
        let length = rows[index].sequence.ids.len();
        if rows[index].sequence.state.tokens() + 1 == length {
            plan.push(Advance { row: index, end: length, is_branch: false });
            continue;
        }
        if budget == 0 {
            continue;
        }
        let own = &rows[index].sequence;
        let all: Vec<_> = rows.iter().map(|row| &row.sequence).chain(&*kept).collect();
        let mut shared: Vec<_> = all.iter().map(|other| shared_length(model, own, other)).collect();
        shared[index] = 0;
        let source = (0..all.len()).max_by_key(|&other| all[other].state.reusable(shared[other])).unwrap_or(index);
        if all[source].state.reusable(shared[source]) > own.state.tokens() {
            rows[index].sequence.state = all[source].state.beginning(shared[source]);
            source.checked_sub(rows.len()).into_iter().for_each(|used| kept[used..].rotate_left(1));
        }
        let done = rows[index].sequence.state.tokens();
        let is_worth_sharing = |end: usize| end >= done + MIN_SHARED_TOKENS;
        let will_be_ahead = |advance: &Advance| {
            rows[advance.row].sequence.state.tokens() <= done && is_worth_sharing(shared[advance.row])
        };
        if plan.iter().any(will_be_ahead) {
            continue;
        }
        let branch = shared.iter().copied().filter(|&end| is_worth_sharing(end)).min();
        let end = branch.unwrap_or(length).min(done + budget);
        budget -= end - done;
        plan.push(Advance { row: index, end, is_branch: branch == Some(end) });
    }
    plan.sort_by_key(|advance| advance.end > rows[advance.row].sequence.state.tokens() + 1);
    plan
}
