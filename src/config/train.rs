//! train.yaml. What each key means stands beside its default, in `configs/defaults.yaml`.

use std::{fmt, num::NonZeroUsize, path::PathBuf, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::{Result, input_error};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TrainConfig {
    pub base_model: Option<String>,
    pub language: String,
    pub data_dir: Option<PathBuf>,
    pub max_seq_length: usize,
    pub train_rows: Option<usize>,
    pub val_rows: Option<usize>,
    pub val_share: f64,
    pub system_prompt: Option<String>,
    #[schemars(with = "String")]
    pub chat_template: TemplateChoice,
    pub template_args: serde_json::Map<String, serde_json::Value>,
    pub columns: Option<Columns>,
    pub bad_rows: BadRows,
    pub dataloader_num_workers: Option<usize>,

    pub lora: Lora,
    pub init_adapter: Option<String>,

    pub learning_rate: f64,
    pub weight_decay: f64,
    pub warmup_ratio: f64,
    pub max_grad_norm: f64,
    pub adam_beta1: f64,
    pub adam_beta2: f64,
    pub adam_epsilon: f64,
    pub num_epochs: f64,
    pub max_steps: Option<NonZeroUsize>,
    pub lr_scheduler_type: Scheduler,
    pub train_batch_size: NonZeroUsize,
    pub eval_batch_size: NonZeroUsize,
    pub gradient_accumulation_steps: NonZeroUsize,
    pub shuffle: bool,
    pub seed: u64,

    #[schemars(with = "String")]
    pub device: DeviceChoice,
    pub bf16: Option<bool>,
    pub fp16: bool,
    pub tf32: bool,
    pub gradient_checkpointing: bool,
    pub quantize: Quantize,

    pub output_dir: PathBuf,
    pub logging_steps: NonZeroUsize,
    pub eval_steps: Option<NonZeroUsize>,
    pub save_steps: Option<NonZeroUsize>,
    pub save_total_limit: Option<NonZeroUsize>,
    pub metric_for_best_model: Metric,
    pub greater_is_better: Option<bool>,
    pub probes: Vec<Probe>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Lora {
    pub r: NonZeroUsize,
    pub alpha: f64,
    pub dropout: f64,
    pub bias: Bias,
    pub target_modules: TargetModules,
    pub use_rslora: bool,
    pub use_dora: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "give `all-linear`, a regular expression, or a list of names")]
pub enum TargetModules {
    Pattern(String),
    Names(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Columns {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields, expecting = "give a text, or `{prompt: …, completion: …}`")]
pub enum Probe {
    Prompt(String),
    Pair { prompt: String, completion: String },
}

macro_rules! choices {
    ($($name:ident { $($(#[$extra:meta])* $variant:ident),* })*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "snake_case")]
        pub enum $name { $($(#[$extra])* $variant),* }
    )*};
}

choices! {
    Bias { None, All, LoraOnly }
    BadRows { Error, Skip }
    Quantize { None, Q8, Q4 }
    Scheduler { Linear, Cosine, CosineWithRestarts, Polynomial, InverseSqrt, ConstantWithWarmup, Constant }
    Metric {
        #[serde(alias = "eval_loss")] Loss,
        #[serde(alias = "eval_exact_match")] ExactMatch,
        #[serde(alias = "eval_chrf")] Chrf,
        #[serde(alias = "eval_wer")] Wer
    }
}

impl Metric {
    /// Whether more is better.
    pub fn rises(self) -> bool {
        matches!(self, Self::ExactMatch | Self::Chrf)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Loss => "loss",
            Self::ExactMatch => "exact_match",
            Self::Chrf => "chrf",
            Self::Wer => "wer",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum TemplateChoice {
    Auto,
    None,
    File(PathBuf),
}

impl From<String> for TemplateChoice {
    fn from(text: String) -> Self {
        match text.as_str() {
            "auto" => Self::Auto,
            "none" => Self::None,
            _ => Self::File(text.into()),
        }
    }
}

impl From<TemplateChoice> for String {
    fn from(choice: TemplateChoice) -> Self {
        match choice {
            TemplateChoice::Auto => "auto".into(),
            TemplateChoice::None => "none".into(),
            TemplateChoice::File(path) => path.to_string_lossy().into(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum DeviceChoice {
    Auto,
    Cpu,
    /// The one with the most free memory, if none is named.
    Cuda(Option<usize>),
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(None)),
            (_, Some(Ok(ordinal))) => Ok(Self::Cuda(Some(ordinal))),
            _ => Err(format!("{} is not auto, cpu, cuda or cuda:N", crate::text::quote(text))),
        }
    }
}

impl TryFrom<String> for DeviceChoice {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(None) => f.write_str("cuda"),
            Self::Cuda(Some(ordinal)) => write!(f, "cuda:{ordinal}"),
        }
    }
}

impl From<DeviceChoice> for String {
    fn from(choice: DeviceChoice) -> Self {
        choice.to_string()
    }
}

/// An error at `key`, unless `holds`.
pub(super) fn require(holds: bool, key: &str, rule: impl fmt::Display) -> Result<()> {
    if holds { Ok(()) } else { Err(input_error!("`{key}` {rule}").at_key(key)) }
}

impl TrainConfig {
    /// The most threads that may tokenise.
    const MOST_WORKERS: usize = 1024;

    pub(super) fn validate(&self) -> Result<()> {
        for (key, value) in [
            ("learning_rate", self.learning_rate),
            ("weight_decay", self.weight_decay),
            ("max_grad_norm", self.max_grad_norm),
        ] {
            require(value >= 0.0, key, format_args!("must be 0 or more, but is {value}"))?;
        }
        for (key, value) in
            [("adam_epsilon", self.adam_epsilon), ("num_epochs", self.num_epochs), ("lora.alpha", self.lora.alpha)]
        {
            require(value > 0.0, key, format_args!("must be above 0, but is {value}"))?;
        }
        for (key, value) in [
            ("adam_beta1", self.adam_beta1),
            ("adam_beta2", self.adam_beta2),
            ("lora.dropout", self.lora.dropout),
            ("val_share", self.val_share),
        ] {
            require((0.0..1.0).contains(&value), key, format_args!("must be at least 0 and below 1, but is {value}"))?;
        }
        require((0.0..=1.0).contains(&self.warmup_ratio), "warmup_ratio", "is a share of the steps, from 0 to 1")?;
        require(self.max_seq_length >= 2, "max_seq_length", "must be 2 or more: a row's first token is never trained")?;
        require(!(self.bf16 == Some(true) && self.fp16), "fp16", "and `bf16` cannot both be true")?;
        let workers = self.dataloader_num_workers.unwrap_or(0);
        require(
            workers <= Self::MOST_WORKERS,
            "dataloader_num_workers",
            format_args!("is at most {}", Self::MOST_WORKERS),
        )?;
        let shape = self.columns.as_ref().map(|c| (c.prompt.is_some(), c.completion.is_some(), c.text.is_some()));
        let named = matches!(shape, None | Some((true, true, false) | (false, false, true)));
        require(named, "columns", "needs `prompt` and `completion`, or `text` alone")?;
        let differ =
            self.columns.as_ref().is_none_or(|columns| columns.text.is_some() || columns.prompt != columns.completion);
        require(differ, "columns", "names one column for both the prompt and the completion")
    }

    pub fn rows_in_a_step(&self) -> usize {
        self.train_batch_size.saturating_mul(self.gradient_accumulation_steps).get()
    }

    /// Whether more of `metric_for_best_model` is better.
    pub fn maximises(&self) -> bool {
        self.greater_is_better.unwrap_or(self.metric_for_best_model.rises())
    }
}
