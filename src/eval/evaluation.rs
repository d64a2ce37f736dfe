//! [`Evaluation`], which computes one model's losses and greedy replies on the sequences of one set.
//!
//! A step is one forward pass. The worker takes steps between the layers of training, and [`Evaluation::run`] takes them
//! all at once.

use std::collections::VecDeque;

use super::{
    Criterion, Outcome,
    generation::{EndedReply, Generated, Generation, OPEN_REPLY_TOKENS, REASONING_TOKENS, ReplyLimits},
    judged_loss,
    preference::PAIRS_IN_A_BATCH,
    rewards::ReplyToReward,
    teaching::SEQUENCES_IN_A_BATCH,
};
use crate::{
    data::{Lesson, LoadedSet, Reference},
    error::Result,
    graph::Pause,
    infer::{Constraint, MAX_ROWS, Request, Runner, Sampling, SharedDecoder},
    report::{ProgressReport, Reporter},
};

/// How many sequences the losses go ahead of the replies. It is as many as the decoder computes together.
const LOSSES_AHEAD: usize = MAX_ROWS;
/// Replies are rewarded when so many have ended, or when no other is pending.
const REWARDED_AT_ONCE: usize = 16;

/// What is computed for each sequence.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// Its loss. Of a preference pair, that is the chosen side's.
    Loss,
    /// Its loss, and for a preference pair the rejected side's too.
    LossOfBothSides,
    Reply,
    /// The losses of both sides, and the reply.
    Everything,
}

impl Scope {
    fn has_replies(self) -> bool {
        matches!(self, Self::Reply | Self::Everything)
    }
}

/// At most `limit` of `count` indices, evenly spaced. The first rows of a sorted file would all be of one kind.
pub fn spread(count: usize, limit: usize) -> Vec<usize> {
    let taken = count.min(limit);
    (0..taken).map(|index| index * count / taken).collect()
}

/// The replies to one sequence, which are generated one after another. Each follows the sequence's own earlier turns.
struct SequenceReplies {
    place: usize,
    references: Vec<Reference>,
    /// Those that have ended.
    replies: Vec<Generated>,
    /// All the tokens of the last of those.
    last_ids: Vec<u32>,
}

/// A sequence whose next reply is in the decoder.
struct PendingReply {
    sequence: SequenceReplies,
    generation: Generation,
}

/// An evaluation that is under way. A *place* is an index among the sequences that it evaluates.
pub struct Evaluation {
    runner: Runner,
    set: LoadedSet,
    /// The index in the set of the sequence at each place.
    sequences: Vec<usize>,
    scope: Scope,
    criterion: Criterion,
    /// What holds each reply to a schema.
    constraint: Option<Constraint>,
    /// How many tokens longer a reply may be for its reasoning.
    reasoning_tokens: usize,
    batch_size: usize,
    outcomes: Vec<Outcome>,
    /// How many of the first places need no more work on their loss.
    scored: usize,
    /// How many of the first places have their replies, have them under way, or need none.
    requested: usize,
    /// The sequences whose next reply waits for room in the decoder.
    waiting: VecDeque<SequenceReplies>,
    pending: Vec<PendingReply>,
    /// The replies that wait for their rewards. They are not among the outcomes until they have those.
    unrewarded: Vec<SequenceReplies>,
    /// The places whose outcomes have changed since [`Self::take_changes`].
    changed: Vec<usize>,
}

impl Evaluation {
    /// An evaluation of all the set's sequences. Losses are computed for `batch_size` of them at once.
    pub fn new(runner: Runner, set: &LoadedSet, scope: Scope, batch_size: usize) -> Self {
        Self::of_sequences(runner, set, (0..set.data.len()).collect(), scope, batch_size)
    }

    /// An evaluation of the sequences that have these indices in the set.
    pub fn of_sequences(
        runner: Runner,
        set: &LoadedSet,
        sequences: Vec<usize>,
        scope: Scope,
        batch_size: usize,
    ) -> Self {
        let count = sequences.len();
        Self {
            runner,
            set: set.clone(),
            sequences,
            scope,
            criterion: Criterion::Loss,
            constraint: None,
            reasoning_tokens: REASONING_TOKENS,
            batch_size,
            outcomes: vec![Outcome::default(); count],
            scored: if scope == Scope::Reply { count } else { 0 },
            requested: if scope.has_replies() { 0 } else { count },
            waiting: VecDeque::new(),
            pending: Vec::new(),
            unrewarded: Vec::new(),
            changed: Vec::new(),
        }
    }

    /// Makes it also compute the figures of the set's criterion, whatever its scope.
    pub fn judged_by(mut self, criterion: &Criterion) -> Self {
        match criterion {
            Criterion::Loss => {}
            // The size is fixed because a figure's last bits depend on what shares its batch.
            Criterion::Preference(_) => self.batch_size = PAIRS_IN_A_BATCH,
            Criterion::Teacher(_) => self.batch_size = SEQUENCES_IN_A_BATCH,
            // Rewards need replies, even in a scope that has marked every place as needing none.
            Criterion::Rewards(_) => self.requested = 0,
        }
        self.criterion = criterion.clone();
        self
    }

