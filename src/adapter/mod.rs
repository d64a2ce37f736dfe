//! Defines adapters, reads and writes their files, and sets their scales.
//!
//! On every layer, output = base + Σ sᵢ · (adapterᵢ's output − base), where sᵢ is adapter i's slider. The base weights
//! never change. A *target* is one module that one adapter changes. The [`Registry`] lists the targets, and [`Scales`]
//! holds a scale for each, which is the only way in which a slider reaches the model.

mod base_modules;
mod build;
mod delta;
pub mod file;
mod init;
mod parts;
mod peft_config;
mod saved_modules;
mod selection;
mod sliders;
mod spellings;
mod tensor_names;

pub use base_modules::{BaseModule, BaseModules, GgufArchitecture};
pub use delta::squared_product;
pub use parts::{Adapter, Part};
use sliders::NativeScale;
pub use sliders::{Globs, Kind, Registry, Report, Scales, Target};
pub use spellings::spellings;
pub use tensor_names::FactorNames;
