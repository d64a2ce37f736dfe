//! Picks the files of a data set on the hub for a subset and its splits, and downloads those.
//!
//! The rules are those of the datasets library. A card that lists `configs` decides. Otherwise a subset is a folder, a
//! file belongs to the split that its path names, and if no path names one, every file is for training.

use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use indexmap::{IndexMap, IndexSet};
use serde_json::Value;

use super::{
    named_splits::{NamedSplits, takes_from},
    shards::Shards,
    slices::Slice,
};
use crate::{
    config::DataSource,
    data::read::{Reader, data_extension},
    error::{Result, bail},
    files::{HubRepo, Listing},
    report::Reporter,
    text::{list, quote},
};

/// The words in a path that name each usual split.
const TRAIN_WORDS: [&str; 2] = ["train", "training"];
const VALIDATION_WORDS: [&str; 4] = ["validation", "valid", "val", "dev"];
const TEST_WORDS: [&str; 4] = ["test", "testing", "eval", "evaluation"];

/// How the names begin of files that describe a data set and hold none of its rows.
const DESCRIPTION_NAMES: [&str; 4] = ["readme", "license", "dataset_info", "config.json"];

/// The paths of each split's files in the repository.
type SplitFiles<'a> = IndexMap<String, Vec<&'a str>>;

/// Which splits of a data set to download.
#[derive(Clone, Copy, PartialEq)]
pub enum HubSplits {
    Train,
    /// The validation split too, if the data set has one.
    TrainAndVal,
}

/// The downloaded files of a source.
pub struct HubFiles {
    pub train: Shards,
    pub val: Option<Shards>,
    pub commit: String,
}

/// Downloads splits of the data set `id`.
pub fn fetch(
    id: &str,
    source: &DataSource,
    wanted: HubSplits,
    reader: &Reader,
    reporter: &dyn Reporter,
) -> Result<HubFiles> {
    let Some(repo) = HubRepo::parse_dataset(id) else {
        bail!("{} is not a hub data set's id, such as `owner/name`", quote(id));
    };
    let listing = repo.listing(reporter)?;
    let splits = splits_of(&listing, source).map_err(|error| error.within(id))?;

    let id_without_revision = id.split('@').next().unwrap_or(id);
    let splits = NamedSplits {
        source: Path::new(id_without_revision),
        files: splits.into_iter().map(|(name, files)| (name, files.into_iter().map(PathBuf::from).collect())).collect(),
        fetch: &|file| {
            let file = file.to_string_lossy();
            repo.fetch(&file, reporter)?.ok_or_else(|| repo.missing(&file))
        },
        reader,
        reporter,
    };

    let train_split = source.split.as_deref().unwrap_or("train");
    let train_slices = Slice::parse_all(train_split)?;
    let train = splits.select(&train_slices, train_split)?;

    let usual_val_split =
        VALIDATION_WORDS.into_iter().find(|name| !takes_from(&train_slices, name) && splits.files.contains_key(*name));
    let mut val = None;
    if wanted == HubSplits::TrainAndVal
        && let Some(val_split) = source.val_split.as_deref().or(usual_val_split)
    {
        val = Some(splits.select(&Slice::parse_all(val_split)?, val_split)?);
    }
    Ok(HubFiles { train, val, commit: listing.commit.clone() })
}

fn splits_of<'a>(listing: &'a Listing, source: &DataSource) -> Result<SplitFiles<'a>> {
    let files: Vec<_> = listing.files.iter().map(String::as_str).filter(|file| holds_rows(file)).collect();
    if files.is_empty() {
        bail!("it has no data file that can be read; a data set that needs a loading script is not supported");
    }

    if !source.data_files.is_empty() {
        let slices = Slice::parse_all(source.split.as_deref().unwrap_or("train"))?;
        let split = &slices[0].split;
        let patterns = Value::from(source.data_files.clone());
        return Ok(one_split(split, matching(&files, "", &patterns)));
    }

    if let Some(configs) = listing.card["configs"].as_array()
        && !configs.is_empty()
    {
        let Some(config) = find_config(configs, source.subset.as_deref()) else {
            bail!("set `subset` to one of {}", list(configs.iter().map(config_name)));
        };
        return Ok(splits_of_config(config, &files));
    }

    let Some(subset) = source.subset.as_deref().filter(|subset| *subset != "default") else {
        return Ok(splits_by_path(files));
    };
    let files = in_folder(&files, subset);
    if files.is_empty() {
        bail!("it has no subset {}", quote(subset));
    }
    Ok(splits_by_path(files))
}

