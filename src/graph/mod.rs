//! Modules, and the graphs that are built from them.
//!
//! A [`Graph`] is written with a [`FlowBuilder`] in the order that data flows. It is what runs, what adapters attach
//! to and what the workbench draws. A graph is itself a [`Module`], so graphs nest.
//!
//! Any type can be a module. Written in plain candle operations, it trains beside the ready ones in [`crate::nn`]:
//!
//! ```
//! use loradeck::candle_core::{Device, Tensor};
//! use loradeck::candle_nn::{Optimizer, SGD};
//! use loradeck::graph::{Context, FlowBuilder, Init, Module, Parameter};
//! use loradeck::nn::{Activation, Linear};
//!
//! struct Gain(Parameter);
//!
//! impl Module for Gain {
//!     fn forward(&self, x: &Tensor, _: &mut Context) -> loradeck::Result<Tensor> {
//!         Ok(x.broadcast_mul(&self.0.tensor()?)?)
//!     }
//!
//!     fn parameters(&self) -> Vec<Parameter> {
//!         vec![self.0.clone()]
//!     }
//! }
//!
//! let graph = FlowBuilder::from(Linear::new("lift", 1, 8))
//!     .through(Activation::Tanh)
//!     .also(Gain(Parameter::new("gain", &[8], Init::Constant(0.0))))
//!     .through(Linear::new("drop", 8, 1))
//!     .build()?;
//! let mut optimiser = SGD::new(graph.initialize(1, &Device::Cpu)?, 0.05)?;
//!
//! let x = Tensor::new(&[[-1f32], [0.0], [0.5], [1.0]], &Device::Cpu)?;
//! let mut last = f32::INFINITY;
//! for step in 0..200 {
//!     let mut cx = Context::training(&Device::Cpu, step);
//!     let loss = (graph.forward(&x, &mut cx)? - x.sin()?)?.sqr()?.mean_all()?;
//!     optimiser.step(&cx.backward(&loss)?)?;
//!     last = loss.to_scalar()?;
//! }
//! assert!(last < 1e-2);
//! # Ok::<(), loradeck::Error>(())
//! ```

mod builder;
mod cache;
mod causality;
mod checkpointing;
mod context;
mod dot;
mod fingerprint;
mod flow;
mod memory;
mod module;
mod next_norm;
mod node_kind;
mod operation;
mod parameter;
mod print;
mod run;
mod shared_value;
mod step;
mod stopwatch;
mod structural_hash;
#[cfg(test)]
mod tests;
mod token_mixing;
mod tree;
mod validate;

pub use builder::{FlowBuilder, LoopBuilder, MapBuilder};
pub(crate) use cache::{CachedPass, KeysAndValues, KvPool, RowState};
pub use context::Context;
pub(crate) use context::{Observation, Pause};
pub(crate) use fingerprint::Fingerprint;
pub use flow::Graph;
pub use module::{Description, IntoModule, Module};
pub(crate) use module::{Reach, Role};
pub(crate) use next_norm::NormParameters;
pub(crate) use node_kind::NodeKind;
pub(crate) use operation::{Operation, hash_of};
pub use parameter::{Init, Parameter};
pub(crate) use print::TreeLine;
pub(crate) use shared_value::SharedValue;
pub use step::Merge;
pub(crate) use stopwatch::{Stopwatch, Times};
pub use tree::Node;
pub(crate) use validate::MAX_NESTING;

/// A graph that runs its modules one after another.
///
/// ```
/// use loradeck::{nn::{Activation, Linear}, sequence};
///
/// let mlp = sequence![Linear::new("up", 4, 16), Activation::Gelu, Linear::new("down", 16, 4)]?;
/// assert_eq!(mlp.parameters().len(), 4);
/// # Ok::<(), loradeck::Error>(())
/// ```
#[macro_export]
macro_rules! sequence {
    ($($module:expr),* $(,)?) => {
        $crate::graph::FlowBuilder::new()$(.through($module))*.build()
    };
}

/// A list of modules of different types, for [`split`](crate::graph::FlowBuilder::split),
/// [`switch`](crate::graph::FlowBuilder::switch) and [`gate`](crate::graph::FlowBuilder::gate).
#[macro_export]
macro_rules! modules {
    ($($module:expr),* $(,)?) => {
        [$($crate::graph::IntoModule::into_module($module)),*]
    };
}
