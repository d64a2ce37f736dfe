//! What a config may say: the table of keys, the types of their values, and the rules between them.
//!
//! `keys` is the table, which is written with the macro in `declare`. `validate`, `objective_rules` and `teaching` have
//! the rules, and `reference` generates the defaults and the JSON Schema from the table.

pub mod amount;
pub mod columns;
pub mod data;
pub mod data_source;
pub mod declare;
pub mod effect;
pub mod eval_set;
pub mod graph;
pub mod keys;
pub mod metric;
pub mod mix_entry;
pub mod names;
pub mod objective;
mod objective_rules;
pub mod reference;
pub mod retired;
pub mod rules;
mod shape;
pub mod teaching;
pub mod train;
mod validate;
