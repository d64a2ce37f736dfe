//! The evidence for the desk as it stands. Each piece is kept until what it depends on changes, and any piece gives
//! way between two layers when a newer command arrives.

use std::collections::HashMap;

use candle_core::DType;

use super::{
    board::Board,
    protocol::{Curve, Event, Figures, MixerState, Preview, Reply, Sample},
    scout::Setup,
};
use crate::{
    adapter::{Part, Scales},
    config,
    error::Result,
    infer::{Baseline, Deck, Decoder, Probe, Runner, Sampling},
    random::Key,
};

/// Replies are cut here, or at twice their reference if that is longer.
const LONGEST_REPLY: usize = 48;
/// The curve's points, coarse to fine.
const CURVE: [f64; 13] = [0.0, 1.0, -1.0, 2.0, 0.5, -0.5, 1.5, 0.25, 0.75, 1.25, -0.25, 1.75, -0.75];

/// What one piece of work is given.
pub struct Scene<'a> {
    pub board: &'a Board,
    pub epoch: u64,
    pub setup: &'a Setup,
    pub deck: &'a Deck,
    pub mixer_state: &'a MixerState,
}

#[derive(Default)]
pub struct Previews {
    probe: Option<Probed>,
    preview: Preview,
    /// Whether the preview's figures and reply are for the adapters as they are now.
    scored: bool,
    replied: bool,
    curve: Curve,
    /// The last replies, which are the drafts of the next.
    draft: Vec<u32>,
    sample_draft: Vec<u32>,
    /// ‖W‖² by module, and the sizes by adapter path.
    base_squares: HashMap<usize, f32>,
    sizes: HashMap<String, Vec<f32>>,
}

/// A probe, with what is known of the base model on it.
struct Probed {
    probe: Probe,
    reply: Option<Vec<u32>>,
    baseline: Option<Baseline>,
}

impl Scene<'_> {
    fn decoder(&self, scales: &Scales) -> Decoder<'_> {
        Decoder::new(Runner::new(&self.deck.model, scales))
    }

    fn text(&self, ids: &[u32]) -> String {
        self.setup.model.tokenizer.decode(ids, false).trim_end_matches('\u{fffd}').into()
    }

    /// A greedy reply, shown as it grows.
    fn reply(
        &self,
        decoder: &mut Decoder,
        probe: &Probe,
        draft: &[u32],
        show: &mut dyn FnMut(Reply),
    ) -> Result<Vec<u32>> {
        let sampling = Sampling::greedy(LONGEST_REPLY.max(2 * probe.reference.len()));
        let mut shown = 0;
        let ids = decoder.generate(&probe.prompt, draft, &self.setup.encoder.stops, &sampling, &mut |ids| {
            if std::mem::replace(&mut shown, ids.len()) != ids.len() {
                show(Reply { text: self.text(ids), done: false });
            }
            self.board.still(self.epoch)
        })?;
        let cut = if ids.last().is_some_and(|last| self.setup.encoder.stops.contains(last)) { "" } else { "…" };
        show(Reply { text: self.text(&ids) + cut, done: true });
        Ok(ids)
    }
}

impl Previews {
    /// An adapter's values have changed, as after a step.
    pub fn outdate(&mut self, path: &str, board: &Board) {
        self.scored = false;
        self.replied = false;
        self.curve = Curve::default();
        board.post(Event::Curve(Curve::default()));
        self.sizes.remove(path);
    }

    /// The base model has changed, as when its new modules have.
    pub fn forget_base(&mut self) {
        if let Some(known) = &mut self.probe {
            known.reply = None;
            known.baseline = None;
        }
        self.scored = false;
        self.replied = false;
        self.curve = Curve::default();
    }

    /// The figures first, since they are quickest, and then the two replies.
    pub fn preview(&mut self, scene: &Scene) -> Result<()> {
        let board = scene.board;
        let probes = &scene.setup.probes;
        let stamp = scene.mixer_state.stamp();
        let typed = scene
            .mixer_state
            .typed
            .clone()
            .map(|text| Probe::given(&config::Probe::Prompt(text), &scene.setup.encoder))
            .transpose()?;
        let Some(probe) = typed.as_ref().or(probes.get(scene.mixer_state.probe % probes.len().max(1))) else {
            board.post(Event::Preview(Preview { stamp, ..Preview::default() }));
            return Ok(());
        };
        if self.probe.take_if(|known| known.probe != *probe).is_some() || self.probe.is_none() {
            self.preview = Preview {
                input: probe.input.clone(),
                has_reference: !probe.reference.is_empty(),
                ..Preview::default()
            };
            self.curve.stamp = Key::default();
        }
        if self.preview.stamp != stamp {
            self.scored = false;
            self.replied = false;
            self.preview.figures = None;
            self.preview.mix = Reply::default();
        }
        self.preview.stamp = stamp;
        self.preview.probes = probes.len();
        let known = self.probe.get_or_insert(Probed { probe: probe.clone(), reply: None, baseline: None });
        let preview = &mut self.preview;
        let mut mix = scene.decoder(&scene.deck.scales);
        let mut base = scene.decoder(&Scales::default());
        let pause = &mut || board.still(scene.epoch);
        let base_reply = |known: &mut Probed, base: &mut Decoder, preview: &mut Preview| {
            let mut show = |reply| {
                preview.base = reply;
                board.post(Event::Preview(preview.clone()));
            };
            known.reply = Some(known.reply.take().map_or_else(|| scene.reply(base, probe, &[], &mut show), Ok)?);
            Ok::<_, crate::Error>(())
        };
        if !preview.has_reference {
            base_reply(known, &mut base, preview)?;
        }
        if !self.scored {
            let reference = known.reference().to_vec();
            let baseline = known.baseline.take().map_or_else(|| probe.baseline(&reference, &mut base, pause), Ok)?;
            let baseline = known.baseline.insert(baseline);
            let found = probe.assess(&reference, baseline, &mut mix, pause)?;
            if !found.loss.is_finite() || !found.divergence.is_finite() {
                crate::error::bail!("at these scales the model's output is not finite");
            }
            preview.want =
                scene.setup.model.tokenizer.pieces(&reference).into_iter().zip(found.probabilities).collect();
            preview.figures =
                Some(Figures { loss: found.loss, base_loss: baseline.loss, divergence: found.divergence });
            board.post(Event::Preview(preview.clone()));
            // What the scoring pass showed is certain. Beyond it, the last reply is a guess.
            if !self.draft.starts_with(&found.greedy) {
                self.draft = found.greedy;
            }
            self.scored = true;
        }
        if !self.replied {
            let streams = preview.mix.text.is_empty();
            self.draft = scene.reply(&mut mix, probe, &self.draft, &mut |reply| {
                if streams || reply.done {
                    preview.mix = reply;
                    board.post(Event::Preview(preview.clone()));
                }
            })?;
            self.replied = true;
        }
        base_reply(known, &mut base, preview)?;
        board.post(Event::Preview(preview.clone()));
        Ok(())
    }

