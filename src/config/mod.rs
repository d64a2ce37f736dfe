//! The config: the only source of settings.
//!
//! `keys` declares every key. An `Experiment` layers the YAML files and `--set` flags over the defaults, checks them,
//! and keeps their text so that a later error can be shown at its line. `changes` compares two experiments, and `Watch`
//! notices when their files are edited.

mod amount;
mod changes;
mod columns;
mod data;
mod data_source;
mod declare;
mod deserialize;
mod eval_set;
mod experiment;
mod graph;
pub mod keys;
mod layers;
mod metric;
mod mix;
mod names;
mod objective;
mod objective_rules;
mod other_tools;
mod reference;
mod retired;
mod rules;
mod setting;
mod shape;
mod source;
mod sweep_hash;
#[cfg(test)]
mod tests;
mod train;
mod train_file;
mod validate;
mod watch;
mod yaml;

pub use amount::{Amount, Interval};
pub use changes::{Change, changes, flatten};
pub use columns::{Columns, Piece};
pub use data::{Op, OpName};
pub use data_source::{DataDir, DataSource};
pub use declare::Timing;
pub use deserialize::by_name;
pub use eval_set::{EvalSet, SetSettings};
pub use experiment::Experiment;
pub use graph::{Loop, Map, MergeOp, Part, Ready, Start, Step, steps};
pub use keys::{InjectConfig, Lora, TrainConfig, default_text, description};
pub use metric::Metric;
pub use mix::{Mix, MixEntry, Selector};
pub use names::spelled;
pub use objective::{LossType, ObjectiveName, Reward, RewardKind, ScaleRewards};
pub use other_tools::Tool;
pub use reference::schema;
pub use setting::{Setting, show};
pub use source::Source;
pub use sweep_hash::sweep_settings;
pub use train::{BadRows, Bias, DeviceChoice, LongRows, Probe, Quantize, Scheduler, TargetModules, TemplateChoice};
pub use train_file::{find_here, root_of};
pub use watch::Watch;