fn holds_rows(file: &str) -> bool {
    let name = file.rsplit('/').next().unwrap_or_default().to_lowercase();
    let is_description = DESCRIPTION_NAMES.iter().any(|start| name.starts_with(start));
    let is_hidden = file.split('/').any(|part| part.starts_with('.'));
    data_extension(Path::new(file)).is_some() && !is_description && !is_hidden
}

fn one_split<'a>(name: &str, files: Vec<&'a str>) -> SplitFiles<'a> {
    SplitFiles::from([(name.to_owned(), files)])
}

fn config_name(config: &Value) -> &str {
    config["config_name"].as_str().unwrap_or("default")
}

/// The one of a card's `configs` that is the subset, or with no subset the default one.
fn find_config<'a>(configs: &'a [Value], subset: Option<&str>) -> Option<&'a Value> {
    if let Some(subset) = subset {
        return configs.iter().find(|config| config_name(config) == subset);
    }
    if let [only] = configs {
        return Some(only);
    }
    configs.iter().find(|config| config["default"] == true || config_name(config) == "default")
}

/// Sorts files into splits as one of a card's `configs` says.
fn splits_of_config<'a>(config: &Value, files: &[&'a str]) -> SplitFiles<'a> {
    let folder = config["data_dir"].as_str().unwrap_or_default();
    match &config["data_files"] {
        Value::Null => splits_by_path(in_folder(files, folder)),
        Value::Array(entries) if entries.iter().all(Value::is_object) => {
            let mut splits = SplitFiles::new();
            for entry in entries {
                let split = entry["split"].as_str().unwrap_or("train");
                splits.insert(split.into(), matching(files, folder, &entry["path"]));
            }
            splits
        }
        patterns => one_split("train", matching(files, folder, patterns)),
    }
}

fn in_folder<'a>(files: &[&'a str], folder: &str) -> Vec<&'a str> {
    files.iter().copied().filter(|file| Path::new(file).starts_with(folder)).collect()
}

/// The files that match a pattern or a list of patterns, which start at `folder`.
fn matching<'a>(files: &[&'a str], folder: &str, patterns: &Value) -> Vec<&'a str> {
    let patterns = match patterns {
        Value::Array(several) => several.as_slice(),
        one => std::slice::from_ref(one),
    };
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };

    let mut found = IndexSet::new();
    for pattern in patterns {
        let Some(pattern) = compile_pattern(folder, pattern) else { continue };
        for &file in files {
            if pattern.matches_with(file, options) {
                found.insert(file);
            }
        }
    }
    found.into_iter().collect()
}

fn compile_pattern(folder: &str, pattern: &Value) -> Option<Pattern> {
    let relative = pattern.as_str()?.trim_start_matches("./");
    let path = Path::new(folder).join(relative);
    Pattern::new(path.to_str()?).ok()
}

/// Sorts files into splits by their paths. Of several formats, a split takes the commonest.
fn splits_by_path(files: Vec<&str>) -> SplitFiles<'_> {
    let mut splits = SplitFiles::new();
    for &file in &files {
        if let Some(split) = split_of_shard(file).or_else(|| split_named_in(file)) {
            splits.entry(split.into()).or_default().push(file);
        }
    }
    if splits.is_empty() {
        splits.insert("train".into(), files);
    }

    for files in splits.values_mut() {
        *files = in_commonest_format(files);
    }
    splits
}

/// The split of a shard that the datasets library wrote, which is named as in `data/train_sft-00000-of-00003.parquet`.
fn split_of_shard(file: &str) -> Option<&str> {
    let name = file.rsplit('/').next()?;
    let (split, numbers) = name.split_once('-')?;
    let after_number = numbers.get("00000".len()..)?;
    after_number.starts_with("-of-").then_some(split)
}

/// The first usual split that a word of the path names.
fn split_named_in(file: &str) -> Option<&'static str> {
    for word in file.split(|c: char| !c.is_alphabetic()) {
        if TRAIN_WORDS.contains(&word) {
            return Some("train");
        }
        if VALIDATION_WORDS.contains(&word) {
            return Some("validation");
        }
        if TEST_WORDS.contains(&word) {
            return Some("test");
        }
    }
    None
}

/// The files that have the commonest extension. Parquet wins a tie.
fn in_commonest_format<'a>(files: &[&'a str]) -> Vec<&'a str> {
    let mut by_extension = IndexMap::<_, Vec<_>>::new();
    for &file in files {
        by_extension.entry(data_extension(Path::new(file))).or_default().push(file);
    }

    let commonest = by_extension.into_iter().max_by_key(|(extension, files)| {
        let wins_a_tie = *extension == Some("parquet");
        (files.len(), wins_a_tie)
    });
    commonest.map(|(_, files)| files).unwrap_or_default()
}
