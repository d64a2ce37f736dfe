//! Downloads from the Hugging Face hub into its standard cache.
//!
//! What is cached is used without asking the hub, so a run starts at once and with no network. The `hf-hub` crate is
//! not used because its versions each ignore one of `HF_TOKEN`, `HF_HUB_OFFLINE` and the system's certificates.

use std::{
    fs::{self, File},
    io::{Read, Write},
    path::{Path, PathBuf},
    sync::OnceLock,
    time::Duration,
};

use ureq::{
    Agent, Body,
    http::Response,
    tls::{RootCerts, TlsConfig},
};

use super::{
    atomic::write_atomic,
    paths::{absolute, cache_home, file_name},
    progress::{Progress, ProgressReport},
    read::digest,
};
use crate::{
    error::{Error, ErrorKind, FileResult, Result, bail, input_error},
    text::{display_path, quote},
};

/// One revision of a model repository on the hub.
pub struct HubRepo {
    id: String,
    /// A branch, tag or commit, as the user gave it.
    revision: String,
    /// The commit that `revision` names. It is known from the cache, or else from the first download.
    commit: OnceLock<String>,
    /// The repository's folder in the cache.
    folder: PathBuf,
}

/// The value of an environment variable, unless it is unset or empty.
fn env_var(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn hf_home() -> PathBuf {
    env_var("HF_HOME").map_or_else(|| cache_home().join("huggingface"), absolute)
}

fn is_offline() -> bool {
    env_var("HF_HUB_OFFLINE").is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

/// Whether a name is safe to use as one component of a path or a URL.
fn is_safe_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.chars().all(|c| c.is_ascii_hexdigit())
}

/// The hub's answer for a file that it has.
struct RemoteFile {
    commit: Option<String>,
    etag: Option<String>,
    size: u64,
    response: Response<Body>,
}

impl HubRepo {
    /// Parses `name`, `owner/name`, or either with `@revision`. Returns `None` if the text cannot be a hub id.
    pub fn parse(text: &str) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
        if id.split('/').count() > 2 || !id.split('/').chain(revision.split('/')).all(is_safe_name) {
            return None;
        }
        let cache = env_var("HF_HUB_CACHE").map_or_else(|| hf_home().join("hub"), absolute);
        let folder = cache.join(format!("models--{}", id.replace('/', "--")));
        let known = fs::read_to_string(folder.join("refs").join(revision)).unwrap_or_else(|_| revision.into());
        let commit = if is_hash(known.trim(), 40) { known.trim().to_owned().into() } else { OnceLock::new() };
        Some(Self { id: id.into(), revision: revision.into(), commit, folder })
    }

    pub fn commit(&self) -> Option<String> {
        self.commit.get().cloned()
    }

    /// The error to report when [`Self::fetch`] did not find `file`.
    pub fn missing(&self, file: &str) -> Error {
        let id = quote(&self.id);
        match (is_offline(), self.commit.get()) {
            (true, _) => {
                Error::new(ErrorKind::Network, format!("{file} of {id} is not in the cache, and HF_HUB_OFFLINE is set"))
            }
            (_, Some(_)) if self.folder.exists() => input_error!("{id} on the hub has no {file}"),
            _ => input_error!(
                "{id} is no folder here, and the hub has no {file} by that name at revision {}",
                quote(&self.revision)
            ),
        }
    }

    /// The path of `file` in the cache, downloading it if it is not there. Returns `None` if the hub has no such file,
    /// or if it is not cached and `HF_HUB_OFFLINE` is set.
    pub fn fetch(&self, file: &str, progress: Progress) -> Result<Option<PathBuf>> {
        if !is_safe_name(file) {
            bail!("{} names the file {}, which is not a plain name", quote(&self.id), quote(file));
        }
        let cache_path = |part: &str| self.commit.get().map(|commit| self.folder.join(part).join(commit).join(file));
        if let Some(cached) = cache_path("snapshots").filter(|path| path.exists()) {
            return Ok(Some(cached));
        }
        if is_offline() || cache_path(".no_exist").is_some_and(|marker| marker.exists()) {
            return Ok(None);
        }
        let Some(remote) = self.request(file, None)? else {
            if let Some(marker) = cache_path(".no_exist").filter(|_| self.folder.exists()) {
                write_with_parents(&marker, "")?;
            }
            return Ok(None);
        };
        let (Some(commit), Some(etag)) =
            (remote.commit.filter(|c| is_hash(c, 40)), remote.etag.filter(|e| is_safe_name(e)))
        else {
            return Err(network_error("its answer names no commit, so HF_ENDPOINT or a proxy may be wrong"));
        };
        let blob = self.folder.join("blobs").join(&etag);
        self.download(file, remote.size, &blob, progress)?;
        let link = self.folder.join("snapshots").join(&commit).join(file);
        fs::create_dir_all(link.with_file_name("")).writing(&link)?;
        match std::os::unix::fs::symlink(Path::new("../../blobs").join(etag), &link) {
            Err(error) if !link.exists() => return Err(error).writing(&link),
            _ => {}
        }
        if self.commit.set(commit.clone()).is_ok() {
            write_with_parents(&self.folder.join("refs").join(&self.revision), &commit)?;
        }
        Ok(Some(link))
    }

    /// Sends a HEAD request for `file`, or with `from` a GET request for its bytes from that offset on. Returns `None`
    /// for a 404. Redirects are followed here, because only the first response names the commit, and because the token
    /// must not be sent to other hosts.
    fn request(&self, file: &str, from: Option<u64>) -> Result<Option<RemoteFile>> {
        let endpoint = env_var("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = endpoint.trim_end_matches('/');
        let token = env_var("HF_TOKEN").or_else(|| fs::read_to_string(hf_home().join("token")).ok());
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .user_agent(concat!("loradeck/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_recv_response(Some(Duration::from_secs(120)));
        let agent: Agent = config.build().into();
        let revision = self.commit().unwrap_or_else(|| self.revision.replace('/', "%2F"));
        let mut url = format!("{endpoint}/{}/resolve/{revision}/{file}", self.id);
        let mut commit = None;
        let mut etag = None;
        for _ in 0..8 {
            let mut request = if from.is_some() { agent.get(&url) } else { agent.head(&url) };
            if let Some(token) = token.as_ref().filter(|_| url.starts_with(&format!("{endpoint}/"))) {
                request = request.header("authorization", format!("Bearer {}", token.trim()));
            }
            if let Some(from @ 1..) = from {
                request = request.header("range", format!("bytes={from}-"));
            }
            let response = request.call().map_err(network_error)?;
            let header = |name: &str| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
            let tag = |name: &str| Some(header(name)?.trim_start_matches("W/").trim_matches('"').to_owned());
            commit = commit.or(header("x-repo-commit"));
            etag = etag.or(tag("x-linked-etag"));
            match (response.status().as_u16(), header("location")) {
                (200 | 206, _) => {
                    let size = header("content-length").and_then(|size| size.parse().ok()).unwrap_or(0);
                    return Ok(Some(RemoteFile { commit, etag: etag.or(tag("etag")), size, response }));
                }
                (300..=399, Some(next)) => url = if next.starts_with('/') { format!("{endpoint}{next}") } else { next },
                (404, _) => return Ok(None),
                (401 | 403, _) if header("x-error-code").as_deref() == Some("GatedRepo") => {
                    bail!("{} is gated: accept its terms at {endpoint}/{}, and set HF_TOKEN", quote(&self.id), self.id)
                }
                (401 | 403, _) => bail!(
                    "{} is no folder here, and the hub refuses it: check the name, and set HF_TOKEN if it is private or gated",
                    quote(&self.id)
                ),
                (status, _) => return Err(network_error(format_args!("it answered {status} for {file}"))),
            }
        }
        Err(network_error("it redirects without end"))
    }

    /// Downloads `file`, of `total` bytes, to `blob`, resuming any earlier attempt. A lock makes processes that want
    /// the same file take turns.
    fn download(&self, file: &str, total: u64, blob: &Path, progress: Progress) -> Result<()> {
        let partial = blob.with_extension("incomplete");
        fs::create_dir_all(blob.with_file_name("")).writing(blob)?;
        let mut output = File::options().create(true).append(true).open(&partial).writing(&partial)?;
        output.lock().writing(&partial)?;
        if blob.exists() {
            return fs::remove_file(&partial)
                .or_else(|error| if partial.exists() { Err(error) } else { Ok(()) })
                .writing(&partial);
        }
        let mut done = Some(output.metadata().writing(&partial)?.len()).filter(|&done| done < total).unwrap_or(0);
        let response = self.request(file, Some(done))?.ok_or_else(|| self.missing(file))?.response;
        if response.status() != 206 {
            done = 0;
            output.set_len(0).writing(&partial)?;
        }
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 1 << 20];
        while let count @ 1.. =
            body.read(&mut buffer).map_err(|error| network_error(format_args!("{file} broke off ({error})")))?
        {
            output.write_all(&buffer[..count]).writing(&partial)?;
            done += count as u64;
            progress(ProgressReport { what: format!("downloading {file}"), done, total, in_bytes: true })?;
        }
        let name = file_name(blob);
        if is_hash(&name, 64) && digest([&partial])? != name {
            fs::remove_file(&partial).writing(&partial)?;
            return Err(network_error(format_args!(
                "{file} arrived damaged, and was removed from {}",
                display_path(&self.folder)
            )));
        }
        output.sync_all().and_then(|()| fs::rename(&partial, blob)).writing(blob)
    }
}

fn write_with_parents(path: &Path, contents: &str) -> Result<()> {
    fs::create_dir_all(path.with_file_name("")).writing(path)?;
    write_atomic(path, contents)
}

fn network_error(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Network, format!("cannot download from the model hub: {cause}"))
}
