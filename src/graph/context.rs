//! All that differs from one call of a graph to the next.

use std::{
    any::Any,
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use candle_core::{DType, Device, Tensor, backprop::GradStore};
use indexmap::IndexMap;

use super::{Cache, Graph, Module, NormParameters};
use crate::{
    error::{Error, Result, bail},
    ops::{Angles, Compute, Gradients, Mask, Noise, Packing, Tape},
    random::Key,
};

/// Called between layers, forward and backward. It may do other work, or abandon the pass with an error.
pub type Pause<'a> = &'a mut dyn FnMut() -> Result<()>;

/// The time spent in each node itself, without its children.
pub type Times = HashMap<Key, Duration>;

/// One pass through a graph: its mode, its randomness, its tape, and what it observed.
pub struct Context<'a> {
    pub(crate) tape: Tape<Error>,
    setting: Setting,
    place: Place,
    cache: Option<&'a mut Cache>,
    pause: Option<Pause<'a>>,
    /// Keep only each layer's input, and run the layer again for its backward pass.
    checkpointing: bool,
    angles: HashMap<Key, Angles>,
    observed: IndexMap<(Key, String), Observed>,
    times: Times,
    clock: Instant,
}

/// What a recomputation must share with the first pass.
#[derive(Clone)]
struct Setting {
    compute: Compute,
    packing: Option<Arc<Packing>>,
    /// `None` outside training, where nothing is dropped.
    noise: Option<Arc<Noise>>,
    /// The adapters and their scales, whose type is not the graph's business.
    attachment: Option<Arc<dyn Any + Send + Sync>>,
}

#[derive(Clone, Default)]
struct Place {
    node: Key,
    /// The node, with the pass of every loop around it.
    visit: Key,
    /// Sites handed out in this visit.
    sites: u64,
    inputs: Vec<(String, Tensor)>,
    /// The norm that will take this node's result.
    next_norm: Option<NormParameters>,
}

struct Observed {
    group: Option<String>,
    value: Tensor,
}

impl<'a> Context<'a> {
    /// For a pass with no gradients and no dropout.
    pub fn inference(device: &Device) -> Self {
        Self::new(&Compute::new(device, DType::F32), None)
    }

    /// For a pass that [`Self::backward`] will follow. The same `seed` gives the same dropout.
    pub fn training(device: &Device, seed: u64) -> Self {
        Self::new(&Compute::new(device, DType::F32), Some(Arc::new(Noise::new(Key(seed)))))
    }

    /// With `noise`, a training pass.
    pub(crate) fn new(compute: &Compute, noise: Option<Arc<Noise>>) -> Self {
        let recording = noise.is_some();
        Self::within(
            Setting { compute: compute.clone(), packing: None, noise, attachment: None },
            Place::default(),
            recording,
        )
    }

    fn within(setting: Setting, place: Place, recording: bool) -> Self {
        Self {
            tape: Tape::new(&setting.compute, recording),
            setting,
            place,
            cache: None,
            pause: None,
            checkpointing: false,
            angles: HashMap::new(),
            observed: IndexMap::new(),
            times: Times::new(),
            clock: Instant::now(),
        }
    }

    pub(crate) fn packed(mut self, packing: Arc<Packing>) -> Self {
        self.setting.packing = Some(packing);
        self
    }

    pub(crate) fn attaching(mut self, attachment: Arc<dyn Any + Send + Sync>) -> Self {
        self.setting.attachment = Some(attachment);
        self
    }

    pub(crate) fn cached(self, cache: &'a mut Cache) -> Self {
        Self { cache: Some(cache), ..self }
    }

    pub(crate) fn pausing(self, pause: Pause<'a>) -> Self {
        Self { pause: Some(pause), ..self }
    }

    pub(crate) fn checkpointing(self, checkpointing: bool) -> Self {
        Self { checkpointing, ..self }
    }

    /// Whether this is a training pass.
    pub fn is_training(&self) -> bool {
        self.setting.noise.is_some()
    }

