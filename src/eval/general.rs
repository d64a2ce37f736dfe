//! Measures what a mix does to general prompts, which belong to no task: its drift, and the length of its replies.
//!
//! *Drift* is the mean KL(base ‖ mix) over the tokens of the base model's own greedy replies. Those replies and the base's
//! hidden states along them are computed once, and serve every mix.

use std::{cell::RefCell, ops::Range, rc::Rc, sync::Arc};

use super::{
    Observed, Quantity,
    generation::{EndedReply, Generation, OPEN_REPLY_TOKENS, ReplyLimits},
    rewards::{Attempt, SetRewards},
};
use crate::{
    config::TrainConfig,
    data::{self, Batch, Content, Encoder, OwnedSequence, Problem, Record, general::measuring_prompts},
    error::{Result, bail},
    graph::Pause,
    infer::{LossSum, Request, Runner, Sampling, SharedDecoder, TeacherStates},
    ops::Divergence,
};

/// How many replies share a pass of the drift on a GPU. On a CPU each has its own, so that a key never waits for long.
const REPLIES_IN_A_GPU_PASS: usize = 8;

/// Some of the built-in measuring prompts, with what the base model does on them.
pub struct GeneralPrompts {
    base: Runner,
    pub(super) encoder: Encoder,
    pub(super) prompts: Vec<GeneralPrompt>,
    pub(super) rewards: Option<Rc<SetRewards>>,
    /// Every measurement goes on with these two where the last has stopped.
    base_replies: RefCell<GeneralReplies>,
    base_passes: RefCell<Vec<BasePass>>,
}

pub(super) struct GeneralPrompt {
    pub text: &'static str,
    pub ids: Vec<u32>,
}

/// Some of the base model's replies, with its hidden states along them.
struct BasePass {
    batch: Batch,
    states: TeacherStates,
}

/// One model's greedy replies to the prompts, while they are written.
pub(super) struct GeneralReplies {
    runner: Runner,
    /// Each prompt's reply, once it has ended.
    ended: Vec<Option<EndedReply>>,
    /// How many of the first prompts have been given to the decoder.
    requested: usize,
    pending: Vec<PendingReply>,
}

struct PendingReply {
    prompt: usize,
    generation: Generation,
}

/// A mix's drift, while it is added up.
#[derive(Default)]
pub(super) struct DriftSum {
    passes: usize,
    total: LossSum,
}

impl GeneralPrompts {
    /// How many built-in prompts there are.
    pub fn available() -> usize {
        measuring_prompts().count()
    }

    /// The built-in prompts that have these indices, of which any first few are varied. They get the config's chat
    /// template, but neither its system prompt nor its `prompt_template`.
    pub fn new(base: Runner, config: &TrainConfig, indices: Range<usize>) -> Result<Self> {
        let tokenizer = &base.model.tokenizer;
        let config = TrainConfig { system_prompt: None, ..config.clone() };
        let encoder = Encoder::new(tokenizer, &config, data::now())?;

        // A prompt must leave room for one token of a reply.
        let limit = tokenizer.context.unwrap_or(usize::MAX).saturating_sub(1);
        let mut prompts = Vec::new();
        for text in measuring_prompts().take(indices.end).skip(indices.start) {
            if let Some(ids) = encoder.prompt_within(text, limit)? {
                prompts.push(GeneralPrompt { text, ids });
            }
        }
        if prompts.is_empty() {
            bail!("no general prompt fits the model's context");
        }

        let base_replies = GeneralReplies::new(base.clone(), prompts.len()).into();
        Ok(Self { base, encoder, prompts, rewards: None, base_replies, base_passes: RefCell::default() })
    }

    /// Gives the prompts a reward, if there is one.
    pub fn rewarded_by(self, rewards: Option<Rc<SetRewards>>) -> Self {
        Self { rewards, ..self }
    }

    /// The mean reward of some finished replies, if the prompts have a reward.
    pub(super) fn reward(&self, replies: &GeneralReplies, pause: Pause) -> Result<Option<f64>> {
        let Some(rewards) = &self.rewards else {
            return Ok(None);
        };

        let mut problems = Vec::new();
        for GeneralPrompt { text, .. } in &self.prompts {
            let content = Content::Pair { system: None, prompt: (*text).into(), completion: String::new() };
            let mut columns = Record::new();
            columns.insert("prompt".into(), (*text).into());
            problems.push(Problem::new(&content, columns));
        }

        let mut attempts = Vec::new();
        for (index, reply) in replies.ended().enumerate() {
            attempts.push(Attempt::new(&problems[index], &self.prompts[index].ids, &reply.ids, &self.encoder));
        }
        let total: f64 = rewards.score_attempts(attempts, pause)?.iter().map(|rewarded| rewarded.reward).sum();
        Ok(Some(total / problems.len() as f64))
    }

