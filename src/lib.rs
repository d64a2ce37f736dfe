#![allow(dead_code, unused_imports)]
mod adapter;
mod cli;
mod config;
mod engine;
mod tui;
pub use cli::main;
mod data;
mod error;
mod export;
mod files;
pub mod graph;
mod infer;
mod model;
pub mod nn;
mod ops;
mod random;
#[cfg(test)]
mod testing;
mod text;
mod train;
pub use error::{Error, ErrorKind, Result};
