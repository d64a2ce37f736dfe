//! Notices a mix that has both an adapter and the one that it was trained from.

use std::path::{Path, PathBuf};

use super::{record::Record, run_of};
use crate::{config::Mix, report::Reporter, text::quote};

/// Warns of each adapter of the mix whose `init_adapter` is from the same run as another adapter of the mix.
pub fn warn_of_repeated_adapters(mix: &Mix, reporter: &dyn Reporter) {
    let mut runs = Vec::new();
    for (name, entry) in mix.active() {
        if let Some(run) = run_of(entry.path.as_ref()) {
            runs.push((name, run));
        }
    }

    for (name, run) in &runs {
        let Some(parent) = parent_run(run) else { continue };
        let Some((parent_name, _)) = runs.iter().find(|(_, other)| *other == parent) else { continue };
        reporter.warn(&format!(
            "{} already includes {}, so the mix applies that twice",
            quote(name),
            quote(parent_name)
        ));
    }
}

/// The run that this one's `init_adapter` is from.
fn parent_run(run: &Path) -> Option<PathBuf> {
    let init_adapter = Record::stored(run).ok()?.setting("init_adapter");
    run_of(Path::new(init_adapter.as_str()?))
}
