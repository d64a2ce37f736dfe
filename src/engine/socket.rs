//! Where workers listen.
//!
//! Sockets lie in a folder under /tmp that only their owner can enter. A socket's path may have only about a hundred
//! bytes, which rules out the run's folder, and `XDG_RUNTIME_DIR` is removed at logout.

use std::{
    fs::{self, DirBuilder},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use crate::{
    config::Experiment,
    error::{Error, FileResult, Result},
    random::Key,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Socket(pub PathBuf);

impl Socket {
    /// The one that every workbench on this experiment shares.
    pub fn of(experiment: &Experiment) -> Result<Self> {
        let file = experiment.file().map_or(experiment.mix_file(), Into::into);
        let file = file
            .parent()
            .and_then(|folder| folder.canonicalize().ok())
            .map_or(file.clone(), |folder| folder.join(crate::files::file_name(&file)));
        let name = format!("{} {:?} {}", file.display(), experiment.overrides(), super::protocol::VERSION);
        Self::named(Key::default().named(&name))
    }

    /// One for this process alone.
    pub fn private() -> Result<Self> {
        Self::named(Key(std::process::id().into()).with(jiff::Timestamp::now().as_nanosecond() as u64))
    }

    fn named(key: Key) -> Result<Self> {
        let user = rustix::process::geteuid().as_raw();
        let folder = PathBuf::from(format!("/tmp/loradeck-{user}"));
        let about = DirBuilder::new()
            .mode(0o700)
            .recursive(true)
            .create(&folder)
            .and_then(|()| fs::symlink_metadata(&folder))
            .writing(&folder)?;
        if !about.is_dir() || about.uid() != user || about.mode() & 0o077 != 0 {
            return Err(Error::failure(format!(
                "{} must be a folder that only you can enter; remove it",
                folder.display()
            )));
        }
        Ok(Self(folder.join(format!("{:016x}.sock", key.0))))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Where a worker that a workbench started writes what it cannot tell it.
    pub fn log(&self) -> PathBuf {
        self.0.with_extension("log")
    }
}
