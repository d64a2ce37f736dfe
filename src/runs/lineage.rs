//! Notices a mix that has both an adapter and the one that it was trained from.

use std::path::{Path, PathBuf};

use super::{record::Record, run_of};
use crate::{config::Mix, report::Reporter, text::quote};

/// Warns of each adapter of the mix whose `init_adapter` is from the same run as another adapter of the mix.
pub fn warn_of_repeated_adapters(mix: &Mix, reporter: &dyn Reporter) {
    let applied = mix.active();
    let runs: Vec<(&String, PathBuf)> =
        applied.filter_map(|(name, entry)| Some((name, run_of(entry.path.as_ref())?))).collect();
    let warning = |(name, run): &(&String, PathBuf)| {
        let parent = run_of(Path::new(Record::stored(run).ok()?.setting("init_adapter").as_str()?))?;
        let (earlier, _) = runs.iter().find(|(_, other)| *other == parent)?;
        Some(format!("{} already includes {}, so the mix applies that twice", quote(name), quote(earlier)))
    };
    for text in runs.iter().filter_map(warning) {
        reporter.warn(&text);
    }
}
