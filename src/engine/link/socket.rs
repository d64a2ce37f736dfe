//! The paths of workers' sockets.
//!
//! Sockets are in a folder under /tmp that only their owner can enter. They cannot be in the run's folder, because a
//! socket's path is limited to about a hundred bytes, nor in `XDG_RUNTIME_DIR`, which is removed at logout.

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

/// The path of a worker's Unix socket.
#[derive(Clone, Debug, PartialEq)]
pub struct Socket(pub PathBuf);

impl Socket {
    /// The socket that all workbenches share if they have the same config file, overrides and protocol version.
    pub fn of(experiment: &Experiment) -> Result<Self> {
        let file = experiment.file().map_or(experiment.mix_file(), Into::into);
        let file = file
            .parent()
            .and_then(|folder| folder.canonicalize().ok())
            .map_or(file.clone(), |folder| folder.join(crate::files::file_name(&file)));
        let name = format!("{} {:?} {}", file.display(), experiment.overrides(), crate::engine::protocol::VERSION);
        Self::named(Key::default().named(&name))
    }

    /// A socket that is unique to this process.
    pub fn private() -> Result<Self> {
        Self::named(Key(std::process::id().into()).with(jiff::Timestamp::now().as_nanosecond() as u64))
    }

    fn named(key: Key) -> Result<Self> {
        Ok(Self(Self::folder()?.join(format!("{:016x}.sock", key.0))))
    }

    /// Creates the user's socket folder, and fails if anyone else could enter it.
    pub(in crate::engine) fn folder() -> Result<PathBuf> {
        let user = rustix::process::geteuid().as_raw();
        let folder = PathBuf::from(format!("/tmp/loradeck-{user}"));
        let metadata = DirBuilder::new()
            .mode(0o700)
            .recursive(true)
            .create(&folder)
            .and_then(|()| fs::symlink_metadata(&folder))
            .writing(&folder)?;
        if !metadata.is_dir() || metadata.uid() != user || metadata.mode() & 0o077 != 0 {
            return Err(Error::failure(format!(
                "{} must be a folder that only you can enter; remove it",
                folder.display()
            )));
        }
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The file that receives the stderr, such as a panic's message, of a worker that a workbench started.
    pub fn log(&self) -> PathBuf {
        self.0.with_extension("log")
    }
}