    /// The probe's loss along the selected slider.
    pub fn curve(&mut self, scene: &Scene) -> Result<()> {
        let (Some(stamp), Some(slider), Some(known)) =
            (scene.mixer_state.curve_stamp(), &scene.mixer_state.slider, &self.probe)
        else {
            return Ok(());
        };
        if self.curve.stamp != stamp {
            self.curve = Curve { stamp, points: Vec::new() };
        }
        for value in CURVE {
            let Err(place) = self.curve.points.binary_search_by(|point| point.0.total_cmp(&value)) else { continue };
            let mut mix = scene.mixer_state.mix.clone();
            mix.set(slider, value)?;
            let mut decoder = scene.decoder(&Scales::of(scene.deck.scales.registry(), &mix)?.0);
            let loss =
                known.probe.baseline(known.reference(), &mut decoder, &mut || scene.board.still(scene.epoch))?.loss;
            self.curve.points.splice(place..place, loss.is_finite().then_some((value, loss.into())));
            scene.board.post(Event::Curve(self.curve.clone()));
        }
        Ok(())
    }

    /// What `scales`, the adapter in training, makes of the first probe.
    pub fn sample(&mut self, scene: &Scene, scales: &Scales, step: usize) -> Result<()> {
        let Some(probe) = scene.setup.probes.first() else { return Ok(()) };
        let mut output = String::new();
        self.sample_draft =
            scene.reply(&mut scene.decoder(scales), probe, &self.sample_draft, &mut |reply| output = reply.text)?;
        scene.board.post(Event::Sample(Sample {
            step,
            input: probe.input.clone(),
            output,
            want: scene.text(&probe.reference),
        }));
        Ok(())
    }

    pub fn sizes(&mut self, scene: &Scene) -> Result<()> {
        let mut all = Vec::new();
        for (name, channel) in &scene.deck.mix.adapters {
            if !self.sizes.contains_key(&channel.path) {
                let parts = scene.deck.adapter(name).into_iter().flat_map(|adapter| &adapter.parts);
                let sizes = parts
                    .map(|part| scene.board.still(scene.epoch).and_then(|()| self.size(part)))
                    .collect::<Result<_>>()?;
                self.sizes.insert(channel.path.clone(), sizes);
            }
            all.push((name.clone(), self.sizes[&channel.path].clone()));
        }
        scene.board.post(Event::Sizes(all));
        Ok(())
    }

    /// ‖ΔW‖/‖W‖. For a low-rank pair ‖B·A‖² = Σ (BᵀB ⊙ A·Aᵀ), which needs nothing as large as W.
    fn size(&mut self, part: &Part) -> Result<f32> {
        let module = &part.module;
        let squares = |x: &candle_core::Tensor| x.sqr()?.sum_all()?.to_scalar::<f32>();
        let weight = || Ok::<_, crate::Error>(module.weight.matrix()?.to_dtype(DType::F32)?);
        let (change, base) = match part.delta.factors() {
            Some(factors) => {
                let a = factors.a.values()?;
                let b = factors.b.values()?;
                let base = self
                    .base_squares
                    .get(&module.id)
                    .copied()
                    .map_or_else(|| Ok::<_, crate::Error>(squares(&weight()?)?), Ok)?;
                self.base_squares.insert(module.id, base);
                (
                    (b.t()?.matmul(&b)? * a.matmul(&a.t()?)?)?.sum_all()?.to_scalar::<f32>()?
                        * part.own_scale().powi(2),
                    base,
                )
            }
            None => {
                let weight = weight()?;
                let bias = module
                    .bias
                    .as_ref()
                    .map(|bias| Ok::<_, crate::Error>(bias.tensor()?.to_dtype(DType::F32)?))
                    .transpose()?;
                let merged = part.delta.merged(&weight, bias.as_ref(), part.own_scale())?;
                match merged.weight.zip(Some(weight)).or(merged.bias.zip(bias)) {
                    Some((change, base)) => (squares(&change)?, squares(&base)?),
                    None => (0.0, 1.0),
                }
            }
        };
        Ok(Some((change / base).sqrt()).filter(|size| size.is_finite()).unwrap_or(0.0))
    }
}

impl Probed {
    fn reference(&self) -> &[u32] {
        self.reply.as_ref().filter(|_| self.probe.reference.is_empty()).unwrap_or(&self.probe.reference)
    }
}
