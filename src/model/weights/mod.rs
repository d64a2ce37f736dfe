//! A base model's weights, from its files to the device.
//!
//! `checkpoint` opens the files, and `quantized` decodes the forms in which they may be quantised. `sources` finds
//! each parameter among their tensors, `reading` gives its values on the CPU, and `loading` puts them on the device.

mod checkpoint;
mod loading;
mod quantized;
mod reading;
mod roles;
mod sources;

pub(super) use checkpoint::{INDEX, WHOLE, has_tensor};
pub(super) use loading::bind_to_reader;
pub(super) use quantized::Scheme;
pub use reading::Weights;
