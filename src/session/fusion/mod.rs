//! Fusing: writes the experiment that distils the adapters of a mix into one.
//!
//! Adapters that are added up can spoil each other's tasks. The new one starts from their sum, and on each adapter's rows it
//! is taught by that adapter alone. `parts` checks the adapters and finds their runs, and `rows` chooses the rows.

mod parts;
mod rows;

use std::path::{Path, PathBuf};

use candle_core::DType;
use serde_json::{Map, Value, json};

use super::train_file::{Settings, as_written, changed_settings, to_yaml};
use crate::{
    adapter::file::CHAT_TEMPLATE,
    config::{Experiment, Mix, MixEntry, ObjectiveName, root_of},
    data::{Record, Split},
    error::{Result, bail},
    export,
    files::{Staged, is_taken, write_atomic, write_new},
    infer::AdaptedModel,
    model::Model,
    report::Reporter,
    runs,
    text::{display_path, list, quote},
};
use parts::Part;
use rows::SourceRows;

/// How the fused adapter is trained. It has only to unlearn what the adapters do to each other, which takes few steps.
fn training_settings(adapters: usize) -> Settings {
    Settings::from([
        ("learning_rate", json!(2.0e-4)),
        ("max_steps", json!(12 * adapters)),
        ("train_batch_size", json!(8)),
    ])
}

/// The most rows that are taken of each adapter. The training above sees only a few of them.
const MAX_TRAIN_ROWS: usize = 1000;
const MAX_VAL_ROWS: usize = 64;

/// The keys that are taken from the first run that sets each, since they say how the model fits the machine, or how rows
/// become tokens.
const INHERITED_KEYS: [&str; 8] = [
    "device",
    "bf16",
    "fp16",
    "quantize",
    "gradient_checkpointing",
    "template_args",
    "conversations",
    "tokenize_apart",
];

/// The folders that are written beside the train file.
const SUM_FOLDER: &str = "sum";
const ROWS_FOLDER: &str = "rows";

/// Where a fusion is written, and where its runs go.
pub struct FusionPlace<'a> {
    /// The absolute path of the new experiment's folder.
    pub folder: &'a Path,
    /// The folder whose files are named by relative paths, since they will be moved along with the new one.
    pub project: &'a Path,
    /// `None` is the new experiment's own `runs`.
    pub output_dir: Option<&'a Path>,
}

/// What has been written.
pub struct Fusion {
    pub train_file: PathBuf,
    /// The names of all the new files and folders.
    pub names: Vec<&'static str>,
}

/// Writes the experiment that fuses the mix's active adapters at their scales. If it refuses them, it writes nothing. It
/// reads no weights of the base model, except those that an adapter has trained in full.
pub fn write_fusion(mix: &Mix, place: &FusionPlace, reporter: &dyn Reporter) -> Result<Fusion> {
    let train_file = place.folder.join("train.yaml");
    let root = root_of(&train_file);
    let parts = Part::all_of(mix, reporter)?;
    let summed = load_adapters(&parts, reporter)?;
    let template = parts::shared_template(&parts, &summed.model.tokenizer)?;
    let sources = rows::choose(&parts, MAX_TRAIN_ROWS, MAX_VAL_ROWS, reporter)?;

    let mut names = vec!["train.yaml", SUM_FOLDER, ROWS_FOLDER];
    let mut settings = settings_for(&parts, &sources, root, place);
    if template.is_some() {
        settings.insert("chat_template", format!("./{CHAT_TEMPLATE}").into());
        names.push(CHAT_TEMPLATE);
    } else {
        settings.extend(changed_settings(&parts[0].experiment, &["chat_template"]));
    }
    let text = format!("{}\n{}", heading(&parts), to_yaml(&settings)?);
    let experiment = Experiment::of_text(&train_file, text.clone())?;
    ensure_free(&train_file, &names[1..], &experiment)?;

    let staged_sum = Staged::folder(&root.join(SUM_FOLDER))?;
    export::write_peft(&summed.model, &summed.scales, DType::F32, &staged_sum.path())?;
    let staged_rows = Staged::folder(&root.join(ROWS_FOLDER))?;
    for source in &sources {
        write_rows(&staged_rows.path().join(&source.name), source)?;
    }

    // The train file comes last, so that there is an experiment only once it is whole.
    staged_sum.publish_new()?;
    staged_rows.publish_new()?;
    if let Some(template) = template {
        write_new(&root.join(CHAT_TEMPLATE), template)?;
    }
    write_new(&train_file, text)?;
    Ok(Fusion { train_file, names })
}

