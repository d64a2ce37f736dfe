//! Runs a model with adapters outside training: loss on a dataset, generation, text metrics, slider previews, and the
//! search for the best scales.

mod deck;
mod generate;
mod probe;
mod prompt_format;
mod score;
#[cfg(test)]
mod tests;
mod text_metrics;
mod tune;

pub use deck::Deck;
pub use generate::{Decoder, Sampling};
pub use probe::{Baseline, Probe};
pub use prompt_format::{adopted_template, prompt_warnings, recorded_format};
pub use score::{Runner, Scores};
pub use text_metrics::TextMetrics;
pub use tune::{Search, TuneResult};