    /// Whether the base model's replies take places in the decoder.
    pub fn is_writing(&self) -> bool {
        !self.base_replies.borrow().pending.is_empty()
    }

    /// Whether a runner computes just what the base model does.
    pub(super) fn is_base(&self, runner: &Runner) -> bool {
        Arc::ptr_eq(&runner.model, &self.base.model) && runner.attached.is_same_as(&self.base.attached)
    }

    pub(super) fn base_replies(&self) -> &RefCell<GeneralReplies> {
        &self.base_replies
    }

    /// Takes one step towards a mix's drift, and gives it after the last. If `pause` cancels the step, it can be taken again.
    pub(super) fn step_drift(
        &self,
        runner: &Runner,
        sum: &mut DriftSum,
        decoder: &mut SharedDecoder,
        pause: Pause,
    ) -> Result<Option<f64>> {
        if self.is_base(runner) {
            return Ok(Some(0.0));
        }
        let mut replies = self.base_replies.borrow_mut();
        if !replies.is_finished() {
            replies.step(self, decoder, pause)?;
            return Ok(None);
        }

        let mut passes = self.base_passes.borrow_mut();
        if let Some(BasePass { batch, states }) = passes.get(sum.passes) {
            let divergences = runner.divergences(batch, states, Divergence::FORWARD, pause)?;
            sum.total.add(LossSum::of(&divergences));
            sum.passes += 1;
            return Ok(None);
        }

        let Some(batch) = self.batch_of_pass(&replies, sum.passes)? else {
            // Rounding can take a divergence a little below 0.
            let drift = sum.total.mean().unwrap_or(f64::NAN);
            return Ok(Some(if drift < 0.0 { 0.0 } else { drift }));
        };
        let states = self.base.teacher_states(&batch, pause)?;
        passes.push(BasePass { batch, states });
        Ok(None)
    }

    /// The base model's replies that make up the pass with this index, or `None` after the last.
    fn batch_of_pass(&self, replies: &GeneralReplies, pass: usize) -> Result<Option<Batch>> {
        let mut sequences = Vec::new();
        for (prompt, reply) in self.prompts.iter().zip(replies.ended()) {
            if !reply.ids.is_empty() {
                sequences.push(OwnedSequence::new(&prompt.ids, &reply.ids));
            }
        }

        let model = &self.base.model;
        let size = if model.compute()?.device.is_cpu() { 1 } else { REPLIES_IN_A_GPU_PASS };
        let Some(of_pass) = sequences.chunks(size).nth(pass) else {
            return Ok(None);
        };
        Ok(Some(Batch::new(of_pass.iter().map(OwnedSequence::as_sequence), model.rope_switch_length)))
    }
}

impl GeneralReplies {
    pub fn new(runner: Runner, prompts: usize) -> Self {
        let ended = std::iter::repeat_with(|| None).take(prompts).collect();
        Self { runner, ended, requested: 0, pending: Vec::new() }
    }

    pub fn is_finished(&self) -> bool {
        self.ended.iter().all(Option::is_some)
    }

    /// The replies that have ended, in the order of their prompts.
    pub fn ended(&self) -> impl Iterator<Item = &EndedReply> {
        self.ended.iter().flatten()
    }

