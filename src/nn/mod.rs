//! Ready modules. Each has a hand-written backward pass, and builds from shapes alone.
//!
//! A module with parameters takes a path, such as `model.layers.0.mlp`, which names it and them.

mod adapter_hook;
mod attention;
mod embedding;
mod flatten;
mod linear;
mod mlp;
mod norm;
mod parameterless;
mod rope;
mod routing;

pub(crate) use adapter_hook::{Attached, Delta, Factors, Merged, Site, Strength};
pub use attention::Attention;
pub(crate) use attention::{AttentionSpec, Projections};
pub use embedding::Embedding;
pub(crate) use embedding::Positions;
pub use linear::Linear;
pub use mlp::Mlp;
pub use norm::Norm;
pub use parameterless::{Dropout, Identity, StateAdd};
pub(crate) use rope::Rope;
pub use routing::{ArgmaxRouter, FixedRouter, LearnedHalt, SigmoidRouter, SoftmaxRouter, ThresholdHalt};

pub use crate::ops::Activation;
