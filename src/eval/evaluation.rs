//! [`Evaluation`], which computes one model's losses and greedy replies on the sequences of one set.
//!
//! A step is one forward pass. The worker takes steps between the layers of training, and [`Evaluation::run`] takes them
//! all at once.

use super::{Criterion, Outcome, judged_loss, preference::PAIRS_IN_A_BATCH, rewards::ReplyToReward};
use crate::{
    data::LoadedSet,
    error::Result,
    graph::Pause,
    infer::{MAX_ROWS, Reply, ReplyStream, Request, Runner, Sampling, SharedDecoder},
    report::{ProgressReport, Reporter},
};

/// How far the losses go ahead of the replies.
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

/// A reply that is in the decoder.
struct PendingReply {
    place: usize,
    stream: ReplyStream,
}

/// A reply that has left the decoder.
struct EndedReply {
    place: usize,
    ids: Vec<u32>,
    text: String,
}

/// An evaluation that is under way. A *place* is an index among the sequences that it evaluates.
pub struct Evaluation {
    runner: Runner,
    set: LoadedSet,
    /// The index in the set of the sequence at each place.
    sequences: Vec<usize>,
    scope: Scope,
    criterion: Criterion,
    batch_size: usize,
    outcomes: Vec<Outcome>,
    /// How many of the first places need no more work on their loss.
    scored: usize,
    /// How many of the first places have their reply, have it pending, or need none.
    requested: usize,
    pending: Vec<PendingReply>,
    /// The replies that wait for their rewards. They are not among the outcomes until they have those.
    unrewarded: Vec<EndedReply>,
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
            batch_size,
            outcomes: vec![Outcome::default(); count],
            scored: if scope == Scope::Reply { count } else { 0 },
            requested: if scope.has_replies() { 0 } else { count },
            pending: Vec::new(),
            unrewarded: Vec::new(),
            changed: Vec::new(),
        }
    }

    /// Makes it also compute the figures of the set's criterion, whatever its scope.
    pub fn judged_by(mut self, criterion: &Criterion) -> Self {
        match criterion {
            Criterion::Loss => {}
            Criterion::Preference(_) => self.batch_size = PAIRS_IN_A_BATCH,
            Criterion::Rewards(_) => self.requested = 0,
        }
        self.criterion = criterion.clone();
        self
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
        self.begun() == self.sequences.len() && self.pending.is_empty() && self.unrewarded.is_empty()
    }

    /// Takes every step, in a decoder of its own. `pause` is called between layers.
    pub fn run(mut self, pause: Pause, reporter: &dyn Reporter) -> Result<Vec<Outcome>> {
        let mut decoder = SharedDecoder::default();
        while !self.is_finished() {
            let done = self.begun().saturating_sub(self.pending.len());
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

        self.request_replies(decoder);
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

    /// Adds the next sequences that have no reply to the decoder, for as long as it has room.
    fn request_replies(&mut self, decoder: &mut SharedDecoder) {
        while self.requested < self.sequences.len() {
            let place = self.requested;
            if self.outcomes[place].reply.is_none() {
                let request = self.request_for(self.sequences[place]);
                let Some(stream) = decoder.try_add(&self.runner.model, &request) else {
                    return;
                };
                self.pending.push(PendingReply { place, stream });
            }
            self.requested += 1;
        }
    }

    /// The request for the last reply of the sequence with this index in the set.
    fn request_for(&self, index: usize) -> Request {
        let mut limit = if self.scope.has_replies() { self.limit_by_reference(index) } else { 0 };
        if let Criterion::Rewards(rewards) = &self.criterion {
            limit = limit.max(rewards.reply_limit());
        }

        let sequence = self.set.data.sequence(index);
        let prompt = sequence.ids()[..sequence.reply().start].into();
        Request::new(prompt, self.runner.attached.clone(), &self.set.encoder.stops, Sampling::greedy(limit))
    }

    /// The most tokens of a reply that is compared with the reference of the sequence with this index in the set.
    fn limit_by_reference(&self, index: usize) -> usize {
        self.set.data.reply_limit(index, &self.set.encoder)
    }

    /// Takes the replies that have ended out of the decoder.
    fn collect_replies(&mut self) -> Result<()> {
        let mut ended = Vec::new();
        for PendingReply { place, stream } in &mut self.pending {
            while let Some(update) = stream.next_update()? {
                match update.end {
                    Some(Ok(Reply { ids, parts, .. })) => {
                        ended.push(EndedReply { place: *place, ids, text: parts.content })
                    }
                    // A reply whose logits are not finite counts as empty.
                    Some(Err(_)) => ended.push(EndedReply { place: *place, ids: Vec::new(), text: String::new() }),
                    None => {}
                }
            }
        }
        self.pending.retain(|pending| ended.iter().all(|reply| reply.place != pending.place));

        for reply in ended {
            if self.criterion.has_rewards() {
                self.unrewarded.push(reply);
            } else {
                self.store_reply(reply);
            }
        }
        Ok(())
    }

    fn reward_replies(&mut self, pause: Pause) -> Result<()> {
        let Criterion::Rewards(rewards) = &self.criterion else {
            return Ok(());
        };
        let mut replies = Vec::new();
        for EndedReply { place, ids, .. } in &self.unrewarded {
            replies.push(ReplyToReward { sequence: self.sequences[*place], ids });
        }
        let rewarded = rewards.score(&self.set, &replies, pause)?;

        for (reply, rewarded) in std::mem::take(&mut self.unrewarded).into_iter().zip(rewarded) {
            self.outcomes[reply.place].rewarded = Some(rewarded);
            self.store_reply(reply);
        }
        Ok(())
    }

    fn store_reply(&mut self, EndedReply { place, ids, text }: EndedReply) {
        if self.scope.has_replies() {
            // It may have gone on for the sake of its rewards. A greedy reply begins the same, whatever its limit.
            let limit = self.limit_by_reference(self.sequences[place]);
            let text = if ids.len() > limit { self.set.encoder.tokenizer.decode(&ids[..limit]) } else { text };
            self.outcomes[place].reply = Some(text);
        }
        self.changed.push(place);
    }
}
