//! [`Decoder`], which holds the rows and steps them together.
//!
//! Rows *take turns* when there may not be room for all of them, and each step then computes only some. A *branch* is a
//! prefix at which prompts diverge. A *scored* row generates nothing, and only gives logits for its prompt.

use std::sync::Arc;

use candle_core::Tensor;

use super::{
    plan::{Advance, plan_step, reuse_prefixes},
    request::{Finish, Request, RowId, Update},
    row::{DecoderRow, Pace, Sequence, reserved_length},
    turns::{MAX_ROWS, Turns, share_step},
};
use crate::{
    error::Result,
    graph::{KvPool, Pause, RowState},
    infer::cached_forward::{Continuation, PassOutput, forward},
    model::Model,
    nn::Attached,
    ops::Picked,
};

/// The most prompt tokens to prefill in a step. The other rows wait for that long between two tokens.
const PROMPT_TOKENS_ON_CPU: usize = 256;
const PROMPT_TOKENS_ON_GPU: usize = 2048;
/// A prompt is long if it needs more than this many steps. While users wait for other replies, it is read in steps that
/// are this many times as short.
const LONG_PROMPT_STEPS: usize = 4;
/// While rows take turns, one step in this many begins with the oldest prompt, and the others with the shortest.
const STEPS_PER_OLDEST_PROMPT: u64 = 4;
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
    /// How many steps there have been in which the rows took turns.
    shared_steps: u64,
    /// The model's [`Model::weights_version`] at the last step.
    weights_version: u64,
    /// How many tokens have gone through the model.
    pub computed_tokens: usize,
}

/// What a step's forward pass has given each row of the plan.
struct StepOutput {
    states: Vec<RowState>,
    outcomes: Vec<Outcome>,
}

/// What a pass has given one row besides its state.
enum Outcome {
    /// It has not come to a token whose logits it needs.
    Unfinished,
    /// A token for each of its rules, or `None` where the logits were not finite.
    Picks(Vec<Option<Picked>>),
    /// The logits of a scored row.
    Logits(Tensor),
}

/// The caches get a third of the spare memory: their pool grows by half at a time, and the pass needs room too.
fn memory_for_caches(model: &Model) -> u64 {
    model.spare_memory().map_or(u64::MAX, |spare| spare / 3)
}

impl Decoder {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Whether a row can join now: if it is the only one, or if there is memory for all of them at their expected lengths.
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

