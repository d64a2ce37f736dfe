//! The model, its adapters and its data as plain values, for the workbench and the command line alike.

use serde::{Deserialize, Serialize};

use crate::{
    adapter::{Adapter, Kind, Registry},
    data::{Dataset, Sample, Stats},
    graph::Node,
    infer::Deck,
    model::Model,
    train::Job,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelView {
    pub name: String,
    /// Such as `cpu f32`.
    pub device: String,
    pub tree: Node,
    /// It is a graph.yaml's.
    pub is_edited: bool,
}

impl ModelView {
    pub fn of(model: &Model, device: String) -> Self {
        let name = model.name().map_or("graph.yaml".into(), |name| crate::files::file_name(name.as_ref()));
        Self { name, device, tree: model.graph().tree(), is_edited: model.graph_source.is_some() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AdapterView {
    pub name: String,
    /// Empty for one that is only planned.
    pub path: String,
    pub method: String,
    /// It is nothing but low-rank pairs.
    pub is_plain: bool,
    pub parameters: usize,
    pub targets: Vec<TargetView>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TargetView {
    /// The module's place among the graph's named modules.
    pub id: usize,
    pub path: String,
    pub is_bias: bool,
    pub kind: Kind,
    pub rank: Option<usize>,
    /// `None` if its initial scale is 0, for which the setters skip it.
    pub anchor: Option<f32>,
    /// What its difference is multiplied by when its sliders are at 1.
    pub own_scale: f32,
    /// A glob for its layer.
    pub layer: Option<String>,
}

impl AdapterView {
    pub fn of(name: &str, path: &str, adapter: &Adapter) -> Self {
        let target = |target: &crate::adapter::Target| TargetView {
            id: target.part.module.id,
            path: target.part.module.path.to_string(),
            is_bias: target.part.is_bias,
            kind: target.kind,
            rank: target.part.rank,
            anchor: target.anchor,
            own_scale: target.part.own_scale(),
            layer: target.part.module.layer_glob(),
        };
        let parameters = adapter.parameters().iter().map(|parameter| parameter.count()).sum();
        let targets = Registry::new([(name, adapter)]).targets().iter().map(target).collect();
        Self {
            name: name.into(),
            path: path.into(),
            method: adapter.method.into(),
            is_plain: adapter.parts.iter().all(|part| part.delta.factors().is_some()),
            parameters,
            targets,
        }
    }

    pub fn all(deck: &Deck) -> Vec<Self> {
        deck.mix
            .adapters
            .iter()
            .filter_map(|(name, channel)| Some(Self::of(name, &channel.path, deck.adapter(name)?)))
            .collect()
    }

    /// Its targets' indices, in runs that share a layer.
    pub fn layers(&self) -> Vec<std::ops::Range<usize>> {
        let mut end = 0;
        let run = |run: &[TargetView]| {
            end += run.len();
            end - run.len()..end
        };
        self.targets.chunk_by(|a, b| a.layer == b.layer).map(run).collect()
    }
}

impl TargetView {
    pub const SKIPPED: &str = "skipped: its initial scale is 0";

    /// The last part of its path.
    pub fn leaf(&self) -> &str {
        self.path.rsplit('.').next().unwrap_or_default()
    }

    /// A glob for it alone.
    pub fn glob(&self) -> String {
        glob::Pattern::escape(&self.path)
    }

    /// Its layer's path.
    pub fn layer_name(&self) -> &str {
        self.layer.as_deref().map_or("outside the layers", |glob| glob.trim_end_matches(".*"))
    }

    /// Its path from its layer on.
    pub fn name(&self) -> String {
        let own =
            self.path.strip_prefix(self.layer_name()).map_or(self.path.as_str(), |rest| rest.trim_start_matches('.'));
        format!("{own}{}", if self.is_bias { " bias" } else { "" })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DataView {
    pub splits: Vec<SplitView>,
    pub warnings: Vec<String>,
    pub steps: usize,
    pub hash: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SplitView {
    pub name: String,
    pub file: String,
    pub stats: Stats,
    /// Counts of sequences in equal ranges of length, from 1 to the longest.
    pub lengths: Vec<usize>,
    pub samples: Vec<Sample>,
}

impl DataView {
    pub fn of(job: &Job) -> Self {
        let split = |(name, data): (&str, Option<&Dataset>)| {
            let (data, root) = (data?, &job.experiment.root);
            let file = data.path.strip_prefix(root).unwrap_or(&data.path).display().to_string();
            Some(SplitView {
                name: name.into(),
                file,
                stats: data.stats.clone(),
                lengths: data.histogram(64),
                samples: data.samples.clone(),
            })
        };
        let splits = [("train", Some(&job.corpus.train)), ("val", job.corpus.val.as_ref())]
            .into_iter()
            .filter_map(split)
            .collect();
        Self {
            splits,
            warnings: job.corpus.warnings.clone(),
            steps: job.schedule().total,
            hash: job.corpus.hash.clone(),
        }
    }
}
