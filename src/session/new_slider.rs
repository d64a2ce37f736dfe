//! Writes the experiment for a slider that a user has described in the workbench. It is `sliders/NAME/train.yaml`, in the
//! folder of the experiment that is open.
//!
//! It has that experiment's model and chat template, and neither its system prompt nor its `prompt_template`. Those ask for
//! one task, and the slider is trained on general prompts, so that it can be mixed with any adapter.

use std::path::Path;

use serde_json::json;

use super::train_file::{Settings, as_written, changed_settings, to_yaml};
use crate::{
    config::{Experiment, SliderSentences, first_free_name, keys},
    error::Result,
    files::{HubKind, HubName, is_taken, write_new},
    model::Model,
};

const HEADING: &str =
    "# A slider from words. To change it, edit the sentences and run `loradeck train` on this folder.\n";

/// The words with which instructions commonly begin, and which would not tell one slider from another.
const COMMON_WORDS: &str = "a always an and answer answers are as be every give in is keep like make of please possible \
                            replies reply respond speak talk the to use very with write you your";
const WORDS_IN_A_NAME: usize = 2;
const MAX_NAME_CHARS: usize = 24;

/// Writes the train file of a slider on `model`, which is that of the `open` experiment, and loads it. It needs the same
/// weights as that does. A folder that has just this slider already is used again.
pub fn write_slider_experiment(open: &Experiment, model: &Model, sentences: &SliderSentences) -> Result<Experiment> {
    let parent = open.root.join("sliders");
    // Every folder in `parent` is as far from the experiment's files, so the text does not depend on its name.
    let some_folder = parent.join("slider");
    let text = format!("{HEADING}\n{}", to_yaml(&settings_for(open, model, sentences, &some_folder))?);

    let is_in_the_way = |name: &str| {
        let folder = parent.join(name);
        let has_this_slider = has_text(&folder.join("train.yaml"), Some(&text))
            && has_text(&folder.join("graph.yaml"), open.graph_text());
        // The paths in a folder that is named `configs` would start from its parent.
        name == "configs" || (is_taken(&folder) && !has_this_slider)
    };
    let folder = parent.join(first_free_name(&name_for(&sentences.more), is_in_the_way));

    if !is_taken(&folder) {
        write_new(&folder.join("train.yaml"), &text)?;
        if let Some(graph) = open.graph_text() {
            write_new(&folder.join("graph.yaml"), graph)?;
        }
    }

    // A branch on the hub may have moved since the weights were loaded.
    let mut experiment = Experiment::load(folder)?;
    experiment.commits = open.commits.clone();
    if let Some(name) = open.train.base_model.as_deref().and_then(|name| HubName::new(HubKind::Model, name))
        && let Some(commit) = model.revision()
    {
        experiment.commits.set(&name, &commit);
    }
    Ok(experiment)
}

/// Whether a file has this text, or with `None` is missing.
fn has_text(file: &Path, text: Option<&str>) -> bool {
    std::fs::read_to_string(file).ok().as_deref() == text
}

/// The keys of the train file in `folder`.
fn settings_for(open: &Experiment, model: &Model, sentences: &SliderSentences, folder: &Path) -> Settings {
    let mut settings = Settings::new();
    settings.insert("objective", "slider".into());
    settings.insert("slider", json!(sentences));

    let mut inherited = keys::changing_weights();
    inherited.extend(["chat_template", "template_args", "gradient_checkpointing", "output_dir"]);
    settings.extend(changed_settings(open, &inherited));

    // The other adapters need the vocabulary that the open experiment has taken from its initial adapter.
    if let Some(source) = &open.train.init_adapter
        && model.tokenizer.is_changed()
    {
        settings.entry("tokenizer").or_insert(source.as_str().into());
    }

    for (key, value) in &mut settings {
        if keys::holds_path(key)
            && let Some(path) = value.as_str()
        {
            *value = as_written(path.as_ref(), folder, &open.root).into();
        }
    }
    settings
}

/// A name for a slider and its folder, from the first words of its sentence that say something.
fn name_for(sentence: &str) -> String {
    let sentence = sentence.to_lowercase();
    let mut words: Vec<_> = sentence.split(|letter: char| !letter.is_alphanumeric()).collect();
    words.retain(|word| !word.is_empty() && !COMMON_WORDS.split(' ').any(|common| common == *word));
    words.truncate(WORDS_IN_A_NAME);

    if words.is_empty() {
        return "slider".into();
    }
    words.join("-").chars().take(MAX_NAME_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_the_telling_words_of_a_sentence_and_never_a_path() {
        assert_eq!(name_for("Answer as briefly as possible."), "briefly");
        assert_eq!(name_for("Talk like a pirate: ../../arr=1"), "pirate-arr");
        assert_eq!(name_for("../.."), "slider");
        assert_eq!(name_for(&"短".repeat(200)), "短".repeat(MAX_NAME_CHARS));
    }
}
