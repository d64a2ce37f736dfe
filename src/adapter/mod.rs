//! Defines adapters, reads and writes their files, and sets their scales.
//!
//! On every layer, output = base + Σ sᵢ · (adapterᵢ's output − base), where sᵢ is adapter i's slider. The base weights
//! never change. A *target* is one module that one adapter changes. The [`Registry`] lists the targets, and [`Scales`]
//! holds a scale for each, which is the only way in which a slider reaches the model.

mod base_modules;
mod build;
mod control;
mod delta;
pub mod file;
mod globs;
mod init;
mod parts;
mod peft_config;
mod registry;
mod saved_modules;
mod scales;
mod selection;
mod spellings;
mod tensor_names;

pub use base_modules::{BaseModule, BaseModules, GgufArchitecture};
pub use control::Kind;
use control::NativeScale;
pub use delta::squared_product;
pub use globs::Globs;
pub use parts::{Adapter, Part};
pub use registry::{Registry, Target};
pub use scales::{Report, Scales};
pub use spellings::spellings;
