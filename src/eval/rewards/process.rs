//! A running reward program, with pipes that never block. So a program that hangs cannot keep a run from being stopped.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, OpenOptionsExt},
    },
    process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::{ioctl_fionbio, ioctl_fionread},
};

use super::reaper::Reaper;
use crate::{error::Error, text::OPEN_FILES};

/// The longest that one wait takes. Nothing wakes us when the program has read its input, so that is looked at so often.
const TICK: Duration = Duration::from_millis(4);
/// The longest line that is read as an answer.
const MAX_LINE_BYTES: usize = 1 << 20;
/// How much of the end of its stderr an error shows.
const STDERR_BYTES_SHOWN: u64 = 1500;

/// When it is dropped, the program and its children are killed.
pub struct Process {
    child: Child,
    /// A small shell that kills the program and all that it has started, even if we are killed first.
    reaper: Reaper,
    /// It is `None` once either side has closed it.
    stdin: Option<ChildStdin>,
    /// What has not fitted into the pipe yet.
    unwritten: VecDeque<u8>,
    /// It is `None` once the program has closed it.
    stdout: Option<BufReader<ChildStdout>>,
    /// How many bytes in the pipe of its stdout are ours, and keep it from printing.
    filler_bytes: u64,
    /// The beginning of a line that it is printing.
    line: Vec<u8>,
    stderr: File,
}

impl Process {
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let stderr = tempfile::tempfile()?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.try_clone()?);
        let mut reaper = Reaper::start()?;
        let mut child = reaper.spawn(command)?;

        // `ioctl_fionbio` makes a pipe non-blocking.
        let stdin = child.stdin.take();
        if let Some(stdin) = &stdin {
            ioctl_fionbio(stdin, true)?;
        }
        let stdout = child.stdout.take();
        if let Some(stdout) = &stdout {
            ioctl_fionbio(stdout, true)?;
        }

        let stdout = stdout.map(BufReader::new);
        Ok(Self { child, reaper, stdin, unwritten: VecDeque::new(), stdout, filler_bytes: 0, line: Vec::new(), stderr })
    }

    /// Writes as much of `text` as fits. [`Self::wait`] writes the rest.
    pub fn send(&mut self, text: &str) {
        self.unwritten.extend(text.bytes());
        self.write_what_fits();
    }

    fn write_what_fits(&mut self) {
        while let Some(stdin) = &mut self.stdin
            && !self.unwritten.is_empty()
        {
            let (first_part, _) = self.unwritten.as_slices();
            match stdin.write(first_part) {
                Ok(count) => drop(self.unwritten.drain(..count)),
                Err(error) if error.kind() == ErrorKind::BrokenPipe => self.stdin = None,
                Err(_) => return,
            }
        }
    }

    /// Whether it has taken all that was sent out of the pipe, or will never read again.
    pub fn has_read_all(&self) -> bool {
        let Some(stdin) = &self.stdin else { return true };
        self.unwritten.is_empty() && ioctl_fionread(stdin) == Ok(0)
    }

    /// Tells it that there is no more input, unless some is still to be written.
    pub fn close_stdin_if_written(&mut self) {
        if self.unwritten.is_empty() {
            self.stdin = None;
        }
    }

    /// Fills the empty pipe of its stdout, so that it must wait to print until [`Self::next_line`] is called.
    pub fn block_output(&mut self) -> io::Result<()> {
        let Some(stdout) = &self.stdout else { return Ok(()) };
        // This opens the pipe anew, so the program's own end of it stays blocking.
        let path = format!("{OPEN_FILES}/{}", stdout.get_ref().as_raw_fd());
        let mut pipe = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(path)?;

        while let Ok(count) = pipe.write(&[0; libc::PIPE_BUF]) {
            self.filler_bytes += count as u64;
        }
        Ok(())
    }

    pub fn is_output_blocked(&self) -> bool {
        self.filler_bytes > 0
    }

    /// The next line, if it has printed a whole one.
    pub fn next_line(&mut self) -> Option<Vec<u8>> {
        if self.is_output_blocked() {
            let mut filler = self.stdout.as_mut()?.take(self.filler_bytes);
            self.filler_bytes -= io::copy(&mut filler, &mut io::sink()).ok()?;
        }

        let room = MAX_LINE_BYTES - self.line.len();
        // What has come before the pipe is empty stays in `self.line`.
        let read = self.stdout.as_mut()?.take(room as u64).read_until(b'\n', &mut self.line);
        if read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            return None;
        }

        // A read that would not block and yet gives nothing is the end of the output.
        if self.line.is_empty() {
            self.stdout = None;
            return None;
        }
        Some(std::mem::take(&mut self.line))
    }

    pub fn has_closed_stdout(&self) -> bool {
        self.stdout.is_none()
    }

    /// Waits a moment for its output, or for room for its input. Returns how long that took.
    pub fn wait(&mut self) -> Duration {
        let start = Instant::now();
        let mut pipes = Vec::new();
        if let Some(stdout) = &self.stdout
            && !self.is_output_blocked()
        {
            pipes.push(PollFd::new(stdout.get_ref(), PollFlags::IN));
        }
        if let Some(stdin) = &self.stdin
            && !self.unwritten.is_empty()
        {
            pipes.push(PollFd::new(stdin, PollFlags::OUT));
        }

        // A signal only ends the wait early.
        let _ = poll(&mut pipes, Some(&Timespec { tv_sec: 0, tv_nsec: TICK.subsec_nanos().into() }));
        self.write_what_fits();
        // A longer time is one for which we were suspended, perhaps together with the program.
        start.elapsed().min(2 * TICK)
    }

    /// How it has ended, if it has.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Adds the end of what it has written to stderr to an error.
    pub fn with_stderr(&self, error: Error) -> Error {
        let length = self.stderr.metadata().map_or(0, |file| file.len());
        if length == 0 {
            return error;
        }

        let start = length.saturating_sub(STDERR_BYTES_SHOWN);
        let mut tail = vec![0; (length - start) as usize];
        if self.stderr.read_exact_at(&mut tail, start).is_err() {
            return error;
        }
        error.note(format_args!("Its stderr ends with:\n{}", String::from_utf8_lossy(&tail).trim_end()))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.reaper.kill_all();
        // The wait must end even if somebody has killed the reaper.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
