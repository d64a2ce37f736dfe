//! One repository on the hub, of a model or a data set, and its place in the cache.
//!
//! A file is present, absent or unknown. It is absent only if the hub has said so, and unknown if it is not in the cache
//! and the hub cannot be asked. A caller that would go on without a file can ask whether it was only unknown.

use std::{
    collections::HashSet,
    fs,
    path::{Path, PathBuf},
    sync::{Mutex, OnceLock, PoisonError},
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{
    download::Download,
    http::{self, Answer, IfUnanswered, Method, network_error},
    settings,
};
use crate::{
    error::{Error, ErrorKind, FileResult, Result, bail, input_error},
    files::atomic::write_atomic,
    report::Reporter,
    text::quote,
};

/// One revision of a repository, or of a folder in it.
pub struct HubRepo {
    id: String,
    kind: RepoKind,
    /// The folder in the repository with a final slash, or nothing.
    subfolder: String,
    /// A branch, tag or commit, as the user gave it.
    pub(super) revision: String,
    /// The commit that `revision` names. It is known from the cache, or else from the first answer.
    pub(super) commit: OnceLock<String>,
    /// The repository's folder in the cache.
    pub(super) folder: PathBuf,
    /// Whether an earlier process has cached a part of this commit. The rest may be files that it does not have.
    pub(super) has_cache: bool,
    /// Why the hub could not be asked. After that, only the cache is used.
    unreachable: OnceLock<Error>,
    /// The files for which the hub has answered 404 in this process.
    not_found: Mutex<HashSet<String>>,
}

#[derive(Clone, Copy)]
enum RepoKind {
    Model,
    Dataset,
}

/// Whether a name is safe to use as one component of a path or a URL.
fn is_safe_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_safe_path(path: &str) -> bool {
    path.split('/').all(is_safe_name)
}

pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.chars().all(|c| c.is_ascii_hexdigit())
}

/// The file in a repository's folder that holds the commit of a branch or a tag.
fn ref_path(folder: &Path, revision: &str) -> PathBuf {
    folder.join("refs").join(revision)
}

impl HubRepo {
    /// Parses `name`, `owner/name` or `owner/name/subfolder`, each perhaps with `@revision`. Returns `None` if the text
    /// cannot be a hub id.
    pub fn parse(text: &str) -> Option<Self> {
        Self::parse_as(text, RepoKind::Model)
    }

    /// Parses a data set's `owner/name`, perhaps with `@revision`.
    pub fn parse_dataset(text: &str) -> Option<Self> {
        Self::parse_as(text, RepoKind::Dataset).filter(|repo| repo.id.contains('/') && repo.subfolder.is_empty())
    }

    fn parse_as(text: &str, kind: RepoKind) -> Option<Self> {
        let (path, revision) = text.split_once('@').unwrap_or((text, "main"));
        if !is_safe_path(path) || !is_safe_path(revision) {
            return None;
        }

        let id = path.split('/').take(2).collect::<Vec<_>>().join("/");
        let subfolder: String = path.split('/').skip(2).map(|part| format!("{part}/")).collect();
        let prefix = match kind {
            RepoKind::Model => "models",
            RepoKind::Dataset => "datasets",
        };
        let folder = settings::cache().join(format!("{prefix}--{}", id.replace('/', "--")));

        // A revision that has no file in `refs/` may itself be a commit.
        let resolved = fs::read_to_string(ref_path(&folder, revision)).unwrap_or_else(|_| revision.into());
        let resolved = resolved.trim();
        let mut commit = OnceLock::new();
        let mut has_cache = false;
        if is_commit(resolved) {
            commit = OnceLock::from(resolved.to_owned());
            has_cache = folder.join("snapshots").join(resolved).join(&subfolder).exists();
        }

        Some(Self {
            id,
            kind,
            subfolder,
            revision: revision.into(),
            commit,
            folder,
            has_cache,
            unreachable: OnceLock::new(),
            not_found: Mutex::default(),
        })
    }

