//! The values that training changes, and the optimiser step that changes them. Every MPI rank runs this code.
//!
//! `state` holds those values, and `update` is one step. The `schedule` gives it its rows and its learning rate,
//! `accumulate` sums the gradient over its batches and over the ranks, and the `optimizer` applies that. Each batch is
//! set up by `pass_setup` and run by `forward_backward`. `loss_scale` keeps fp16 gradients in range, `trials` checks a
//! model without changing it, and `diagnostics` summarises a step for the workbench.

mod accumulate;
mod diagnostics;
mod forward_backward;
mod loss_scale;
mod optimizer;
mod pass_setup;
mod schedule;
mod state;
mod trials;
mod update;

pub use diagnostics::{Diagnostics, StepDiagnostics};
pub use forward_backward::{PassLoss, TaughtPass};
pub use loss_scale::LossScale;
pub use optimizer::flat;
pub use schedule::Schedule;
pub use state::TrainState;
pub use update::StepResult;
