//! The Mixer's preview: the mix's losses on a probe, which are quickest, and then its reply and the base model's. A probe
//! is an example prompt, usually with a reference reply.

use std::sync::Arc;

use tracing::error;

use super::{
    Jobs, Slot, Workspace,
    probe_reply::{MAX_CONTENT_TOKENS, ProbeReply, ReplySoFar},
};
use crate::{
    cache::Cache,
    data::{Encoder, ReplyParts},
    engine::{
        loaded_model::LoadedModel,
        protocol::{Event, MixerState, Preview, ProbeScores, Reply},
        scheduler::{Job, JobStatus, Priority},
    },
    error::{Error, Result, bail},
    eval::OPEN_REPLY_TOKENS,
    graph::Pause,
    infer::{Assessment, Predictions, Probe, Runner, SharedDecoder},
    random::Key,
};

/// What previews have computed. Each cache is by the version of the model that answered and by the probe.
#[derive(Default)]
pub struct Memory {
    replies: Cache<ReplySoFar>,
    /// The first tokens of the base model's reply, which are known before long reasoning has ended.
    base_openings: Cache<Vec<u32>>,
    assessments: Cache<Assessment>,
    /// The base model's predictions along a reference, which are large.
    base_predictions: Cache<Predictions, 1>,
    /// The tokens of the mix's last reply, which are the draft for speculative decoding of the next.
    draft: Vec<u32>,
    /// What the viewers have, and the key of the base model's reply in it.
    shown: Preview,
    shown_base: Key,
}

/// A hash of all that a reply to the probe depends on besides the model.
pub(super) fn probe_key(probe: &Probe, encoder: &Encoder) -> Key {
    Key::default().named(&format!("{probe:?} {:?}", encoder.stops))
}

impl Memory {
    /// The tokens that are scored: the probe's reference, or else the start of the base model's reply, once that is known.
    pub(super) fn reference<'a>(&'a self, probe: &'a Probe, base_key: Key) -> Option<&'a [u32]> {
        if probe.reference.is_empty() {
            self.base_openings.get(base_key).map(Vec::as_slice)
        } else {
            Some(&probe.reference)
        }
    }
}

/// One model's part in a preview.
struct Speaker {
    /// The key of its results on the probe.
    key: Key,
    runner: Runner,
    /// Its reply, while that is being generated.
    reply: Option<ProbeReply>,
}

struct PreviewJob {
    probe: Probe,
    encoder: Arc<Encoder>,
    base: Speaker,
    mix: Speaker,
    is_scored: bool,
    is_in_training: bool,
    /// Whether the mix's reply is shown as it grows. One that is on screen already is replaced only by a whole one.
    streams_reply: bool,
}

/// Starts the preview of `probe`, unless it is under way or on screen.
pub fn follow(jobs: &mut Jobs, workspace: &mut Workspace, loaded: &LoadedModel, state: &MixerState, probe: &Probe) {
    let adapted = &loaded.adapted;
    let encoder = loaded.prompts.encoder.clone();
    let probe_key = probe_key(probe, &encoder);
    let base_key = loaded.base().base_version().with(probe_key.0);
    // In 16 bits, checking a draft rounds differently from decoding token by token. With every slider at 0, that must not
    // show as a difference from the base model.
    // New modules are those that a graph.yaml adds, whose weights depend on the mix and on training.
    let is_base = adapted.runner().attached.is_empty() && !adapted.has_new_modules();
    let mix_key = if is_base { base_key } else { adapted.version_at(&adapted.mix).with(probe_key.0) };

    // A preview also carries the state's hash and the number of probes, so a change of either needs a new job.
    let job_key = mix_key.with(state.state_hash().0).with(loaded.probes().len() as u64);
    if jobs.has(Slot::Preview, job_key) {
        return;
    }

    let memory = &mut workspace.previews;
    if memory.shown_base != base_key {
        memory.shown = Preview::default();
    }
    if memory.shown.state_hash != state.state_hash() {
        memory.shown.scores = None;
        memory.shown.mix = Reply::default();
    }
    memory.shown_base = base_key;
    memory.shown.state_hash = state.state_hash();
    memory.shown.probes = loaded.probes().len();
    memory.shown.input = probe.input.clone();
    memory.shown.has_reference = !probe.reference.is_empty();

    let job = PreviewJob {
        probe: probe.clone(),
        encoder,
        base: Speaker { key: base_key, runner: loaded.base().base_runner(), reply: None },
        mix: Speaker { key: mix_key, runner: adapted.runner(), reply: None },
        is_scored: false,
        is_in_training: adapted.is_in_training(),
        streams_reply: !memory.shown.mix.done,
    };
    jobs.start_keyed(Slot::Preview, job_key, job);
}

