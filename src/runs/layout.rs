//! The names of the files in a run folder, each relative to that folder.

pub use crate::adapter::file::RECORD;

/// One JSON row for each logged step, evaluation and live edit.
pub const METRICS: &str = "metrics.jsonl";
/// The text log of every process that has trained the run.
pub const LOG: &str = "worker.log";
/// The folder that holds the experiment that the run began with.
pub const CONFIG: &str = "config";
/// The run's own copy of data that was prepared from a seed file.
pub const DATA: &str = "data";
/// The run's own copy of a chat template that came from a file.
pub const TEMPLATE: &str = "config/chat_template.jinja";
/// The run's own copy of `init_adapter`.
pub const INITIAL: &str = "config/init_adapter";
/// The run's own copy of a tokenizer that is not the base model's.
pub const TOKENIZER: &str = "config/tokenizer";
/// The id of each row that the run trains on, as eight bytes in little-endian order. The first release wrote none.
pub const TRAINED_ROWS: &str = "trained_rows.bin";
/// The file that the training process keeps locked, and touches as a heartbeat. While that process is still loading,
/// the file names it.
pub const LOCK: &str = "lock";
