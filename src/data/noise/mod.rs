//! Makes an experiment's data files from a seed file of pairs or clean sentences.
//!
//! `prepare` writes the files, and keeps a `manifest` by which it knows whether they are up to date. `seed_split`
//! divides the seed file's rows among the splits. `inject` adds the noise that turns a clean sentence into its prompt,
//! with phrases from `word_lists`.

mod inject;
mod manifest;
mod prepare;
mod seed_split;
mod word_lists;

#[cfg(test)]
pub use inject::Injector;
pub use prepare::{PreparedFolder, SplitSizes, prepare};
