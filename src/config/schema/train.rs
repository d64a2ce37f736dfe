//! The types of the values in train.yaml. The keys themselves are declared in `keys.rs`.
//!
//! Doc comments on the `JsonSchema` types are published by `loradeck schema`, so notes for readers of the code are
//! plain comments.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::declare::HoldsPath;
use crate::text::quote;

// The value of `lora.target_modules`. A pattern is `all-linear` or a regular expression.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "give `all-linear`, a regular expression, or a list of names")]
pub enum TargetModules {
    Pattern(String),
    Names(Vec<String>),
}

// One item of `probes`: a prompt on which the Mixer compares adapters, perhaps with its expected completion.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields, expecting = "give a text, or `{prompt: …, completion: …}`")]
pub enum Probe {
    Prompt(String),
    Pair { prompt: String, completion: String },
}

/// Declares enums whose variants are written in snake case in the config.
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
    Conversations { PerReply, Turns, Contents }
    ReferenceModel { Initial, Base }
    LongRows { Cut, Drop, Split, Shorten }
    Quantize { None, Q8, Q4 }
    Scheduler { Linear, Cosine, CosineWithRestarts, Polynomial, InverseSqrt, ConstantWithWarmup, Constant }
}

/// The value of `chat_template`: the model's own template, the built-in ChatML, no template, or a Jinja file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum TemplateChoice {
    Auto,
    ChatMl,
    None,
    File(PathBuf),
}

const CHATML: &str = "chatml";

impl HoldsPath for TemplateChoice {
    fn map_path(&mut self, change: &dyn Fn(&Path) -> PathBuf) {
        match self {
            Self::File(path) => path.map_path(change),
            // If there is a file named `chatml`, it is meant, and not the built-in template.
            Self::ChatMl => {
                let file = change(CHATML.as_ref());
                if file.is_file() {
                    *self = Self::File(file);
                }
            }
            Self::Auto | Self::None => {}
        }
    }
}

impl From<String> for TemplateChoice {
    fn from(text: String) -> Self {
        match text.as_str() {
            "auto" => Self::Auto,
            CHATML => Self::ChatMl,
            "none" => Self::None,
            _ => Self::File(text.into()),
        }
    }
}

impl From<TemplateChoice> for String {
    fn from(choice: TemplateChoice) -> Self {
        match choice {
            TemplateChoice::Auto => "auto".into(),
            TemplateChoice::ChatMl => CHATML.into(),
            TemplateChoice::None => "none".into(),
            TemplateChoice::File(path) => path.to_string_lossy().into(),
        }
    }
}

/// The value of `device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum DeviceChoice {
    Auto,
    Cpu,
    /// A GPU by its ordinal. Without one, it is the GPU with the most free memory.
    Cuda(Option<usize>),
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(ordinal) = text.strip_prefix("cuda:")
            && let Ok(ordinal) = ordinal.parse()
        {
            return Ok(Self::Cuda(Some(ordinal)));
        }

        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(None)),
            _ => Err(format!("{} is not auto, cpu, cuda or cuda:N", quote(text))),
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
