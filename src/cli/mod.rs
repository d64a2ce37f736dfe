//! The command line: it parses arguments, calls the rest of the crate, and prints the result.
//!
//! `dispatch` is the entry point. Each command has a file or a folder of its own name, with its clap `Args` and a `run` function.
//! The doc comments on clap items are the `--help` text. The commands share `args` (common flags), `output` (all
//! printing) and `table`. What the flags mean is decided in `crate::session`.

mod args;
mod attach;
mod check;
mod demo;
mod dispatch;
mod doctor;
mod eval;
mod eval_general;
mod eval_report;
mod exit;
mod export;
mod generate;
mod graph;
mod init;
mod output;
mod prepare;
mod queue;
mod reply_file;
mod row_file;
mod runs;
mod schema_file;
mod serve;
mod signals;
mod stop;
mod sweep;
mod table;
mod targets;
mod train;
mod tune;
mod unfinished;
mod workbench;

pub use dispatch::main;
