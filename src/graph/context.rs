//! [`Context`], which carries everything that differs from one call of a graph to the next.
//!
//! Modules are immutable, so the tape, the batch's packing, the adapters, the KV cache and the dropout seed all travel
//! here. The context also tracks which node is running. Dropout masks are derived from that position, which makes
//! recomputation and resuming exact, so the way its keys are derived must never change.

use std::{any::Any, collections::HashMap, sync::Arc};

use candle_core::{DType, Device, Tensor, backprop::GradStore};
use indexmap::IndexMap;

use super::{CachedPass, NormParameters, SharedValue, Stopwatch, Times};
use crate::{
    error::{Error, Result, bail, input_error},
    ops::{Angles, Compute, Gradients, Mask, Noise, Packing, Rotary, Tape},
    random::Key,
};

/// Called between layers, forward and backward. It may do other work, or abandon the pass with an error.
pub type Pause<'a> = &'a mut dyn FnMut() -> Result<()>;

/// One pass through a graph: its mode, its randomness, its tape, and what it observed.
pub struct Context<'a> {
    pub(crate) tape: Tape<Error>,
    state: PassState,
    position: Position,
    pub(super) cache: Option<CachedPass<'a>>,
    pause: Option<Pause<'a>>,
    /// Keep only each layer's input, and run the layer again for its backward pass.
    checkpointing: bool,
    /// The rotary angles that have been computed in this pass, by a hash of their settings.
    angles: HashMap<Key, Angles>,
    /// The values that one module leaves for later ones, such as keys that later layers use again.
    shared: HashMap<SharedValue, Tensor>,
    /// For each layer of experts that has run, where each expert's slots begin, with the end of the last.
    pub(crate) expert_offsets: Vec<Tensor>,
    observed: IndexMap<(Key, String), Observed>,
}

/// The state that a checkpointed layer's recomputation must share with its first forward pass.
#[derive(Clone)]
struct PassState {
    compute: Compute,
    packing: Option<Arc<Packing>>,
    /// `None` outside training, where nothing is dropped.
    noise: Option<Arc<Noise>>,
    /// The adapters and their scales. The type is erased because `nn` defines it, and `graph` cannot import `nn`.
    attachment: Option<Arc<dyn Any + Send + Sync>>,
    stopwatch: Option<Arc<Stopwatch>>,
}

impl PassState {
    fn count_time_for(&self, node: Option<Key>) {
        if let Some(stopwatch) = &self.stopwatch {
            stopwatch.switch_to(node);
        }
    }
}

/// The position in the graph that is running.
#[derive(Clone, Default)]
struct Position {
    /// Identifies the node by the child indices that lead to it.
    node: Key,
    /// Identifies this run of the node: it also covers the pass of every loop around it.
    visit: Key,
    /// How many keys `next_site_key` has given out in this visit.
    sites: u64,
    /// The named inputs from `using`.
    inputs: Vec<(String, Tensor)>,
    /// The norm that will take this node's result.
    next_norm: Option<NormParameters>,
}

/// The latest value of a tag, or a gate's weights.
struct Observed {
    group: Option<String>,
    value: Tensor,
}

impl<'a> Context<'a> {
    /// For a pass with no gradients and no dropout.
    pub fn inference(device: &Device) -> Self {
        Self::new(&Compute::new(device, DType::F32), None).timed(Arc::default())
    }

    /// For a pass that [`Self::backward`] will follow. The same `seed` gives the same dropout.
    pub fn training(device: &Device, seed: u64) -> Self {
        Self::new(&Compute::new(device, DType::F32), Some(Arc::new(Noise::new(Key(seed))))).timed(Arc::default())
    }

    /// A training pass if `noise` is given to seed its dropout, and otherwise an inference pass.
    pub(crate) fn new(compute: &Compute, noise: Option<Arc<Noise>>) -> Self {
        let recording = noise.is_some();
        Self::from_parts(
            PassState { compute: compute.clone(), packing: None, noise, attachment: None, stopwatch: None },
            Position::default(),
            recording,
        )
    }

    fn from_parts(state: PassState, position: Position, recording: bool) -> Self {
        Self {
            tape: Tape::new(&state.compute, recording),
            state,
            position,
            cache: None,
            pause: None,
            checkpointing: false,
            angles: HashMap::new(),
            shared: HashMap::new(),
            expert_offsets: Vec::new(),
            observed: IndexMap::new(),
        }
    }

    /// Sets the layout of the batch's rows in the stream.
    pub(crate) fn packed(mut self, packing: Arc<Packing>) -> Self {
        self.state.packing = Some(packing);
        self
    }

    /// Sets the adapters that modules apply in this pass.
    pub(crate) fn attaching(mut self, attachment: Arc<dyn Any + Send + Sync>) -> Self {
        self.state.attachment = Some(attachment);
        self
    }