    /// A value handed to the running module by [`using`](super::FlowBuilder::using).
    pub fn input(&self, name: &str) -> Option<&Tensor> {
        self.inputs().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    /// All such values, in the order that they were named.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.place.inputs.iter().map(|(name, value)| (name.as_str(), value))
    }

    /// The latest value of a tag, or the values of a group's tags, in any graph that has run in this context.
    pub fn tagged(&self, name: &str) -> Vec<&Tensor> {
        let named = self.observed.iter().filter(|((_, tag), seen)| tag == name || seen.group.as_deref() == Some(name));
        named.map(|(_, seen)| &seen.value).collect()
    }

    /// The gradient of the sum of `loss` by every trained parameter and candle variable that it came from.
    pub fn backward(&mut self, loss: &Tensor) -> Result<GradStore> {
        if !self.tape.recording() {
            bail!("gradients need a context made by `Context::training`");
        }
        let mut gradients = Gradients::new(self.compute());
        self.backward_from(loss.clone(), loss.ones_like()?, &mut gradients)?;
        Ok(gradients.into_store())
    }

    pub(crate) fn backward_from(&mut self, y: Tensor, dy: Tensor, gradients: &mut Gradients) -> Result<()> {
        let mut tape = std::mem::replace(&mut self.tape, Tape::new(&self.setting.compute, true));
        let home = self.place.node;
        let done = tape.backward(y, dy, gradients, &mut |owner| {
            self.move_to(owner);
            self.pause()
        });
        self.move_to(home);
        done
    }

