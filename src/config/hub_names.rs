//! The repositories on the hub that an experiment names, and the commits at which it opens them.

use super::{
    experiment::Experiment,
    schema::{data_source::DataDir, keys::TrainConfig},
};
use crate::files::{Commits, HubKind, HubName};

impl Experiment {
    /// The names of its model, its tokenizer, its initial adapter and its data sets, where those are on the hub.
    pub(crate) fn hub_names(&self) -> Vec<HubName> {
        let config = &self.train;
        let mut names = Vec::new();
        for (kind, name) in [
            (HubKind::Model, &config.base_model),
            (HubKind::Tokenizer, &config.tokenizer),
            (HubKind::Adapter, &config.init_adapter),
        ] {
            names.extend(name.as_deref().and_then(|name| HubName::new(kind, name)));
        }

        for source in config.data_dir.as_ref().map(DataDir::sources).unwrap_or_default() {
            names.extend(source.hub_id().and_then(|id| HubName::new(HubKind::Dataset, &id)));
        }
        names
    }

    /// The names of its teachers' models and adapters that are on the hub. Only training and judging open those.
    pub(crate) fn teacher_hub_names(&self) -> Vec<HubName> {
        let mut names = Vec::new();
        for teacher in self.train.teachers_of_sources() {
            names.extend(teacher.model.and_then(|name| HubName::new(HubKind::Model, &name)));
            names.extend(teacher.adapters.values().filter_map(|entry| HubName::new(HubKind::Adapter, &entry.path)));
        }
        names
    }

    /// A copy that is held to no commit.
    pub(crate) fn at_no_commits(&self) -> Self {
        let mut copy = self.clone();
        copy.commits = Commits::default();
        copy
    }

    /// Its config, with the model, the tokenizer, the initial adapter and the teachers at the commits to which they are held.
    pub(crate) fn train_at_commits(&self) -> TrainConfig {
        let mut config = self.train.clone();
        for (kind, name) in [
            (HubKind::Model, &mut config.base_model),
            (HubKind::Tokenizer, &mut config.tokenizer),
            (HubKind::Adapter, &mut config.init_adapter),
        ] {
            if let Some(name) = name {
                *name = self.commits.apply(kind, name);
            }
        }

        for teacher in config.teachers_mut() {
            if let Some(name) = &mut teacher.model {
                *name = self.commits.apply(HubKind::Model, name);
            }
            for entry in teacher.adapters.values_mut() {
                entry.path = self.commits.apply(HubKind::Adapter, &entry.path);
            }
        }
        config
    }
}
