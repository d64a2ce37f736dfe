//! Decides at which commits the repositories on the hub are opened.
//!
//! A name is *held* to a commit once the experiment's `commits` has one for it. Whatever uses an adapter takes the
//! commits on which that was trained. A new run takes the newest, and so does a command whose adapters record none.

use crate::{
    adapter::file::AdapterFiles,
    config::{Experiment, Mix},
    error::Result,
    files::{BranchFinder, HubKind, HubName},
    report::Reporter,
    runs::{self, adapter_path},
};

/// The experiment as a new run trains it: each name that is not held to a commit yet is held to its newest.
pub fn at_newest_commits(
    experiment: &Experiment,
    finder: &mut BranchFinder,
    reporter: &dyn Reporter,
) -> Result<Experiment> {
    let mut held = runs::with_runs_named(experiment)?;
    // The names are reversed so that the model's comes after the initial adapter's, which may decide its commit.
    for name in [held.teacher_hub_names(), held.hub_names()].concat().iter().rev() {
        if held.commits.get(name).is_some() {
            continue;
        }

        let commit = match base_revision_of_initial_adapter(&held, name, reporter) {
            Some(commit) => Some(commit),
            None => finder.commit_of(name, reporter)?,
        };
        if let Some(commit) = commit {
            held.commits.set(name, &commit);
        }
    }
    Ok(held)
}

/// Holds the experiment's model and tokenizer to their newest commits, unless they are held to any.
pub(super) fn hold_model_to_newest(experiment: &mut Experiment, reporter: &dyn Reporter) -> Result<()> {
    let mut finder = BranchFinder::knowing(experiment.commits.clone());
    for name in experiment.hub_names() {
        if is_part_of_model(name.kind)
            && let Some(commit) = finder.commit_of(&name, reporter)?
        {
            experiment.commits.set(&name, &commit);
        }
    }
    Ok(())
}

/// Whether a repository of this kind has been downloaded once the model's weights are open.
pub(super) fn is_part_of_model(kind: HubKind) -> bool {
    matches!(kind, HubKind::Model | HubKind::Tokenizer)
}

/// If `name` is the model and has no revision of its own, the one on which the initial adapter was trained.
fn base_revision_of_initial_adapter(
    experiment: &Experiment,
    name: &HubName,
    reporter: &dyn Reporter,
) -> Option<String> {
    if name.kind != HubKind::Model || name.has_revision() {
        return None;
    }
    base_revision_of(&experiment.train_at_commits().init_adapter?, name, reporter)
}

/// The revision of `model` that an adapter records. An adapter that cannot be read is reported when it is loaded.
fn base_revision_of(adapter: &str, model: &HubName, reporter: &dyn Reporter) -> Option<String> {
    let files = AdapterFiles::find(&adapter_path(adapter).ok()?, reporter).ok()?;
    if !files.base_model()?.eq_ignore_ascii_case(model.without_revision()) {
        return None;
    }

    let revision = files.base_revision()?;
    let is_valid_on_hub = HubName::new(HubKind::Model, &model.at(&revision)).is_some();
    is_valid_on_hub.then_some(revision)
}

/// Tells the cache that the experiment's files are downloaded, in the repositories for which `is_loaded` holds.
pub(super) fn mark_downloaded(experiment: &Experiment, is_loaded: impl Fn(HubKind) -> bool) {
    for name in experiment.hub_names() {
        if is_loaded(name.kind)
            && let Some(commit) = experiment.commits.get(&name)
        {
            name.mark_downloaded(commit);
        }
    }
}

/// Tells the cache that the files of the experiment's teachers are downloaded.
pub(super) fn mark_teachers_downloaded(experiment: &Experiment) {
    for name in experiment.teacher_hub_names() {
        if let Some(commit) = experiment.commits.get(&name) {
            name.mark_downloaded(commit);
        }
    }
}

/// Holds each of the experiment's names to the commit that the first of the mix's adapters to record one was trained on.
pub(super) fn hold_to_adapters(experiment: &mut Experiment, mix: &Mix, reporter: &dyn Reporter) {
    let is_model_from_flag = experiment.overrides().iter().any(|setting| setting.key == "base_model");
    for name in experiment.hub_names() {
        let is_chosen_by_flag = name.kind == HubKind::Model && is_model_from_flag && name.has_revision();
        if is_chosen_by_flag {
            continue;
        }
        if let Some(commit) = mix.applied().find_map(|(_, entry)| commit_recorded_by(&entry.path, &name, reporter)) {
            experiment.commits.set(&name, &commit);
        }
    }
}

/// The commit of `name` that an adapter was trained on. Its own files have the model's, and only its run has the
/// others.
fn commit_recorded_by(adapter: &str, name: &HubName, reporter: &dyn Reporter) -> Option<String> {
    if name.kind == HubKind::Model {
        return base_revision_of(adapter, name, reporter);
    }
    let commits = runs::commits(&runs::run_of(adapter.as_ref())?).ok()?;
    commits.get(name).map(String::from)
}

/// Brings the cache up to date with those of the mix's adapters that are on the hub.
pub(super) fn update_adapters(mix: &Mix, reporter: &dyn Reporter) -> Result<()> {
    let mut finder = BranchFinder::default();
    for entry in mix.adapters.values() {
        let Some(name) = HubName::new(HubKind::Adapter, &entry.path) else { continue };
        if let Some(commit) = finder.commit_of(&name, reporter)?
            && AdapterFiles::find(&name.at(&commit), reporter).is_ok()
        {
            name.mark_downloaded(&commit);
        }
    }
    Ok(())
}