/// Tells the viewers that there is no preview, and why if that is an error.
pub fn show_none(workspace: &mut Workspace, state_hash: Key, probes: usize, error: Option<Error>) {
    if let Some(error) = &error {
        error!("the preview failed: {error}");
    }
    let failure = error.map(|error| error.to_string());
    workspace.previews.shown = Preview::default();
    workspace.shared.publish(Event::Preview(Preview { state_hash, probes, failure, ..Preview::default() }.into()));
}

impl Speaker {
    /// Generates a little more of its reply, unless the whole of it is known, and returns the reply so far.
    fn extend_reply(
        &mut self,
        probe: &Probe,
        draft: &[u32],
        encoder: &Encoder,
        memory: &mut Memory,
        decoder: &mut SharedDecoder,
        pause: Pause,
    ) -> Result<ReplySoFar> {
        if let Some(whole) = memory.replies.get(self.key) {
            return Ok(whole.clone());
        }

        // With no reference, what a reply is like as a whole is all that there is to see.
        let room = if probe.reference.is_empty() { OPEN_REPLY_TOKENS } else { 0 };
        let begin = || ProbeReply::begin(probe, draft, &self.runner, encoder, decoder).with_room_for(room);
        let growing = self.reply.get_or_insert_with(begin);
        growing.extend(decoder, pause)?;
        let so_far = growing.so_far.clone();
        if so_far.reply.done {
            memory.replies.insert(self.key, so_far.clone());
            self.reply = None;
        }
        Ok(so_far)
    }
}

impl PreviewJob {
    fn extend_base_reply(&mut self, memory: &mut Memory, decoder: &mut SharedDecoder, pause: Pause) -> Result<()> {
        let no_draft = &[];
        let ReplySoFar { mut ids, reply } =
            self.base.extend_reply(&self.probe, no_draft, &self.encoder, memory, decoder, pause)?;
        if reply.done || ids.len() >= MAX_CONTENT_TOKENS {
            ids.truncate(MAX_CONTENT_TOKENS);
            memory.base_openings.insert(self.base.key, ids);
        }
        memory.shown.base = reply;
        Ok(())
    }

    fn extend_mix_reply(&mut self, memory: &mut Memory, decoder: &mut SharedDecoder, pause: Pause) -> Result<()> {
        // A mix that is the base model takes no draft, whose rounding could make the two replies differ.
        let is_base = self.mix.key == self.base.key;
        let draft = if is_base { Vec::new() } else { memory.draft.clone() };
        let reply = self.mix.extend_reply(&self.probe, &draft, &self.encoder, memory, decoder, pause)?.reply;
        if self.streams_reply || reply.done {
            memory.shown.mix = reply;
        }
        Ok(())
    }

