//! The values that training changes, and the optimiser step that changes them. Every MPI rank runs this code.
//!
//! `state` holds those values and runs a step: the `schedule` gives it its rows and its learning rate, an objective
//! calls `forward_backward` on each batch, and the `optimizer` applies the gradient. `loss_scale` keeps fp16 gradients
//! in range, and `diagnostics` summarises a step for the workbench.

mod diagnostics;
mod forward_backward;
mod loss_scale;
mod optimizer;
mod schedule;
mod state;

pub use diagnostics::StepDiagnostics;
pub use forward_backward::TokenWeights;
pub use loss_scale::LossScale;
pub use optimizer::flat;
pub use schedule::Schedule;
pub use state::{StepResult, TrainState};
