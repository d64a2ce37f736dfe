//! Turns the sliders of a mix into a scale for each target of the loaded adapters.

mod control;
mod globs;
mod registry;
mod scales;

pub use control::Kind;
pub(super) use control::NativeScale;
pub use globs::Globs;
pub use registry::{Registry, Target};
pub use scales::{Report, Scales};