/// The adapters at their scales, on their model without its weights. Fails unless their sum is one LoRA.
fn load_adapters(parts: &[Part], reporter: &dyn Reporter) -> Result<AdaptedModel> {
    let mut mix = Mix::default();
    for part in parts {
        mix.adapters.insert(part.name.clone(), part.entry.clone());
    }
    runs::ensure_no_repeated_start(&mix)?;

    let experiment = &parts[0].experiment;
    let model = Model::plan(experiment, reporter)?.for_mix(experiment, &mix, reporter)?.model;
    let mut adapted = AdaptedModel::new(model);
    adapted.apply(&mix, reporter)?;

    if let Some(name) = export::first_without_lora_form(&adapted.scales) {
        bail!(
            "{} is not a plain LoRA, so it has no sum with the others for the fused adapter to start from",
            quote(&name)
        );
    }
    Ok(adapted)
}

fn heading(parts: &[Part]) -> String {
    format!(
        "# Fuses {} into one adapter. It starts from their sum, and each teaches it on a copy of its own rows.\n\
         # `loradeck schema` describes every key. Paths are relative to this folder.\n",
        list(parts.iter().map(|part| &part.name))
    )
}

/// The keys of the train file, whose paths start from `root`.
fn settings_for(parts: &[Part], sources: &[SourceRows], root: &Path, place: &FusionPlace) -> Settings {
    let written = |path: &Path| Value::from(as_written(path, root, place.project));

    let mut listed = Vec::new();
    for source in sources {
        let part = &parts[source.part];
        let teacher =
            MixEntry { path: as_written(part.entry.path.as_ref(), root, place.project), ..part.entry.clone() };
        listed.push(source_settings(source, json!({"adapters": {&part.name: teacher}})));
    }

    let mut settings = Settings::new();
    settings.insert("base_model", written(parts[0].base_model.as_ref()));
    settings.insert("objective", "distill".into());
    settings.insert("init_adapter", format!("./{SUM_FOLDER}").into());
    settings.insert("data_dir", listed.into());
    settings.extend(training_settings(parts.len()));

    for part in parts {
        for (key, value) in changed_settings(&part.experiment, &INHERITED_KEYS) {
            settings.entry(key).or_insert(value);
        }
    }
    let is_any_limited = parts.iter().any(|part| part.experiment.train.max_seq_length.is_some());
    if is_any_limited && let Some(longest) = parts.iter().filter_map(Part::longest_row).max() {
        settings.insert("max_seq_length", longest.into());
        settings.insert("long_rows", "cut".into());
    }
    // A teacher writes the replies for all rows but those of supervised training.
    let without_replies = parts.iter().filter(|part| part.experiment.train.objective != ObjectiveName::Sft);
    if let Some(longest) = without_replies.map(|part| part.experiment.train.max_completion_length).max() {
        settings.insert("max_completion_length", longest.get().into());
    }
    if let Some(output_dir) = place.output_dir {
        settings.insert("output_dir", written(output_dir));
    }
    settings
}

/// One item of `data_dir`.
fn source_settings(source: &SourceRows, teacher: Value) -> Value {
    let mut settings = Map::new();
    settings.insert("name".into(), source.name.as_str().into());
    settings.insert("path".into(), format!("./{ROWS_FOLDER}/{}", source.name).into());
    if let Some(columns) = &source.columns {
        settings.insert("columns".into(), json!(columns));
    }
    settings.insert("system_prompt".into(), json!(source.system_prompt));
    if source.weight != 1.0 {
        settings.insert("weight".into(), source.weight.into());
    }
    settings.insert("teacher".into(), teacher);
    settings.into()
}

/// Fails if the train file or any of these `others` is there already, or a file that would be read with the train file.
fn ensure_free(train_file: &Path, others: &[&str], experiment: &Experiment) -> Result<()> {
    let mut paths = experiment.watched();
    paths.extend(others.iter().map(|name| root_of(train_file).join(name)));
    paths.retain(|path| is_taken(path));
    paths.sort();
    paths.dedup();

    if !paths.is_empty() {
        bail!("nothing is overwritten, and there is {} already", list(paths.iter().map(|path| display_path(path))));
    }
    Ok(())
}

fn write_rows(folder: &Path, source: &SourceRows) -> Result<()> {
    for (split, records) in [(Split::Train, &source.train), (Split::Val, &source.val)] {
        if !records.is_empty() {
            write_atomic(&folder.join(split.name()).with_extension("jsonl"), json_lines(records))?;
        }
    }
    Ok(())
}

fn json_lines(records: &[Record]) -> String {
    let mut text = String::new();
    for record in records {
        text += &json!(record).to_string();
        text.push('\n');
    }
    text
}
