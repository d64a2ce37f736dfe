//! [`Context`], which carries everything that differs from one call of a graph to the next.
//!
//! Modules are immutable, so the tape, the batch's packing, the adapters, the KV cache and the dropout seed all travel
//! here. The context also tracks which node is running. Dropout masks are derived from that position, which makes
//! recomputation and resuming exact, so the way its keys are derived must never change.
//!
//! The tape (`ops::Tape`) records the backward pass, and the packing (`ops::Packing`) says where each row of the batch
//! lies among the tokens. A node is one step or module of the graph, a `Key` is a hash, and a tag is a name that
//! `FlowBuilder::tag` has given to a value.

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
    pub(super) state: PassState,
    pub(super) position: Position,
    /// In generation, what the rows remember of their earlier tokens.
    pub(super) cache: Option<CachedPass<'a>>,
    pause: Option<Pause<'a>>,
    /// Keep only each layer's input, and run the layer again for its backward pass.
    pub(super) checkpointing: bool,
    /// The rotary angles that have been computed in this pass, by a hash of their settings.
    pub(super) angles: HashMap<Key, Angles>,
    /// The values that one module leaves for later ones, such as keys that later layers use again.
    pub(super) shared: HashMap<SharedValue, Tensor>,
    /// For each layer of experts that has run, where each expert's slots begin, with the end of the last.
    pub(crate) expert_offsets: Vec<Tensor>,
    /// The tagged values, for [`Self::tagged`] and for viewers.
    observed: IndexMap<TagAtNode, Observed>,
}

/// The state that a checkpointed layer's recomputation must share with its first forward pass.
#[derive(Clone)]
pub(super) struct PassState {
    pub compute: Compute,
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
pub(super) struct Position {
    /// Identifies the node by the child indices that lead to it.
    node: Key,
    /// Identifies this run of the node: it also covers the pass of every loop around it.
    visit: Key,
    /// How many keys `next_site_key` has given out in this visit.
    site_count: u64,
    /// The named inputs from `using`.
    inputs: Vec<(String, Tensor)>,
    /// The norm that will take this node's result, so that a residual add can compute it too. See `next_norm.rs`.
    next_norm: Option<NormParameters>,
}

/// Where a value was observed. A gate's weights have the empty tag.
#[derive(PartialEq, Eq, Hash)]
struct TagAtNode {
    node: Key,
    tag: String,
}

/// The latest value of a tag, or a gate's weights.
struct Observed {
    /// The name that `tag_group` has given to all the branches of a split.
    group: Option<String>,
    value: Tensor,
}

/// A value that a node of the graph has tagged. The weights of a gate have an empty tag.
pub(crate) struct Observation {
    pub node: Key,
    pub tag: String,
    pub value: Tensor,
}

impl<'a> Context<'a> {
    /// For a pass with no gradients and no dropout.
    pub fn inference(device: &Device) -> Self {
        let compute = Compute::new(device, DType::F32);
        Self::new(&compute, None).timed(Arc::default())
    }

    /// For a pass that [`Self::backward`] will follow. The same `seed` gives the same dropout.
    pub fn training(device: &Device, seed: u64) -> Self {
        let compute = Compute::new(device, DType::F32);
        let noise = Arc::new(Noise::new(Key(seed)));
        Self::new(&compute, Some(noise)).timed(Arc::default())
    }

    /// A training pass if `noise` is given to seed its dropout, and otherwise an inference pass.
    pub(crate) fn new(compute: &Compute, noise: Option<Arc<Noise>>) -> Self {
        let is_training = noise.is_some();
        let tape = Tape::new(compute, is_training);
        let state = PassState { compute: compute.clone(), packing: None, noise, attachment: None, stopwatch: None };
        Self::from_parts(state, Position::default(), tape)
    }

    pub(super) fn from_parts(state: PassState, position: Position, tape: Tape<Error>) -> Self {
        Self {
            tape,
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

    /// Turns gradient checkpointing on.
    pub(crate) fn with_checkpointing(self) -> Self {
        Self { checkpointing: true, ..self }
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
        let mut values = Vec::new();
        for (place, observed) in &self.observed {
            if place.tag == name || observed.group.as_deref() == Some(name) {
                values.push(&observed.value);
            }
        }
        values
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
        // The tape is taken out of the context, so that the callback below can borrow that.
        let new_recording_tape = Tape::new(&self.state.compute, true);
        let mut tape = std::mem::replace(&mut self.tape, new_recording_tape);
        let previous_node = self.position.node;

        // Each of the tape's steps is owned by the node that recorded it, whose time it then counts for.
        let result = tape.backward(y, dy, gradients, &mut |owner| {
            self.move_to(owner);
            self.pause()
        });

        self.move_to(previous_node);
        result
    }

    /// A context for a short side calculation at the running node, with a tape of its own.
    pub(crate) fn aside(&self) -> Context<'static> {
        let tape = Tape::new(&self.state.compute, self.tape.recording());
        Context::from_parts(self.state.clone(), self.position.clone(), tape)
    }

    pub(crate) fn compute(&self) -> &Compute {
        &self.state.compute
    }

    /// The value given to [`Self::attaching`], if it is a `T`.
    pub(crate) fn attachment<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.state.attachment.clone()?.downcast().ok()
    }

