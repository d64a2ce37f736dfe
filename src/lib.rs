//! LoRA fine-tuning on candle, with a live slider for every adapter.
//!
//! This is the library behind the `loradeck` program. It lets you [`train`] an [`Experiment`], and put adapters under
//! sliders on a [`Deck`], over that experiment's model or any [`Model`]. It also lets you build a [`graph`] from the
//! modules in [`nn`] and your own, to train in a loop of your own. A graph takes adapters when it is written as an
//! experiment's `graph.yaml`.
//!
//! ```no_run
//! use loradeck::{Deck, Experiment};
//!
//! let experiment = Experiment::load("configs/cleanup")?.with("lora.r", "8")?;
//! let run = loradeck::train(&experiment, None)?;
//!
//! let mut deck = Deck::for_experiment(&experiment)?;
//! deck.load("cleanup", &run)?;
//! deck.set_scale("cleanup", None, 0.8)?;
//! deck.set_scale("cleanup", Some("*.mlp.*"), 0.5)?;
//! println!("{}", deck.generate("um so the the meeting is uh on tuesday", 32)?);
//! # Ok::<(), loradeck::Error>(())
//! ```

// Each module uses only those below it.
mod cli;

mod tui;

mod queue;

mod engine;

mod session;

mod serve;

mod recipes;

mod train;

mod export;

mod eval;

mod infer;

mod runs;

mod data;

mod model;

mod adapter;

pub mod nn;

pub mod graph;

use loradeck_ops as ops;

mod config;

mod files;

mod cache;
mod error;
mod report;
#[cfg(test)]
mod testing;
mod text;

pub use adapter::{Kind, Report};
/// The version of candle whose tensors and devices this crate takes.
pub use candle_core;
/// candle's optimisers, for a training loop of your own.
pub use candle_nn;
pub use cli::main;
pub use config::Experiment;
pub use error::{Error, ErrorKind, Result};
pub use model::Model;
use ops::random;
pub use session::{Deck, train};
