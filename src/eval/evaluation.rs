//! [`Evaluation`], which computes one model's losses and greedy replies on the sequences of one set.
//!
//! A step is one forward pass. The worker takes steps between the layers of training, and [`Evaluation::run`] takes them
//! all at once.

use crate::{
    data::LoadedSet,
    error::Result,
    graph::Pause,
    infer::{LossSum, MAX_ROWS, ReplyStream, Request, Runner, Sampling, SharedDecoder},
    report::{ProgressReport, Reporter},
};

/// How far the losses go ahead of the replies.
const LOSSES_AHEAD: usize = MAX_ROWS;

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

/// What a model has given for one sequence so far.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub loss: Option<LossSum>,
    /// For a preference pair, whose `loss` is the chosen side's, that of the rejected side.
    pub rejected_loss: Option<LossSum>,
    pub reply: Option<String>,
}

impl Outcome {
    /// For a pair, the rejected reply's loss per token minus the chosen one's. Above 0, the pair is ranked correctly.
    pub fn margin(&self) -> Option<f64> {
        Some(self.rejected_loss?.mean()? - self.loss?.mean()?)
    }
}

/// The loss of all the outcomes' tokens together.
pub fn total_loss(outcomes: &[Outcome]) -> LossSum {
    let mut total = LossSum::default();
    for outcome in outcomes {
        total.add(outcome.loss.unwrap_or_default());
    }
    total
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

/// An evaluation that is under way. A *place* is an index among the sequences that it evaluates.
pub struct Evaluation {
    runner: Runner,
    set: LoadedSet,
    /// The index in the set of the sequence at each place.
    sequences: Vec<usize>,
    scope: Scope,
    batch_size: usize,
    outcomes: Vec<Outcome>,
    /// How many of the first places need no more work on their loss.
    scored: usize,
    /// How many of the first places have their reply, have it pending, or need none.
    requested: usize,
    pending: Vec<PendingReply>,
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
        let needs_replies = matches!(scope, Scope::Reply | Scope::Everything);
        Self {
            runner,
            set: set.clone(),
            sequences,
            scope,
            batch_size,
            outcomes: vec![Outcome::default(); count],
            scored: if scope == Scope::Reply { count } else { 0 },
            requested: if needs_replies { 0 } else { count },
            pending: Vec::new(),
            changed: Vec::new(),
        }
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

    /// The loss per token of what has been scored.
    pub fn mean_loss(&self) -> f64 {
        total_loss(&self.outcomes).mean().unwrap_or(0.0)
    }

    /// How many places it has begun to work on, or has finished.
    pub fn begun(&self) -> usize {
        self.scored.min(self.requested)
    }

    pub fn is_finished(&self) -> bool {
        self.begun() == self.sequences.len() && self.pending.is_empty()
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

    /// Scores a batch, or generates a token of each pending reply. If `pause` cancels the step, it can be taken again.
    pub fn step(&mut self, decoder: &mut SharedDecoder, pause: Pause) -> Result<()> {
        let losses_due = self.sequences.len().min(self.requested + LOSSES_AHEAD);
        if self.scored < losses_due {
            return self.score_batch(pause);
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
        if has_pairs && self.scope != Scope::Loss {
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
        let sequence = self.set.data.sequence(index);
        let prompt = sequence.ids()[..sequence.reply().start].into();
        let sampling = Sampling::greedy(self.set.data.reply_limit(index, &self.set.encoder));
        Request::new(prompt, self.runner.attached.clone(), &self.set.encoder.stops, sampling)
    }

    /// Stores the replies that have ended.
    fn collect_replies(&mut self) -> Result<()> {
        let mut ended = Vec::new();
        for PendingReply { place, stream } in &mut self.pending {
            while let Some(update) = stream.next_update()? {
                if let Some(reply) = update.end {
                    // A reply whose logits are not finite counts as empty.
                    self.outcomes[*place].reply = Some(reply.map(|reply| reply.text).unwrap_or_default());
                    ended.push(*place);
                }
            }
        }

        self.pending.retain(|pending| !ended.contains(&pending.place));
        self.changed.extend(ended);
        Ok(())
    }
}
