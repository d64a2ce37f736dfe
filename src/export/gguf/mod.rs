//! Writes GGUF files for llama.cpp and Ollama: a mix as one LoRA, or a whole model with the mix merged into it.

mod adapter;
mod architecture;
mod checksum;
mod conversion;
mod file;
mod hyperparameters;
mod model;
mod pre_tokenizer;
mod quantization;
mod tensors;
mod tokenizer;

pub use adapter::write_adapter;
pub use checksum::{Condition, condition_of};
pub use model::{GgufModelWriter, Plan};
