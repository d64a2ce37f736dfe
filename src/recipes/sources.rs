//! Builds `data_dir` from a recipe's data sets.

use std::path::{Path, PathBuf};

use serde_json::{Map, json};

use super::{
    import::Import,
    section::{Given, Section},
};
use crate::{
    config::{Columns, DataSource},
    data::{Layout, Record, data_extension, first_record},
    error::{Error, Result, input_error},
    files::HubRepo,
    report::Reporter,
    text::quote,
};

/// The keys with which the datasets library is told where rows are.
pub struct Place {
    /// A file, a folder, a hub id, or the name of a format such as `json`.
    pub path: Given,
    pub subset: Given,
    pub split: Given,
    pub revision: Given,
    pub data_files: Given,
}

/// Rows that a recipe evaluates on, with the key that names them.
pub struct HeldOut {
    pub given: Given,
    pub source: DataSource,
}

/// Whether a recipe sets some of its training rows aside for validation.
#[derive(Clone, Copy, PartialEq)]
pub enum ValSize {
    Set,
    Unset,
}

impl Place {
    /// Takes the keys of an item of `datasets`, which have the names of the arguments of `load_dataset`.
    pub fn take_from(dataset: &mut Section) -> Self {
        Self {
            path: dataset.take("path"),
            subset: dataset.take("name"),
            split: dataset.take("split"),
            revision: dataset.take("revision"),
            data_files: dataset.take("data_files"),
        }
    }
}

/// The sources that a place means. There are several if it lists subsets, or files on this machine.
pub fn locate(import: &mut Import, place: &Place) -> Result<Vec<DataSource>> {
    let path = place.path.required_text()?;
    // `train` is the default, and so is not written.
    let split = place.split.name().filter(|split| split != "train");
    import.carried_if_present(&place.split, "in data_dir");
    import.carried(&place.path, "in data_dir");

    let names_a_format = ["json", "csv", "parquet", "text"].contains(&path) && !place.data_files.items().is_empty();
    if names_a_format {
        return local_sources(import, place, None, split);
    }
    if let Some(found) = import.find(path) {
        return local_sources(import, place, Some(found), split);
    }

    // A path such as `data/rows.json` has the form of a hub id, but is a missing file.
    let is_hub_id = HubRepo::parse_dataset(path).is_some() && data_extension(path.as_ref()).is_none();
    if !is_hub_id {
        return Err(not_found(&place.path, path));
    }
    for given in [&place.subset, &place.revision, &place.data_files] {
        import.carried_if_present(given, "in data_dir");
    }

    let source = DataSource {
        path: path.into(),
        split,
        revision: place.revision.name(),
        data_files: data_files(&place.data_files)?,
        ..DataSource::default()
    };
    let subsets = place.subset.items();
    if subsets.is_empty() {
        return Ok(vec![source]);
    }
    Ok(subsets.into_iter().map(|subset| DataSource { subset: Some(subset), ..source.clone() }).collect())
}

/// The files that `data_files` names.
fn data_files(given: &Given) -> Result<Vec<String>> {
    if given.value.as_ref().is_some_and(|value| value.is_object()) {
        let error = input_error!("`{}` gives files by split, which is not read; list the training files", given.key);
        return Err(error.at_key(&given.key));
    }
    Ok(given.items())
}

/// The sources of a place on this machine. `found` is the file or folder at its path, unless that names a format.
fn local_sources(
    import: &mut Import,
    place: &Place,
    found: Option<PathBuf>,
    split: Option<String>,
) -> Result<Vec<DataSource>> {
    let mut paths = Vec::new();
    for file in data_files(&place.data_files)? {
        let inside = found.as_ref().map(|folder| folder.join(&file));
        let path = match inside {
            Some(inside) if inside.exists() => inside,
            _ => import.find(&file).ok_or_else(|| not_found(&place.data_files, &file))?,
        };
        paths.push(path);
    }
    import.carried_if_present(&place.data_files, "in data_dir");

    if split.is_some() && paths.len() > 1 {
        import.not_supported(&place.split, "it is taken of each file, and not of all of them together");
    }
    import.expect(&place.subset, &["default".into()], "a folder on this machine has no subsets here");
    import.not_needed(&place.revision, "the data is not on the hub");

    // Without `data_files`, the source is the path itself.
    if paths.is_empty() {
        paths.extend(found);
    }
    Ok(paths.into_iter().map(|path| DataSource { path, split: split.clone(), ..DataSource::default() }).collect())
}

fn not_found(given: &Given, name: &str) -> Error {
    input_error!("there is no {} in the current folder, the recipe's folder or the three above it", quote(name))
        .at_key(&given.key)
}

