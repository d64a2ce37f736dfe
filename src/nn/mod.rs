//! Ready modules. Each has a hand-written backward pass, and builds from shapes alone.
//!
//! A module with parameters takes a path, such as `model.layers.0.mlp`, which names it and them.

mod adapter_hook;
mod attention;
mod convolution;
mod embedding;
mod experts;
mod flatten;
mod gated;
mod linear;
mod lookup;
mod mlp;
mod norm;
mod parameterless;
mod per_layer;
mod recurrent;
mod rope;
mod routing;
mod row_scales;
mod scale;
mod split;

pub(crate) use adapter_hook::{AdapterScale, Attached, Delta, Factors, Merged, TargetKind, TargetModule};
pub use attention::Attention;
pub(crate) use attention::{AttentionOptions, AttentionSpec, KvSharing, QueryGrowth};
pub(crate) use convolution::{CausalConv, ShortConv};
pub use embedding::Embedding;
pub(crate) use embedding::Positions;
pub(crate) use experts::{ExpertLinear, Experts};
pub(crate) use gated::Gated;
pub use linear::Linear;
pub(crate) use linear::Widths;
pub use mlp::Mlp;
pub use norm::Norm;
pub use parameterless::{Dropout, Identity, StateAdd};
pub(crate) use per_layer::{PerLayerEmbeddings, TimesLayerInput};
pub(crate) use recurrent::{GatedDeltaNet, Mamba2, RecurrentBiases, RecurrentSpec, StepLimits};
pub(crate) use rope::{Cycles, Rope, RopeScaling, Yarn};
pub use routing::{ArgmaxRouter, FixedRouter, LearnedHalt, SigmoidRouter, SoftmaxRouter, ThresholdHalt};
pub(crate) use scale::Scale;

pub use crate::ops::Activation;
