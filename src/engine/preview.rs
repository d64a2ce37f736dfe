//! Computes what viewers show about the current mix: the replies and losses on a probe, the loss along a slider, and a
//! sample from the adapter in training. A probe is an example prompt, usually with a reference reply.
//!
//! Each result is cached until something that it depends on changes. Each computation checks the inbox between layers,
//! and is cancelled when a newer command has arrived, so that a slider never waits for an outdated preview.

use super::{
    delta_norms::DeltaNormCache,
    preview_context::{CURVE_SCALES, PreviewContext},
    protocol::{Curve, Event, Preview, ProbeScores, Reply, Sample},
    set_losses::SetLosses,
    shared::SharedState,
};
use crate::{
    adapter::Scales,
    config,
    error::{Result, bail},
    infer::{Baseline, Probe, Runner, SingleRow},
    random::Key,
};

/// A reply is cut off after this many tokens, or after twice its reference's length if that is more.
const MAX_REPLY_TOKENS: usize = 48;

/// The cached results, from which an interrupted computation continues.
#[derive(Default)]
pub struct Previews {
    probe: Option<CachedProbe>,
    preview: Preview,
    /// Whether the losses in `preview` are up to date with the adapters.
    scored: bool,
    /// Whether the mix's reply in `preview` is up to date with the adapters.
    replied: bool,
    curve: Curve,
    /// The tokens of the mix's last reply, which are the draft for speculative decoding of the next.
    draft: Vec<u32>,
    /// The tokens of the last training sample, which are the draft for the next sample.
    sample_draft: Vec<u32>,
    delta_norms: DeltaNormCache,
    pub set_losses: SetLosses,
}

/// A probe with the base model's reply and scores on it, which no slider changes.
struct CachedProbe {
    probe: Probe,
    reply: Option<Vec<u32>>,
    baseline: Option<Baseline>,
}

impl PreviewContext<'_> {
    fn new_row(&self, scales: &Scales) -> SingleRow {
        SingleRow::new(Runner::new(&self.adapted.model, scales))
    }

    /// Decodes tokens, leaving out an incomplete character at the end.
    fn decode(&self, ids: &[u32]) -> String {
        self.setup.model.tokenizer.decode(ids).trim_end_matches('\u{fffd}').into()
    }

    /// Generates a greedy reply and returns its tokens. `show` is called with the text each time that it grows.
    fn reply(
        &self,
        row: &mut SingleRow,
        probe: &Probe,
        draft: &[u32],
        show: &mut dyn FnMut(Reply),
    ) -> Result<Vec<u32>> {
        let most = MAX_REPLY_TOKENS.max(2 * probe.reference.len());
        let mut shown = 0;
        let ids = row.greedy_reply(&probe.prompt, draft, &self.setup.encoder.stops, most, &mut |ids| {
            if std::mem::replace(&mut shown, ids.len()) != ids.len() {
                show(Reply { text: self.decode(ids), done: false });
            }
            self.check_cancelled()
        })?;
        let ellipsis = if ids.last().is_some_and(|last| self.setup.encoder.stops.contains(last)) { "" } else { "…" };
        show(Reply { text: self.decode(&ids) + ellipsis, done: true });
        Ok(ids)
    }
}

impl Previews {
    /// Discards the results that depend on the model's output under the mix.
    fn invalidate_mix(&mut self) {
        self.scored = false;
        self.replied = false;
        self.curve = Curve::default();
        self.set_losses = SetLosses::default();
    }

    /// Discards the results that depend on the adapter at `path`, whose weights have changed.
    pub fn invalidate_adapter(&mut self, path: &str, shared: &SharedState) {
        self.invalidate_mix();
        shared.publish(Event::Curve(Curve::default()));
        self.delta_norms.invalidate(path);
    }

    /// Discards the results that depend on the base model, as is needed when modules that a graph.yaml added have
    /// changed.
    pub fn invalidate_base(&mut self) {
        if let Some(cached) = &mut self.probe {
            cached.reply = None;
            cached.baseline = None;
        }
        self.invalidate_mix();
    }