/// The first row of a source, which `given` names. It is empty if it cannot be read, and the report then says so.
pub fn first_row(import: &mut Import, given: &Given, source: &DataSource, reporter: &dyn Reporter) -> Result<Record> {
    let doubt = "its first row could not be read, so see with `check` what is trained";
    let row = import.or_report(first_record(source, reporter), given, doubt)?;
    Ok(row.unwrap_or_default())
}

/// The file of a folder's validation or test split, if that is one file.
pub fn split_file(folder: &Path, split: &str) -> Option<PathBuf> {
    let layout = Layout::of(folder).ok()?;
    let mut shards = if split == "test" {
        layout.test?
    } else if split.starts_with("val") || split == "dev" {
        layout.val?
    } else {
        return None;
    };

    if shards.files.len() != 1 {
        return None;
    }
    shards.files.pop()
}

/// Sets `data_dir`. Each of `held_out` becomes the validation rows of a source like it, or else an evaluation set.
pub fn set_data(import: &mut Import, mut sources: Vec<DataSource>, held_out: Vec<HeldOut>, val_size: ValSize) {
    assign_held_out(import, &mut sources, held_out, val_size);

    // Unlike loradeck, these tools set no rows aside unless they are told to. `val_share: 0` keeps the validation rows
    // that sources name, and `val_rows: 0` turns validation off.
    if sources.iter().any(has_val_rows) {
        import.put("val_share", 0);
    } else if val_size == ValSize::Unset {
        import.put("val_rows", 0);
    }

    if let [only] = &mut sources[..]
        && let Some(columns) = only.columns.take()
    {
        // A lone source's columns go to the top level, where they apply to `eval --data` and `generate` too.
        import.put("columns", json!(columns));
    }

    for source in &mut sources {
        source.path = import.written_path(&source.path);
        source.val_path = source.val_path.as_deref().map(|path| import.written_path(path));
    }
    match &sources[..] {
        [only] if is_only_a_path(only) => import.put("data_dir", json!(only.path)),
        _ => import.put("data_dir", json!(sources)),
    }
}

/// Gives each of `held_out` to the first source that can validate on it, and puts the other local ones in `eval_sets`.
fn assign_held_out(import: &mut Import, sources: &mut [DataSource], held_out: Vec<HeldOut>, val_size: ValSize) {
    let mut eval_sets = Map::new();
    for HeldOut { given, source: held } in held_out {
        let local_path = local_path_of(&held);
        // `val_size` overrides a source's validation files, so with it no source takes these rows.
        let may_take =
            |source: &DataSource| val_size == ValSize::Unset && !has_val_rows(source) && source.columns == held.columns;

        if let Some(file) = local_path.as_ref().filter(|path| path.is_file())
            && let Some(source) = sources.iter_mut().find(|source| may_take(source))
        {
            source.val_path = Some(file.clone());
        } else if let Some(source) = sources.iter_mut().find(|source| may_take(source) && is_split_of(&held, source)) {
            // A source that names no split has the rows of `train`.
            source.val_split = Some(held.split.clone().unwrap_or("train".into()));
        } else if let Some(path) = local_path {
            let set = json!({"path": import.written_path(&path), "columns": held.columns, "rows": held.rows});
            eval_sets.insert(format!("held_out_{}", eval_sets.len() + 1), set);
        } else {
            import.not_supported(&given, "such a split is evaluated only if its data set is trained on too");
        }
    }

    if !eval_sets.is_empty() {
        import.put("eval_sets", eval_sets);
    }
}

/// The file or folder on this machine that has just the rows of a source, if there is one.
fn local_path_of(source: &DataSource) -> Option<PathBuf> {
    if source.hub_id().is_some() {
        return None;
    }
    match &source.split {
        // A slice such as `train[:100]`, or a sum of splits, has no file of its own.
        Some(split) if split.contains(['[', '+']) => None,
        Some(split) => split_file(&source.path, split),
        None => Some(source.path.clone()),
    }
}

/// Whether the rows of `held` can be written as the `val_split` of `source`.
fn is_split_of(held: &DataSource, source: &DataSource) -> bool {
    source.path == held.path && source.subset == held.subset && source.data_files == held.data_files
}

fn has_val_rows(source: &DataSource) -> bool {
    source.val_path.is_some() || source.val_split.is_some()
}

fn is_only_a_path(source: &DataSource) -> bool {
    *source == DataSource { path: source.path.clone(), ..DataSource::default() }
}

/// What a prompt template has where the value of this column goes.
pub fn placeholder(column: &str) -> String {
    format!("{{{column}}}")
}

/// Columns with these prompt templates, of which the last is for rows that fit no other.
pub fn templated(templates: Vec<String>) -> Columns {
    // Any list of texts can be read as templates, so this never gives `None`.
    Columns { prompt_template: serde_json::from_value(templates.into()).ok(), ..Columns::default() }
}

/// Text as it is written in a prompt template, in which a single brace would begin a column's name.
pub fn literal(text: &str) -> String {
    text.replace('{', "{{").replace('}', "}}")
}
