//! Builds `data_dir` from a recipe's data sets.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use serde_json::{Map, json};

use super::{
    import::Import,
    section::{Given, Section},
};
use crate::{
    config::{Columns, DataSource},
    data::{Layout, data_extension},
    error::{Error, Result, input_error},
    files::HubRepo,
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

/// What a split such as `train[:1000]` selects.
struct Split {
    /// The split's name, unless it is `train`.
    name: Option<String>,
    /// The number of rows in its slice.
    rows: Option<NonZeroUsize>,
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

/// The sources that a place means. There are several if it lists files on this machine.
pub fn locate(import: &mut Import, place: &Place) -> Result<Vec<DataSource>> {
    let path = place.path.required_text()?;
    let split = read_split(import, &place.split);
    import.carried(&place.path, "in data_dir");

    let names_a_format = ["json", "csv", "parquet", "text"].contains(&path) && !place.data_files.items().is_empty();
    if names_a_format {
        return local_sources(import, place, None, &split);
    }
    if let Some(found) = import.find(path) {
        return local_sources(import, place, Some(found), &split);
    }

    // A path such as `data/rows.json` has the form of a hub id, but is a missing file.
    let is_hub_id = HubRepo::parse_dataset(path).is_some() && data_extension(path.as_ref()).is_none();
    if !is_hub_id {
        return Err(not_found(&place.path, path));
    }
    for given in [&place.subset, &place.split, &place.revision, &place.data_files] {
        import.carried_if_present(given, "in data_dir");
    }
    Ok(vec![DataSource {
        path: path.into(),
        subset: place.subset.text().map(String::from),
        split: split.name,
        revision: place.revision.text().map(String::from),
        rows: split.rows,
        data_files: place.data_files.items(),
        ..DataSource::default()
    }])
}

/// The sources of a place on this machine. `found` is the file or folder at its path, unless that names a format.
fn local_sources(import: &mut Import, place: &Place, found: Option<PathBuf>, split: &Split) -> Result<Vec<DataSource>> {
    let mut paths = Vec::new();
    for file in place.data_files.items() {
        let inside = found.as_ref().map(|folder| folder.join(&file));
        let path = match inside {
            Some(inside) if inside.exists() => inside,
            _ => import.find(&file).ok_or_else(|| not_found(&place.data_files, &file))?,
        };
        paths.push(path);
    }
    import.carried_if_present(&place.data_files, "in data_dir");

    let mut file_of_split = None;
    if let Some(folder) = &found
        && let Some(name) = &split.name
    {
        file_of_split = split_file(folder, name);
    }
    if split.name.is_some() && file_of_split.is_none() {
        import.not_supported(&place.split, "the training rows of this path are read");
    } else {
        import.carried_if_present(&place.split, "in data_dir");
    }

    for given in [&place.subset, &place.revision] {
        import.expect(given, &["default".into()], "the data is not on the hub");
    }

    // Without `data_files`, the source is the split's file, or else the path itself.
    if paths.is_empty()
        && let Some(path) = file_of_split.or(found)
    {
        paths.push(path);
    }
    Ok(paths.into_iter().map(|path| DataSource { path, rows: split.rows, ..DataSource::default() }).collect())
}

fn not_found(given: &Given, name: &str) -> Error {
    input_error!("there is no {} in the current folder, the recipe's folder or the three above it", quote(name))
        .at_key(&given.key)
}

fn read_split(import: &mut Import, given: &Given) -> Split {
    let mut name = given.text().unwrap_or("train");
    let mut rows = None;

    if let Some((before, slice)) = name.split_once('[') {
        name = before;
        rows = leading_rows(slice);
        if rows.is_none() {
            let what_happens = "the slice is ignored; to read only the first N rows, give the source `rows: N`";
            import.not_supported(given, what_happens);
        }
    }

    let name = if name == "train" { None } else { Some(name.into()) };
    Split { name, rows }
}

/// The N of a slice that is `:N]` or `0:N]` after its opening bracket.
fn leading_rows(slice: &str) -> Option<NonZeroUsize> {
    let end = slice.trim_start_matches('0').strip_prefix(':')?;
    end.strip_suffix(']')?.parse().ok()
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
        let is_local = held.hub_id().is_none();
        // `val_size` overrides a source's validation files, so with it no source takes these rows.
        let validating_source = match val_size {
            ValSize::Set => None,
            ValSize::Unset => sources.iter_mut().find(|source| can_validate_on(source, &held)),
        };

        match validating_source {
            Some(source) if is_local => source.val_path = Some(held.path),
            Some(source) => source.val_split = Some(held.split.unwrap_or("train".into())),
            None if is_local => {
                let set = json!({"path": import.written_path(&held.path), "columns": held.columns, "rows": held.rows});
                eval_sets.insert(format!("held_out_{}", eval_sets.len() + 1), set);
            }
            None => import.not_supported(&given, "a data set on the hub is evaluated only if it is trained on too"),
        }
    }

    if !eval_sets.is_empty() {
        import.put("eval_sets", eval_sets);
    }
}

/// Whether the rows of `held` can be written as the `val_path` or the `val_split` of `source`.
fn can_validate_on(source: &DataSource, held: &DataSource) -> bool {
    if has_val_rows(source) || held.rows.is_some() || source.columns != held.columns {
        return false;
    }
    if held.hub_id().is_none() {
        return held.path.is_file();
    }
    source.path == held.path && source.subset == held.subset && held.data_files.is_empty()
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
    Columns { prompt_template: serde_json::from_value(templates.into()).ok(), ..Columns::default() }
}