        let mut bytes = model.cache_bytes(reserved_length(request, model));
        for row in &self.rows {
            bytes = bytes.saturating_add(model.cache_bytes(row.claimed_length()));
        }
        bytes <= memory_for_caches(model)
    }

    /// Adds a row, which the next step begins to compute.
    pub fn add(&mut self, model: &Model, request: Request) -> RowId {
        self.add_at_pace(model, request, Pace::InOrder)
    }

    /// Adds a row. One that is alone is not counted when memory is shared out, so there must be few such rows.
    pub(super) fn add_at_pace(&mut self, model: &Model, mut request: Request, pace: Pace) -> RowId {
        // Rows with equal adapters and scales share one `Arc`, by which the planner knows that they can share a prefix.
        if let Some(equal) = self.find_equal_adapters(&request.attached) {
            request.attached = equal.clone();
        }

        self.rows_added += 1;
        let id = RowId(self.rows_added);
        self.rows.push(DecoderRow::new(id, request, pace, model));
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
        // A row that has left before its first turn must not push out a prefix that has been computed.
        if sequence.is_stale || sequence.state.tokens() == 0 {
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

    /// Runs one forward pass for all the rows but those that are alone. Each whose prompt is done gets a token. `pause`
    /// is called between layers. After an error, the rows are as they were.
    pub fn step(&mut self, model: &Model, pause: Pause) -> Result<Vec<Update>> {
        self.step_rows(model, |row| row.pace != Pace::Alone, pause)
    }

    /// Runs one forward pass for this row only.
    pub fn step_alone(&mut self, model: &Model, id: RowId, pause: Pause) -> Result<Vec<Update>> {
        self.step_rows(model, |row| row.id == id, pause)
    }

    fn step_rows(&mut self, model: &Model, is_due: impl Fn(&DecoderRow) -> bool, pause: Pause) -> Result<Vec<Update>> {
        self.follow_weights(model);
        let ended = self.end_idle_rows();
        let due: Vec<usize> = (0..self.rows.len()).filter(|&index| is_due(&self.rows[index])).collect();
        if !ended.is_empty() || due.is_empty() {
            return Ok(ended);
        }

        let budget = if model.compute()?.device.is_cpu() { PROMPT_TOKENS_ON_CPU } else { PROMPT_TOKENS_ON_GPU };
        let plan = if due.iter().any(|&index| self.rows[index].needs_turns()) {
            self.plan_in_turns(model, &due, budget)
        } else {
            plan_step(model, &mut self.rows, &due, &mut self.kept, budget)
        };
        let output = self.run_pass(model, &plan, pause)?;
        let updates = self.advance_rows(model, &plan, output);

        for update in &updates {
            if update.end.is_some() {
                self.remove(update.row);
            }
        }
        Ok(updates)
    }

    /// Plans a step in which the rows at the indices `asking` take turns, so that none of them holds up the rest.
    fn plan_in_turns(&mut self, model: &Model, asking: &[usize], mut budget: usize) -> Vec<Advance> {
        let demands: Vec<_> = asking.iter().map(|&index| self.rows[index].demand(index, model)).collect();
        let Turns { mut due, displaced } = share_step(&demands, memory_for_caches(model));
        // These rows free their caches for the others, and compute them again when their turn comes.
        for index in displaced {
            self.rows[index].sequence.state = RowState::default();
        }

        // What is left of a prompt is known only once the row has taken over what others have computed of it.
        reuse_prefixes(model, &mut self.rows, &due, &mut self.kept);
        let left = |index: &usize| self.rows[*index].tokens_to_compute();
        self.shared_steps += 1;
        if !self.shared_steps.is_multiple_of(STEPS_PER_OLDEST_PROMPT) {
            due.sort_by_key(left);
        }

        // A row whose prompt is done has only its newest token left to compute.
        let is_any_generating = due.iter().any(|index| left(index) == 1);
        let has_long_prompt = due.iter().any(|index| left(index) > LONG_PROMPT_STEPS * budget);
        if is_any_generating && has_long_prompt {
            budget /= LONG_PROMPT_STEPS;
        }
        plan_step(model, &mut self.rows, &due, &mut self.kept, budget)
    }

    /// Removes the rows that may not have even one new token, and returns their last updates.
    fn end_idle_rows(&mut self) -> Vec<Update> {
        let mut updates = Vec::new();
        for mut row in self.rows.extract_if(.., |row| row.is_idle()) {
            updates.push(row.end(Finish::Length));
        }
        updates
    }

    /// Computes what the plan says, and changes no row.
    fn run_pass(&mut self, model: &Model, plan: &[Advance], pause: Pause) -> Result<StepOutput> {
        let mut continuations = Vec::new();
        for advance in plan {
            let row = &self.rows[advance.row];
            let Sequence { ids, attached, state, .. } = &row.sequence;
            let logits = row.logits_up_to(advance.end);
            continuations.push(Continuation { state, ids, end: advance.end, logits, attached });
        }

        let PassOutput { states, logits } = forward(model, &mut self.pool, &continuations, pause)?;
        let outcomes = match logits {
            Some(logits) => self.outcomes_of(model, plan, &logits)?,
            None => plan.iter().map(|_| Outcome::Unfinished).collect(),
        };
        Ok(StepOutput { states, outcomes })
    }

    /// Picks the tokens of all the rows at once from their `logits`, and gives the scored rows theirs.
    fn outcomes_of(&self, model: &Model, plan: &[Advance], logits: &Tensor) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::new();
        let mut rules = Vec::new();
        // The rows of `logits` from which a token is picked.
        let mut picked_from: Vec<u32> = Vec::new();
        let mut start = 0;
        for advance in plan {
            let row = &self.rows[advance.row];
            let count = row.logits_up_to(advance.end);
            if count == 0 {
                outcomes.push(Outcome::Unfinished);
                continue;
            }

            if row.request.scored_tokens.is_some() {
                outcomes.push(Outcome::Logits(logits.narrow(0, start, count)?));
            } else {
                outcomes.push(Outcome::Picks(vec![None; count]));
                rules.extend(row.rules(advance.end));
                picked_from.extend(start as u32..(start + count) as u32);
            }
            start += count;
        }
        if rules.is_empty() {
            return Ok(outcomes);
        }

        let mut logits = logits.clone();
        if picked_from.len() < start {
            logits = logits.index_select(&Tensor::new(picked_from, logits.device())?, 0)?;
        }
        let mut picked = model.compute()?.backend.pick_tokens(&logits, &rules)?.into_iter();
        for outcome in &mut outcomes {
            if let Outcome::Picks(picks) = outcome {
                picks.fill_with(|| picked.next().flatten());
            }
        }
        Ok(outcomes)
    }

    /// Gives the rows of the plan their new states and tokens, and keeps the prefixes at which prompts diverge.
    fn advance_rows(&mut self, model: &Model, plan: &[Advance], output: StepOutput) -> Vec<Update> {
        let mut updates = Vec::new();
        for ((advance, state), outcome) in plan.iter().zip(output.states).zip(output.outcomes) {
            let row = &mut self.rows[advance.row];
            self.computed_tokens += state.tokens() - row.sequence.state.tokens();

            match outcome {
                Outcome::Picks(picks) => updates.extend(row.accept(state, picks, model)),
                Outcome::Logits(logits) => updates.push(row.end_with_logits(state, logits)),
                Outcome::Unfinished => {
                    row.sequence.state = state;
                    if advance.is_branch {
                        let branch = Sequence { is_branch: true, ..row.sequence.clone() };
                        self.keep(branch);
                    }
                }
            }
        }
        updates
    }
}