    /// Publishes the preview of the selected probe piece by piece: first the losses, which are quickest, then the
    /// replies. `row` is the probe of the row that was chosen in the Results view, if one was.
    pub fn preview(&mut self, context: &PreviewContext, row: Option<Probe>) -> Result<()> {
        let shared = context.shared;
        let probes = &context.setup.probes;
        let state_hash = context.mixer_state.state_hash();
        let typed = context
            .mixer_state
            .typed
            .clone()
            .map(|text| Probe::given(&config::Probe::Prompt(text), &context.setup.encoder))
            .transpose()?
            .or(row);
        let Some(probe) = typed.as_ref().or(probes.get(context.mixer_state.probe % probes.len().max(1))) else {
            shared.publish(Event::Preview(Preview { state_hash, ..Preview::default() }));
            return Ok(());
        };
        if self.probe.take_if(|cached| cached.probe != *probe).is_some() || self.probe.is_none() {
            self.preview = Preview {
                input: probe.input.clone(),
                has_reference: !probe.reference.is_empty(),
                ..Preview::default()
            };
            self.curve.state_hash = Key::default();
        }
        if self.preview.state_hash != state_hash {
            self.scored = false;
            self.replied = false;
            self.preview.scores = None;
            self.preview.mix = Reply::default();
        }
        self.preview.state_hash = state_hash;
        self.preview.probes = probes.len();
        let cached = self.probe.get_or_insert(CachedProbe { probe: probe.clone(), reply: None, baseline: None });
        let preview = &mut self.preview;
        let mut mix = context.new_row(&context.adapted.scales);
        let mut base = context.new_row(&Scales::default());
        let check_cancelled = &mut || context.check_cancelled();
        let base_reply = |cached: &mut CachedProbe, base: &mut SingleRow, preview: &mut Preview| {
            let mut show = |reply| {
                preview.base = reply;
                shared.publish(Event::Preview(preview.clone()));
            };
            cached.reply = Some(cached.reply.take().map_or_else(|| context.reply(base, probe, &[], &mut show), Ok)?);
            Ok::<_, crate::Error>(())
        };
        if !preview.has_reference {
            base_reply(cached, &mut base, preview)?;
        }
        if !self.scored {
            let reference = cached.reference().to_vec();
            let baseline =
                cached.baseline.take().map_or_else(|| probe.baseline(&reference, &mut base, check_cancelled), Ok)?;
            let baseline = cached.baseline.insert(baseline);
            let assessment = probe.assess(&reference, baseline, &mut mix, check_cancelled)?;
            if !assessment.loss.is_finite() || !assessment.divergence.is_finite() {
                bail!("at these scales the model's output is not finite");
            }
            preview.reference =
                context.setup.model.tokenizer.pieces(&reference).into_iter().zip(assessment.probabilities).collect();
            preview.scores = Some(ProbeScores {
                loss: assessment.loss,
                base_loss: baseline.loss,
                divergence: assessment.divergence,
            });
            shared.publish(Event::Preview(preview.clone()));
            // The scoring pass gave the certain start of the greedy reply. The last reply stays the draft only if it
            // agrees with that.
            if !self.draft.starts_with(&assessment.greedy) {
                self.draft = assessment.greedy;
            }
            self.scored = true;
        }
        // In 16 bits, checking a draft rounds differently from decoding token by token. With every slider at 0, that
        // must not show as a difference from the base model.
        if !self.replied && context.adapted.scales.attached(0.0).is_empty() {
            base_reply(cached, &mut base, preview)?;
            (preview.mix, self.replied) = (preview.base.clone(), true);
        }
        if !self.replied {
            // A reply that is already on screen is replaced only when the new one is complete.
            let streams = preview.mix.text.is_empty();
            self.draft = context.reply(&mut mix, probe, &self.draft, &mut |reply| {
                if streams || reply.done {
                    preview.mix = reply;
                    shared.publish(Event::Preview(preview.clone()));
                }
            })?;
            self.replied = true;
        }
        base_reply(cached, &mut base, preview)?;
        shared.publish(Event::Preview(preview.clone()));
        Ok(())
    }

    /// Publishes the probe's loss along the selected slider, one point at a time.
    pub fn curve(&mut self, context: &PreviewContext) -> Result<()> {
        let (Some(state_hash), Some(slider), Some(cached)) =
            (context.mixer_state.curve_hash(), &context.mixer_state.slider, &self.probe)
        else {
            return Ok(());
        };
        if self.curve.state_hash != state_hash {
            self.curve = Curve { state_hash, points: Vec::new() };
        }
        for value in CURVE_SCALES {
            let Err(place) = self.curve.points.binary_search_by(|point| point.0.total_cmp(&value)) else { continue };
            let mut mix = context.mixer_state.mix.clone();
            mix.set(slider, value)?;
            let mut row = context.new_row(&Scales::of(context.adapted.scales.registry(), &mix)?);
            let loss = cached.probe.baseline(cached.reference(), &mut row, &mut || context.check_cancelled())?.loss;
            self.curve.points.splice(place..place, loss.is_finite().then_some((value, loss.into())));
            context.shared.publish(Event::Curve(self.curve.clone()));
        }
        Ok(())
    }

    /// Publishes the reply to the first probe under `scales`, which apply only the adapter in training.
    pub fn sample(&mut self, context: &PreviewContext, scales: &Scales, step: usize) -> Result<()> {
        let Some(probe) = context.setup.probes.first() else { return Ok(()) };
        let mut output = String::new();
        self.sample_draft =
            context.reply(&mut context.new_row(scales), probe, &self.sample_draft, &mut |reply| output = reply.text)?;
        context.shared.publish(Event::Sample(Sample {
            step,
            input: probe.input.clone(),
            output,
            reference: context.decode(&probe.reference),
        }));
        Ok(())
    }

    /// Publishes ‖ΔW‖/‖W‖ for every target of every adapter in the mix.
    pub fn delta_norms(&mut self, context: &PreviewContext) -> Result<()> {
        let norms = self.delta_norms.of_mix(context.adapted, || context.check_cancelled())?;
        context.shared.publish(Event::DeltaNorms(norms));
        Ok(())
    }
}

impl CachedProbe {
    /// The tokens to score: the probe's reference, or the base model's reply if it has none.
    fn reference(&self) -> &[u32] {
        self.reply.as_ref().filter(|_| self.probe.reference.is_empty()).unwrap_or(&self.probe.reference)
    }
}
