//! The values and the rules of the keys for training towards a teacher: `teacher`, `slider` and `keep`.
//!
//! Doc comments on the `JsonSchema` types are published by `loradeck schema`, so notes for readers of the code are
//! plain comments.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    data_source::DataDir, declare::HoldsPath, eval_set::given, keys::TrainConfig, mix_entry::MixEntry,
    objective::ObjectiveName, rules::Rules,
};

// The value of `teacher`. What it leaves out is the student's own, without the adapter in training.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Teacher {
    /// Another model with the same tokens: a hub id or a folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// Its adapters by name, as in mix.yaml.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub adapters: IndexMap<String, MixEntry>,
    /// Its system prompt in place of the student's, or `null` for none.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "given")]
    pub system_prompt: Option<Option<String>>,
}

// The value of `slider`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SliderSentences {
    /// At 1, the adapter acts as the base model does when it is told this.
    pub more: String,
    /// At -1, it acts as the base model does when it is told this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub less: Option<String>,
}

/// How a teacher's system prompt differs from the student's.
#[derive(Clone, Debug, PartialEq)]
pub enum TeacherPrompt {
    Same,
    Replaced(Option<String>),
    FollowedBy(String),
}

/// One way in which each row is taught. A slider with two sentences has two, and anything else has one.
#[derive(Clone, Debug, PartialEq)]
pub struct TaughtSide {
    /// The scale of the adapter in training.
    pub scale: f32,
    pub prompt: TeacherPrompt,
}

impl SliderSentences {
    /// The system prompt of the base model that is told a sentence, given the student's.
    pub fn system_prompt(of_student: Option<&str>, sentence: &str) -> String {
        match of_student {
            Some(prompt) => format!("{prompt}\n\n{sentence}"),
            None => sentence.into(),
        }
    }

    /// A user's message that stands in for a system prompt too, under a chat template that has no system role.
    pub fn before_message(system_prompt: &str, message: &str) -> String {
        format!("{system_prompt}\n\n{message}")
    }
}

impl HoldsPath for Teacher {
    fn map_path(&mut self, change: &dyn Fn(&Path) -> PathBuf) {
        self.model.map_path(change);
        for entry in self.adapters.values_mut() {
            entry.path.map_path(change);
        }
    }
}

impl TrainConfig {
    /// The sides on which each row is taught. An objective with no teacher has none.
    pub fn taught_sides(&self) -> Vec<TaughtSide> {
        if !self.objective.has_teacher() {
            return Vec::new();
        }

        if let Some(SliderSentences { more, less }) = &self.slider {
            let mut sides = vec![TaughtSide { scale: 1.0, prompt: TeacherPrompt::FollowedBy(more.clone()) }];
            if let Some(less) = less {
                sides.push(TaughtSide { scale: -1.0, prompt: TeacherPrompt::FollowedBy(less.clone()) });
            }
            return sides;
        }

        let prompt = match self.teacher.as_ref().and_then(|teacher| teacher.system_prompt.clone()) {
            Some(system_prompt) => TeacherPrompt::Replaced(system_prompt),
            None => TeacherPrompt::Same,
        };
        vec![TaughtSide { scale: 1.0, prompt }]
    }

    /// The teacher of each source in `data_dir`: its own, or else the config's. It is empty if the objective has none.
    pub fn teachers_of_sources(&self) -> Vec<Teacher> {
        if !self.objective.has_teacher() {
            return Vec::new();
        }
        let sources = self.sources().into_iter();
        sources.map(|source| source.teacher.or_else(|| self.teacher.clone()).unwrap_or_default()).collect()
    }

    /// The teachers that are written in the config and in its sources.
    pub(crate) fn teachers_mut(&mut self) -> Vec<&mut Teacher> {
        let mut teachers = Vec::new();
        teachers.extend(&mut self.teacher);
        if let Some(DataDir::Sources(sources)) = &mut self.data_dir {
            teachers.extend(sources.iter_mut().filter_map(|source| source.teacher.as_mut()));
        }
        teachers
    }

    /// Whether its rows are the built-in general prompts.
    pub fn trains_on_general_prompts(&self) -> bool {
        self.data_dir.is_none() && self.objective.has_teacher()
    }

    pub fn keeps_base(&self) -> bool {
        self.keep > 0.0
    }

    pub(super) fn validate_teaching(&self, rules: &mut Rules) {
        let is_distill = self.objective == ObjectiveName::Distill;
        let is_slider = self.objective == ObjectiveName::Slider;

        rules.require(self.teacher.is_none() || is_distill, "teacher", "needs `objective: distill`");
        rules.require(self.slider.is_none() || is_slider, "slider", "needs `objective: slider`");
        rules.require(!self.on_policy || is_distill || is_slider, "on_policy", "needs `objective: distill` or slider");
        rules.require(self.keep >= 0.0, "keep", "must be 0 or more");
        rules.require(self.keep_prompts.is_none() || self.keeps_base(), "keep_prompts", "needs a `keep` above 0");
        if self.on_policy {
            rules.require(self.temperature >= 0.0, "temperature", "must be 0 or more");
            rules.require(self.top_p > 0.0 && self.top_p <= 1.0, "top_p", "must be above 0 and at most 1");
        }

        for (index, source) in self.sources().iter().enumerate() {
            if source.teacher.is_some() && !is_distill {
                rules.refuse(&format!("data_dir.{index}.teacher"), "needs `objective: distill`");
            }
        }
        if is_distill {
            self.validate_teachers(rules);
        }
        if is_slider {
            self.validate_slider(rules);
        }
    }

    fn validate_teachers(&self, rules: &mut Rules) {
        // A new adapter begins as the base model, which could then teach it nothing.
        let base_by_name = Teacher { model: self.base_model.clone(), ..Teacher::default() };
        let is_base = |teacher: &Teacher| *teacher == Teacher::default() || *teacher == base_by_name;
        let has_only_base = self.teachers_of_sources().iter().all(is_base);
        if has_only_base && self.init_adapter.is_none() && rules.parsed_cleanly("data_dir") {
            rules.refuse("teacher", "needs another `model`, `adapters` or a `system_prompt` with `objective: distill`");
        }
    }

    fn validate_slider(&self, rules: &mut Rules) {
        let Some(SliderSentences { more, less }) = &self.slider else {
            return rules.refuse("slider", "is required with `objective: slider`, such as `slider: {more: Be brief.}`");
        };

        rules.require(!more.trim().is_empty(), "slider.more", "is blank");
        if let Some(less) = less {
            rules.require(!less.trim().is_empty(), "slider.less", "is blank");
            rules.require(less.trim() != more.trim(), "slider.less", "is the same as `more`");
        }
    }
}

/// The defaults that replace those of the table, for a train file whose values are these.
///
/// A slider has little to learn, from replies that take time to write, so it gets a short run at a high rate.
pub(in crate::config) fn defaults_of_objective(values: &Map<String, Value>) -> Map<String, Value> {
    let mut defaults = Map::new();
    let objective = values.get("objective").and_then(|name| ObjectiveName::deserialize(name).ok());
    if objective != Some(ObjectiveName::Slider) {
        return defaults;
    }

    defaults.insert("learning_rate".into(), json!(1e-3));
    defaults.insert("max_completion_length".into(), json!(64));
    if values.get("data_dir").is_none_or(Value::is_null) {
        defaults.insert("train_rows".into(), json!(48));
        defaults.insert("val_rows".into(), json!(4));
        defaults.insert("num_epochs".into(), json!(1.0));
        defaults.insert("train_batch_size".into(), json!(2));
    }
    defaults
}
