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
    engine::protocol::VERSION,
    error::{Error, FileResult, Result},
    files::file_name,
    random::Key,
};

/// The path of a worker's Unix socket.
#[derive(Clone, Debug, PartialEq)]
pub struct Socket(pub PathBuf);

impl Socket {
    /// The socket that all workbenches share if they have the same config file, overrides and protocol version.
    pub fn of(experiment: &Experiment) -> Result<Self> {
        let mut file = match experiment.train_file() {
            Some(file) => file.into(),
            None => experiment.mix_file(),
        };
        // The same file may be reached through links to its folder, and need not exist yet.
        if let Some(folder) = file.parent()
            && let Ok(real_folder) = folder.canonicalize()
        {
            file = real_folder.join(file_name(&file));
        }

        let name = format!("{} {:?} {VERSION}", file.display(), experiment.overrides());
        Self::named(Key::default().named(&name))
    }

    /// A socket that is unique to this process.
    pub fn private() -> Result<Self> {
        let pid = u64::from(std::process::id());
        let now = jiff::Timestamp::now().as_nanosecond() as u64;
        Self::named(Key(pid).with(now))
    }

    fn named(key: Key) -> Result<Self> {
        let name = format!("{:016x}.sock", key.0);
        Ok(Self(Self::folder()?.join(name)))
    }

    /// Creates the user's socket folder, and fails if anyone else could enter it.
    pub(in crate::engine) fn folder() -> Result<PathBuf> {
        let user = rustix::process::geteuid().as_raw();
        let folder = PathBuf::from(format!("/tmp/loradeck-{user}"));
        DirBuilder::new().mode(0o700).recursive(true).create(&folder).writing(&folder)?;

        let metadata = fs::symlink_metadata(&folder).writing(&folder)?;
        let rights_of_others = metadata.mode() & 0o077;
        let is_private = metadata.is_dir() && metadata.uid() == user && rights_of_others == 0;
        if !is_private {
            let message = format!("{} must be a folder that only you can enter; remove it", folder.display());
            return Err(Error::failure(message));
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
