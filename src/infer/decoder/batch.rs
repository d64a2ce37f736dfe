//! [`Decoder`], which holds the rows and steps them together.

use std::sync::Arc;

use super::{
    plan::{Advance, plan_step},
    request::{Finish, Request, RowId, Update},
    row::{DecoderRow, Sequence, length_limit},
};
use crate::{
    error::Result,
    graph::{KvPool, Pause, RowState},
    infer::cached_forward::{Continuation, PassOutput, forward},
    model::Model,
    nn::Attached,
    ops::Picked,
};

/// The most rows that are computed together.
pub const MAX_ROWS: usize = 32;
/// The most prompt tokens to prefill in a step. The other rows wait for that long between two tokens.
const PROMPT_TOKENS_ON_CPU: usize = 256;
const PROMPT_TOKENS_ON_GPU: usize = 2048;
/// How many shared prefixes are kept for later rows to reuse, and also how many finished rows. They are counted
/// separately, so that a run of finished rows does not push out the system prompt.
const MAX_KEPT_PER_KIND: usize = 3;

/// Generates for rows that join and leave between steps. Every call must be given the same model.
#[derive(Default)]
pub struct Decoder {
    pool: KvPool,
    rows: Vec<DecoderRow>,
    /// The prefix cache. The sequence that was used least recently comes first.
    kept: Vec<Sequence>,
    rows_added: u64,
    /// The model's [`Model::weights_version`] at the last step.
    weights_version: u64,
    /// How many tokens have gone through the model.
    pub computed_tokens: usize,
}

/// What a step's forward pass has given.
struct StepOutput {
    /// The new state of each row of the plan.
    states: Vec<RowState>,
    /// A token for each row of the plan that was computed to its end, or `None` if its logits were not finite.
    picked: Vec<Option<Picked>>,
}

impl Decoder {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Whether a row can join now: if it is the only one, or if there is memory for all of them at their longest.
    ///
    /// In 16 bits a row's logits depend a little on the rows beside it. So this never asks what is free at the moment, or
    /// a resumed run would sample other replies.
    pub fn has_room_for(&self, model: &Model, request: &Request) -> bool {
        if self.is_empty() {
            return true;
        }
        if self.rows.len() >= MAX_ROWS {
            return false;
        }

        let mut bytes = model.cache_bytes(length_limit(request, model));
        for row in &self.rows {
            bytes = bytes.saturating_add(model.cache_bytes(row.limit));
        }
        // The caches get a third of the spare memory: their pool grows by half at a time, and the pass needs room too.
        model.spare_memory().is_none_or(|spare| bytes <= spare / 3)
    }

    /// Adds a row, which the next step begins to compute.
    pub fn add(&mut self, model: &Model, mut request: Request) -> RowId {
        // Rows with equal adapters and scales share one `Arc`, by which the planner knows that they can share a prefix.
        if let Some(equal) = self.find_equal_adapters(&request.attached) {
            request.attached = equal.clone();
        }

        self.rows_added += 1;
        let id = RowId(self.rows_added);
        self.rows.push(DecoderRow::new(id, request, model));
        id
    }

    fn find_equal_adapters(&self, wanted: &Arc<Attached>) -> Option<&Arc<Attached>> {
        let sequences = self.rows.iter().map(|row| &row.sequence).chain(&self.kept);
        let mut known = sequences.map(|sequence| &sequence.attached);
        known.find(|attached| Arc::ptr_eq(attached, wanted) || attached.is_same_as(wanted))
    }

    /// Removes a row before its end, if it is still there.
    pub fn remove(&mut self, id: RowId) {
        if let Some(index) = self.rows.iter().position(|row| row.id == id) {
            let row = self.rows.remove(index);
            self.keep(row.sequence);
        }
    }

    /// Whether its last step was with the weights that the model has now.
    pub fn has_current_weights(&self, model: &Model) -> bool {
        self.weights_version == model.weights_version()
    }

