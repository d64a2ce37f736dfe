//! Finds the adapters of a mix that contain one another, because one was trained from the other as its `init_adapter`.

use std::path::{Path, PathBuf};

use super::{record::Record, run_of};
use crate::{
    config::{Mix, MixEntry},
    error::{Result, input_error},
    report::Reporter,
    text::{display_path, quote},
};

/// One of a mix's adapters, with those that it descends from.
struct Lineage<'a> {
    name: &'a str,
    entry: &'a MixEntry,
    origin: PathBuf,
    /// The origin of its `init_adapter`, then that of that one's, and so on.
    ancestors: Vec<PathBuf>,
}

/// Two adapters, neither of which contains the other, that were trained from the same one.
struct Siblings<'a> {
    first: &'a Lineage<'a>,
    second: &'a Lineage<'a>,
    ancestor: &'a Path,
}

/// What stands for an adapter however its path is spelled: its run, or else its folder, file or hub id.
fn origin_of(path: &Path) -> PathBuf {
    let place = path.canonicalize().unwrap_or_else(|_| path.into());
    run_of(&place).unwrap_or(place)
}

/// The origin of a run's `init_adapter`. If the project has been moved or copied, that is the one beside the run.
fn parent_of(run: &Path) -> Option<PathBuf> {
    let record = Record::stored(run).ok()?;
    let stored = PathBuf::from(record.setting("init_adapter").as_str()?);
    let moved = record.moved_along(run, &stored);
    Some(origin_of(if stored.is_absolute() && moved.exists() { &moved } else { &stored }))
}

impl<'a> Lineage<'a> {
    fn of((name, entry): (&'a String, &'a MixEntry)) -> Self {
        let origin = origin_of(entry.path.as_ref());
        let mut ancestors: Vec<PathBuf> = Vec::new();
        while let Some(parent) = parent_of(ancestors.last().unwrap_or(&origin)) {
            // Runs that have been renamed could make a circle.
            if parent == origin || ancestors.contains(&parent) {
                break;
            }
            ancestors.push(parent);
        }
        Self { name, entry, origin, ancestors }
    }

    /// Whether it was trained from `other`, directly or not, and so has that one's change in it.
    fn includes(&self, other: &Self) -> bool {
        self.ancestors.contains(&other.origin)
    }

    fn is_at_full_scale(&self) -> bool {
        self.entry.scale == 1.0 && self.entry.scales.is_empty()
    }
}

impl<'a> Siblings<'a> {
    fn among(lineages: &'a [Lineage<'a>]) -> Vec<Self> {
        let mut siblings = Vec::new();
        for (index, first) in lineages.iter().enumerate() {
            for second in &lineages[index + 1..] {
                if first.includes(second) || second.includes(first) {
                    continue;
                }
                if let Some(ancestor) = first.ancestors.iter().find(|ancestor| second.ancestors.contains(ancestor)) {
                    siblings.push(Self { first, second, ancestor });
                }
            }
        }
        siblings
    }

    fn describe(&self) -> String {
        format!(
            "{} and {} were both trained from {}, so the mix applies that more than once",
            quote(self.first.name),
            quote(self.second.name),
            display_path(self.ancestor)
        )
    }
}

/// Sets to 0 each adapter that another includes, if both are at full scale. Any other scales are a choice, such as tuning
/// makes, and stay.
pub fn turn_off_included_adapters(mix: &mut Mix, reporter: &dyn Reporter) {
    let mut lineages: Vec<_> = mix.active().map(Lineage::of).collect();
    lineages.retain(Lineage::is_at_full_scale);

    let mut included = Vec::new();
    for parent in &lineages {
        if let Some(child) = lineages.iter().find(|child| child.includes(parent)) {
            let name = quote(parent.name);
            reporter.warn(&format!("{} already includes {name}, so {name} is set to 0", quote(child.name)));
            included.push(parent.name.to_owned());
        }
    }
    for name in included {
        mix.adapters[&name].scale = 0.0;
    }
}

/// Warns of each adapter that the mix applies more than once, at the scales that have been chosen.
pub fn warn_of_repeated_adapters(mix: &Mix, reporter: &dyn Reporter) {
    let lineages: Vec<_> = mix.active().map(Lineage::of).collect();
    for child in &lineages {
        for parent in lineages.iter().filter(|other| child.includes(other)) {
            // The parent's change is applied by both, so its whole scale is their sum.
            if child.entry.scale + parent.entry.scale > 1.0 {
                reporter.warn(&format!(
                    "{} already includes {}, so the mix applies that more than once",
                    quote(child.name),
                    quote(parent.name)
                ));
            }
        }
    }

    for siblings in Siblings::among(&lineages) {
        if siblings.first.entry.scale + siblings.second.entry.scale > 1.0 {
            reporter.warn(&siblings.describe());
        }
    }
}

/// Refuses two adapters that were trained from the same one, unless the user has chosen their scales. No scale of either
/// applies both in full and their start once.
pub fn ensure_no_repeated_start(mix: &Mix) -> Result<()> {
    let lineages: Vec<_> = mix.active().map(Lineage::of).collect();
    for siblings in Siblings::among(&lineages) {
        if siblings.first.is_at_full_scale() && siblings.second.is_at_full_scale() {
            let advice = "Give them scales that add up to 1 with `--scale`, or let `loradeck tune` find some.";
            return Err(input_error!("{}", siblings.describe()).note(advice));
        }
    }
    Ok(())
}
