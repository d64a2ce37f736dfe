//! Puts the terminal in raw mode, restores it on exit or panic, and writes only the cells that have changed.
//!
//! ratatui's `Terminal` is not used. It writes bytes for an unchanged frame, waits on a cursor query to clear, and
//! prints when dropped, which panics once the terminal is gone.

use std::{
    io::{self, Write},
    sync::{
        Arc, Mutex, Once, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use crossterm::{event, terminal};
use ratatui::{
    backend::{Backend, CrosstermBackend},
    buffer::Buffer,
    layout::Rect,
};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
};

use super::input_decoder::InputDecoder;

/// Switches to the alternate screen, hides the cursor, and turns on bracketed paste and reports of clicks and drags.
const ENTER_SEQUENCE: &[u8] = b"\x1b[?1049h\x1b[?25l\x1b[?2004h\x1b[?1002h\x1b[?1006h";
/// Undoes `ENTER_SEQUENCE`, and resets the text style.
const LEAVE_SEQUENCE: &[u8] = b"\x1b[?1006l\x1b[?1002l\x1b[?2004l\x1b[0m\x1b[?25h\x1b[?1049l";
/// Resets the text style, and clears the screen.
const CLEAR_SEQUENCE: &[u8] = b"\x1b[0m\x1b[2J";

/// The longest that the input thread waits for input at a time, and so that an editor waits for the terminal.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The code with which Rust exits when the main thread panics.
const PANIC_EXIT_CODE: i32 = 101;

/// Whether the workbench has the terminal. It is a global so that the panic hook can restore the terminal.
static IS_RAW: AtomicBool = AtomicBool::new(false);

fn write(bytes: &[u8]) -> io::Result<()> {
    io::stdout().write_all(bytes)?;
    io::stdout().flush()
}

fn enter_raw_screen() -> io::Result<()> {
    IS_RAW.store(true, SeqCst);
    terminal::enable_raw_mode()?;
    write(ENTER_SEQUENCE)
}

fn restore_terminal() {
    let was_raw = IS_RAW.swap(false, SeqCst);
    if was_raw {
        // The terminal may be gone, and then there is nothing to restore.
        let _ = write(LEAVE_SEQUENCE);
        let _ = terminal::disable_raw_mode();
    }
}

/// Makes a panic restore the terminal before it is reported, and then end the process.
fn install_panic_hook() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if crate::error::is_catching_panic() {
            return;
        }
        restore_terminal();
        report(panic);
        // A workbench that has lost any of its threads would only seem to work.
        std::process::exit(PANIC_EXIT_CODE);
    }));
}

/// Whether the terminal still exists. It does not after a hang-up.
pub fn is_connected() -> bool {
    rustix::termios::tcgetattr(io::stdin()).is_ok()
}

/// Reads and decodes the terminal's input while the workbench has it, until the terminal is gone.
///
/// crossterm's reader is not used. It spins for ever once the terminal is gone, and takes the rest of a sequence that
/// comes late for keys.
fn read_input(input_lock: &Mutex<()>, on_event: &dyn Fn(event::Event)) -> io::Result<()> {
    let mut buffer = [0; 4096];
    let mut decoder = InputDecoder::default();
    let mut last_read = Instant::now();
    loop {
        // While an editor or the shell has the terminal, nothing is read, and an unfinished sequence is forgotten.
        while !IS_RAW.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(20));
            decoder = InputDecoder::default();
        }
        let _guard = input_lock.lock();

        // The decoder may be waiting for the rest of a sequence. That wait can take several polls, and the decoder is
        // told that its time is up only after the last of them.
        let patience_left = decoder.patience().map(|patience| patience.saturating_sub(last_read.elapsed()));
        let timeout = patience_left.unwrap_or(POLL_INTERVAL).min(POLL_INTERVAL);
        let is_last_poll = patience_left == Some(timeout);

        let events = match read_within(timeout, &mut buffer)? {
            Reading::Bytes(count) => decoder.feed(&buffer[..count]),
            Reading::TimedOut if is_last_poll => decoder.time_out(),
            Reading::TimedOut | Reading::Interrupted => continue,
            Reading::Closed => return Ok(()),
        };
        last_read = Instant::now();
        for event in events {
            on_event(event);
        }
    }
}

