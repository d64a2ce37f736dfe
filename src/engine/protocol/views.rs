//! Descriptions of a model, its adapters and its data that hold no tensors. They travel to viewers in events, and the
//! command line prints from them too.

use std::{ops::Range, path::Path};

use serde::{Deserialize, Serialize};

use crate::{
    adapter::{Adapter, Kind, Registry, Target},
    config::SliderSentences,
    data::{DataWarning, Dataset, Sample, Stats},
    files::{file_name, relative},
    graph::Node,
    infer::AdaptedModel,
    model::Model,
    runs::SliderRun,
    train::RunPlan,
};

/// How many bins a split's histogram of lengths has.
const LENGTH_BINS: usize = 64;

/// A model's name, device and graph.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelView {
    pub name: String,
    /// The device and precision, such as `cpu f32`.
    pub device: String,
    pub tree: Node,
    /// Whether the graph comes from a graph.yaml.
    pub is_edited: bool,
}

impl ModelView {
    pub fn of(model: &Model, device: String) -> Self {
        let name = match model.name() {
            Some(name) => file_name(name.as_ref()),
            None => "graph.yaml".into(),
        };
        Self { name, device, tree: model.graph().tree(), is_edited: model.graph_source.is_some() }
    }
}

/// An adapter and the modules that it changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AdapterView {
    pub name: String,
    /// Where it was loaded from. It is empty for an adapter that is only planned.
    pub path: String,
    pub method: String,
    /// Whether each of its changes is just a product of two low-rank factors, as LoRA's B·A is.
    pub is_plain: bool,
    /// The number of values in its parameters.
    pub parameters: usize,
    pub targets: Vec<TargetView>,
    /// If it is a slider from words, the sentences at its ends.
    pub sentences: Option<SliderSentences>,
}

/// One weight or bias that an adapter changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TargetView {
    /// The module's index among the graph's named modules.
    pub id: usize,
    pub path: String,
    pub is_bias: bool,
    /// How it is changed, for display, such as `LoRA` or `in full`.
    pub method: String,
    pub kind: Kind,
    pub rank: Option<usize>,
    /// The initial scale, to which its slider is relative. It is `None` if that is 0, in which case no slider applies.
    pub anchor: Option<f32>,
    /// The factor on its weight change when its sliders are at 1.
    pub own_scale: f32,
    /// A glob that matches its layer's modules, or `None` outside the layers.
    pub layer: Option<String>,
}

impl AdapterView {
    pub fn of(name: &str, path: &str, adapter: &Adapter) -> Self {
        let parameters = adapter.parameters().iter().map(|parameter| parameter.count()).sum();
        let registry = Registry::new([(name, adapter)]);
        let targets = registry.targets().iter().map(|target| TargetView::of(target, adapter)).collect();
        Self {
            name: name.into(),
            path: path.into(),
            method: adapter.method.into(),
            is_plain: adapter.parts.iter().all(|part| part.delta.factors().is_some()),
            parameters,
            targets,
            sentences: SliderRun::of_adapter(path).map(|run| run.sentences),
        }
    }

    /// Whether it is the adapter that a run would train, and has no values yet.
    pub fn is_planned(&self) -> bool {
        self.path.is_empty()
    }

    /// The views of the adapted model's loaded adapters, in the order of the mix.
    pub fn all(adapted: &AdaptedModel) -> Vec<Self> {
        let mut views = Vec::new();
        for (name, entry) in &adapted.mix.adapters {
            if let Some(adapter) = adapted.adapter(name) {
                views.push(Self::of(name, &entry.path, adapter));
            }
        }
        views
    }

    /// The ranges of `targets` that each belong to one layer.
    pub fn layers(&self) -> Vec<Range<usize>> {
        let mut ranges = Vec::new();
        let mut start = 0;
        for in_layer in self.targets.chunk_by(|a, b| a.layer == b.layer) {
            let end = start + in_layer.len();
            ranges.push(start..end);
            start = end;
        }
        ranges
    }
}

impl TargetView {
    /// What is shown for a target to which no slider applies.
    pub const SKIPPED: &str = "skipped: its initial scale is 0";

    fn of(target: &Target, adapter: &Adapter) -> Self {
        let part = &target.part;
        Self {
            id: part.module.id,
            path: part.module.path.to_string(),
            is_bias: part.is_bias,
            method: part.delta.label().unwrap_or(adapter.method).into(),
            kind: target.kind,
            rank: part.rank,
            anchor: target.anchor,
            own_scale: part.own_scale(),
            layer: part.module.layer_glob(),
        }
    }

    /// The last component of its path, such as `q_proj`.
    pub fn leaf(&self) -> &str {
        self.path.rsplit('.').next().unwrap_or_default()
    }

    /// A glob that matches only this target.
    pub fn glob(&self) -> String {
        glob::Pattern::escape(&self.path)
    }

    /// Its layer's path.
    pub fn layer_name(&self) -> &str {
        match &self.layer {
            Some(glob) => glob.trim_end_matches(".*"),
            None => "outside the layers",
        }
    }

    /// Its path within its layer, such as `self_attn.q_proj`.
    pub fn name(&self) -> String {
        let layer_prefix = self.layer.as_deref().unwrap_or_default().trim_end_matches('*');
        let in_layer = self.path.strip_prefix(layer_prefix).unwrap_or(&self.path);
        if self.is_bias { format!("{in_layer} bias") } else { in_layer.into() }
    }
}

/// A summary of a plan's tokenized data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DataView {
    pub splits: Vec<SplitView>,
    pub warnings: Vec<DataWarning>,
    /// The number of steps that a run on this data would take.
    pub steps: usize,
    /// The hash of the data, to compare with that of a run.
    pub hash: String,
}

/// A summary of the training or the validation split.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SplitView {
    pub name: String,
    pub file: String,
    pub stats: Stats,
    /// A histogram of sequence lengths, in equal bins from 1 to the longest.
    pub lengths: Vec<usize>,
    /// The first rows, as the model sees them.
    pub samples: Vec<Sample>,
}

impl SplitView {
    /// A file that is near the experiment's folder, `root`, is named relative to that.
    fn of(name: &str, data: &Dataset, root: &Path) -> Self {
        let is_near = root.parent().is_some_and(|parent| data.path.starts_with(parent));
        let file = if is_near { relative(root, &data.path) } else { data.path.clone() };
        Self {
            name: name.into(),
            file: file.display().to_string(),
            stats: data.stats.clone(),
            lengths: data.histogram(LENGTH_BINS),
            samples: data.samples.clone(),
        }
    }
}

impl DataView {
    pub fn of(plan: &RunPlan) -> Self {
        let root = &plan.experiment.root;
        let mut splits = vec![SplitView::of("train", &plan.corpus.train, root)];
        if let Some(val) = &plan.corpus.val {
            splits.push(SplitView::of("val", val, root));
        }

        Self {
            splits,
            warnings: plan.corpus.warnings.clone(),
            steps: plan.schedule().total,
            hash: plan.corpus.origin.hash.clone(),
        }
    }
}