    /// If the model's weights have changed, makes sure that no row reuses a state that the old weights have given.
    fn follow_weights(&mut self, model: &Model) {
        if self.has_current_weights(model) {
            return;
        }
        self.weights_version = model.weights_version();

        self.kept.clear();
        for row in &mut self.rows {
            row.sequence.is_stale = row.sequence.state.tokens() > 0;
        }
    }

    /// Adds a sequence to the prefix cache. If its kind is full, it replaces the one that was used least recently.
    fn keep(&mut self, sequence: Sequence) {
        if sequence.is_stale {
            return;
        }

        let is_same_kind = |kept: &Sequence| kept.is_branch == sequence.is_branch;
        let count = self.kept.iter().filter(|kept| is_same_kind(kept)).count();
        if count >= MAX_KEPT_PER_KIND
            && let Some(oldest) = self.kept.iter().position(is_same_kind)
        {
            self.kept.remove(oldest);
        }
        self.kept.push(sequence);
    }

    /// Runs one forward pass. Each row whose prompt is done gets a token. `pause` is called between layers. After an
    /// error, the rows are as they were.
    pub fn step(&mut self, model: &Model, pause: Pause) -> Result<Vec<Update>> {
        self.follow_weights(model);
        let ended = self.end_rows_without_room();
        if !ended.is_empty() || self.is_empty() {
            return Ok(ended);
        }

        let budget = if model.compute()?.device.is_cpu() { PROMPT_TOKENS_ON_CPU } else { PROMPT_TOKENS_ON_GPU };
        let plan = plan_step(model, &mut self.rows, &mut self.kept, budget);
        let output = self.run_pass(model, &plan, pause)?;
        let updates = self.advance_rows(model, &plan, output);

        for update in &updates {
            if update.end.is_some() {
                self.remove(update.row);
            }
        }
        Ok(updates)
    }

    /// Removes the rows that may not have even one new token, and returns their last updates.
    fn end_rows_without_room(&mut self) -> Vec<Update> {
        let mut updates = Vec::new();
        for mut row in self.rows.extract_if(.., |row| row.is_full()) {
            updates.push(row.end(Finish::Length));
        }
        updates
    }

    /// Computes what the plan says, and changes no row.
    fn run_pass(&mut self, model: &Model, plan: &[Advance], pause: Pause) -> Result<StepOutput> {
        let mut continuations = Vec::new();
        let mut rules = Vec::new();
        for advance in plan {
            let row = &self.rows[advance.row];
            let Sequence { ids, attached, state, .. } = &row.sequence;

            // Only a row that is computed to its end gets a new token, from the logits of its last.
            let mut logit_count = 0;
            if advance.end == ids.len() {
                logit_count = 1;
                rules.push(row.rule());
            }
            continuations.push(Continuation { state, ids, end: advance.end, logits: logit_count, attached });
        }

        let PassOutput { states, logits } = forward(model, &mut self.pool, &continuations, pause)?;
        let picked = match logits {
            Some(logits) => model.compute()?.backend.pick_tokens(&logits, &rules)?,
            None => Vec::new(),
        };
        Ok(StepOutput { states, picked })
    }

    /// Gives the rows of the plan their new states and tokens, and keeps the prefixes at which prompts diverge.
    fn advance_rows(&mut self, model: &Model, plan: &[Advance], output: StepOutput) -> Vec<Update> {
        let mut updates = Vec::new();
        let mut picked = output.picked.into_iter();
        for (advance, state) in plan.iter().zip(output.states) {
            let row = &mut self.rows[advance.row];
            self.computed_tokens += state.tokens() - row.sequence.state.tokens();
            row.sequence.state = state;

            if advance.end == row.sequence.ids.len() {
                let token = picked.next().flatten();
                updates.push(row.push(token, model));
            } else if advance.is_branch {
                let branch = Sequence { is_branch: true, ..row.sequence.clone() };
                self.keep(branch);
            }
        }
        updates
    }
}
