//! Reads run folders: their record (run.json), their metrics, their stored experiment, and whether they are running.
//!
//! Nothing in this module writes a file or touches a tensor, so a viewer may use it on a run that another process is
//! training. Everything that writes to a run folder is in `train`.

mod checkpoint_scores;
mod layout;
mod lineage;
mod listing;
pub mod metrics;
mod objective_figures;
mod record;
mod stored_config;
mod worker;

pub use checkpoint_scores::{ScoredCheckpoint, scored_checkpoints};
pub use layout::{CONFIG, DATA, INITIAL, LOCK, LOG, METRICS, RECORD, TEMPLATE, TOKENIZER, TRAINED_ROWS};
pub use lineage::repeated_adapter_warnings;
pub use listing::{list, runs_of, starting, without_record};
pub use objective_figures::{ObjectiveFigures, step_figure};
pub use record::{Best, FORMAT, READER_VERSION, Record, Status, differing, total_steps};
pub use stored_config::{experiment, portable_experiment};
pub use worker::Worker;
