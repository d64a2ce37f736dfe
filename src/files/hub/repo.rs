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
    http::{self, Answer, network_error},
    listing::Listing,
    settings,
};
use crate::{
    error::{Error, ErrorKind, FileResult, Result, bail, input_error},
    files::{
        atomic::{write_atomic, write_json},
        read::read_json,
    },
    report::Reporter,
    text::quote,
};

/// One revision of a repository, or of a folder in it.
pub struct HubRepo {
    id: String,
    is_dataset: bool,
    /// The folder in the repository with a final slash, or nothing.
    subfolder: String,
    /// A branch, tag or commit, as the user gave it.
    revision: String,
    /// The commit that `revision` names. It is known from the cache, or else from the first answer.
    commit: OnceLock<String>,
    /// The repository's folder in the cache.
    folder: PathBuf,
    /// Whether an earlier process has cached a part of this commit. The rest may be files that it does not have.
    has_cache: bool,
    /// Why the hub could not be asked. After that, only the cache is used.
    unreachable: OnceLock<Error>,
    /// The files for which the hub has answered 404 in this process.
    not_found: Mutex<HashSet<String>>,
}

/// Whether a name is safe to use as one component of a path or a URL.
fn is_safe_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.chars().all(|c| c.is_ascii_hexdigit())
}

impl HubRepo {
    /// Parses `name`, `owner/name` or `owner/name/subfolder`, each perhaps with `@revision`. Returns `None` if the text
    /// cannot be a hub id.
    pub fn parse(text: &str) -> Option<Self> {
        Self::parse_as(text, false)
    }

    /// Parses a data set's `owner/name`, perhaps with `@revision`.
    pub fn parse_dataset(text: &str) -> Option<Self> {
        Self::parse_as(text, true).filter(|repo| repo.id.contains('/') && repo.subfolder.is_empty())
    }

    fn parse_as(text: &str, is_dataset: bool) -> Option<Self> {
        let (path, revision) = text.split_once('@').unwrap_or((text, "main"));
        if !path.split('/').chain(revision.split('/')).all(is_safe_name) {
            return None;
        }
        let id = path.split('/').take(2).collect::<Vec<_>>().join("/");
        let subfolder: String = path.split('/').skip(2).map(|part| format!("{part}/")).collect();
        let kind = if is_dataset { "datasets" } else { "models" };
        let folder = settings::cache().join(format!("{kind}--{}", id.replace('/', "--")));
        let known = fs::read_to_string(folder.join("refs").join(revision)).unwrap_or_else(|_| revision.into());
        let commit = if is_commit(known.trim()) { known.trim().to_owned().into() } else { OnceLock::new() };
        let has_cache =
            commit.get().is_some_and(|commit| folder.join("snapshots").join(commit).join(&subfolder).exists());
        let (unreachable, not_found) = Default::default();
        Some(Self {
            id,
            is_dataset,
            subfolder,
            revision: revision.into(),
            commit,
            folder,
            has_cache,
            unreachable,
            not_found,
        })
    }

    pub fn commit(&self) -> Option<String> {
        self.commit.get().cloned()
    }

    /// Whether this branch, tag or commit is known to be the one that is used.
    pub fn is_revision(&self, revision: &str) -> bool {
        let name = Some(revision).filter(|name| name.split('/').all(is_safe_name));
        let cached = || fs::read_to_string(self.folder.join("refs").join(name?)).ok();
        revision == self.revision
            || self.commit().is_some_and(|commit| commit.starts_with(revision) || cached() == Some(commit))
    }

    /// Where `file` is in the part of the cache named `part`, once the commit is known.
    fn cache_path(&self, part: &str, file: &str) -> Option<PathBuf> {
        Some(self.folder.join(part).join(self.commit.get()?).join(&self.subfolder).join(file))
    }

    /// The path of `file` if it is in the cache.
    pub fn cached(&self, file: &str) -> Option<PathBuf> {
        self.cache_path("snapshots", file).filter(|path| path.exists())
    }

    fn is_absent(&self, file: &str) -> bool {
        self.cache_path(".no_exist", file).is_some_and(|marker| marker.exists())
            || self.not_found.lock().unwrap_or_else(PoisonError::into_inner).contains(file)
    }

    /// If [`Self::fetch`] did not find `file` only because the hub could not be asked, the error that says so.
    pub fn why_unknown(&self, file: &str) -> Option<Error> {
        let cause =
            if settings::is_offline() { "HF_HUB_OFFLINE is set".into() } else { self.unreachable.get()?.headline() };
        let message = format!("{}{file} of {} is not in the cache, and {cause}", self.subfolder, quote(&self.id));
        (self.cached(file).is_none() && !self.is_absent(file)).then(|| Error::new(ErrorKind::Network, message))
    }

    /// The error to report when [`Self::fetch`] did not find `file`.
    pub fn missing(&self, file: &str) -> Error {
        let (id, path) = (quote(&self.id), format!("{}{file}", self.subfolder));
        self.why_unknown(file).unwrap_or_else(|| match self.commit.get() {
            Some(_) if self.folder.join("snapshots").exists() => input_error!("{id} on the hub has no {path}"),
            _ => input_error!(
                "{id} is not a local folder, and the hub has no {path} by that name at revision {}",
                quote(&self.revision)
            ),
        })
    }

