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

use super::{Progress, Transfer, digest, write_whole};
use crate::{
    error::{Error, ErrorKind, FileResult, Result, bail, input_error},
    text::{display_path, quote},
};

pub struct HubRepo {
    id: String,
    revision: String,
    commit: OnceLock<String>,
    folder: PathBuf,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> PathBuf {
    variable("HF_HOME").map_or_else(|| super::cache_home().join("huggingface"), super::absolute)
}

fn offline() -> bool {
    variable("HF_HUB_OFFLINE").is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

/// Whether a name is safe as one part of a path or an address.
fn is_plain(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.chars().all(|c| c.is_ascii_hexdigit())
}

/// The hub's answer for a file that it has.
struct Offer {
    commit: Option<String>,
    etag: Option<String>,
    size: u64,
    response: Response<Body>,
}

impl HubRepo {
    /// `name`, `owner/name`, or either with `@revision`.
    pub fn parse(text: &str) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
        if id.split('/').count() > 2 || !id.split('/').chain(revision.split('/')).all(is_plain) {
            return None;
        }
        let cache = variable("HF_HUB_CACHE").map_or_else(|| home().join("hub"), super::absolute);
        let folder = cache.join(format!("models--{}", id.replace('/', "--")));
        let known = fs::read_to_string(folder.join("refs").join(revision)).unwrap_or_else(|_| revision.into());
        let commit = if is_hash(known.trim(), 40) { known.trim().to_owned().into() } else { OnceLock::new() };
        Some(Self { id: id.into(), revision: revision.into(), commit, folder })
    }

    pub fn commit(&self) -> Option<String> {
        self.commit.get().cloned()
    }

    pub fn missing(&self, file: &str) -> Error {
        let id = quote(&self.id);
        match (offline(), self.commit.get()) {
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

    pub fn fetch(&self, file: &str, progress: Progress) -> Result<Option<PathBuf>> {
        if !is_plain(file) {
            bail!("{} names the file {}, which is not a plain name", quote(&self.id), quote(file));
        }
        let under = |part: &str| self.commit.get().map(|commit| self.folder.join(part).join(commit).join(file));
        if let Some(cached) = under("snapshots").filter(|path| path.exists()) {
            return Ok(Some(cached));
        }
        if offline() || under(".no_exist").is_some_and(|mark| mark.exists()) {
            return Ok(None);
        }
        let Some(offer) = self.request(file, None)? else {
            if let Some(mark) = under(".no_exist").filter(|_| self.folder.exists()) {
                create(&mark, "")?;
            }
            return Ok(None);
        };
        let (Some(commit), Some(etag)) = (offer.commit.filter(|c| is_hash(c, 40)), offer.etag.filter(|e| is_plain(e)))
        else {
            return Err(unreachable("its answer names no commit, so HF_ENDPOINT or a proxy may be wrong"));
        };
        let blob = self.folder.join("blobs").join(&etag);
        self.download(file, offer.size, &blob, progress)?;
        let link = self.folder.join("snapshots").join(&commit).join(file);
        fs::create_dir_all(link.with_file_name("")).writing(&link)?;
        match std::os::unix::fs::symlink(Path::new("../../blobs").join(etag), &link) {
            Err(error) if !link.exists() => return Err(error).writing(&link),
            _ => {}
        }
        if self.commit.set(commit.clone()).is_ok() {
            create(&self.folder.join("refs").join(&self.revision), &commit)?;
        }
        Ok(Some(link))
    }

    /// Asks about a file, or with `from` for its bytes from there on. Redirects are followed here, since the first answer names the commit,
    /// and the token must not go to other hosts.
    fn request(&self, file: &str, from: Option<u64>) -> Result<Option<Offer>> {
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = endpoint.trim_end_matches('/');
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home().join("token")).ok());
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
            let response = request.call().map_err(unreachable)?;
            let header = |name: &str| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
            let tag = |name: &str| Some(header(name)?.trim_start_matches("W/").trim_matches('"').to_owned());
            commit = commit.or(header("x-repo-commit"));
            etag = etag.or(tag("x-linked-etag"));
            match (response.status().as_u16(), header("location")) {
                (200 | 206, _) => {
                    let size = header("content-length").and_then(|size| size.parse().ok()).unwrap_or(0);
                    return Ok(Some(Offer { commit, etag: etag.or(tag("etag")), size, response }));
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
                (status, _) => return Err(unreachable(format_args!("it answered {status} for {file}"))),
            }
        }
        Err(unreachable("it redirects without end"))
    }

    /// Continues any earlier attempt. Processes that want the same file take turns.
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
            body.read(&mut buffer).map_err(|error| unreachable(format_args!("{file} broke off ({error})")))?
        {
            output.write_all(&buffer[..count]).writing(&partial)?;
            done += count as u64;
            progress(Transfer { what: format!("downloading {file}"), done, total, in_bytes: true })?;
        }
        let name = super::file_name(blob);
        if is_hash(&name, 64) && digest([&partial])? != name {
            fs::remove_file(&partial).writing(&partial)?;
            return Err(unreachable(format_args!(
                "{file} arrived damaged, and was removed from {}",
                display_path(&self.folder)
            )));
        }
        output.sync_all().and_then(|()| fs::rename(&partial, blob)).writing(blob)
    }
}

fn create(path: &Path, contents: &str) -> Result<()> {
    fs::create_dir_all(path.with_file_name("")).writing(path)?;
    write_whole(path, contents)
}

fn unreachable(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Network, format!("cannot download from the model hub: {cause}"))
}
