//! Running a model with adapters: scores, generation, text metrics, and the search for scales.

mod deck;
mod generate;
mod probe;
mod score;
#[cfg(test)]
mod tests;
mod text_metrics;
mod tune;

pub use deck::Deck;
pub use generate::{Decoder, Sampling};
pub use probe::{Baseline, Probe};
pub use score::{Runner, Scores};
pub use text_metrics::TextMetrics;
pub use tune::Search;
