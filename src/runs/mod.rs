//! Reads run folders: their record (run.json), their metrics, their stored experiment and rows, and whether they are running.
//!
//! `find` finds runs from what the user has typed, `rows` reads a run's stored rows, and `migrate` opens runs of older
//! formats. `conditions` says which runs can be compared, `ranking` orders those, and `sweep` finds a sweep's winner.
//! `default_run` is the one that is meant where the user names none.
//!
//! Nothing in this module writes a file or touches a tensor, so a viewer may use it on a run that another process is
//! training. Everything that writes to a run folder is in `train`.

mod checkpoint_scores;
mod conditions;
mod default_run;
mod differences;
mod find;
mod lineage;
mod listing;
pub mod metrics;
mod migrate;
mod objective_figures;
mod ranking;
mod record;
mod reward_program;
mod rows;
mod slider;
mod stored_config;
mod sweep;
mod trained_on;
mod worker;

pub use checkpoint_scores::{ScoredCheckpoint, scored_checkpoints};
pub use conditions::{Conditions, Criterion, Unlike};
pub use default_run::{
    DefaultRun, Merit, default_run, put_default_first, replace_by_run, saved_mix, with_runs_named, with_winners,
};
pub use differences::{Difference, differences};
pub use find::{
    Prefer, adapter_run_at, describe_location, ensure_newest_is_readable, find_run, find_run_to_stop, run_to_show,
    runs_at, runs_with_adapters_at, starting_runs,
};
pub use lineage::{ensure_no_repeated_start, turn_off_included_adapters, warn_of_repeated_adapters};
pub use listing::{ListedRun, folders, readable_runs, runs_of, starting};
pub use migrate::{has_older_split, has_other_length_than, needs_data_files, reading_of, record_of_unhashed_card};
pub use objective_figures::{ObjectiveFigures, step_figure};
pub use ranking::{Groups, NoRanking, Ranking, SortFigure, best_first};
pub use record::{Best, FORMAT, Fitted, LossOnSet, Record, Status, total_steps};
pub use reward_program::{RewardProgram, first_changed_file};
pub use rows::{
    START_AGAIN, corpus_to_resume, own_source_split, own_split, rows_file, trained_row_ids, training_stats,
    with_own_splits,
};
pub use slider::SliderRun;
pub use stored_config::{commits, experiment, portable_experiment};
pub use sweep::{
    Decisions, HALVING_PREFIX, LATEST_GRID, LatestGrid, SWEEP_PREFIX, Standings, has_runs_to_come, is_sweep,
};
pub use trained_on::TrainedOn;
pub use worker::{FileLocks, Worker, has_trainer};

pub use crate::files::run_layout::*;