    /// The batch's packing, for a tensor of `tokens` rows. Without one of that length, those rows are one sequence.
    pub(crate) fn packing(&self, tokens: usize) -> Arc<Packing> {
        match &self.state.packing {
            Some(packing) if packing.tokens() == tokens => packing.clone(),
            _ => Arc::new(Packing::single(0, tokens)),
        }
    }

    /// A new key for each call within this visit to the node. It identifies one dropout mask or one KV cache buffer.
    pub(super) fn next_site_key(&mut self) -> Key {
        self.position.site_count += 1;
        self.position.visit.named("site").with(self.position.site_count)
    }

    /// A dropout mask for `x: [tokens, width]`, or `None` if nothing is to be dropped.
    pub(crate) fn mask(&mut self, x: &Tensor, rate: f32) -> Result<Option<Mask>> {
        let noise = match &self.state.noise {
            Some(noise) if rate > 0.0 => noise.clone(),
            _ => return Ok(None),
        };

        let (tokens, width) = x.dims2()?;
        let site = self.next_site_key();
        let packing = self.packing(tokens);
        Ok(Some(noise.mask(site, &packing, width, rate)))
    }

    /// The rotary angles of a packing, computed once for all the layers that have the same RoPE settings.
    pub(crate) fn angles(&mut self, rotary: Rotary, packing: &Packing) -> Result<Angles> {
        let mut key = Key(packing.tokens() as u64).with(rotary.head_size as u64);
        for frequency in rotary.frequencies {
            key = key.with(frequency.to_bits().into());
        }
        key = key.with(rotary.amplitude.to_bits().into());

        if let Some(angles) = self.angles.get(&key) {
            return Ok(angles.clone());
        }

        let angles = self.compute().backend.rope_angles(rotary, packing, &self.compute().device)?;
        self.angles.insert(key, angles.clone());
        Ok(angles)
    }

    /// Leaves a value for later modules of this pass. It must be the result of one of the tape's operations.
    pub(crate) fn share(&mut self, name: SharedValue, value: Tensor) {
        self.shared.insert(name, value);
    }

    /// A value that an earlier module has left.
    pub(crate) fn shared(&self, name: &SharedValue) -> Result<Tensor> {
        let Some(value) = self.shared.get(name) else {
            let error = input_error!("a layer needs {name}, which no step before it computes");
            return Err(error.note("Keep the module that computes it in the graph, ahead of the layers that use it."));
        };
        Ok(value.clone())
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
        let node = previous_node.with(index as u64);
        let visit = self.position.visit.with(index as u64).with(pass as u64);
        self.move_to(node);
        let inner = Position { node, visit, site_count: 0, inputs, next_norm: None };
        let outer = std::mem::replace(&mut self.position, inner);

        let result = work(self);

        self.move_to(previous_node);
        // `outer` was taken after the move to the child, so its own `node` is the child.
        self.position = Position { node: previous_node, ..outer };
        result
    }

    /// Says which norm will take the running node's result, if the backend can use that.
    pub(super) fn expect_norm(&mut self, norm: Option<&NormParameters>) {
        self.position.next_norm = if self.compute().kind.merges_nodes() { norm.cloned() } else { None };
    }

    /// Removes the norm that [`Self::expect_norm`] has set, for the caller to compute or to hand on.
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
        let Some(callback) = &mut self.pause else { return Ok(()) };

        self.state.count_time_for(None);
        let result = callback();
        self.state.count_time_for(Some(self.position.node));
        result
    }

    /// Records a tagged value at the running node.
    pub(super) fn observe(&mut self, tag: &str, group: Option<&str>, value: &Tensor) {
        let place = TagAtNode { node: self.position.node, tag: tag.into() };
        let observed = Observed { group: group.map(Into::into), value: value.clone() };
        self.observed.insert(place, observed);
    }

    /// Removes the values that the nodes have tagged.
    pub(crate) fn take_observations(&mut self) -> impl Iterator<Item = Observation> + use<> {
        let observations = std::mem::take(&mut self.observed);
        observations.into_iter().map(|(place, observed)| Observation {
            node: place.node,
            tag: place.tag,
            value: observed.value,
        })
    }

    pub(crate) fn times(&self) -> Result<Times> {
        match &self.state.stopwatch {
            Some(stopwatch) => stopwatch.times(),
            None => Ok(Times::new()),
        }
    }
}
