//! Tests of the real binary. They need no network and no Python.

mod cli;
mod docs;
#[cfg(feature = "cuda")]
mod gpu;
mod hub;
mod ranks;
mod reference;
mod released;
mod runs;
mod support;
mod terminal;
mod workbench;
