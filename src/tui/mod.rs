//! The terminal workbench, built as a loop of message, update and draw.
//!
//! Everything that happens becomes a `Message`. `update` applies it to the `State` and returns a list of `Effect`s,
//! `runtime` carries those out, and `view` draws the newest state. Only `runtime` and the loading of a theme touch
//! files, sockets or the terminal, so the rest is tested without any of them. Nothing here touches a tensor: the model
//! lives in the worker, which is another process.

mod action;
mod bindings;
mod click;
mod curves;
mod dialog;
mod message;
mod options;
mod rows;
mod runtime;
mod state;
#[cfg(test)]
mod tests;
mod theme;
mod update;
mod view;
mod widget;

pub use options::StartOptions;
pub use runtime::run;
pub use theme::Theme;
