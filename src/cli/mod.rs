//! The command line: it parses arguments, calls the rest of the crate, and prints the result.
//!
//! `dispatch` is the entry point. Each command has a file of its own name, with its clap `Args` and a `run` function.
//! The doc comments on clap items are the `--help` text. The commands share `args` (common flags), `selection` (which
//! experiment and mix those mean), `session` and `sets` (loading them), `find_run` and `output` (all printing).

mod args;
mod attach;
mod check;
mod demo;
mod detach;
mod dispatch;
mod doctor;
mod eval;
mod eval_report;
mod exit;
mod export;
mod find_run;
mod generate;
mod graph;
mod held_out;
mod init;
mod output;
mod prepare;
mod queue;
mod row_file;
mod runs;
mod selection;
mod serve;
mod session;
mod sets;
mod sizes;
mod starter_config;
mod stop;
mod suggested_model;
mod sweep;
mod targets;
mod train;
mod train_report;
mod tune;
mod workbench;

pub use dispatch::main;
