//! Builds `data_dir` from a recipe's data sets.

use std::{num::NonZeroUsize, path::PathBuf};

use serde_json::json;

use super::{import::Import, section::Given};
use crate::{
    config::{Columns, DataSource},
    data::{Layout, data_extension},
    error::{Result, input_error},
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

/// The sources that a place means. There are several if it lists files on this machine.
pub fn locate(import: &mut Import, place: &Place) -> Result<Vec<DataSource>> {
    let (path, files) = (place.path.required_text()?, place.data_files.items());
    let missing = |given: &Given, name: &str| {
        input_error!("there is no {} in the current folder, the recipe's folder or the three above it", quote(name))
            .at_key(&given.key)
    };
    let (split, rows) = read_split(import, &place.split);
    import.carried(&place.path, "in data_dir");
    let is_format = ["json", "csv", "parquet", "text"].contains(&path) && !files.is_empty();
    let folder = import.find(path).filter(|_| !is_format);
    if folder.is_none() && !is_format {
        if HubRepo::parse_dataset(path).is_none() || data_extension(path.as_ref()).is_some() {
            return Err(missing(&place.path, path));
        }
        for given in [&place.subset, &place.split, &place.revision, &place.data_files]
            .into_iter()
            .filter(|given| given.value.is_some())
        {
            import.carried(given, "in data_dir");
        }
        let (subset, revision) = (place.subset.text().map(Into::into), place.revision.text().map(Into::into));
        return Ok(vec![DataSource {
            path: path.into(),
            subset,
            split,
            revision,
            rows,
            data_files: files,
            ..DataSource::default()
        }]);
    }
    let mut paths = Vec::new();
    for file in &files {
        let inside = folder.as_ref().map(|folder| folder.join(file)).filter(|file| file.exists());
        paths.push(inside.or_else(|| import.find(file)).ok_or_else(|| missing(&place.data_files, file))?);
    }
    place.data_files.value.iter().for_each(|_| import.carried(&place.data_files, "in data_dir"));
    let named = folder.as_ref().zip(split.as_deref()).and_then(|(folder, split)| split_file(folder, split));
    match (&split, &named) {
        (Some(_), None) => import.not_supported(&place.split, "the training rows of this path are read"),
        _ => place.split.value.iter().for_each(|_| import.carried(&place.split, "in data_dir")),
    }
    [&place.subset, &place.revision]
        .into_iter()
        .for_each(|given| import.expect(given, &["default".into()], "the data is not on the hub"));
    paths.extend(named.or(folder).filter(|_| files.is_empty()));
    Ok(paths.into_iter().map(|path| DataSource { path, rows, ..DataSource::default() }).collect())
}

/// The name of a split unless it is `train`, and the number of rows in a slice such as `train[:1000]`.
fn read_split(import: &mut Import, given: &Given) -> (Option<String>, Option<NonZeroUsize>) {
    let text = given.text().unwrap_or("train");
    let (name, slice) = text.split_once('[').map_or((text, None), |(name, slice)| (name, Some(slice)));
    let rows = slice.and_then(|slice| slice.trim_start_matches('0').strip_prefix(':')?.strip_suffix(']')?.parse().ok());
    if slice.is_some() && rows.is_none() {
        import.not_supported(given, "the slice is ignored; to read only the first N rows, give the source `rows: N`");
    }
    ((name != "train").then(|| name.into()), rows)
}

/// The file of a folder's validation or test split, if that is one file.
pub fn split_file(folder: &std::path::Path, split: &str) -> Option<PathBuf> {
    let layout = Layout::of(folder).ok()?;
    let mut shards =
        if split == "test" { layout.test } else { layout.val.filter(|_| split.starts_with("val") || split == "dev") }?;
    shards.files.pop().filter(|_| shards.files.is_empty())
}

/// Sets `data_dir`. Each of `held_out` becomes the validation rows of a source like it, or else an evaluation set.
pub fn set_data(
    import: &mut Import,
    mut sources: Vec<DataSource>,
    held_out: Vec<(Given, DataSource)>,
    has_val_size: bool,
) {
    let mut sets = serde_json::Map::new();
    for (given, own) in held_out {
        let is_local = own.hub_id().is_none();
        let is_like = |source: &&mut DataSource| {
            let is_same_repo = source.path == own.path && source.subset == own.subset && own.data_files.is_empty();
            let is_free = source.val_path.is_none() && source.val_split.is_none() && !has_val_size;
            let has_place = if is_local { own.path.is_file() } else { is_same_repo };
            is_free && has_place && own.rows.is_none() && source.columns == own.columns
        };
        match sources.iter_mut().find(is_like) {
            Some(source) if is_local => source.val_path = Some(own.path),
            Some(source) => source.val_split = Some(own.split.unwrap_or("train".into())),
            None if is_local => {
                let set = json!({"path": import.written_path(&own.path), "columns": own.columns, "rows": own.rows});
                sets.insert(format!("held_out_{}", sets.len() + 1), set);
            }
            None => import.not_supported(&given, "a data set on the hub is evaluated only if it is trained on too"),
        }
    }
    // Unlike loradeck, these tools set no rows aside unless they are told to.
    match sources.iter().any(|source| source.val_path.is_some() || source.val_split.is_some()) {
        true => import.put("val_share", 0),
        false if !has_val_size => import.put("val_rows", 0),
        false => {}
    }
    if !sets.is_empty() {
        import.put("eval_sets", sets);
    }
    if let [only] = &mut sources[..] {
        // These apply to `eval --data` and `generate` too.
        only.columns.take().into_iter().for_each(|columns| import.put("columns", json!(columns)));
    }
    for source in &mut sources {
        source.path = import.written_path(&source.path);
        source.val_path = source.val_path.as_deref().map(|path| import.written_path(path));
    }
    match &sources[..] {
        [only] if *only == (DataSource { path: only.path.clone(), ..DataSource::default() }) => {
            import.put("data_dir", json!(only.path))
        }
        _ => import.put("data_dir", json!(sources)),
    }
}

/// Columns with these prompt templates, of which the last is for rows that fit no other.
pub fn templated(templates: Vec<String>) -> Columns {
    Columns { prompt_template: serde_json::from_value(templates.into()).ok(), ..Columns::default() }
}
