//! File access that every layer shares: paths, reading, atomic writes, safetensors, and downloads from the model hub.

mod atomic;
mod hub;
mod paths;
mod progress;
mod read;
mod repo;
mod tensors;

pub use atomic::{Staged, write_atomic, write_json};
pub use paths::{absolute, cache_home, file_name, relative, resolve};
pub use progress::{Progress, ProgressReport};
pub use read::{copy, digest, entries, read_json, read_text};
pub use repo::Repo;
pub use tensors::{Entry, TensorFile, write_tensors, write_tensors_by};
