//! Finds the commit at which a branch is now, and holds names to their commits.
//!
//! The cache goes on taking the old commit for a branch until the new one's files have been downloaded. So an update that
//! is interrupted leaves a cache that still works with no network.

use std::{collections::BTreeMap, fs, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{
    http::{self, Answer, IfUnanswered, Method, network_error},
    listing::{Summary, parse_body},
    repo::{HubRepo, is_commit},
    settings,
};
use crate::{
    error::{Error, ErrorKind, Result},
    files::atomic::write_atomic,
    report::Reporter,
    text::quote,
};

/// A repository as a config names it, perhaps with `@revision`.
#[derive(Clone)]
pub struct HubName {
    pub kind: HubKind,
    pub name: String,
}

/// What a repository is used as.
#[derive(Clone, Copy, PartialEq)]
pub enum HubKind {
    Model,
    Tokenizer,
    Adapter,
    Dataset,
}

/// The commit to which each of some names is held, wherever its branch has moved since.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Commits(BTreeMap<String, String>);

/// The first characters of a commit, by which it is shown.
pub fn short_commit(commit: &str) -> &str {
    commit.get(..7).unwrap_or(commit)
}

impl HubName {
    /// Gives `None` if `name` is a path on this machine.
    pub fn new(kind: HubKind, name: &str) -> Option<Self> {
        let found = Self { kind, name: name.into() };
        found.repo().map(|_| found)
    }

    fn repo(&self) -> Option<HubRepo> {
        match self.kind {
            HubKind::Dataset => HubRepo::parse_dataset(&self.name),
            _ => HubRepo::parse(&self.name),
        }
    }

    /// A model and a data set may have the same name, so a data set's has the prefix that its address has.
    fn key(&self) -> String {
        match self.kind {
            HubKind::Dataset => format!("datasets/{}", self.name),
            _ => self.name.clone(),
        }
    }

    pub fn without_revision(&self) -> &str {
        self.name.split('@').next().unwrap_or_default()
    }

    pub fn has_revision(&self) -> bool {
        self.name.contains('@')
    }

    /// The name with this commit in place of its own revision.
    pub fn at(&self, commit: &str) -> String {
        format!("{}@{commit}", self.without_revision())
    }

    /// Says that the files of `commit` have been downloaded. If it is the newest, the cache now takes it for the branch.
    pub fn mark_downloaded(&self, commit: &str) {
        let Some(repo) = self.repo() else { return };
        let is_newest = fs::read_to_string(newest_path(&repo)).is_ok_and(|newest| newest == commit);
        if is_newest && repo.write_ref(commit).is_ok() {
            let _ = fs::remove_file(newest_path(&repo));
        }
    }
}

/// The file that holds a branch's newest commit, while the cache still takes an older one for it.
fn newest_path(repo: &HubRepo) -> PathBuf {
    repo.folder.join(".newest").join(&repo.revision)
}

impl Commits {
    pub fn get(&self, name: &HubName) -> Option<&str> {
        self.0.get(&name.key()).map(String::as_str)
    }

    pub fn set(&mut self, name: &HubName, commit: &str) {
        self.0.insert(name.key(), commit.into());
    }

    /// Takes over the commits of `other`, in place of any that it has for the same names.
    pub fn extend(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `name` at the commit to which it is held. A path, or a name that is not held, stays as it is.
    pub fn apply(&self, kind: HubKind, name: &str) -> String {
        let name = HubName { kind, name: name.into() };
        match self.get(&name) {
            Some(commit) => name.at(commit),
            None => name.name,
        }
    }
}

/// Asks the hub where branches are. It asks about each name once, and stops asking a hub that cannot be reached.
#[derive(Default)]
pub struct BranchFinder {
    found: Commits,
    /// Why the hub could not be reached.
    unreachable: Option<Error>,
}

impl BranchFinder {
    /// One that gives these commits without asking.
    pub fn knowing(found: Commits) -> Self {
        Self { found, unreachable: None }
    }

    /// The newest commit of `name`, or the cached one if the hub does not tell. It is `None` if there is neither, and
    /// whatever then opens the repository says what is wrong.
    pub fn commit_of(&mut self, name: &HubName, reporter: &dyn Reporter) -> Result<Option<String>> {
        if let Some(commit) = self.found.get(name) {
            return Ok(Some(commit.into()));
        }
        let Some(repo) = name.repo() else { return Ok(None) };

        let commit = if is_commit(&repo.revision) || settings::is_offline() {
            repo.commit()
        } else if repo.has_cache
            && let Some(cached) = repo.commit()
        {
            // Only a cache that has this folder's files can stand in for the hub. A known commit alone is not enough.
            Some(self.newest_or_cached(name, &repo, cached, reporter))
        } else {
            first_commit(name, &repo, reporter)?
        };

        if let Some(commit) = &commit {
            self.found.set(name, commit);
        }
        Ok(commit)
    }

    /// The branch's commit on the hub, or with a warning the `cached` one if the hub does not tell.
    fn newest_or_cached(&mut self, name: &HubName, repo: &HubRepo, cached: String, reporter: &dyn Reporter) -> String {
        let newest = match &self.unreachable {
            Some(error) => Err(error.clone()),
            None => newest_commit(name.kind, repo, &cached),
        };

        let shown = quote(&name.name);
        match newest {
            Ok(newest) if newest == cached => cached,
            Ok(newest) => {
                reporter.note(&format!("{shown} has a new commit on the hub, {}", short_commit(&newest)));
                newest
            }
            Err(error) => {
                let commit = short_commit(&cached);
                reporter.warn(&format!("{shown} is used at its cached commit, {commit}: {}", error.headline()));
                if error.kind() == ErrorKind::Network {
                    self.unreachable = Some(error);
                }
                cached
            }
        }
    }
}

/// Asks for the commit of a branch that is in the cache. This also fails if the cache could not take a new commit.
fn newest_commit(kind: HubKind, repo: &HubRepo, cached: &str) -> Result<String> {
    let (url, method) = question(kind, repo);
    let answer = http::request_briefly(&url, method)?;

    let status = answer.status();
    let code = answer.header("x-error-code");
    let newest = match commit_in(kind, answer) {
        Some(newest) => newest,
        // These mean that the repository or its revision is private, gated or missing.
        None if [401, 403, 404].contains(&status) => return Err(repo.refusal(code.as_deref())),
        None => return Err(network_error(format_args!("it answered {status}, and named no commit"))),
    };

    if newest != cached {
        write_atomic(&newest_path(repo), &newest)?;
    }
    Ok(newest)
}

/// Asks for the commit of a branch that is not in the cache, with all the patience of a download.
fn first_commit(name: &HubName, repo: &HubRepo, reporter: &dyn Reporter) -> Result<Option<String>> {
    let (url, method) = question(name.kind, repo);
    let answer = match http::request(&url, method, IfUnanswered::Retry, reporter) {
        Ok(answer) => answer,
        Err(error) if name.kind == HubKind::Dataset => return Err(repo.explain_lookup(error)),
        Err(error) => return Err(error),
    };

    let Some(commit) = commit_in(name.kind, answer) else { return Ok(None) };
    // If the branch has a commit already, another folder of the repository is cached at it. The branch must go on naming
    // that commit, so the newest is noted beside it.
    match repo.commit() {
        Some(_) => write_atomic(&newest_path(repo), &commit)?,
        None => repo.write_ref(&commit)?,
    }
    Ok(Some(commit))
}

/// The request whose answer names the commit of a repository's branch.
/// The hub names it in a header for any file, so one that such a repository must have is asked about.
fn question(kind: HubKind, repo: &HubRepo) -> (String, Method) {
    let branch = repo.revision.replace('/', "%2F");
    let file = match kind {
        HubKind::Model => "config.json",
        HubKind::Tokenizer => "tokenizer.json",
        HubKind::Adapter => "adapter_config.json",
        HubKind::Dataset => return (repo.api_url("revision", &branch), Method::Get { from: 0 }),
    };
    (repo.url_at(&branch, file), Method::Head)
}

/// The commit that the answer to a [`question`] names, if it names one.
fn commit_in(kind: HubKind, answer: Answer) -> Option<String> {
    let commit = match kind {
        HubKind::Dataset => parse_body::<Summary>(answer).ok()?.sha,
        _ => answer.commit?,
    };
    is_commit(&commit).then_some(commit)
}