    /// Its `owner/name`, without any folder or revision.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn commit(&self) -> Option<String> {
        self.commit.get().cloned()
    }

    /// Whether this branch, tag or commit is known to be the one that is used.
    pub fn is_revision(&self, revision: &str) -> bool {
        if revision == self.revision {
            return true;
        }
        let Some(commit) = self.commit.get() else { return false };
        let is_short_commit = commit.starts_with(revision);
        if is_short_commit {
            return true;
        }

        if !is_safe_path(revision) {
            return false;
        }
        fs::read_to_string(ref_path(&self.folder, revision)).is_ok_and(|cached| cached == *commit)
    }

    /// Where `file` is in the part of the cache named `part`, once the commit is known.
    fn cache_path(&self, part: &str, file: &str) -> Option<PathBuf> {
        let commit = self.commit.get()?;
        Some(self.folder.join(part).join(commit).join(&self.subfolder).join(file))
    }

    /// The path of `file` if it is in the cache.
    pub fn cached(&self, file: &str) -> Option<PathBuf> {
        self.cache_path("snapshots", file).filter(|path| path.exists())
    }

    fn is_absent(&self, file: &str) -> bool {
        // The cache is shared with Python's huggingface_hub, which marks an absent file by an empty one in `.no_exist`.
        let is_marked = self.cache_path(".no_exist", file).is_some_and(|marker| marker.exists());
        is_marked || self.not_found.lock().unwrap_or_else(PoisonError::into_inner).contains(file)
    }

    /// Remembers that the hub has answered 404 for `file`, with this error code.
    fn mark_absent(&self, file: &str, code: Option<&str>) {
        // Python trusts a marker for ever, so it is not written for a 404 that a proxy may have given.
        if code == Some("EntryNotFound")
            && let Some(marker) = self.cache_path(".no_exist", file)
        {
            let _ = write_atomic(&marker, "");
        }
        self.not_found.lock().unwrap_or_else(PoisonError::into_inner).insert(file.into());
    }

    /// If [`Self::fetch`] did not find `file` only because the hub could not be asked, the error that says so.
    pub fn why_unknown(&self, file: &str) -> Option<Error> {
        let cause = if settings::is_offline() {
            "HF_HUB_OFFLINE is set".into()
        } else if let Some(error) = self.unreachable.get() {
            error.headline()
        } else {
            return None;
        };
        if self.cached(file).is_some() || self.is_absent(file) {
            return None;
        }

        let message = format!("{}{file} of {} is not in the cache, and {cause}", self.subfolder, quote(&self.id));
        Some(Error::new(ErrorKind::Network, message))
    }

    /// The error to report when [`Self::fetch`] did not find `file`.
    pub fn missing(&self, file: &str) -> Error {
        if let Some(error) = self.why_unknown(file) {
            return error;
        }

        let id = quote(&self.id);
        let path = format!("{}{file}", self.subfolder);
        let repo_exists = self.commit.get().is_some() && self.folder.join("snapshots").exists();
        if repo_exists {
            return input_error!("{id} on the hub has no {path}");
        }
        input_error!(
            "{id} is not a local folder, and the hub has no {path} by that name at revision {}",
            quote(&self.revision)
        )
    }

    /// Whether a file's path stays inside the repository. A data set's files may have names with any characters.
    fn is_plain_path(&self, file: &str) -> bool {
        match self.kind {
            RepoKind::Model => is_safe_path(file),
            RepoKind::Dataset => file.split('/').all(|part| !["", ".", ".."].contains(&part)),
        }
    }

    /// The path of `file` in the cache, downloading it if it is not there. Returns `None` if it is absent or unknown.
    pub fn fetch(&self, file: &str, reporter: &dyn Reporter) -> Result<Option<PathBuf>> {
        if !self.is_plain_path(file) {
            bail!("{} names the file {}, which is not a plain name", quote(&self.id), quote(file));
        }
        if let Some(path) = self.cached(file) {
            return Ok(Some(path));
        }
        if self.is_absent(file) || settings::is_offline() || self.unreachable.get().is_some() {
            return Ok(None);
        }

        // With a cache to fall back on, a silent hub is not worth waiting for.
        let if_unanswered = if self.has_cache { IfUnanswered::Fail } else { IfUnanswered::Retry };
        let answer = match http::request(&self.url(file), Method::Head, if_unanswered, reporter) {
            Ok(answer) => answer,
            Err(error) if error.kind() == ErrorKind::Network => return self.fall_back_to_cache(error),
            Err(error) => return Err(error),
        };

        let code = answer.header("x-error-code");
        match answer.status() {
            200 => Ok(Some(self.download(file, &answer, reporter)?)),
            404 => {
                self.mark_absent(file, code.as_deref());
                Ok(None)
            }
            // What was downloaded with a token can be used without one.
            401 | 403 => self.fall_back_to_cache(self.refusal(code.as_deref())),
            status => self.fall_back_to_cache(network_error(format_args!("it answered {status} for {file}"))),
        }
    }

    /// The result of a fetch that the hub did not serve. If a part of this commit is cached, the file counts as unknown
    /// and the hub is not asked again. Otherwise it is the error.
    fn fall_back_to_cache(&self, error: Error) -> Result<Option<PathBuf>> {
        if !self.has_cache {
            return Err(error);
        }
        self.unreachable.get_or_init(|| error);
        Ok(None)
    }

    /// The error for when the hub does not let us have the repository, with its error code.
    pub(super) fn refusal(&self, code: Option<&str>) -> Error {
        let id = quote(&self.id);
        let local = match self.kind {
            RepoKind::Model => "folder",
            RepoKind::Dataset => "file or folder",
        };
        match code {
            Some("GatedRepo") => input_error!("{id} is gated: accept its terms at {}, and set HF_TOKEN", self.page()),
            Some("RevisionNotFound") => input_error!("{id} has no revision {}", quote(&self.revision)),
            _ => input_error!(
                "{id} is not a local {local}, and the hub refuses it: check the name, and set HF_TOKEN if it is private or gated"
            ),
        }
    }

    /// The address of the repository's page.
    fn page(&self) -> String {
        let endpoint = settings::endpoint();
        match self.kind {
            RepoKind::Model => format!("{endpoint}/{}", self.id),
            RepoKind::Dataset => format!("{endpoint}/datasets/{}", self.id),
        }
    }

    pub(super) fn revision_in_url(&self) -> String {
        self.commit().unwrap_or_else(|| self.revision.replace('/', "%2F"))
    }

    fn url(&self, file: &str) -> String {
        self.url_at(&self.revision_in_url(), file)
    }

    pub(super) fn url_at(&self, revision: &str, file: &str) -> String {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');
        let file = utf8_percent_encode(file, ESCAPED);
        format!("{}/resolve/{revision}/{}{file}", self.page(), self.subfolder)
    }

    /// Makes the cache take `commit` for the branch or tag.
    pub(super) fn write_ref(&self, commit: &str) -> Result<()> {
        write_atomic(&ref_path(&self.folder, &self.revision), commit)
    }

    /// Downloads a file for which the hub has given this answer, and links it into the commit's snapshot.
    fn download(&self, file: &str, answer: &Answer, reporter: &dyn Reporter) -> Result<PathBuf> {
        let commit = answer.commit.as_deref().unwrap_or_default();
        let etag = answer.etag.as_deref().unwrap_or_default();
        if !is_commit(commit) || !is_safe_name(etag) {
            return Err(network_error("its answer names no commit, so HF_ENDPOINT or a proxy may be wrong"));
        }
        let is_first_answer = self.commit.set(commit.to_owned()).is_ok();

        let blob = self.folder.join("blobs").join(etag);
        let download = Download { url: &self.url(file), name: file, size: answer.file_size(), blob: &blob };
        download.run(&self.lock_path(etag), reporter)?;

        let link = self.link_into_snapshot(file, etag)?;
        if is_first_answer {
            self.write_ref(commit)?;
        }
        Ok(link)
    }

    /// The file that processes lock while they download the blob named `etag`.
    fn lock_path(&self, etag: &str) -> PathBuf {
        let repo_name = self.folder.file_name().unwrap_or_default();
        self.folder.with_file_name(".locks").join(repo_name).join(format!("{etag}.lock"))
    }

    /// Makes `file` in the commit's snapshot a relative link to the blob named `etag`, and returns the link's path.
    fn link_into_snapshot(&self, file: &str, etag: &str) -> Result<PathBuf> {
        // The caller has set the commit, so there is always a path.
        let link = self.cache_path("snapshots", file).unwrap_or_default();
        fs::create_dir_all(link.with_file_name("")).writing(&link)?;

        let depth_in_snapshot = self.subfolder.matches('/').count() + file.matches('/').count();
        // The two further levels are those of `snapshots/COMMIT`.
        let to_repo_folder = "../".repeat(2 + depth_in_snapshot);
        let blob = Path::new(&to_repo_folder).join("blobs").join(etag);
        let linked = std::os::unix::fs::symlink(blob, &link);

        // Another process may have made the link first.
        if !link.exists() {
            linked.writing(&link)?;
        }
        Ok(link)
    }
}