    /// A context for a short side calculation at this place, with a tape of its own.
    pub(crate) fn aside(&self) -> Context<'static> {
        Context::within(self.setting.clone(), self.place.clone(), self.tape.recording())
    }

    /// Takes over the time that a context from [`Self::aside`] has charged.
    pub(crate) fn absorb(&mut self, aside: &Context) {
        for (node, time) in &aside.times {
            *self.times.entry(*node).or_default() += *time;
            self.clock += *time;
        }
    }

    pub(crate) fn compute(&self) -> &Compute {
        &self.setting.compute
    }

    pub(crate) fn attachment<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.setting.attachment.clone()?.downcast().ok()
    }

    /// The batch's packing. Without one, the stream's `tokens` rows are one sequence.
    pub(crate) fn packing(&self, tokens: usize) -> Arc<Packing> {
        let fitting = self.setting.packing.clone().filter(|packing| packing.tokens() == tokens);
        fitting.unwrap_or_else(|| Arc::new(Packing::single(0, tokens)))
    }

    /// A key for the next thing in this visit to this node that needs one of its own.
    fn site(&mut self) -> Key {
        self.place.sites += 1;
        self.place.visit.named("site").with(self.place.sites)
    }

    /// A dropout mask for `x: [tokens, width]`, or `None` if nothing is to be dropped.
    pub(crate) fn mask(&mut self, x: &Tensor, rate: f32) -> Result<Option<Mask>> {
        let Some(noise) = self.setting.noise.clone().filter(|_| rate > 0.0) else { return Ok(None) };
        let (tokens, width) = x.dims2()?;
        Ok(Some(noise.mask(self.site(), &self.packing(tokens), width, rate)))
    }

    /// The rotary angles for these frequencies, made once for all the layers that share them.
    pub(crate) fn angles(&mut self, frequencies: &[f32], packing: &Packing) -> Result<Angles> {
        let key = frequencies.iter().fold(Key(packing.tokens() as u64), |key, f| key.with(f.to_bits().into()));
        if let Some(angles) = self.angles.get(&key) {
            return Ok(angles.clone());
        }
        let angles = self.compute().backend.rope_angles(frequencies, packing, &self.compute().device)?;
        Ok(self.angles.entry(key).or_insert(angles).clone())
    }

    /// `new` after the cached rows of the `past` tokens, when decoding.
    pub(crate) fn with_past(&mut self, past: usize, new: Tensor) -> Result<Tensor> {
        let site = self.site();
        self.cache.as_mut().map_or(Ok(new.clone()), |cache| cache.extend(site, past, &new))
    }

    /// Runs the `index`-th child of the running node.
    pub(crate) fn run(&mut self, index: usize, module: &dyn Module, x: &Tensor) -> Result<Tensor> {
        self.enter(index, 0, Vec::new(), |cx| module.forward(x, cx))
    }

    /// Does `work` as the `index`-th child of the running node, on the given pass, with named inputs.
    pub(crate) fn enter<T>(
        &mut self,
        index: usize,
        pass: usize,
        inputs: Vec<(String, Tensor)>,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let home = self.place.node;
        let visit = self.place.visit.with(index as u64).with(pass as u64);
        self.move_to(home.with(index as u64));
        let inner = Place { node: self.place.node, visit, sites: 0, inputs, next_norm: None };
        let outer = std::mem::replace(&mut self.place, inner);
        let result = work(self);
        self.move_to(home);
        self.place = Place { node: home, ..outer };
        result
    }

    /// Says which norm will take the running node's result, if the backend can use that.
    pub(super) fn expect_norm(&mut self, norm: Option<&NormParameters>) {
        self.place.next_norm = norm.filter(|_| self.compute().kind.merges_nodes()).cloned();
    }

    pub(super) fn take_next_norm(&mut self) -> Option<NormParameters> {
        self.place.next_norm.take()
    }

    /// Charges the time so far to the running node, and makes another the running one.
    fn move_to(&mut self, node: Key) {
        let now = Instant::now();
        *self.times.entry(self.place.node).or_default() += now - self.clock;
        self.clock = now;
        self.place.node = node;
        self.tape.owner = node;
    }

    pub(crate) fn pause(&mut self) -> Result<()> {
        let Some(pause) = &mut self.pause else { return Ok(()) };
        let start = Instant::now();
        let result = pause();
        self.clock += start.elapsed();
        result
    }

    pub(super) fn observe(&mut self, tag: &str, group: Option<&str>, value: &Tensor) {
        let observed = Observed { group: group.map(Into::into), value: value.clone() };
        self.observed.insert((self.place.node, tag.into()), observed);
    }

    /// Removes each tag's node, name and value. A gate's weights go under the empty name.
    pub(crate) fn take_observations(&mut self) -> impl Iterator<Item = (Key, String, Tensor)> + use<> {
        std::mem::take(&mut self.observed).into_iter().map(|((node, tag), seen)| (node, tag, seen.value))
    }

    pub(crate) fn times(&self) -> &Times {
        &self.times
    }

    pub(super) fn wants_checkpoint(&self) -> bool {
        self.checkpointing && self.tape.recording()
    }

    /// Runs a layer without a tape, leaving one entry that runs it again with one.
    pub(super) fn checkpoint(&mut self, layer: &Graph, x: &Tensor) -> Result<Tensor> {
        // The next layer runs on another tape, which could not use a norm that was computed on this one.
        self.take_next_norm();
        let layer = layer.clone();
        let setting = self.setting.clone();
        let place = self.place.clone();
        let (x, to_x) = self.tape.input(x);
        let outer = std::mem::replace(&mut self.tape, Tape::new(&setting.compute, false));
        let y = layer.forward(&x, self);
        self.tape = outer;
        let angles = self.angles.clone();
        // A copy, because a layer may give back its input or a value that it also tagged.
        self.tape.output(y?.detach().force_contiguous()?, true, move |dy, gradients| {
            let mut again = Context { angles, ..Context::within(setting, place, true) };
            let input = if to_x.wanted() { candle_core::Var::from_tensor(&x)?.into_inner() } else { x.clone() };
            drop(x);
            let y = layer.forward(&input, &mut again)?;
            again.backward_from(y, dy, gradients)?;
            Ok(gradients.take(&input).map_or(Ok(()), |dx| gradients.add(to_x, || Ok(dx)))?)
        })
    }
}