    /// Holds each reply to a constraint, if there is one.
    pub fn constrained_by(self, constraint: Option<Constraint>) -> Self {
        Self { constraint, ..self }
    }

    /// Sets how many tokens longer a reply may be for its reasoning.
    pub fn with_reasoning_tokens(self, reasoning_tokens: usize) -> Self {
        Self { reasoning_tokens, ..self }
    }

    /// Goes on from the outcomes of an equal evaluation that was abandoned.
    pub fn resuming(mut self, outcomes: Vec<Outcome>) -> Self {
        if outcomes.len() == self.outcomes.len() {
            // Losses are computed in order, so the outcomes that have one come first.
            let with_loss = outcomes.partition_point(|outcome| outcome.loss.is_some());
            self.scored = self.scored.max(with_loss);
            self.outcomes = outcomes;
        }
        self
    }

    pub fn outcomes(&self) -> &[Outcome] {
        &self.outcomes
    }

    /// The [`judged_loss`] of what has been scored.
    pub fn mean_loss(&self) -> f64 {
        judged_loss(&self.outcomes)
    }

    /// How many places it has begun to work on, or has finished.
    pub fn begun(&self) -> usize {
        self.scored.min(self.requested)
    }

    pub fn is_finished(&self) -> bool {
        self.begun() == self.sequences.len() && self.under_way() == 0 && self.unrewarded.is_empty()
    }

    /// How many of the places that it has begun still lack a reply.
    fn under_way(&self) -> usize {
        self.waiting.len() + self.pending.len()
    }

    /// Takes every step, in a decoder of its own. `pause` is called between layers.
    pub fn run(mut self, pause: Pause, reporter: &dyn Reporter) -> Result<Vec<Outcome>> {
        let mut decoder = SharedDecoder::default();
        while !self.is_finished() {
            let done = self.begun().saturating_sub(self.under_way());
            reporter.progress(ProgressReport::count("scoring", done, self.sequences.len()))?;
            self.step(&mut decoder, pause)?;
        }
        Ok(self.outcomes)
    }

    /// As [`Self::run`], for a command that has nothing else to do.
    pub fn run_to_end(self, reporter: &dyn Reporter) -> Result<Vec<Outcome>> {
        self.run(&mut || Ok(()), reporter)
    }

    /// Scores a batch, rewards some replies, or generates a token of each pending reply. If `pause` cancels the step, it can
    /// be taken again.
    pub fn step(&mut self, decoder: &mut SharedDecoder, pause: Pause) -> Result<()> {
        let losses_due = self.sequences.len().min(self.requested + LOSSES_AHEAD);
        if self.scored < losses_due {
            return self.score_batch(pause);
        }

        let enough_to_reward = if self.pending.is_empty() { 1 } else { REWARDED_AT_ONCE };
        if self.unrewarded.len() >= enough_to_reward {
            return self.reward_replies(pause);
        }

        self.request_replies(decoder)?;
        if !self.is_finished() {
            decoder.step(pause)?;
        }
        self.collect_replies()
    }

    /// The places whose outcomes have changed since the last call. Another job's step of the decoder may have ended a
    /// reply.
    pub fn take_changes(&mut self) -> Result<Vec<usize>> {
        self.collect_replies()?;
        Ok(std::mem::take(&mut self.changed))
    }

    fn score_batch(&mut self, pause: Pause) -> Result<()> {
        let places = self.scored..self.sequences.len().min(self.scored + self.batch_size);
        let sequences = &self.sequences[places.clone()];
        let outcomes = &mut self.outcomes[places.clone()];
        let data = &self.set.data;

        // Either every sequence has a rejected side, or none has.
        let has_pairs = data.rejected(0).is_some();
        if let Criterion::Preference(preference) = &self.criterion {
            for (outcome, pair) in outcomes.iter_mut().zip(preference.judge(&self.runner, data, sequences, pause)?) {
                outcome.loss = Some(pair.replies.chosen);
                outcome.rejected_loss = Some(pair.replies.rejected);
                outcome.verdict = Some(pair.verdict());
            }
        } else if let Criterion::Teacher(judge) = &self.criterion {
            // A mix is judged as it stands, so a slider's second side is left out.
            let lessons: Vec<_> = sequences.iter().map(|&sequence| Lesson { sequence, side: 0 }).collect();
            for (outcome, score) in outcomes.iter_mut().zip(judge.judge(&self.runner, &self.set, &lessons, pause)?) {
                outcome.loss = Some(score.loss);
                outcome.divergence = Some(score.divergence);
            }
        } else if has_pairs && self.scope != Scope::Loss {
            for (outcome, pair) in outcomes.iter_mut().zip(self.runner.pair_losses(data, sequences, pause)?) {
                outcome.loss = Some(pair.chosen);
                outcome.rejected_loss = Some(pair.rejected);
            }
        } else {
            for (outcome, loss) in outcomes.iter_mut().zip(self.runner.sequence_losses(data, sequences, pause)?) {
                outcome.loss = Some(loss);
            }
        }

        self.scored = places.end;
        self.changed.extend(places);
        Ok(())
    }

