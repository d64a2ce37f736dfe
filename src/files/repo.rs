//! One interface to the files of a model or an adapter, whether they are in a local folder or on the Hugging Face hub.

use std::path::{Path, PathBuf};

use super::{
    data_extensions::{COMPRESSED_EXTENSIONS, DATA_EXTENSIONS},
    hub::HubRepo,
    paths,
};
use crate::{
    error::{Result, bail, input_error},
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
        // A longer path that begins in a folder here is a mistyped path, and not a folder on the hub.
        let begins_here =
            name.split('/').count() > 2 && name.split('/').next().is_some_and(|first| base.join(first).is_dir());
        if path.exists() || begins_here || HubRepo::parse(name).is_none() {
            path.to_string_lossy().into()
        } else {
            name.into()
        }
    }

    /// Opens an absolute path or a hub id, as [`Self::resolve`] returns them. Nothing is downloaded yet.
    pub fn open(name: &str) -> Result<Self> {
        match HubRepo::parse(name) {
            Some(repo) => Ok(Self::Hub(repo)),
            None if Path::new(name).is_dir() => Ok(Self::Folder(name.into())),
            None if Path::new(name).exists() => {
                bail!("{} is a file, and a folder or a hub id is needed", display_path(name.as_ref()))
            }
            None => bail!("there is no folder {}", display_path(name.as_ref())),
        }
    }

    /// The local path of `file`, which is downloaded if necessary, or `None` if the repository has no such file.
    pub fn find(&self, file: &str, reporter: &dyn Reporter) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.exists())),
            Self::Hub(repo) => repo.fetch(file, reporter),
        }
    }

    /// The local path of `file`, which is downloaded if necessary. It is an error if the repository has no such file.
    pub fn get(&self, file: &str, reporter: &dyn Reporter) -> Result<PathBuf> {
        self.find(file, reporter)?.ok_or_else(|| match self {
            Self::Folder(folder) => input_error!("{} has no {file}", display_path(folder)),
            Self::Hub(repo) => repo.missing(file),
        })
    }

    /// Whether `file` can be read without a download.
    pub fn is_on_disk(&self, file: &str) -> bool {
        match self {
            Self::Folder(folder) => folder.join(file).exists(),
            Self::Hub(repo) => repo.cached(file).is_some(),
        }
    }

    /// If [`Self::find`] did not find `file` only because the hub could not be asked, the error that says so.
    pub fn why_unknown(&self, file: &str) -> Option<crate::Error> {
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
    let mut endings = DATA_EXTENSIONS.iter().chain(&COMPRESSED_EXTENSIONS);
    path.to_str().is_some_and(|text| HubRepo::parse_dataset(text).is_some())
        && path.iter().next().is_some_and(|owner| !base.join(owner).exists())
        && !path.extension().is_some_and(|ending| endings.any(|known| ending.eq_ignore_ascii_case(known)))
}
