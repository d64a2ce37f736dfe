//! The system calls by which stored data changes: write, sync and rename.
//!
//! Everything that a run stores passes through here, so that a test can make each call fail in turn.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use rustix::{
    fs::{CWD, RenameFlags, renameat_with},
    io::Errno,
};

/// A file as a writer whose every write can be made to fail by a test.
pub struct Writer<'a>(pub &'a File);

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        faults::next()?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Waits until a file's contents, or a folder's entries, are on the disk.
pub fn sync(path: &Path) -> io::Result<()> {
    faults::next()?;
    File::open(path)?.sync_all()
}

/// Renames `from`, replacing a file or an empty folder at `to`.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    faults::next()?;
    fs::rename(from, to)
}

/// Renames `from`, and fails with `AlreadyExists` if anything is at `to`.
pub fn rename_new(from: &Path, to: &Path) -> io::Result<()> {
    faults::next()?;
    match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        Ok(()) => return Ok(()),
        Err(error) if is_unsupported(error) => {}
        Err(error) => return Err(error.into()),
    }

    // NFS has no such rename. A hard link does as well for a file, since it fails if the name is taken. A folder cannot
    // be linked, so it is renamed, which at least never replaces a folder that holds anything.
    match fs::hard_link(from, to) {
        Ok(()) => fs::remove_file(from),
        Err(_) if to.symlink_metadata().is_ok() => Err(io::ErrorKind::AlreadyExists.into()),
        Err(_) => fs::rename(from, to),
    }
}

/// Exchanges two names. Where the file system cannot do that in one step, it takes three, by way of `spare`.
pub fn exchange(a: &Path, b: &Path, spare: &Path) -> io::Result<()> {
    faults::next()?;
    match renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE) {
        Ok(()) => return Ok(()),
        Err(error) if is_unsupported(error) => {}
        Err(error) => return Err(error.into()),
    }

    fs::rename(b, spare)?;
    if let Err(error) = fs::rename(a, b) {
        let _ = fs::rename(spare, b);
        return Err(error);
    }
    fs::rename(spare, a)
}

fn is_unsupported(error: Errno) -> bool {
    [Errno::INVAL, Errno::NOSYS, Errno::NOTSUP].contains(&error)
}

#[cfg(not(test))]
mod faults {
    pub fn next() -> std::io::Result<()> {
        Ok(())
    }
}

/// Makes chosen calls fail. The choice holds for the whole process, so a test that uses this must run alone.
#[cfg(test)]
pub mod faults {
    use std::{ops::Range, sync::Mutex};

    struct Plan {
        /// The number of calls so far.
        calls: usize,
        /// The numbers of the calls that fail.
        failing: Range<usize>,
    }

    static PLAN: Mutex<Plan> = Mutex::new(Plan { calls: 0, failing: 0..0 });

    /// Counts calls from 0 again, and makes those in `failing` fail. Returns how many there were since the last call.
    pub fn inject(failing: Range<usize>) -> usize {
        let mut plan = PLAN.lock().unwrap();
        let earlier_calls = plan.calls;
        *plan = Plan { calls: 0, failing };
        earlier_calls
    }

    pub(super) fn next() -> std::io::Result<()> {
        let mut plan = PLAN.lock().unwrap();
        let fails = plan.failing.contains(&plan.calls);
        plan.calls += 1;
        if fails {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        Ok(())
    }
}
