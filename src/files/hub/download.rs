//! Downloads one file into the cache's `blobs/`, resuming after a break or a stall.
//!
//! Each download writes to a temporary file of its own, because on some cluster file systems a lock excludes nobody. It
//! begins with whatever an earlier one has left.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, Write},
    path::{Path, PathBuf},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use super::{
    http::{self, RETRIES, network_error},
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

impl Download<'_> {
    /// Downloads the file, unless it is there. Where locks work, processes that want the same file take turns by `lock`.
    pub fn run(&self, lock: &Path, reporter: &dyn Reporter) -> Result<()> {
        fs::create_dir_all(self.blob.with_file_name("")).writing(self.blob)?;
        let lock = fs::create_dir_all(lock.with_file_name(""))
            .and_then(|()| File::options().create(true).append(true).open(lock));
        while !self.blob.exists()
            && lock.as_ref().is_ok_and(|lock| matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)))
        {
            reporter.progress(ProgressReport::share(format!("waiting for another download of {}", self.name), 0.0))?;
            std::thread::sleep(Duration::from_millis(100));
        }
        if self.blob.exists() {
            return Ok(());
        }
        let (mut file, path) = self.open_partial_file().writing(self.blob)?;
        let received = self.receive(&mut file, &path, reporter);
        // Another process, whose lock could not be seen, may have finished first and removed this one's file.
        if !self.blob.exists() {
            received?;
            let name = file_name(self.blob);
            if name.len() == 64 && digest([&path])? != name {
                fs::remove_file(&path).writing(&path)?;
                return Err(network_error(format_args!("{} arrived damaged, and was removed", self.name)));
            }
            file.sync_all().and_then(|()| fs::rename(&path, self.blob)).writing(self.blob)?;
        }
        self.partial_files().iter().for_each(|left| drop(fs::remove_file(left)));
        Ok(())
    }

    fn partial_files(&self) -> Vec<PathBuf> {
        let is_part =
            |name: String| name.starts_with(&format!("{}.", file_name(self.blob))) && name.ends_with(PART_ENDING);
        entries(&self.blob.with_file_name("")).into_iter().flatten().filter(|path| is_part(file_name(path))).collect()
    }

    /// Creates this download's file, with the bytes of the longest that another has left. That one is copied and not
    /// taken over, since its process may still be writing to it.
    fn open_partial_file(&self) -> io::Result<(File, PathBuf)> {
        let mut others = self.partial_files();
        others.sort_by_key(|path| path.metadata().map_or(0, |metadata| metadata.len()));
        let (prefix, mode) =
            (format!("{}.", file_name(self.blob)), std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let mut builder = tempfile::Builder::new();
        let (mut file, path) = builder
            .prefix(&prefix)
            .suffix(PART_ENDING)
            .permissions(mode)
            .tempfile_in(self.blob.with_file_name(""))?
            .keep()?;
        if let Some(mut longest) = others.last().and_then(|path| File::open(path).ok()) {
            io::copy(&mut longest, &mut file)?;
        }
        let is_abandoned = |path: &&PathBuf| {
            path.metadata()
                .and_then(|metadata| metadata.modified())
                .is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER))
        };
        others.iter().filter(is_abandoned).for_each(|path| drop(fs::remove_file(path)));
        Ok((file, path))
    }

    /// Fills the file, asking again for the rest after each break. It gives up after several that bring nothing new.
    fn receive(&self, file: &mut File, path: &Path, reporter: &dyn Reporter) -> Result<()> {
        let (mut retry, mut furthest) = (0, 0);
        loop {
            let Some(cause) = self.receive_once(file, path, reporter)? else { return Ok(()) };
            let done = file.stream_position().writing(path)?;
            if done > furthest {
                (retry, furthest) = (0, done);
            }
            if retry == RETRIES {
                return Err(network_error(format_args!("the transfer of {} was interrupted ({cause})", self.name))
                    .note("Try again, and it resumes where it stopped."));
            }
            http::wait_before_retry(retry, None, reporter)?;
            retry += 1;
        }
    }

    /// Appends the rest of the file from one request. Returns why it is not complete yet, if it is not.
    fn receive_once(&self, file: &mut File, path: &Path, reporter: &dyn Reporter) -> Result<Option<String>> {
        let mut done = Some(file.stream_position().writing(path)?).filter(|&done| Some(done) < self.size).unwrap_or(0);
        let answer = http::request(self.url, Some(done), true, reporter)?;
        match answer.status() {
            206 if done > 0 => {}
            200 | 206 => done = file.set_len(0).and_then(|()| file.rewind()).map(|()| 0).writing(path)?,
            status => return Err(network_error(format_args!("it answered {status} for {}", self.name))),
        }
        let chunks = read_in_background(answer.response.into_body().into_reader());
        let mut last_arrival = Instant::now();
        loop {
            match chunks.recv_timeout(Duration::from_millis(100)) {
                Ok(Ok(chunk)) => {
                    file.write_all(&chunk).writing(path)?;
                    (done, last_arrival) = (done + chunk.len() as u64, Instant::now());
                }
                Ok(Err(error)) => return Ok(Some(error.to_string())),
                Err(RecvTimeoutError::Timeout) if last_arrival.elapsed() > settings::download_timeout() => {
                    return Ok(Some("it stalled".into()));
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return Ok(self
                        .size
                        .filter(|&size| size != done)
                        .map(|size| format!("{done} of its {size} bytes arrived")));
                }
            }
            reporter.progress(ProgressReport {
                what: format!("downloading {}", self.name),
                done,
                total: self.size.unwrap_or(0),
                in_bytes: true,
            })?;
        }
    }
}

/// Reads a body on another thread, since ureq can limit only the time for all of it and not that between two bytes.
fn read_in_background(mut body: impl Read + Send + 'static) -> Receiver<io::Result<Vec<u8>>> {
    let (sender, chunks) = mpsc::sync_channel(16);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 20];
        loop {
            let chunk = body.read(&mut buffer).map(|count| buffer[..count].to_vec());
            if chunk.as_ref().is_ok_and(Vec::is_empty) || chunk.is_err() | sender.send(chunk).is_err() {
                return;
            }
        }
    });
    chunks
}
