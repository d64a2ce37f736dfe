//! End-to-end tests that run the real `loradeck` binary on tiny models. They need no network and no Python.
//!
//! `support` and `terminal` hold the shared helpers, and every other module holds tests.

mod cli;
mod defaults;
mod docs;
mod evaluation;
mod exports;
mod families;
mod file_formats;
mod fusion;
mod gguf;
#[cfg(feature = "cuda")]
mod gpu;
mod hub;
mod identity;
mod judged_parts;
mod named_mixes;
mod objectives;
mod own_files;
mod precision;
mod predict;
mod prompts;
mod queue;
mod ranks;
mod recipe_rules;
mod recipes;
mod reference;
mod released;
mod released_ef5e8a1;
mod reply_parts;
mod results;
mod runs;
mod saving;
mod serve;
mod sliders;
mod slurm;
mod sources;
mod support;
mod sweeps;
mod teachers;
mod terminal;
mod tokenizers;
mod training_keys;
mod tuning_goals;
mod vocabulary;
mod workbench;