    /// Makes the layers read and extend a cache.
    pub(crate) fn cached(self, cache: CachedPass<'a>) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// Removes the cache.
    pub(crate) fn take_cache(&mut self) -> Option<CachedPass<'a>> {
        self.cache.take()
    }

    /// Whether the layers that share an input are one operation. A CPU otherwise keeps them apart so that each node has
    /// its own time, but in generation they are so short that the threads' waits after each would count.
    pub(crate) fn merges_projections(&self) -> bool {
        self.compute().kind.merges_nodes() || self.cache.is_some()
    }

    /// Sets the callback that is called between layers.
    pub(crate) fn pausing(self, pause: Pause<'a>) -> Self {
        Self { pause: Some(pause), ..self }
    }

    /// Sets the stopwatch that times the nodes. Without one they are not timed.
    pub(crate) fn timed(mut self, stopwatch: Arc<Stopwatch>) -> Self {
        self.state.stopwatch = Some(stopwatch);
        self
    }

    /// Turns gradient checkpointing on or off.
    pub(crate) fn checkpointing(self, checkpointing: bool) -> Self {
        Self { checkpointing, ..self }
    }

    /// Whether this is a training pass.
    pub fn is_training(&self) -> bool {
        self.state.noise.is_some()
    }

    /// A value handed to the running module by [`using`](super::FlowBuilder::using).
    pub fn input(&self, name: &str) -> Option<&Tensor> {
        self.inputs().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    /// All the values from [`using`](super::FlowBuilder::using), in the order that they were named.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.position.inputs.iter().map(|(name, value)| (name.as_str(), value))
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

    /// Backpropagates `dy`, the gradient of `y`, into `gradients`, and leaves the tape empty.
    pub(crate) fn backward_from(&mut self, y: Tensor, dy: Tensor, gradients: &mut Gradients) -> Result<()> {
        let mut tape = std::mem::replace(&mut self.tape, Tape::new(&self.state.compute, true));
        let previous_node = self.position.node;
        let done = tape.backward(y, dy, gradients, &mut |owner| {
            self.move_to(owner);
            self.pause()
        });
        self.move_to(previous_node);
        done
    }

    /// A context for a short side calculation at the running node, with a tape of its own.
    pub(crate) fn aside(&self) -> Context<'static> {
        Context::from_parts(self.state.clone(), self.position.clone(), self.tape.recording())
    }

    pub(crate) fn compute(&self) -> &Compute {
        &self.state.compute
    }

