//! Holds all the runs of a sweep to the same commits on the hub, however long after each other they start.

use std::path::{Path, PathBuf};

use crate::{
    config::Experiment,
    files::{BranchFinder, Commits, entries},
    report::Silent,
    runs,
    session::at_newest_commits,
};

/// The commits on which the runs in a sweep's folder have begun.
pub struct BegunCommits {
    sweep: PathBuf,
    of_all_runs: Commits,
}

impl BegunCommits {
    pub fn of(sweep: &Path) -> Self {
        let mut of_all_runs = Commits::default();
        for run in entries(sweep).unwrap_or_default() {
            if let Ok(commits) = runs::commits(&run) {
                of_all_runs.extend(&commits);
            }
        }
        Self { sweep: sweep.into(), of_all_runs }
    }

    /// The commits to which the sweep holds its run with this name, if they are not the newest. `newest` is that run's
    /// experiment at the newest commits.
    pub fn commits_if_older(&self, newest: &Experiment, name: &str) -> Option<Commits> {
        if self.of_all_runs.is_empty() {
            return None;
        }
        // Each `extend` replaces what is there, so the run's own commits count most, and then those of the others.
        let mut known = newest.commits.clone();
        known.extend(&self.of_all_runs);
        known.extend(&runs::commits(&self.sweep.join(name)).unwrap_or_default());

        // They are chosen as for any new run, since an initial adapter may decide the model's. This finder gives the
        // `known` commits as the newest ones.
        let begun = at_newest_commits(&newest.at_no_commits(), &mut BranchFinder::knowing(known), &Silent).ok()?;
        (begun.commits != newest.commits).then_some(begun.commits)
    }
}
