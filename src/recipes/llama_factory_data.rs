//! Reads the data sets of a recipe for LLaMA-Factory, which its `dataset_info.json` describes.
//!
//! Each key that is taken from the recipe is reported to the user as `carried` over, `not_needed` or `not_supported`.
//! `expect` reports one as not needed if it has a usual value, and otherwise as not supported.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value, json};

use super::{
    import::Import,
    section::{Given, Section},
    sources::{HeldOut, Place, locate, placeholder, set_data, templated},
    trainer_arguments::read_val_size,
};
use crate::{
    config::{Columns, DataSource},
    data::Layout,
    error::{Result, input_error},
    files::read_json,
    text::{display_path, quote},
};

const DATASET_INFO: &str = "dataset_info.json";

/// Each key of an entry's `tags`, and the values for it that are read here.
const USUAL_TAGS: [(&str, &[&str]); 7] = [
    ("role_tag", &["from", "role"]),
    ("content_tag", &["value", "content"]),
    ("user_tag", &["human", "user"]),
    ("assistant_tag", &["gpt", "assistant"]),
    ("system_tag", &["system"]),
    ("observation_tag", &["observation", "tool"]),
    ("function_tag", &["function_call"]),
];

/// What the rows of a recipe's stage are.
#[derive(Clone, Copy, PartialEq)]
pub enum Rows {
    PlainText,
    /// Prompts with their replies, or conversations.
    Prompted,
}

/// Whether any of a recipe's data sets has a column of tools.
#[derive(Clone, Copy, PartialEq)]
pub enum Tools {
    Present,
    Absent,
}

/// A dataset_info.json.
struct DatasetInfo {
    file: PathBuf,
    /// The description of each data set, by its name.
    entries: Map<String, Value>,
}

/// Sets `data_dir` and the keys that go with it, and says whether any training data has tools.
pub fn read(import: &mut Import, row_kind: Rows) -> Result<Tools> {
    let info = read_info(import)?;

    let max_samples = import.take("max_samples");
    import.carried_if_present(&max_samples, "`rows` in data_dir");
    let most_rows = row_count(&max_samples)?;

    let dataset = import.take("dataset");
    let eval_dataset = import.take("eval_dataset");
    let mut sources = read_named(import, &dataset, &info, row_kind)?;
    let mut eval_sources = read_named(import, &eval_dataset, &info, row_kind)?;
    if sources.is_empty() {
        return Err(input_error!("the recipe names no `dataset`").at_key("dataset"));
    }

    // `max_samples` limits each data set by itself.
    if let Some(most) = most_rows {
        for source in sources.iter_mut().chain(&mut eval_sources) {
            let wanted = source.rows.unwrap_or(most);
            source.rows = Some(wanted.min(most));
        }
    }

    let mix_strategy = import.take("mix_strategy");
    import.expect(&mix_strategy, &["concat".into()], "the data sets are joined, and each may have a `weight`");

    let val_size = read_val_size(import, "val_size")?;
    let rows_of_eval_sources: Vec<_> = eval_sources.iter().map(|source| source.rows).collect();
    let held_out = eval_sources.into_iter().map(|source| HeldOut { given: eval_dataset.clone(), source }).collect();
    set_data(import, sources, held_out, val_size);
    limit_val_rows(import, &eval_dataset, &rows_of_eval_sources);

    let names_tools = |name: &String| info.entries[name]["columns"]["tools"].is_string();
    Ok(if dataset.items().iter().any(names_tools) { Tools::Present } else { Tools::Absent })
}

/// Keeps the `limits` on the rows of the sources that are evaluated. Validation rows have only one limit for all.
fn limit_val_rows(import: &mut Import, eval_dataset: &Given, limits: &[Option<NonZeroUsize>]) {
    // `set_data` sets `val_rows` only to turn validation off, so null means that there are validation rows.
    let has_val_rows = import.setting("val_rows").is_null();
    if !has_val_rows || limits.iter().all(Option::is_none) {
        return;
    }

    match limits {
        [Some(rows)] => import.put("val_rows", rows.get()),
        _ => {
            import.not_supported(eval_dataset, "all the validation rows are evaluated, and not only the first of each");
        }
    }
}

fn read_info(import: &mut Import) -> Result<DatasetInfo> {
    let folder = import.take("dataset_dir");
    let path = Path::new(folder.text().unwrap_or("data")).join(DATASET_INFO);

    let mut file = import.find(&path);
    if file.is_none() && !folder.is_present() {
        file = import.find(DATASET_INFO);
    }
    let Some(file) = file else {
        let path = path.display();
        let error = input_error!("there is no {path} in the current folder, the recipe's folder or the three above it");
        return Err(error.at_key("dataset_dir"));
    };

    import.carried(&folder, format!("{} is read", display_path(&file)));
    let entries = read_json(&file)?;
    Ok(DatasetInfo { file, entries })
}

/// The number of rows that a key gives, if that is 1 or more.
fn row_count(given: &Given) -> Result<Option<NonZeroUsize>> {
    let Some(rows) = given.number()? else { return Ok(None) };
    Ok(NonZeroUsize::new(rows as usize))
}

