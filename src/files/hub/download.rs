//! Downloads one file into the cache's `blobs/`, resuming after a break or a stall.
//!
//! Each download writes to a temporary file of its own, because on some cluster file systems a lock excludes nobody. It
//! begins with whatever an earlier one has left.

use std::{
    fs::{self, File, Permissions, TryLockError},
    io::{self, Read, Seek, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use super::{
    http::{self, IfUnanswered, Method, RETRIES, network_error},
    settings,
};
use crate::{
    error::{FileResult, Result},
    files::{
        paths::file_name,
        read::{digest, entries},
    },
    report::{ProgressReport, Reporter},
};

const PART_ENDING: &str = ".part.incomplete";
/// A partial file that has not grown for this long has been given up by its process.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);
/// How often a wait reports its progress, which is also when it can be cancelled.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A file to download.
pub struct Download<'a> {
    pub url: &'a str,
    /// Its name, for messages.
    pub name: &'a str,
    /// Its size, if the hub has told it.
    pub size: Option<u64>,
    /// Where it goes. If that name is a SHA-256, the file is checked against it.
    pub blob: &'a Path,
}

/// The temporary file of one download.
struct PartialFile {
    file: File,
    path: PathBuf,
}

/// How one request for the rest of a file ended.
enum Transfer {
    Complete,
    Interrupted { cause: String },
}

impl Download<'_> {
    /// Downloads the file, unless it is there. Where locks work, processes that want the same file take turns by
    /// locking `lock_path`.
    pub fn run(&self, lock_path: &Path, reporter: &dyn Reporter) -> Result<()> {
        fs::create_dir_all(self.folder()).writing(self.blob)?;
        // The lock is held until this function returns.
        let lock = open_lock(lock_path);
        if let Ok(lock) = &lock {
            self.wait_for_turn(lock, reporter)?;
        }
        if self.blob.exists() {
            return Ok(());
        }

        let mut partial = self.open_partial_file().writing(self.blob)?;
        let received = self.receive(&mut partial, reporter);
        // Another process, whose lock could not be seen, may have finished first and removed this one's file.
        if !self.blob.exists() {
            received?;
            self.publish(&partial)?;
        }

        for leftover in self.partial_files() {
            let _ = fs::remove_file(leftover);
        }
        Ok(())
    }

    fn folder(&self) -> PathBuf {
        self.blob.with_file_name("")
    }

    /// Takes the lock, unless the file arrives first or the file system has no locks.
    fn wait_for_turn(&self, lock: &File, reporter: &dyn Reporter) -> Result<()> {
        while !self.blob.exists() {
            let Err(TryLockError::WouldBlock) = lock.try_lock() else { break };
            reporter.progress(ProgressReport::share(format!("waiting for another download of {}", self.name), 0.0))?;
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    /// Checks a complete file, and gives it the blob's name.
    fn publish(&self, partial: &PartialFile) -> Result<()> {
        let blob_name = file_name(self.blob);
        // A SHA-256 has 64 hex digits.
        let is_sha256 = blob_name.len() == 64;
        if is_sha256 && digest([&partial.path])? != blob_name {
            fs::remove_file(&partial.path).writing(&partial.path)?;
            return Err(network_error(format_args!("{} arrived damaged, and was removed", self.name)));
        }

        partial.file.sync_all().writing(self.blob)?;
        fs::rename(&partial.path, self.blob).writing(self.blob)
    }

    /// What the names of the blob's partial files begin with.
    fn partial_prefix(&self) -> String {
        format!("{}.", file_name(self.blob))
    }

    fn partial_files(&self) -> Vec<PathBuf> {
        let prefix = self.partial_prefix();
        let mut paths = entries(&self.folder()).unwrap_or_default();
        paths.retain(|path| {
            let name = file_name(path);
            name.starts_with(&prefix) && name.ends_with(PART_ENDING)
        });
        paths
    }

    /// Creates this download's file, with the bytes of the longest that another has left. That one is copied and not
    /// taken over, since its process may still be writing to it.
    fn open_partial_file(&self) -> io::Result<PartialFile> {
        let others = self.partial_files();
        let longest = others.iter().max_by_key(|path| path.metadata().map_or(0, |metadata| metadata.len()));

        let temporary = tempfile::Builder::new()
            .prefix(&self.partial_prefix())
            .suffix(PART_ENDING)
            // A temporary file would be private, and a cache may be shared. The umask still applies.
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(self.folder())?;
        let (mut file, path) = temporary.keep()?;
        if let Some(longest) = longest
            && let Ok(mut source) = File::open(longest)
        {
            io::copy(&mut source, &mut file)?;
        }

        for other in &others {
            if is_abandoned(other) {
                let _ = fs::remove_file(other);
            }
        }
        Ok(PartialFile { file, path })
    }

    /// Fills the file, asking again for the rest after each break. It gives up after several that bring nothing new.
    fn receive(&self, partial: &mut PartialFile, reporter: &dyn Reporter) -> Result<()> {
        let mut retry = 0;
        let mut furthest = 0;
        loop {
            let cause = match self.receive_once(partial, reporter)? {
                Transfer::Complete => return Ok(()),
                Transfer::Interrupted { cause } => cause,
            };

            let bytes_done = partial.file.stream_position().writing(&partial.path)?;
            if bytes_done > furthest {
                furthest = bytes_done;
                retry = 0;
            }
            if retry == RETRIES {
                let error = network_error(format_args!("the transfer of {} was interrupted ({cause})", self.name));
                return Err(error.note("Try again, and it resumes where it stopped."));
            }

            http::wait_before_retry(retry, None, reporter)?;
            retry += 1;
        }
    }

    /// Appends the rest of the file from one request. If the hub sends all of it, the file starts again.
    fn receive_once(&self, partial: &mut PartialFile, reporter: &dyn Reporter) -> Result<Transfer> {
        let position = partial.file.stream_position().writing(&partial.path)?;
        // If the size is unknown, or the file has reached it, there may be no rest to ask for. So it starts again.
        let can_resume = self.size.is_some_and(|size| position < size);
        let mut done = if can_resume { position } else { 0 };

        let answer = http::request(self.url, Method::Get { from: done }, IfUnanswered::Retry, reporter)?;
        // 206 brings the bytes from `done` on, and 200 the whole file.
        match answer.status() {
            206 if done > 0 => {}
            200 | 206 => {
                partial.file.set_len(0).writing(&partial.path)?;
                partial.file.rewind().writing(&partial.path)?;
                done = 0;
            }
            status => return Err(network_error(format_args!("it answered {status} for {}", self.name))),
        }

        let chunks = read_in_background(answer.response.into_body().into_reader());
        let mut last_arrival = Instant::now();
        loop {
            match chunks.recv_timeout(POLL_INTERVAL) {
                Ok(Ok(chunk)) => {
                    partial.file.write_all(&chunk).writing(&partial.path)?;
                    done += chunk.len() as u64;
                    last_arrival = Instant::now();
                }
                Ok(Err(error)) => return Ok(Transfer::Interrupted { cause: error.to_string() }),
                Err(RecvTimeoutError::Timeout) => {
                    if last_arrival.elapsed() > settings::download_timeout() {
                        return Ok(Transfer::Interrupted { cause: "it stalled".into() });
                    }
                }
                // The reading thread has reached the end of the body.
                Err(RecvTimeoutError::Disconnected) => break,
            }
            reporter.progress(ProgressReport {
                what: format!("downloading {}", self.name),
                done,
                total: self.size.unwrap_or(0),
                in_bytes: true,
            })?;
        }

        if let Some(size) = self.size
            && size != done
        {
            return Ok(Transfer::Interrupted { cause: format!("{done} of its {size} bytes arrived") });
        }
        Ok(Transfer::Complete)
    }
}

fn open_lock(path: &Path) -> io::Result<File> {
    fs::create_dir_all(path.with_file_name(""))?;
    File::options().create(true).append(true).open(path)
}

fn is_abandoned(partial_file: &Path) -> bool {
    let Ok(modified) = partial_file.metadata().and_then(|metadata| metadata.modified()) else { return false };
    modified.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)
}

/// Reads a body on another thread, since ureq can limit only the time for all of it and not that between two bytes.
fn read_in_background(mut body: impl Read + Send + 'static) -> Receiver<io::Result<Vec<u8>>> {
    // The thread reads at most 16 chunks of 1 MiB ahead, so a slow disk does not fill the memory.
    let (sender, chunks) = mpsc::sync_channel(16);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 20];
        loop {
            let count = match body.read(&mut buffer) {
                Ok(0) => return,
                Ok(count) => count,
                Err(error) => {
                    let _ = sender.send(Err(error));
                    return;
                }
            };

            let sent = sender.send(Ok(buffer[..count].to_vec()));
            if sent.is_err() {
                return;
            }
        }
    });
    chunks
}
