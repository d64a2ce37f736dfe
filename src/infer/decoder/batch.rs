//! [`Decoder`], which holds the rows and steps them together.

use std::sync::Arc;

use super::{
    plan::plan_step,
    request::{Finish, Request, RowId, Update},
    row::{DecoderRow, Sequence, length_limit},
};
use crate::{
    error::Result,
    graph::{KvPool, Pause},
    infer::cached_forward::{Continuation, PassOutput, forward},
    model::Model,
};

/// The most rows that are computed together.
pub const MAX_ROWS: usize = 32;
/// The most prompt tokens to prefill in a step, on a CPU and on a GPU. The other rows wait for that long between two tokens.
const PROMPT_TOKENS: (usize, usize) = (256, 2048);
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

impl Decoder {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Whether a row can join now: if it is the only one, or if there is memory for all of them at their longest.
    ///
    /// In 16 bits a row's logits depend a little on the rows beside it. So this never asks what is free at the moment, or
    /// a resumed run would sample other replies.
    pub fn has_room_for(&self, model: &Model, request: &Request) -> bool {
        let longest = self.rows.iter().map(|row| row.limit).chain([length_limit(request, model)]);
        let bytes = longest.map(|tokens| model.cache_bytes(tokens)).fold(0, u64::saturating_add);
        // The pool grows by half at a time, and the pass itself needs room too.
        let fits = model.spare_memory().is_none_or(|spare| bytes <= spare / 3);
        self.is_empty() || self.rows.len() < MAX_ROWS && fits
    }

    /// Adds a row, which the next step begins to compute.
    pub fn add(&mut self, model: &Model, mut request: Request) -> RowId {
        // Rows with equal adapters and scales share one `Arc`, by which the planner knows that they can share a prefix.
        let mut known = self.rows.iter().map(|row| &row.sequence).chain(&self.kept).map(|sequence| &sequence.attached);
        if let Some(same) =
            known.find(|known| Arc::ptr_eq(known, &request.attached) || known.is_same_as(&request.attached))
        {
            request.attached = same.clone();
        }
        self.rows_added += 1;
        self.rows.push(DecoderRow::new(RowId(self.rows_added), request, model));
        RowId(self.rows_added)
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

    /// If the model's weights have changed, keeps any row from reusing a state that the old ones have given.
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

    fn keep(&mut self, sequence: Sequence) {
        if sequence.is_stale {
            return;
        }
        let of_its_kind: Vec<_> =
            (0..self.kept.len()).filter(|&at| self.kept[at].is_branch == sequence.is_branch).collect();
        if of_its_kind.len() >= MAX_KEPT_PER_KIND {
            self.kept.remove(of_its_kind[0]);
        }
        self.kept.push(sequence);
    }

    /// Runs one forward pass. Each row whose prompt is done gets a token. `pause` is called between layers. After an
    /// error, the rows are as they were.
    pub fn step(&mut self, model: &Model, pause: Pause) -> Result<Vec<Update>> {
        self.follow_weights(model);
        let without_room = self.rows.extract_if(.., |row| row.sequence.ids.len() >= row.limit);
        let mut updates: Vec<_> = without_room.map(|mut row| row.end(Finish::Length)).collect();
        if !updates.is_empty() || self.is_empty() {
            return Ok(updates);
        }
        let compute = model.compute()?;
        let budget = if compute.device.is_cpu() { PROMPT_TOKENS.0 } else { PROMPT_TOKENS.1 };
        let plan = plan_step(model, &mut self.rows, &mut self.kept, budget);
        let (mut continuations, mut rules) = (Vec::new(), Vec::new());
        for advance in &plan {
            let DecoderRow { sequence: Sequence { ids, attached, state, .. }, .. } = &self.rows[advance.row];
            let is_at_end = advance.end == ids.len();
            continuations.push(Continuation { state, ids, end: advance.end, logits: is_at_end.into(), attached });
            rules.extend(is_at_end.then(|| self.rows[advance.row].rule()));
        }
        let PassOutput { states, logits } = forward(model, &mut self.pool, &continuations, pause)?;
        let picked = logits.map(|logits| compute.backend.pick_tokens(&logits, &rules)).transpose()?;
        let mut picked = picked.into_iter().flatten();

        for (advance, state) in plan.iter().zip(states) {
            let row = &mut self.rows[advance.row];
            self.computed_tokens += state.tokens() - row.sequence.state.tokens();
            row.sequence.state = state;
            if advance.end == row.sequence.ids.len() {
                updates.push(row.push(picked.next().flatten(), model));
            } else if advance.is_branch {
                let branch = Sequence { is_branch: true, ..row.sequence.clone() };
                self.keep(branch);
            }
        }
        updates.iter().filter(|update| update.end.is_some()).for_each(|update| self.remove(update.row));
        Ok(updates)
    }
}
