//! How a config is read: from the text of its files and its `--set` flags to typed values, or to errors at their lines.
//!
//! `config_files` finds an experiment's files. A `source` is the text of one, which `yaml` parses into a tree of values.
//! `layers` puts those trees and each `setting` over the defaults, and `deserialize` turns the result into the types of
//! the schema. `python_yaml` parses other tools' recipes.

pub mod config_files;
pub mod deserialize;
pub mod layers;
pub mod other_tools;
mod python_yaml;
pub mod setting;
pub mod source;
pub mod train_file;
mod yaml;
