//! Finds the files of an experiment's data, and decides which of their rows are in each split.
//!
//! `layout` and `shards` find the splits in a folder, and `hub` those of a data set on the hub. `found_source`
//! holds the result for one source, in which `holdout` may set rows aside for validation. `splits` gathers all of an
//! experiment's sources, and `split_rows` loads their rows. `eval_set` does the same for the other rows on which a
//! model is evaluated, and `user_files` notices when any of the files has changed. `slices` and `named_splits` take the
//! rows that a source's `split` names, and `implied_columns` finds the labels in a file for which no columns are named.
//! `set_columns` makes a set agree with the training rows on that.

mod eval_set;
mod found_source;
mod holdout;
mod hub;
mod implied_columns;
mod keep;
mod layout;
mod named_splits;
mod set_columns;
mod shards;
mod slices;
mod split_rows;
mod splits;
mod user_files;
mod written_rows;

pub use eval_set::{LoadedSet, SetSource, set_files};
pub use found_source::first_record;
pub use implied_columns::implied_columns;
pub use keep::load_keep_rows;
pub use layout::Layout;
pub use set_columns::own_columns;
pub use shards::{FilePart, Shards, Split};
pub use splits::{HashedSplits, Splits, TrainingFiles};
pub use user_files::{FileVersion, data_file_versions, fingerprint, has_test_split, is_training_file, own_files};
pub use written_rows::WrittenRow;
