//! A folder of model or adapter files, on disk or on the hub.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::hub::HubRepo;
use crate::{
    error::{Result, bail, input_error},
    text::display_path,
};

/// How far a download, or any other long read, has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Transfer {
    pub what: String,
    pub done: u64,
    /// 0 when it is not known.
    pub total: u64,
    pub in_bytes: bool,
}

impl Transfer {
    /// For work of which only the share that is done is known.
    pub fn share(what: String, share: f64) -> Self {
        Self { what, done: (share * 1000.0) as u64, total: 1000, in_bytes: false }
    }
}

/// Told of progress. An error from it abandons the work.
pub type Progress<'a> = &'a mut dyn FnMut(Transfer) -> Result<()>;

pub enum Repo {
    Folder(PathBuf),
    Hub(HubRepo),
}

impl Repo {
    /// A name as a file in `base` gives it: an absolute path if it is or looks like a path, else the hub id.
    pub fn resolve(base: &Path, name: &str) -> String {
        let path = super::resolve(base, name);
        if path.exists() || HubRepo::parse(name).is_none() { path.to_string_lossy().into() } else { name.into() }
    }

    /// Opens what [`Self::resolve`] gave.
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

    /// The file on disk, fetched if need be, or `None` if the repository has no such file.
    pub fn find(&self, file: &str, progress: Progress) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.exists())),
            Self::Hub(repo) => repo.fetch(file, progress),
        }
    }

    pub fn get(&self, file: &str, progress: Progress) -> Result<PathBuf> {
        self.find(file, progress)?.ok_or_else(|| match self {
            Self::Folder(folder) => input_error!("{} has no {file}", display_path(folder)),
            Self::Hub(repo) => repo.missing(file),
        })
    }

    /// The hub commit, once a file has been fetched.
    pub fn revision(&self) -> Option<String> {
        match self {
            Self::Folder(_) => None,
            Self::Hub(repo) => repo.commit(),
        }
    }
}
