//! Measures the largest batch that a run will train on.

use crate::{
    config::{ObjectiveName, TrainConfig},
    data::Dataset,
    eval::preference::pair_batch,
    ops::Packing,
    train::{
        objective::{KEPT_REPLY_TOKENS, KeepPace},
        plan::RunPlan,
        ranks,
    },
};

/// How many of the first epoch's batches are measured. The batch with the longest row is always measured too.
const BATCHES_MEASURED: usize = 2000;
/// No device holds a batch this large. Counting no further keeps the estimate's products from overflowing.
const MAX_TOKENS: usize = 1 << 30;

/// The sizes of a batch that decide its memory.
#[derive(Clone, Copy, Default)]
pub struct BatchSize {
    /// The tokens after packing.
    pub tokens: usize,
    /// The tokens that count towards the loss.
    pub trained: usize,
    /// The number of rows times the length of the longest.
    pub padded: usize,
    pub longest: usize,
}

impl BatchSize {
    /// The maximum of each size over the measured batches.
    pub fn largest(plan: &RunPlan, config: &TrainConfig) -> Self {
        let largest = Self::largest_of_objective(plan, config);
        let Some(data) = &plan.corpus.keep else { return largest };

        let rows = ranks::per_rank_batch_size(config.train_batch_size.get()).min(KeepPace::of(plan, data).rows);
        let longest = data.stats.longest + KEPT_REPLY_TOKENS;
        let tokens = rows * longest;
        largest.max(Self { tokens, trained: tokens, padded: tokens, longest })
    }

    fn largest_of_objective(plan: &RunPlan, config: &TrainConfig) -> Self {
        if config.objective == ObjectiveName::Grpo {
            return Self::largest_sampled(plan, config);
        }

        let data = &plan.corpus.train;
        let first_epoch = 0;
        let order = plan.schedule().order(config, first_epoch);
        let rows_in_a_batch = ranks::per_rank_batch_size(config.train_batch_size.get());
        let place_of_longest = (0..order.len()).max_by_key(|&place| data.sequence(order[place]).len()).unwrap_or(0);
        let batch_of_longest = place_of_longest / rows_in_a_batch;

        let mut largest = Self::default();
        for (index, rows) in order.chunks(rows_in_a_batch).enumerate() {
            if index >= BATCHES_MEASURED && index != batch_of_longest {
                continue;
            }
            let size = if config.objective.takes_pairs() {
                Self::of_pairs(plan, config, rows)
            } else {
                Self::of_rows(data, rows).with_written_replies(plan, config, rows)
            };
            largest = largest.max(size);
        }
        largest
    }

    /// A batch whose rows all have `max_seq_length` trained tokens.
    pub fn of_full_rows(config: &TrainConfig) -> Self {
        let longest = config.assumed_row_length();
        let sides = if config.objective.takes_pairs() { 2 } else { 1 };
        let rows = ranks::per_rank_batch_size(config.train_batch_size.get());
        let tokens = longest.saturating_mul(sides).saturating_mul(rows).min(MAX_TOKENS);
        Self { tokens, trained: tokens, padded: tokens, longest }
    }

    fn of_rows(data: &Dataset, rows: &[usize]) -> Self {
        let ids: Vec<_> = rows.iter().map(|&index| data.sequence(index).ids()).collect();
        let slices: Vec<_> = ids.iter().map(Vec::as_slice).collect();
        let (_, packed_ids) = Packing::of(&slices);

        let longest = ids.iter().map(Vec::len).max().unwrap_or(0);
        let trained = rows.iter().map(|&index| data.sequence(index).trained().count()).sum();
        Self { tokens: packed_ids.len(), trained, padded: rows.len() * longest, longest }
    }

    /// This size, when each of the rows that lack a reply has got one of the greatest length.
    fn with_written_replies(self, plan: &RunPlan, config: &TrainConfig, rows: &[usize]) -> Self {
        let unanswered = rows.iter().filter(|&&index| plan.corpus.train.is_unanswered(index)).count();
        if unanswered == 0 {
            return self;
        }

        let reply_length = config.max_completion_length.get().min(plan.model.room_after(self.longest));
        let written = unanswered * reply_length;
        let longest = self.longest + reply_length;
        Self { tokens: self.tokens + written, trained: self.trained + written, padded: rows.len() * longest, longest }
    }

    fn of_pairs(plan: &RunPlan, config: &TrainConfig, pairs: &[usize]) -> Self {
        let batch = pair_batch(&plan.model, config, &plan.corpus.train, pairs);
        let longest = batch.packing.lengths().iter().copied().max().unwrap_or(0);
        Self { tokens: batch.ids.len(), trained: batch.targets.len(), padded: 2 * pairs.len() * longest, longest }
    }

    /// A batch of the longest prompt, with every reply at its limit.
    fn largest_sampled(plan: &RunPlan, config: &TrainConfig) -> Self {
        let data = &plan.corpus.train;
        // A prompt's length is the position of its row's first trained token.
        let prompt_lengths = (0..data.len()).filter_map(|index| data.sequence(index).trained().next());
        let prompt_length = prompt_lengths.max().unwrap_or(0);
        let reply_length = config.max_completion_length.get().min(plan.model.room_after(prompt_length));

        let replies = ranks::per_rank_batch_size(config.train_batch_size.get());
        let groups_in_a_step = config.rows_in_a_step() / config.num_generations;
        // A batch has the prompt of each group that it takes replies from. One more is counted, because replies that
        // get no pass leave room for those of another group.
        let prompts = (replies.div_ceil(config.num_generations) + 1).min(groups_in_a_step);

        let trained = replies * reply_length;
        let longest = prompt_length + reply_length;
        Self { tokens: prompts * prompt_length + trained, trained, padded: replies * longest, longest }
    }

    fn max(self, other: Self) -> Self {
        Self {
            tokens: self.tokens.max(other.tokens),
            trained: self.trained.max(other.trained),
            padded: self.padded.max(other.padded),
            longest: self.longest.max(other.longest),
        }
    }
}
