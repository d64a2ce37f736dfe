//! What is decided before a run starts or resumes: its model, data, device and precision, and whether it fits.
//!
//! Planning reads no weights and creates no folder, so mistakes are reported quickly and `check` can make a plan too.
//!
//! `run_plan` has the plan itself, and `checks` what it must pass. A new run must pass `refusals` too, and
//! `token_rows` chooses the tokens that it must teach the model. `resume` makes the plan of a stored run, `precision`
//! chooses how a CPU multiplies, and `memory` estimates the peak.

mod checks;
pub mod memory;
mod precision;
mod refusals;
mod resume;
mod run_plan;
mod token_rows;

pub use resume::{ensure_same_reward_programs, ensure_same_weights, plan_to_resume};
pub use run_plan::{PlanParts, RunPlan, trained_values};
