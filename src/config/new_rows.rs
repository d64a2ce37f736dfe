//! The settings for a row or a message that is from none of an experiment's sources.
//!
//! A source may have its own `columns` and `system_prompt`. What the model learns from is then those, and not the
//! config's.

use super::{
    experiment::Experiment,
    schema::{columns::Columns, data_source::DataSource, keys::TrainConfig},
};

impl TrainConfig {
    /// The `columns` with which each source is read. With no `data_dir`, they are the config's.
    pub(crate) fn columns_of_sources(&self) -> Vec<Option<Columns>> {
        self.sources().into_iter().map(|source| source.columns.or_else(|| self.columns.clone())).collect()
    }

    /// The sources in `data_dir`. Without that key, there is one that has no settings of its own.
    pub(super) fn sources(&self) -> Vec<DataSource> {
        match &self.data_dir {
            Some(data_dir) => data_dir.sources(),
            None => vec![DataSource::default()],
        }
    }

    /// A copy with the `columns` that all its sources have, and with the only system prompt that any of them has. Where
    /// they differ, the config's own value stays.
    pub(crate) fn with_settings_of_sources(&self) -> Self {
        let mut config = self.clone();

        let mut columns = self.columns_of_sources();
        columns.dedup();
        if let [shared] = &columns[..] {
            config.columns = shared.clone();
        }

        let mut system_prompts: Vec<_> = self.system_prompts_of_sources().into_iter().flatten().collect();
        if system_prompts.len() <= 1 {
            config.system_prompt = system_prompts.pop();
        }
        config
    }

    /// The system prompts that its sources have, each once.
    pub(crate) fn system_prompts_of_sources(&self) -> Vec<Option<String>> {
        let mut system_prompts = Vec::new();
        for source in self.sources() {
            // A source that does not set the key takes the config's value. One that sets it to `null` has none.
            let system_prompt = source.system_prompt.unwrap_or_else(|| self.system_prompt.clone());
            if !system_prompts.contains(&system_prompt) {
                system_prompts.push(system_prompt);
            }
        }
        system_prompts
    }
}

impl Experiment {
    /// Whether a `--set` has changed this key, or one inside it.
    pub(crate) fn is_overridden(&self, key: &str) -> bool {
        self.overrides().iter().any(|setting| setting.covers(key))
    }

    /// The config with the settings of its sources, unless a `--set` gives others.
    pub(crate) fn config_for_new_rows(&self) -> TrainConfig {
        let mut config = self.train.with_settings_of_sources();
        if self.is_overridden("columns") {
            config.columns = self.train.columns.clone();
        }
        if self.is_overridden("system_prompt") {
            config.system_prompt = self.train.system_prompt.clone();
        }
        config
    }
}