    /// Generates a token of each reply for which the decoder has room.
    pub fn step(&mut self, general: &GeneralPrompts, decoder: &mut SharedDecoder, pause: Pause) -> Result<()> {
        while let Some(GeneralPrompt { ids, .. }) = general.prompts.get(self.requested) {
            let sampling = Sampling::greedy(OPEN_REPLY_TOKENS);
            let request = Request::reply(ids.clone(), self.runner.attached.clone(), &general.encoder, sampling);
            let Some(stream) = decoder.try_add(&self.runner.model, &request) else { break };

            let limits = ReplyLimits { answer: OPEN_REPLY_TOKENS, ..ReplyLimits::default() };
            let generation = Generation::new(stream, request.reader, limits);
            self.pending.push(PendingReply { prompt: self.requested, generation });
            self.requested += 1;
        }
        decoder.step(pause)?;

        for mut pending in std::mem::take(&mut self.pending) {
            match pending.generation.poll(&general.encoder) {
                Ok(Some(reply)) => self.ended[pending.prompt] = Some(reply),
                Ok(None) => self.pending.push(pending),
                Err(error) => {
                    // The base's replies outlive a measurement, and the next one must not wait for those that are lost.
                    *self = Self::new(self.runner.clone(), self.ended.len());
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// The mean length of the replies, which must be finished.
    pub fn length(&self) -> Observed {
        let tokens: usize = self.ended().map(|reply| reply.compared.tokens).sum();
        let cut_replies = self.ended().filter(|reply| reply.compared.is_cut).count();
        // A reply that has not even a stop token has failed, since its logits were not finite.
        let has_failed = self.ended().any(|reply| reply.ids.is_empty());
        let value = if has_failed { f64::NAN } else { tokens as f64 / self.ended.len() as f64 };
        Observed { quantity: Quantity::Length, value, cut_replies }
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{D, Device};

    use super::*;
    use crate::{
        error::Error,
        eval::MeasuredSet,
        infer::AdaptedModel,
        model::Model,
        report::Silent,
        testing::{case, experiment},
    };

    fn adapted_llama() -> AdaptedModel {
        let mut adapted = AdaptedModel::new(Model::load(&case("models/llama"), &Device::Cpu).unwrap());
        adapted.load("a", case("adapters/llama-lora"), &Silent).unwrap();
        adapted
    }

    fn two_prompts(adapted: &AdaptedModel, sets: &[&str]) -> GeneralPrompts {
        GeneralPrompts::new(adapted.base_runner(), &experiment("llama", sets).train, 0..2).unwrap()
    }

    /// The drift by its definition, from whole rows of logits.
    fn plain_drift(general: &GeneralPrompts, runner: &Runner) -> f64 {
        let mut total = LossSum::default();
        for (prompt, reply) in general.prompts.iter().zip(general.base_replies.borrow().ended()) {
            let ids = [&prompt.ids, &reply.ids[..reply.ids.len() - 1]].concat();
            let [base, mix] = [&general.base, runner].map(|runner| {
                let logits = SharedDecoder::default().logits(runner, &ids, prompt.ids.len() - 1, &mut || Ok(()));
                candle_nn::ops::log_softmax(&logits.unwrap(), D::Minus1).unwrap()
            });
            let terms = (base.exp().unwrap() * (base - mix)).unwrap();
            total.add(LossSum::of(&terms.sum(1).unwrap().to_vec1::<f32>().unwrap()));
        }
        total.mean().unwrap()
    }

    #[test]
    fn drift_is_the_divergence_along_the_replies_of_the_base_however_often_it_is_interrupted() {
        let mut adapted = adapted_llama();
        let general = Rc::new(two_prompts(&adapted, &[]));
        let set = MeasuredSet::General(general.clone());

        let mut measurement = set.measure(adapted.runner(), &Quantity::ALL);
        let mut decoder = SharedDecoder::default();
        while !measurement.is_finished() {
            let _cancelled = measurement.step(&mut decoder, &mut || Err(Error::cancelled()));
            measurement.step(&mut decoder, &mut || Ok(())).unwrap();
        }
        let drift = measurement.observations().value(Quantity::Drift).unwrap();
        let expected = plain_drift(&general, &adapted.runner());
        assert!(expected > 1e-3 && (drift / expected - 1.0).abs() < 1e-3, "{drift} is not {expected}");

        let whole = set.measure(adapted.runner(), &Quantity::ALL).run_to_end(&Silent).unwrap();
        assert_eq!(&whole, measurement.observations());

        adapted.set_scale("a", None, 0.0).unwrap();
        let at_zero = set.measure(adapted.runner(), &Quantity::ALL).run_to_end(&Silent).unwrap();
        assert_eq!(at_zero.value(Quantity::Drift), Some(0.0));
        assert_eq!(at_zero.get(Quantity::Length), Some(general.base_replies.borrow().length()));
    }

    #[test]
    fn the_prompts_get_no_system_prompt_of_the_experiment() {
        let adapted = adapted_llama();
        let plain = two_prompts(&adapted, &["chat_template=chatml"]);
        let with_system = two_prompts(&adapted, &["chat_template=chatml", "system_prompt=Be brief."]);
        assert_eq!(plain.prompts[0].ids, with_system.prompts[0].ids);
        assert_ne!(plain.prompts[0].ids, two_prompts(&adapted, &["chat_template=none"]).prompts[0].ids);
    }
}
