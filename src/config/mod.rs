//! The config: the only source of settings.
//!
//! `schema` declares every key, and `load` reads the YAML files and `--set` flags. An `Experiment` layers those over the
//! defaults, checks them, and keeps their text so that a later error can be shown at its line. `changes` compares two
//! experiments, and `Watch` notices when their files are edited.

mod changes;
mod effects;
mod experiment;
mod hub_names;
mod load;
mod mix;
mod named_mix;
mod new_rows;
mod schema;
mod sweep_hash;
#[cfg(test)]
mod tests;
mod watch;

pub use changes::{Change, changes, flatten};
pub use effects::{
    DEFAULT_SETTINGS, acts_only_through_tokens, effective_settings, keys_swaying, may_sway_figures, unmet_need,
};
pub use experiment::Experiment;
pub use load::{
    deserialize::by_name,
    other_tools::Tool,
    setting::{Setting, show},
    source::Source,
    train_file::{find_here, root_of},
};
pub use mix::{Mix, ScaleSetting, Selector};
pub use named_mix::{MixName, NamedMixes};
pub use schema::{
    amount::{Amount, Interval},
    columns::{Columns, Piece, PromptTemplates},
    data::{Op, OpName},
    data_source::{DataDir, DataSource},
    declare::Timing,
    effect::{Aspect, Needs},
    eval_set::{EvalSet, SetSettings},
    graph::{Loop, Map, MergeOp, Part, Ready, Start, Step, steps},
    keys::{self, InjectConfig, Lora, TrainConfig, default_text, description},
    metric::Metric,
    mix_entry::MixEntry,
    names::{first_free_name, spelled},
    objective::{LossType, ObjectiveName, Reward, RewardKind, ScaleRewards},
    reference::schema,
    teaching::{SliderSentences, TaughtSide, Teacher, TeacherPrompt},
    train::{
        BadRows, Bias, Conversations, DeviceChoice, LongRows, Probe, Quantize, Scheduler, TargetModules, TemplateChoice,
    },
};
pub use sweep_hash::sweep_settings;
pub use watch::Watch;
