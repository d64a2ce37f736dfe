//! Notices a mix that has both an adapter and the one that it was trained from.

use std::path::{Path, PathBuf};

use super::record::Record;
use crate::{adapter::file::run_of, config::Mix, text::quote};

/// A warning for each adapter of the mix whose `init_adapter` is from the same run as another adapter of the mix.
pub fn repeated_adapter_warnings(mix: &Mix) -> Vec<String> {
    let applied = mix.active();
    let runs: Vec<(&String, PathBuf)> =
        applied.filter_map(|(name, entry)| Some((name, run_of(entry.path.as_ref())?))).collect();
    let warning = |(name, run): &(&String, PathBuf)| {
        let parent = run_of(Path::new(Record::stored(run).ok()?.setting("init_adapter").as_str()?))?;
        let (earlier, _) = runs.iter().find(|(_, other)| *other == parent)?;
        Some(format!("{} already includes {}, so the mix applies that twice", quote(name), quote(earlier)))
    };
    runs.iter().filter_map(warning).collect()
}