    /// The value given to [`Self::attaching`], if it is a `T`.
    pub(crate) fn attachment<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.state.attachment.clone()?.downcast().ok()
    }

    /// The batch's packing. Without one, the stream's `tokens` rows are one sequence.
    pub(crate) fn packing(&self, tokens: usize) -> Arc<Packing> {
        let fitting = self.state.packing.clone().filter(|packing| packing.tokens() == tokens);
        fitting.unwrap_or_else(|| Arc::new(Packing::single(0, tokens)))
    }

    /// A new key for each call within this visit to the node. It identifies one dropout mask or one KV cache buffer.
    pub(super) fn next_site_key(&mut self) -> Key {
        self.position.sites += 1;
        self.position.visit.named("site").with(self.position.sites)
    }

    /// A dropout mask for `x: [tokens, width]`, or `None` if nothing is to be dropped.
    pub(crate) fn mask(&mut self, x: &Tensor, rate: f32) -> Result<Option<Mask>> {
        let Some(noise) = self.state.noise.clone().filter(|_| rate > 0.0) else { return Ok(None) };
        let (tokens, width) = x.dims2()?;
        Ok(Some(noise.mask(self.next_site_key(), &self.packing(tokens), width, rate)))
    }

    /// The rotary angles of a packing, computed once for all the layers that have the same RoPE settings.
    pub(crate) fn angles(&mut self, rotary: Rotary, packing: &Packing) -> Result<Angles> {
        let sizes = Key(packing.tokens() as u64).with(rotary.head_size as u64);
        let key =
            rotary.frequencies.iter().chain([&rotary.amplitude]).fold(sizes, |key, f| key.with(f.to_bits().into()));
        if let Some(angles) = self.angles.get(&key) {
            return Ok(angles.clone());
        }
        let angles = self.compute().backend.rope_angles(rotary, packing, &self.compute().device)?;
        Ok(self.angles.entry(key).or_insert(angles).clone())
    }

    /// Leaves a value for later modules of this pass. It must be the result of one of the tape's operations.
    pub(crate) fn share(&mut self, name: SharedValue, value: Tensor) {
        self.shared.insert(name, value);
    }

    /// A value that an earlier module has left.
    pub(crate) fn shared(&self, name: &SharedValue) -> Result<Tensor> {
        self.shared.get(name).cloned().ok_or_else(|| {
            input_error!("a layer needs {name}, which no step before it computes")
                .note("Keep the module that computes it in the graph, ahead of the layers that use it.")
        })
    }

    /// Does `work` as the `index`-th child of the running node, on the given pass, with named inputs.
    pub(crate) fn enter<T>(
        &mut self,
        index: usize,
        pass: usize,
        inputs: Vec<(String, Tensor)>,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let previous_node = self.position.node;
        let visit = self.position.visit.with(index as u64).with(pass as u64);
        self.move_to(previous_node.with(index as u64));
        let inner = Position { node: self.position.node, visit, sites: 0, inputs, next_norm: None };
        let outer = std::mem::replace(&mut self.position, inner);
        let result = work(self);
        self.move_to(previous_node);
        self.position = Position { node: previous_node, ..outer };
        result
    }

    /// Says which norm will take the running node's result, if the backend can use that.
    pub(super) fn expect_norm(&mut self, norm: Option<&NormParameters>) {
        self.position.next_norm = norm.filter(|_| self.compute().kind.merges_nodes()).cloned();
    }

    pub(super) fn take_next_norm(&mut self) -> Option<NormParameters> {
        self.position.next_norm.take()
    }

    /// Makes `node` the running one.
    fn move_to(&mut self, node: Key) {
        self.state.count_time_for(Some(node));
        self.position.node = node;
        self.tape.owner = node;
    }

    /// Calls the between-layers callback, if there is one. Its time is not counted for any node.
    pub(crate) fn pause(&mut self) -> Result<()> {
        let Some(pause) = &mut self.pause else { return Ok(()) };
        self.state.count_time_for(None);
        let result = pause();
        self.state.count_time_for(Some(self.position.node));
        result
    }

    /// Records a tagged value at the running node.
    pub(super) fn observe(&mut self, tag: &str, group: Option<&str>, value: &Tensor) {
        let observed = Observed { group: group.map(Into::into), value: value.clone() };
        self.observed.insert((self.position.node, tag.into()), observed);
    }

    /// Removes each tag's node, name and value. A gate's weights go under the empty name.
    pub(crate) fn take_observations(&mut self) -> impl Iterator<Item = (Key, String, Tensor)> + use<> {
        std::mem::take(&mut self.observed).into_iter().map(|((node, tag), seen)| (node, tag, seen.value))
    }

    pub(crate) fn times(&self) -> Result<Times> {
        self.state.stopwatch.as_ref().map_or(Ok(Times::new()), |stopwatch| stopwatch.times())
    }

    pub(super) fn wants_checkpoint(&self) -> bool {
        self.checkpointing && self.tape.recording()
    }

    /// Gradient checkpointing: runs a layer without recording, and records one backward step that runs it again.
    pub(super) fn checkpoint(
        &mut self,
        x: &Tensor,
        forward: impl Fn(&Tensor, &mut Context) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        // The next layer runs on another tape, which could not use a norm that was computed on this one.
        self.take_next_norm();
        let state = self.state.clone();
        let position = self.position.clone();
        let shared = self.shared.clone();
        let (x, to_x) = self.tape.input(x);
        let outer = std::mem::replace(&mut self.tape, Tape::new(&state.compute, false));
        let y = forward(&x, self);
        self.tape = outer;
        let angles = self.angles.clone();
        // What the layer has left for later ones must gather gradients, as its output does.
        let mut left = Vec::new();
        for (name, value) in &mut self.shared {
            if shared.get(name).is_none_or(|earlier| earlier.id() != value.id()) {
                *value = candle_core::Var::from_tensor(value)?.into_inner();
                left.push((name.clone(), value.clone()));
            }
        }
        // A copy, because a layer may give back its input or a value that it also tagged.
        self.tape.output(y?.detach().force_contiguous()?, true, move |dy, gradients| {
            let mut recompute_cx = Context { angles, shared, ..Context::from_parts(state, position, true) };
            let input = if to_x.wanted() { candle_core::Var::from_tensor(&x)?.into_inner() } else { x.clone() };
            drop(x);
            let y = forward(&input, &mut recompute_cx)?;
            for (name, first) in left {
                let to_recomputed = recompute_cx.tape.input(&recompute_cx.shared(&name)?).1;
                gradients.take(&first).map_or(Ok(()), |gradient| gradients.add(to_recomputed, || Ok(gradient)))?;
            }
            recompute_cx.backward_from(y, dy, gradients)?;
            Ok(gradients.take(&input).map_or(Ok(()), |dx| gradients.add(to_x, || Ok(dx)))?)
        })
    }
}
