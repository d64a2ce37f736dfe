//! One interface to the files of a model or an adapter, whether they are in a local folder or on the Hugging Face hub.

use std::path::{Path, PathBuf};

use super::{
    data_extensions::{COMPRESSED_EXTENSIONS, DATA_EXTENSIONS},
    hub::HubRepo,
    paths,
};
use crate::{
    error::{Error, Result, bail},
    report::Reporter,
    text::display_path,
};

/// Where the files of a model or an adapter come from.
pub enum Repo {
    Folder(PathBuf),
    Hub(HubRepo),
}

impl Repo {
    /// Decides whether `name` is a path or a hub id. If it exists under `base`, or cannot be a hub id, it is returned
    /// as an absolute path. Otherwise it is returned unchanged.
    pub fn resolve(base: &Path, name: &str) -> String {
        let path = paths::resolve(base, name);
        // `a/b/c` could be the folder `c` of the hub's `a/b`. But if `a` is a folder here, it is a mistyped path.
        let parts: Vec<_> = name.split('/').collect();
        let begins_here = parts.len() > 2 && base.join(parts[0]).is_dir();

        if path.exists() || begins_here || HubRepo::parse(name).is_none() {
            path.to_string_lossy().into()
        } else {
            name.into()
        }
    }

    /// Opens an absolute path or a hub id, as [`Self::resolve`] returns them. Nothing is downloaded yet.
    pub fn open(name: &str) -> Result<Self> {
        if let Some(repo) = HubRepo::parse(name) {
            return Ok(Self::Hub(repo));
        }

        let path = Path::new(name);
        if path.is_dir() {
            return Ok(Self::Folder(path.into()));
        }
        if path.exists() {
            bail!("{} is a file, and a folder or a hub id is needed", display_path(path));
        }
        bail!("there is no folder {}", display_path(path))
    }

    /// The local path of `file`, which is downloaded if necessary, or `None` if the repository has no such file.
    pub fn find(&self, file: &str, reporter: &dyn Reporter) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(folder) => {
                let path = folder.join(file);
                Ok(path.exists().then_some(path))
            }
            Self::Hub(repo) => repo.fetch(file, reporter),
        }
    }

    /// The local path of `file`, which is downloaded if necessary. It is an error if the repository has no such file.
    pub fn get(&self, file: &str, reporter: &dyn Reporter) -> Result<PathBuf> {
        if let Some(path) = self.find(file, reporter)? {
            return Ok(path);
        }
        match self {
            Self::Folder(folder) => bail!("{} has no {file}", display_path(folder)),
            Self::Hub(repo) => Err(repo.missing(file)),
        }
    }

    /// Whether `file` can be read without a download.
    pub fn is_on_disk(&self, file: &str) -> bool {
        match self {
            Self::Folder(folder) => folder.join(file).exists(),
            Self::Hub(repo) => repo.cached(file).is_some(),
        }
    }

    /// If [`Self::find`] did not find `file` only because the hub could not be asked, the error that says so.
    pub fn why_unknown(&self, file: &str) -> Option<Error> {
        match self {
            Self::Folder(_) => None,
            Self::Hub(repo) => repo.why_unknown(file),
        }
    }

    /// The hub commit, once a file has been fetched.
    pub fn revision(&self) -> Option<String> {
        match self {
            Self::Folder(_) => None,
            Self::Hub(repo) => repo.commit(),
        }
    }
}

/// Whether a path to data means a data set on the hub: it reads as `owner/name`, `base` has no folder named as the owner,
/// and the name does not end as a data file's does.
pub fn is_dataset_id(base: &Path, path: &Path) -> bool {
    let reads_as_id = path.to_str().and_then(HubRepo::parse_dataset).is_some();
    if !reads_as_id {
        return false;
    }

    let Some(owner) = path.iter().next() else { return false };
    !base.join(owner).exists() && !has_data_extension(path)
}

fn has_data_extension(path: &Path) -> bool {
    let Some(extension) = path.extension() else { return false };
    DATA_EXTENSIONS.iter().chain(&COMPRESSED_EXTENSIONS).any(|known| extension.eq_ignore_ascii_case(known))
}
