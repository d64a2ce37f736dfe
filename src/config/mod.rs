//! The only source of settings: typed YAML files, their diagnostics, their differences, and watching them.

mod changes;
mod data;
mod experiment;
mod graph;
mod layers;
mod mix;
mod reference;
mod source;
#[cfg(test)]
mod tests;
mod train;
mod watch;
mod yaml;

pub use changes::{Change, Timing, changes, flatten, show};
pub use data::{DataConfig, InjectConfig, Op, OpName};
pub use experiment::{Experiment, find_here, root_of};
pub use graph::{Loop, Map, MergeOp, Part, Ready, Start, Step, steps};
pub use layers::Setting;
pub use mix::{Channel, Mix, Selector};
pub use reference::{default_text, description, schema};
pub use source::{Source, by_name};
pub use train::{
    BadRows, Bias, Columns, DeviceChoice, Lora, Metric, Probe, Quantize, Scheduler, TargetModules, TemplateChoice,
    TrainConfig,
};
pub use watch::Watch;