    /// Adds the next replies to the decoder, for as long as it has room.
    fn request_replies(&mut self, decoder: &mut SharedDecoder) -> Result<()> {
        while let Some(sequence) = self.waiting.pop_front().or_else(|| self.begin_next_sequence()) {
            let reference = &sequence.references[sequence.replies.len()];
            let limits = self.limits_for(reference);
            let request = self.request_for(sequence.place, reference, limits)?;

            let Some(stream) = decoder.try_add(&self.runner.model, &request) else {
                self.waiting.push_front(sequence);
                break;
            };
            self.pending.push(PendingReply { sequence, generation: Generation::new(stream, request.reader, limits) });
        }
        Ok(())
    }

    /// Takes on the next place that has no replies.
    fn begin_next_sequence(&mut self) -> Option<SequenceReplies> {
        while self.requested < self.sequences.len() {
            let place = self.requested;
            self.requested += 1;
            if !self.outcomes[place].replies.is_empty() {
                continue;
            }

            let mut references = self.set.data.references(self.sequences[place], &self.set.encoder);
            if !self.scope.has_replies() {
                // Only the last reply is rewarded.
                references.drain(..references.len() - 1);
            }
            return Some(SequenceReplies { place, references, replies: Vec::new(), last_ids: Vec::new() });
        }
        None
    }

    fn limits_for(&self, reference: &Reference) -> ReplyLimits {
        let mut limits = ReplyLimits::default();
        if self.scope.has_replies() {
            limits.answer = if reference.is_absent { OPEN_REPLY_TOKENS } else { reference.answer_limit() };
            limits.reasoning = self.reasoning_tokens;
        }
        if let Criterion::Rewards(rewards) = &self.criterion {
            limits.rewarded = rewards.reply_limit();
        }
        limits
    }

    /// The request for the reply that is compared with one of the references of the sequence at `place`.
    fn request_for(&self, place: usize, reference: &Reference, limits: ReplyLimits) -> Result<Request> {
        let mut prompt = self.set.data.sequence(self.sequences[place]).ids();
        prompt.truncate(reference.prompt_tokens);

        let sampling = Sampling::greedy(limits.with_reasoning());
        let mut request = Request::reply(prompt, self.runner.attached.clone(), &self.set.encoder, sampling);
        request.reader = self.set.data.reply_reader(self.sequences[place], &request.prompt, &self.set.encoder);
        request.expected_tokens = Some(limits.without_reasoning());
        if let Some(constraint) = &self.constraint {
            request.constrain(constraint)?;
        }
        Ok(request)
    }

    /// Takes the replies that have ended out of the decoder.
    fn collect_replies(&mut self) -> Result<()> {
        for mut pending in std::mem::take(&mut self.pending) {
            match pending.generation.poll(&self.set.encoder)? {
                Some(reply) => self.add_reply(pending.sequence, reply),
                None => self.pending.push(pending),
            }
        }
        Ok(())
    }

    fn add_reply(&mut self, mut sequence: SequenceReplies, EndedReply { ids, compared }: EndedReply) {
        sequence.replies.push(compared);
        sequence.last_ids = ids;

        if sequence.replies.len() < sequence.references.len() {
            self.waiting.push_back(sequence);
        } else if self.criterion.has_rewards() {
            self.unrewarded.push(sequence);
        } else {
            self.store_replies(sequence);
        }
    }

    fn reward_replies(&mut self, pause: Pause) -> Result<()> {
        let Criterion::Rewards(rewards) = &self.criterion else {
            return Ok(());
        };
        let mut replies = Vec::new();
        for SequenceReplies { place, last_ids, .. } in &self.unrewarded {
            replies.push(ReplyToReward { sequence: self.sequences[*place], ids: last_ids });
        }
        let rewarded = rewards.score(&self.set, &replies, pause)?;

        for (sequence, rewarded) in std::mem::take(&mut self.unrewarded).into_iter().zip(rewarded) {
            self.outcomes[sequence.place].rewarded = Some(rewarded);
            self.store_replies(sequence);
        }
        Ok(())
    }

    fn store_replies(&mut self, SequenceReplies { place, replies, .. }: SequenceReplies) {
        if self.scope.has_replies() {
            self.outcomes[place].replies = replies;
        }
        self.changed.push(place);
    }
}
