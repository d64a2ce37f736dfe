//! A file of a run that only grows. It loses nothing if a write fails, or if the file is deleted while it is open.

use std::{
    fs::File,
    io::{self, Write},
    path::Path,
};

use crate::{
    error::{FileResult, Result},
    files::{Staged, copy_open, disk, is_same_file},
};

/// An open file, and the bytes that are still to be appended to it.
pub struct AppendFile {
    name: &'static str,
    file: File,
    unwritten: Vec<u8>,
}

fn open(path: &Path) -> Result<File> {
    File::options().create(true).append(true).read(true).open(path).writing(path)
}

impl AppendFile {
    /// Opens or creates the file `name` in the folder `run`.
    pub fn open(run: &Path, name: &'static str) -> Result<Self> {
        Ok(Self { name, file: open(&run.join(name))?, unwritten: Vec::new() })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.unwritten.extend(bytes);
    }

    /// Writes what has been added. After a partial write, the next call goes on from the next byte.
    pub fn flush(&mut self, run: &Path) -> Result<()> {
        while !self.unwritten.is_empty() {
            match disk::Writer(&self.file).write(&self.unwritten) {
                Ok(0) => return Err(io::ErrorKind::WriteZero).writing(&run.join(self.name)),
                Ok(written) => {
                    self.unwritten.drain(..written);
                }
                Err(error) => return Err(error).writing(&run.join(self.name)),
            }
        }
        Ok(())
    }

    /// If the open file no longer has its name in `run`, writes a copy of it there and goes on in that copy. Another
    /// file that has taken the name is moved aside.
    pub fn restore(&mut self, run: &Path) -> Result<()> {
        let path = run.join(self.name);
        if is_same_file(&self.file, &path) {
            return Ok(());
        }

        let staged = Staged::new(&path)?;
        copy_open(&self.file, &staged.path())?;
        let may_replace = |_: &Path| false;
        staged.merge(may_replace)?;
        self.file = open(&path)?;
        Ok(())
    }
}
