//! Picks the files of a data set on the hub for a subset and its splits, and downloads those.
//!
//! The rules are those of the datasets library. A card that lists `configs` decides. Otherwise a subset is a folder, a file
//! belongs to the split that its path names, and if no path names one, every file is for training.

use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use indexmap::IndexMap;
use serde_json::Value;

use super::{data_extension, layout::Shards};
use crate::{
    config::DataSource,
    error::{Result, bail, input_error},
    files::{HubRepo, Listing},
    report::Reporter,
    text::{list, quote},
};

/// The words in a path that name each usual split.
const SPLIT_WORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "val", "dev"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];

/// The paths of each split's files in the repository.
type SplitFiles<'a> = IndexMap<String, Vec<&'a str>>;

/// The downloaded files of a source.
pub struct HubFiles {
    pub train: Shards,
    pub val: Option<Shards>,
    pub commit: String,
}

/// Fetches the training split of the data set `id`, and with `wants_val` its validation split if it has one.
pub fn fetch(id: &str, source: &DataSource, wants_val: bool, reporter: &dyn Reporter) -> Result<HubFiles> {
    let repo = HubRepo::parse_dataset(id)
        .ok_or_else(|| input_error!("{} is not a hub data set's id, such as `owner/name`", quote(id)))?;
    let listing = repo.listing(reporter)?;
    let splits = splits_of(&listing, source).map_err(|error| error.within(id))?;
    let download = |split: &str| {
        let Some(files) = splits.get(split).filter(|files| !files.is_empty()) else {
            bail!("{id} has no files for the split {}; its splits are {}", quote(split), list(splits.keys()));
        };
        let fetch = |file: &&str| repo.fetch(file, reporter)?.ok_or_else(|| repo.missing(file));
        let name = format!("{}:{split}", id.split('@').next().unwrap_or(id)).into();
        Ok(Shards { name, files: files.iter().map(fetch).collect::<Result<Vec<PathBuf>>>()? })
    };
    let train = source.split.as_deref().unwrap_or("train");
    let usual = || SPLIT_WORDS[1].1.iter().copied().find(|name| *name != train && splits.contains_key(*name));
    let val = source.val_split.as_deref().or_else(usual).filter(|_| wants_val);
    Ok(HubFiles { train: download(train)?, val: val.map(download).transpose()?, commit: listing.commit.clone() })
}

fn splits_of<'a>(listing: &'a Listing, source: &DataSource) -> Result<SplitFiles<'a>> {
    let is_data = |file: &&str| {
        let name = file.rsplit('/').next().unwrap_or_default().to_lowercase();
        let is_about_data =
            ["readme", "license", "dataset_info", "config.json"].iter().any(|start| name.starts_with(start));
        data_extension(Path::new(file)).is_some()
            && !is_about_data
            && !file.split('/').any(|part| part.starts_with('.'))
    };
    let files: Vec<_> = listing.files.iter().map(String::as_str).filter(is_data).collect();
    if files.is_empty() {
        bail!("it has no data file that can be read; a data set that needs a loading script is not supported");
    }
    if !source.data_files.is_empty() {
        let split = source.split.clone().unwrap_or("train".into());
        return Ok([(split, matching(&files, "", &source.data_files.clone().into()))].into());
    }
    let configs = listing.card["configs"].as_array().filter(|configs| !configs.is_empty());
    let Some(configs) = configs else {
        let subset = source.subset.as_deref().filter(|subset| *subset != "default");
        let files = in_folder(&files, subset.unwrap_or_default());
        return match subset {
            Some(subset) if files.is_empty() => bail!("it has no subset {}", quote(subset)),
            _ => Ok(by_name(files)),
        };
    };
    let name = |config: &'a Value| config["config_name"].as_str().unwrap_or("default");
    let config = configs.iter().find(|config| match &source.subset {
        Some(subset) => name(config) == subset,
        None => configs.len() == 1 || config["default"] == true || name(config) == "default",
    });
    let Some(config) = config else { bail!("set `subset` to one of {}", list(configs.iter().map(name))) };
    let folder = config["data_dir"].as_str().unwrap_or_default();
    Ok(match &config["data_files"] {
        Value::Null => by_name(in_folder(&files, folder)),
        Value::Array(splits) if splits.iter().all(Value::is_object) => {
            let named = |split: &Value| {
                (split["split"].as_str().unwrap_or("train").into(), matching(&files, folder, &split["path"]))
            };
            splits.iter().map(named).collect()
        }
        patterns => [("train".into(), matching(&files, folder, patterns))].into(),
    })
}

fn in_folder<'a>(files: &[&'a str], folder: &str) -> Vec<&'a str> {
    files.iter().copied().filter(|file| Path::new(file).starts_with(folder)).collect()
}

/// The files that match a pattern or a list of patterns, which start at `folder`.
fn matching<'a>(files: &[&'a str], folder: &str, patterns: &Value) -> Vec<&'a str> {
    let patterns = patterns.as_array().map_or(std::slice::from_ref(patterns), Vec::as_slice).iter();
    let compile = |pattern: &Value| {
        Pattern::new(Path::new(folder).join(pattern.as_str()?.trim_start_matches("./")).to_str()?).ok()
    };
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    let found = patterns
        .filter_map(compile)
        .flat_map(|pattern| files.iter().filter(move |file| pattern.matches_with(file, options)));
    indexmap::IndexSet::<_>::from_iter(found.copied()).into_iter().collect()
}

/// Sorts files into splits by their paths. Of several kinds of file, a split takes the commonest.
fn by_name(files: Vec<&str>) -> SplitFiles<'_> {
    // Shards that the library wrote are named as in `data/train_sft-00000-of-00003.parquet`.
    let of_shard = |file: &str| {
        let (split, rest) = file.rsplit('/').next()?.split_once('-')?;
        rest.get(5..).is_some_and(|rest| rest.starts_with("-of-")).then(|| split.to_owned())
    };
    let of_words = |file: &str| {
        let mut words = file.split(|c: char| !c.is_alphabetic());
        words
            .find_map(|word| SPLIT_WORDS.iter().find(|(_, known)| known.contains(&word)))
            .map(|(split, _)| (*split).to_owned())
    };
    let mut splits = SplitFiles::new();
    for &file in &files {
        if let Some(split) = of_shard(file).or_else(|| of_words(file)) {
            splits.entry(split).or_default().push(file);
        }
    }
    if splits.is_empty() {
        splits.insert("train".into(), files);
    }
    for files in splits.values_mut() {
        let mut kinds = IndexMap::<_, Vec<_>>::new();
        files.iter().for_each(|&file| kinds.entry(data_extension(Path::new(file))).or_default().push(file));
        *files = kinds
            .into_iter()
            .max_by_key(|(kind, own)| (own.len(), *kind == Some("parquet")))
            .map(|(_, own)| own)
            .unwrap_or_default();
    }
    splits
}
