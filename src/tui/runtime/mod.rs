//! The part of the workbench that does input and output: the terminal, signals, files and the worker's socket.
//!
//! `event_loop` turns what happens into messages for `update`, and `effects` carries out what `update` asks for.

mod dialogs;
mod editor;
pub(super) mod effects;
mod event_loop;
mod follower;
mod fusion;
mod input_decoder;
mod named_mixes;
mod paths;
pub(super) mod terminal;
mod watcher;
mod workbench;

pub use event_loop::run;
