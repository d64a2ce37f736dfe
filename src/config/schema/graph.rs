//! The types of graph.yaml, which lists the graph builder's calls as steps.
//!
//! Doc comments on the `JsonSchema` types are published by `loradeck schema`, so notes for readers of the code are
//! plain comments. A sweep's folder name hashes the `Debug` text of these types, so their names are a stored format.

use std::num::NonZeroUsize;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::shape::Shapes;
use crate::config::load::{deserialize::deserialize, source::Source};

/// Parses a graph.yaml. The error holds the first mistake of each top-level step that has one.
pub fn steps(source: &Source) -> crate::Result<Vec<Step>> {
    let advice = "Each item of a list is one step, and a step holds its module: `- through: relu`.";
    let value = source.value()?;
    deserialize(value).map_err(|error| source.locate(error).note(advice))
}

// One call of the graph builder. Each variant is named after its builder method.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Step {
    Label(String),
    Through(Part),
    Also(Part),
    Fork(Part),
    Split(Vec<Part>),
    Merge(MergeOp),
    Tag(String),
    TagGroup(String),
    Input(Vec<String>),
    Using(Vec<String>),
    Loop(Box<Loop>),
    Switch { router: Part, branches: Vec<Part> },
    Gate { router: Part, branches: Vec<Part> },
    Map(Map),
}

// How a `merge` step combines the outputs of a `split`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MergeOp {
    Add,
    Mean,
}

/// `for_n`, or `max` with one of `while_cond` and `until_cond`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Loop {
    pub body: Part,
    pub for_n: Option<usize>,
    pub while_cond: Option<Part>,
    pub until_cond: Option<Part>,
    pub max: Option<usize>,
}

/// Over each row of the stream, unless `over` or `slices` is given.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Map {
    pub body: Part,
    pub over: Option<String>,
    pub slices: Option<usize>,
    #[serde(default)]
    pub batched: bool,
}

/// A step's module: a nested list of steps, a ready module, or a part of the base model.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Part {
    Flow(Vec<Step>),
    Ready(Ready),
}

type Size = NonZeroUsize;

/// A `name` is the module's path. Left out, it comes from the step's place in the file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Ready {
    /// A module of `base_model`, by its path.
    Base(String),
    /// Layers of `base_model`, counted from 0, both ends included.
    Layers {
        from: usize,
        to: usize,
    },
    Identity,
    StateAdd,
    Relu,
    Silu,
    Gelu,
    GeluTanh,
    Tanh,
    Sigmoid,
    Dropout(f32),
    Linear {
        name: Option<String>,
        input: Size,
        output: Size,
        bias: Option<bool>,
        init: Option<Start>,
    },
    Embedding {
        name: Option<String>,
        count: Size,
        width: Size,
    },
    RmsNorm {
        name: Option<String>,
        width: Size,
    },
    LayerNorm {
        name: Option<String>,
        width: Size,
    },
    Attention {
        name: Option<String>,
        width: Size,
        heads: Size,
    },
    Mlp {
        name: Option<String>,
        width: Size,
        inner: Size,
        activation: Option<String>,
        gated: Option<bool>,
    },
    SoftmaxRouter {
        name: Option<String>,
        width: Size,
        branches: Size,
    },
    SigmoidRouter {
        name: Option<String>,
        width: Size,
        branches: Size,
    },
    ArgmaxRouter {
        name: Option<String>,
        width: Size,
        branches: Size,
    },
    FixedRouter(usize),
    ThresholdHalt(f64),
    LearnedHalt {
        name: Option<String>,
        width: Size,
    },
}

/// A linear layer's first values. With zeros, a new block begins by changing nothing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    Uniform,
    Zeros,
}

impl<'de> Deserialize<'de> for Part {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let expecting = "a module, or a list of steps";
        deserializer.deserialize_any(Shapes {
            expecting,
            text: Self::Ready,
            mapping: Self::Ready,
            list: Some(Self::Flow),
        })
    }
}
