#![allow(dead_code, unused_imports)]
mod config;
mod error;
mod files;
pub mod graph;
pub mod nn;
mod ops;
mod random;
#[cfg(test)]
mod testing;
mod text;
pub use error::{Error, ErrorKind, Result};
