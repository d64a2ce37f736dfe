//! Picks the files of a data set on the hub by the rules of the datasets library, and downloads them.
//!
//! `choice` applies the rules. It finds the subset on the `card`, its splits by `patterns`, and their one `format`.
//! `options` says how the files are parsed.

mod card;
mod choice;
mod format;
mod options;
mod patterns;
#[cfg(test)]
mod tests;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use choice::{Choice, ChosenFiles};
use indexmap::IndexMap;

use super::{
    named_splits::{NamedSplits, takes_from},
    shards::Shards,
    slices::Slice,
};
use crate::{
    config::DataSource,
    data::read::{Declared, Reader},
    error::{Result, bail},
    files::HubRepo,
    report::Reporter,
    text::quote,
};

/// The names that a card may give its validation split.
const VALIDATION_NAMES: [&str; 4] = ["validation", "valid", "val", "dev"];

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
    pub declared: Arc<Declared>,
    pub commit: String,
}

/// Downloads splits of the data set `id`. `reader` counts their rows, if they are sliced.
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
    let train_split = source.split.as_deref().unwrap_or("train");
    let train_slices = Slice::parse_all(train_split)?;

    let listing = repo.listing(reporter)?;
    let name = patterns::base_name(repo.id());
    let choice = Choice::of(&listing, name, source, &train_slices).map_err(|error| error.within(repo.id()))?;

    let val_split = match wanted {
        HubSplits::Train => None,
        HubSplits::TrainAndVal => source.val_split.as_deref().or(usual_val_split(&choice, &train_slices)),
    };
    let val_slices = val_split.map(Slice::parse_all).transpose()?.unwrap_or_default();

    let is_used = |split: &str| takes_from(&train_slices, split) || takes_from(&val_slices, split);
    let ChosenFiles { files, declared } = choice.files(is_used).map_err(|error| error.within(repo.id()))?;
    let declared = Arc::new(declared);

    let mut paths = IndexMap::new();
    for (split, files) in files {
        paths.insert(split, files.into_iter().map(PathBuf::from).collect());
    }
    let splits = NamedSplits {
        source: Path::new(repo.id()),
        files: paths,
        fetch: &|file| {
            let file = file.to_string_lossy();
            repo.fetch(&file, reporter)?.ok_or_else(|| repo.missing(&file))
        },
        reader: &Reader { declared: declared.clone(), ..reader.clone() },
        reporter,
    };

    let train = match source.rows {
        Some(rows) => splits.select_first(rows.get(), &train_slices, train_split)?,
        None => splits.select(&train_slices, train_split)?,
    };
    let val = val_split.map(|text| splits.select(&val_slices, text)).transpose()?;
    Ok(HubFiles { train, val, declared, commit: listing.commit.clone() })
}

/// The data set's own validation split, unless that is trained on.
fn usual_val_split(choice: &Choice, train: &[Slice]) -> Option<&'static str> {
    let names = choice.split_names();
    VALIDATION_NAMES.into_iter().find(|name| names.contains(name) && !takes_from(train, name))
}