/// What came of one wait for input.
enum Reading {
    /// This many bytes were read.
    Bytes(usize),
    TimedOut,
    /// Nothing was read, though the time is not up.
    Interrupted,
    Closed,
}

/// Waits for input for at most `timeout`, and reads it into `buffer`.
fn read_within(timeout: Duration, buffer: &mut [u8]) -> io::Result<Reading> {
    let input = rustix::stdio::stdin();
    let timeout = timeout.try_into().map_err(io::Error::other)?;

    let polled = poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&timeout));
    if polled == Ok(0) {
        return Ok(Reading::TimedOut);
    }
    // Once the terminal has been restored, what is typed is the editor's or the shell's.
    if !IS_RAW.load(SeqCst) {
        return Ok(Reading::Interrupted);
    }

    match polled.and_then(|_| rustix::io::read(input, buffer)) {
        Ok(0) => Ok(Reading::Closed),
        Ok(count) => Ok(Reading::Bytes(count)),
        Err(Errno::INTR | Errno::AGAIN) => Ok(Reading::Interrupted),
        Err(error) => Err(error.into()),
    }
}

/// The terminal while the workbench has it. Dropping this restores the terminal.
pub struct Screen {
    /// What is on the terminal now, or `None` if that is not known.
    last_frame: Option<Buffer>,
    /// Held by the input thread while it reads, and by `with_normal_terminal` to keep that thread from reading.
    input_lock: Arc<Mutex<()>>,
}

impl Screen {
    /// Takes over the terminal. `on_event` is called on another thread with each input event, and with `None` once the
    /// terminal is gone.
    pub fn open(on_event: impl Fn(Option<event::Event>) + Send + 'static) -> io::Result<Self> {
        static HOOK: Once = Once::new();
        HOOK.call_once(install_panic_hook);

        let screen = Self { last_frame: None, input_lock: Arc::default() };
        enter_raw_screen()?;

        let input_lock = screen.input_lock.clone();
        std::thread::spawn(move || {
            let _ = read_input(&input_lock, &|event| on_event(Some(event)));
            on_event(None);
        });
        Ok(screen)
    }

    pub fn area(&self) -> Rect {
        // Larger than any real terminal, and small enough to hold in memory.
        const LARGEST: u16 = 1000;
        let Ok(size) = rustix::termios::tcgetwinsize(io::stdout()) else { return Rect::ZERO };
        Rect::new(0, 0, size.ws_col.min(LARGEST), size.ws_row.min(LARGEST))
    }

    /// Writes the cells that differ from the last frame, and returns the number of bytes written.
    pub fn show(&mut self, frame: Buffer) -> io::Result<usize> {
        let mut bytes = Vec::new();
        let last_frame = match self.last_frame.take() {
            Some(last_frame) if last_frame.area == frame.area => last_frame,
            _ => {
                bytes.extend(CLEAR_SEQUENCE);
                Buffer::empty(frame.area)
            }
        };

        let changes = last_frame.diff(&frame);
        if !changes.is_empty() {
            CrosstermBackend::new(&mut bytes).draw(changes.into_iter())?;
        }
        self.last_frame = Some(frame);

        if !bytes.is_empty() {
            write(&bytes)?;
        }
        Ok(bytes.len())
    }

    /// Makes the next frame be written in full.
    pub fn invalidate(&mut self) {
        self.last_frame = None;
    }

    /// Restores the terminal while `work` runs, so that an editor or the shell can use it. Fails if the terminal is gone.
    pub fn with_normal_terminal<T>(&mut self, work: impl FnOnce() -> T) -> io::Result<T> {
        // This comes first, because the input thread keeps taking the lock until the terminal is restored.
        restore_terminal();

        let guard = self.input_lock.lock().unwrap_or_else(PoisonError::into_inner);
        if !is_connected() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let result = work();
        drop(guard);

        self.last_frame = None;
        enter_raw_screen()?;
        Ok(result)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore_terminal();
    }
}