    /// The path of `file` in the cache, downloading it if it is not there. Returns `None` if it is absent or unknown.
    pub fn fetch(&self, file: &str, reporter: &dyn Reporter) -> Result<Option<PathBuf>> {
        let is_plain = |part: &str| if self.is_dataset { !["", ".", ".."].contains(&part) } else { is_safe_name(part) };
        if !file.split('/').all(is_plain) {
            bail!("{} names the file {}, which is not a plain name", quote(&self.id), quote(file));
        }
        if self.cached(file).is_some()
            || self.is_absent(file)
            || settings::is_offline()
            || self.unreachable.get().is_some()
        {
            return Ok(self.cached(file));
        }
        let answer = match http::request(&self.url(file), None, !self.has_cache, reporter) {
            Err(error) if error.kind() == ErrorKind::Network => return self.fall_back_to_cache(error),
            answer => answer?,
        };
        match (answer.status(), answer.header("x-error-code").as_deref()) {
            (200, _) => self.download(file, &answer, reporter).map(Some),
            (404, code) => {
                // Python trusts a marker for ever, so it is not written for a 404 that a proxy may have given.
                if let Some(marker) = self.cache_path(".no_exist", file).filter(|_| code == Some("EntryNotFound")) {
                    let _ = write_atomic(&marker, "");
                }
                self.not_found.lock().unwrap_or_else(PoisonError::into_inner).insert(file.into());
                Ok(None)
            }
            // What was downloaded with a token can be used without one.
            (401 | 403, code) => self.fall_back_to_cache(self.refusal(code)),
            (status, _) => self.fall_back_to_cache(network_error(format_args!("it answered {status} for {file}"))),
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
    fn refusal(&self, code: Option<&str>) -> Error {
        let (id, local) = (quote(&self.id), if self.is_dataset { "file or folder" } else { "folder" });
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
        format!("{}/{}{}", settings::endpoint(), if self.is_dataset { "datasets/" } else { "" }, self.id)
    }

    fn revision_in_url(&self) -> String {
        self.commit().unwrap_or_else(|| self.revision.replace('/', "%2F"))
    }

    fn url(&self, file: &str) -> String {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');
        let file = utf8_percent_encode(file, ESCAPED);
        format!("{}/resolve/{}/{}{file}", self.page(), self.revision_in_url(), self.subfolder)
    }

    /// What a data set's repository holds. The answer is kept in the cache, where it fixes the revision's commit.
    pub fn listing(&self, reporter: &dyn Reporter) -> Result<Listing> {
        let kept = |commit: &str| self.folder.join(".listings").join(format!("{commit}.json"));
        if let Some(listing) = self.commit.get().and_then(|commit| read_json(&kept(commit)).ok()) {
            return Ok(listing);
        }
        if settings::is_offline() {
            let id = quote(&self.id);
            bail!("{id} is not a local file or folder, nor a data set in the cache, and HF_HUB_OFFLINE is set");
        }
        let url = format!("{}/api/datasets/{}/revision/{}", settings::endpoint(), self.id, self.revision_in_url());
        let answer = http::request(&url, Some(0), true, reporter).map_err(|error| {
            error.note(format_args!(
                "{} was looked for on the hub, since it is not a local file or folder.",
                quote(&self.id)
            ))
        })?;
        let listing = match answer.status() {
            200 => {
                Listing::parse(answer.response.into_body().into_reader()).filter(|listing| is_commit(&listing.commit))
            }
            401 | 403 | 404 => return Err(self.refusal(answer.header("x-error-code").as_deref())),
            status => return Err(network_error(format_args!("it answered {status} for {}", self.id))),
        };
        let listing = listing
            .ok_or_else(|| network_error("its list of files cannot be read, so HF_ENDPOINT or a proxy may be wrong"))?;
        write_json(&kept(&listing.commit), &listing)?;
        if self.commit.set(listing.commit.clone()).is_ok() {
            write_atomic(&self.folder.join("refs").join(&self.revision), &listing.commit)?;
        }
        Ok(listing)
    }

    /// Downloads a file for which the hub has given this answer, and links it into the commit's snapshot.
    fn download(&self, file: &str, answer: &Answer, reporter: &dyn Reporter) -> Result<PathBuf> {
        let (Some(commit), Some(etag)) =
            (answer.commit.as_ref().filter(|c| is_commit(c)), answer.etag.as_ref().filter(|e| is_safe_name(e)))
        else {
            return Err(network_error("its answer names no commit, so HF_ENDPOINT or a proxy may be wrong"));
        };
        let is_first = self.commit.set(commit.clone()).is_ok();
        let size =
            answer.linked_size.or_else(|| answer.header("content-length")?.parse().ok()).filter(|&size| size > 0);
        let lock = self
            .folder
            .with_file_name(".locks")
            .join(self.folder.file_name().unwrap_or_default())
            .join(format!("{etag}.lock"));
        Download { url: &self.url(file), name: file, size, blob: &self.folder.join("blobs").join(etag) }
            .run(&lock, reporter)?;
        let link = self.cache_path("snapshots", file).unwrap_or_default();
        let up = "../".repeat(2 + self.subfolder.matches('/').count() + file.matches('/').count());
        fs::create_dir_all(link.with_file_name("")).writing(&link)?;
        match std::os::unix::fs::symlink(Path::new(&up).join("blobs").join(etag), &link) {
            Err(error) if !link.exists() => return Err(error).writing(&link),
            _ => {}
        }
        if is_first {
            write_atomic(&self.folder.join("refs").join(&self.revision), commit)?;
        }
        Ok(link)
    }
}
