//! Chooses the files of a subset's splits, from a repository's listing alone.

use std::path::Path;

use indexmap::{IndexMap, IndexSet};

use super::{
    card::{Subset, has_configs},
    format::{Format, is_data},
    options,
    patterns::{SplitFiles, has_wildcard, joined, matching, splits_by_path},
};
use crate::{
    config::DataSource,
    data::{
        read::{Declared, data_extension},
        source::slices::Slice,
    },
    error::{Result, bail},
    files::Listing,
    text::quote,
};

/// A subset's splits. Only those that are used have to be readable, so their files are not yet checked.
pub struct Choice<'a> {
    subset: Subset<'a>,
    /// The files of the repository that may be data.
    possible_data: Vec<&'a str>,
    splits: Splits<'a>,
}

enum Splits<'a> {
    /// The files' paths give the splits. Files of any format may be among them.
    ByPath(SplitFiles<'a>),
    /// The card gives the patterns of each split.
    OnCard(IndexMap<String, Vec<String>>),
    /// The source's own `data_files` are one split.
    InSource { split: String, files: Vec<&'a str> },
}

/// The files of the splits that are used, and how they are read.
pub struct ChosenFiles<'a> {
    /// The other splits have no files here.
    pub files: SplitFiles<'a>,
    pub declared: Declared,
}

impl<'a> Choice<'a> {
    /// `train` is what the source trains on, and `name` is the data set's, without its owner.
    pub fn of(listing: &'a Listing, name: &str, source: &DataSource, train: &[Slice]) -> Result<Self> {
        let all_files: Vec<_> = listing.files.iter().map(String::as_str).collect();
        let possible_data: Vec<_> = all_files.iter().copied().filter(|file| is_data(file)).collect();
        let subset = Subset::find(&listing.card, source.subset.as_deref());

        if !source.data_files.is_empty() {
            // The files are given the name of the split that is asked for, so that its slices apply to them.
            let split = train.first().map_or("train", |slice| &slice.split).to_owned();
            let files = files_named_in_source(&all_files, &source.data_files)?;
            // With its own files, a source need not choose among the card's subsets.
            let subset = if source.subset.is_some() { subset? } else { subset.unwrap_or(Subset::UNLISTED) };
            return Ok(Self { subset, possible_data, splits: Splits::InSource { split, files } });
        }

        let script = format!("{name}.py");
        if listing.files.contains(&script) && !has_configs(&listing.card) {
            bail!("it needs its loading script, {script}, which is not supported; `data_files` can name its files");
        }

        let subset = subset?;
        if let Some(patterns) = subset.patterns()? {
            return Ok(Self { subset, possible_data, splits: Splits::OnCard(patterns) });
        }

        let folder = match source.subset.as_deref() {
            // A data set whose card lists no subsets may still have a folder for each.
            Some(name) if name != "default" && !has_configs(&listing.card) => name,
            _ => subset.folder(),
        };
        let splits = splits_by_path(&possible_data, folder)?;
        if splits.is_empty() && folder.is_empty() {
            bail!("it has no data file");
        }
        if splits.is_empty() {
            bail!("it has no subset or folder of data named {}", quote(folder));
        }
        Ok(Self { subset, possible_data, splits: Splits::ByPath(splits) })
    }

    pub fn split_names(&self) -> Vec<&str> {
        match &self.splits {
            Splits::ByPath(splits) => splits.keys().map(String::as_str).collect(),
            Splits::OnCard(patterns) => patterns.keys().map(String::as_str).collect(),
            Splits::InSource { split, .. } => vec![split],
        }
    }

    /// The files of each split that `is_used`.
    pub fn files(&self, is_used: impl Fn(&str) -> bool) -> Result<ChosenFiles<'a>> {
        let mut files = SplitFiles::new();
        for split in self.split_names() {
            let of_split = if is_used(split) { self.files_of(split)? } else { Vec::new() };
            files.insert(split.into(), of_split);
        }

        let used: Vec<_> = files.values().flatten().copied().collect();
        if let Some(unread) = used.iter().find(|file| data_extension(Path::new(file)).is_none()) {
            bail!("its file {} is in a format that cannot be read; `data_files` can name others", quote(unread));
        }
        // A source may itself name files of several formats. Otherwise one of them is probably not data at all.
        if !matches!(self.splits, Splits::InSource { .. }) {
            ensure_one_format(&used)?;
        }

        let mut declared = Declared::default();
        if let Some(first) = used.first()
            && let Some(format) = Format::of_file(first)
        {
            declared = options::declared(&self.subset, format, first)?;
        }
        Ok(ChosenFiles { files, declared })
    }

    fn files_of(&self, split: &str) -> Result<Vec<&'a str>> {
        match &self.splits {
            Splits::ByPath(splits) => {
                let files = &splits[split];
                let format = Format::of_most(files)?;
                Ok(files.iter().copied().filter(|file| format.takes(file)).collect())
            }
            Splits::OnCard(patterns) => self.files_named_on_card(&patterns[split]),
            Splits::InSource { files, .. } => Ok(files.clone()),
        }
    }

    /// A card's pattern may match nothing, unless it is the plain name of a file.
    fn files_named_on_card(&self, patterns: &[String]) -> Result<Vec<&'a str>> {
        let mut files = IndexSet::new();
        for pattern in patterns {
            let pattern = joined(self.subset.folder(), pattern);
            let found = matching(&self.possible_data, &pattern)?;
            if found.is_empty() && !has_wildcard(&pattern) {
                bail!("its card names {}, and it has no such data file", quote(&pattern));
            }
            files.extend(found);
        }
        Ok(files.into_iter().collect())
    }
}

/// The files that a source's `data_files` name. Each entry must match some, since it is otherwise likely to be mistyped.
fn files_named_in_source<'a>(all_files: &[&'a str], patterns: &[String]) -> Result<Vec<&'a str>> {
    let mut files = IndexSet::new();
    for pattern in patterns {
        let mut found = matching(all_files, &joined("", pattern))?;
        if has_wildcard(pattern) {
            found.retain(|file| data_extension(Path::new(file)).is_some());
        }
        if found.is_empty() {
            bail!("{} in `data_files` matches none of its data files", quote(pattern));
        }
        ensure_one_format(&found)?;
        files.extend(found);
    }
    Ok(files.into_iter().collect())
}

fn ensure_one_format(files: &[&str]) -> Result<()> {
    let [first, others @ ..] = files else { return Ok(()) };
    if let Some(other) = others.iter().find(|file| Format::of_file(file) != Format::of_file(first)) {
        bail!("{} and {} are in different formats; name the files to read in `data_files`", quote(first), quote(other));
    }
    Ok(())
}