    /// Does the first that is missing of three things: the base model's pass along the reference, the mix's, and
    /// showing their scores.
    fn score(
        &mut self,
        reference: &[u32],
        memory: &mut Memory,
        decoder: &mut SharedDecoder,
        pause: Pause,
    ) -> Result<()> {
        let Some(base) = memory.base_predictions.get(self.base.key) else {
            let predictions = self.probe.predict(reference, &self.base.runner, decoder, pause)?;
            memory.base_predictions.insert(self.base.key, predictions);
            return Ok(());
        };
        let Some(assessment) = memory.assessments.get(self.mix.key) else {
            let assessment = self.probe.assess(reference, base, &self.mix.runner, decoder, pause)?;
            memory.assessments.insert(self.mix.key, assessment);
            return Ok(());
        };

        let &Assessment { loss, divergence, .. } = assessment;
        if !loss.is_finite() || !divergence.is_finite() {
            bail!("at these scales the model's output is not finite");
        }
        let pieces = self.encoder.tokenizer.pieces(reference);
        memory.shown.reference = pieces.into_iter().zip(assessment.probabilities.iter().copied()).collect();
        let whole_reference = if memory.shown.has_reference { &self.probe.whole_reference[..] } else { reference };
        memory.shown.reference_parts = self.encoder.read_reply(&self.probe.prompt, whole_reference);
        memory.shown.reasoning_tokens = self.reasoning_tokens(reference, &memory.shown.reference_parts);
        memory.shown.scores = Some(ProbeScores { loss, base_loss: base.loss, divergence });

        // The scoring pass gave the certain start of the greedy reply. The last reply stays the draft only if it agrees.
        if !memory.draft.starts_with(&assessment.greedy) {
            memory.draft.clone_from(&assessment.greedy);
        }
        self.is_scored = true;
        Ok(())
    }

    /// How many of the `scored` tokens of a reference that has these `parts` come before its answer.
    fn reasoning_tokens(&self, scored: &[u32], parts: &ReplyParts) -> usize {
        if parts.reasoning.is_empty() {
            return 0;
        }

        // This is a binary search for the longest start of the reference in which the answer has not begun.
        let lengths: Vec<usize> = (1..=scored.len()).collect();
        lengths.partition_point(|&length| {
            let start = self.encoder.read_reply(&self.probe.prompt, &scored[..length]);
            start.reasoning.is_empty() || start.is_only_reasoning()
        })
    }

    /// Takes one step towards the first thing that is missing: a reference, the scores, the mix's reply, the base
    /// model's.
    fn advance(&mut self, memory: &mut Memory, decoder: &mut SharedDecoder, pause: Pause) -> Result<JobStatus> {
        // A probe that has no reference takes the start of the base model's reply as one.
        let Some(reference) = memory.reference(&self.probe, self.base.key).map(<[u32]>::to_vec) else {
            self.extend_base_reply(memory, decoder, pause)?;
            return Ok(JobStatus::Unfinished);
        };
        if let Some(base) = memory.replies.get(self.base.key) {
            memory.shown.base = base.reply.clone();
        }

        if !self.is_scored {
            self.score(&reference, memory, decoder, pause)?;
            return Ok(JobStatus::Unfinished);
        }

        let Some(mix) = memory.replies.get(self.mix.key) else {
            self.extend_mix_reply(memory, decoder, pause)?;
            return Ok(JobStatus::Unfinished);
        };
        memory.shown.mix = mix.reply.clone();
        memory.draft.clone_from(&mix.ids);

        self.extend_base_reply(memory, decoder, pause)?;
        Ok(if memory.shown.base.done { JobStatus::Finished } else { JobStatus::Unfinished })
    }
}

impl Job<Workspace> for PreviewJob {
    fn priority(&self) -> Priority {
        let mut priorities = self.mix.reply.iter().chain(&self.base.reply).map(ProbeReply::priority);
        match priorities.find(|&priority| priority != Priority::Urgent) {
            None => Priority::Urgent,
            // A run spaces its refreshes by the time that urgent and lengthy jobs take.
            Some(_) if self.is_in_training => Priority::Lengthy,
            Some(priority) => priority,
        }
    }

    fn step(&mut self, workspace: &mut Workspace, pause: Pause) -> Result<JobStatus> {
        let memory = &mut workspace.previews;
        let status = self.advance(memory, &mut workspace.decoder, pause)?;

        // The last scores stay on screen, marked as old, until there is something to put in their place.
        // That is the new scores, or the base model's growing reply while the scores wait for it as their reference.
        let is_base_reply_needed = self.probe.reference.is_empty() && memory.base_openings.get(self.base.key).is_none();
        if self.is_scored || is_base_reply_needed {
            workspace.shared.publish(Event::Preview(memory.shown.clone().into()));
        }
        Ok(status)
    }

    fn fail(&mut self, workspace: &mut Workspace, error: Error) {
        let Preview { state_hash, probes, .. } = workspace.previews.shown;
        show_none(workspace, state_hash, probes, Some(error));
    }
}