/// The sources of all the data sets that a key lists by their `names`.
fn read_named(import: &mut Import, names: &Given, info: &DatasetInfo, row_kind: Rows) -> Result<Vec<DataSource>> {
    let folder = info.file.with_file_name("");
    let mut sources = Vec::new();

    for name in names.items() {
        let Some(entry) = info.entries.get(&name) else {
            let error = input_error!("{} has no {}", display_path(&info.file), quote(&name));
            return Err(error.with_candidates(&name, info.entries.keys()).at_key(&names.key));
        };
        let entry = Given { key: format!("{DATASET_INFO}.{name}"), value: Some(entry.clone()) };
        sources.extend(read_dataset(import, entry.section()?, &folder, row_kind)?);
    }

    import.carried_if_present(names, "in data_dir");
    Ok(sources)
}

/// Reads an entry of dataset_info.json, which is in `folder`.
fn read_dataset(import: &mut Import, mut entry: Section, folder: &Path, row_kind: Rows) -> Result<Vec<DataSource>> {
    let place = read_place(import, &mut entry, folder)?;
    let mut sources = locate(import, &place)?;
    let columns = read_columns(import, &mut entry, row_kind)?;
    if sources.iter().any(|source| has_held_out_files(&source.path)) {
        import.not_supported(&place.path, "the folder's validation and test files are not trained on");
    }

    let samples = entry.take("num_samples");
    if samples.is_present() {
        import.not_supported(&samples, "at most that many of the first rows are taken, and not a random sample");
    }
    let sampled_rows = row_count(&samples)?;

    for source in &mut sources {
        source.columns = Some(columns.clone());
        source.rows = sampled_rows.or(source.rows);
    }
    import.report_rest(entry);
    Ok(sources)
}

/// Whether a path is a folder with files that are held out here. LLaMA-Factory trains on every file of a folder.
fn has_held_out_files(path: &Path) -> bool {
    // A path that is not absolute is an id on the hub.
    let is_local_folder = path.is_absolute() && path.is_dir();
    is_local_folder && Layout::of(path).is_ok_and(|layout| layout.val.is_some() || layout.test.is_some())
}

fn read_place(import: &mut Import, entry: &mut Section, folder: &Path) -> Result<Place> {
    let mut path = entry.take_any(&["hf_hub_url", "file_name"]);
    // A file's name starts from the folder of dataset_info.json.
    if path.key.ends_with("file_name") {
        let file = folder.join(path.required_text()?);
        path.value = Some(json!(file));
    }
    for mirror in ["ms_hub_url", "om_hub_url"] {
        import.not_needed(&entry.take(mirror), "Hugging Face's hub is used");
    }

    // A folder of a hub data set becomes a pattern for all the files in it.
    let mut data_files = entry.take("folder");
    data_files.value = data_files.text().map(|folder| format!("{folder}/**/*").into());

    Ok(Place {
        path,
        subset: entry.take("subset"),
        split: entry.take("split"),
        revision: entry.take("revision"),
        data_files,
    })
}

fn read_columns(import: &mut Import, entry: &mut Section, row_kind: Rows) -> Result<Columns> {
    let formatting = entry.take("formatting");
    let ranking = entry.take("ranking");
    import.carried_if_present(&formatting, "in columns");
    import.carried_if_present(&ranking, "in columns");

    // `input` is the query's column only in an entry that has no `columns` at all.
    let usual_query = if entry.has("columns") { None } else { Some("input".to_owned()) };
    let mut names = entry.take("columns").section()?;
    let mut tags = entry.take("tags").section()?;

    let mut columns = Columns {
        chosen: import.take_column(&mut names, "chosen"),
        rejected: import.take_column(&mut names, "rejected"),
        system: import.take_column(&mut names, "system"),
        history: import.take_column(&mut names, "history"),
        ..Columns::default()
    };

    let has_pairs = ranking.is_true();
    if matches!(formatting.text(), Some("sharegpt" | "openai")) {
        let messages = import.take_column_or(&mut names, "messages", "conversations");
        if has_pairs {
            columns.prompt = Some(messages);
        } else {
            columns.messages = Some(messages);
        }
    } else if row_kind == Rows::PlainText {
        columns.text = Some(import.take_column_or(&mut names, "prompt", "instruction"));
    } else {
        let prompt = import.take_column_or(&mut names, "prompt", "instruction");
        let query = import.take_column(&mut names, "query").or(usual_query);
        let response = import.take_column_or(&mut names, "response", "output");
        columns.prompt_template = templated(alpaca_templates(&prompt, query.as_deref())).prompt_template;
        if !has_pairs {
            columns.completion = Some(response);
        }
    }

    // LLaMA-Factory reads only the columns that an entry names. A prompt template sees to that by itself.
    let tools = names.take("tools");
    import.expect(&tools, &["tools".into()], "a column named `tools` is read");
    if columns.prompt_template.is_none() && columns.text.is_none() {
        if columns.system.is_none() {
            columns.ignore.push("system".into());
        }
        if !tools.is_present() {
            columns.ignore.push("tools".into());
        }
    }

    for (key, values) in USUAL_TAGS {
        let values: Vec<Value> = values.iter().map(|&value| value.into()).collect();
        import.expect(&tags.take(key), &values, "ShareGPT's and OpenAI's names are read");
    }

    import.report_rest(names);
    import.report_rest(tags);
    Ok(columns)
}

/// The templates that put a row's `query` column on a new line after its `prompt` column, or take whichever it has.
fn alpaca_templates(prompt: &str, query: Option<&str>) -> Vec<String> {
    let prompt = placeholder(prompt);
    match query {
        Some(query) => vec![format!("{prompt}\n{}", placeholder(query)), placeholder(query), prompt],
        None => vec![prompt],
    }
}
