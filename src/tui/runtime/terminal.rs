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

/// Whether the workbench has the terminal. It is a global so that the panic hook can restore the terminal.
static IS_RAW: AtomicBool = AtomicBool::new(false);

fn write(bytes: &[u8]) -> io::Result<()> {
    io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())
}

fn enter_raw_screen() -> io::Result<()> {
    IS_RAW.store(true, SeqCst);
    terminal::enable_raw_mode().and_then(|()| write(ENTER_SEQUENCE))
}

fn restore_terminal() {
    if IS_RAW.swap(false, SeqCst) {
        let _ = (write(LEAVE_SEQUENCE), terminal::disable_raw_mode());
    }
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
    /// The longest that an editor waits for the terminal.
    const POLL_INTERVAL: Duration = Duration::from_millis(200);
    let (input, mut buffer) = (rustix::stdio::stdin(), [0; 4096]);
    let (mut decoder, mut last_read) = (InputDecoder::default(), Instant::now());
    loop {
        while !IS_RAW.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(20));
            decoder = InputDecoder::default();
        }
        let _guard = input_lock.lock();
        let left = decoder.patience().map(|patience| patience.saturating_sub(last_read.elapsed()));
        let timeout = left.unwrap_or(POLL_INTERVAL).min(POLL_INTERVAL).try_into().map_err(io::Error::other)?;
        let events = match poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&timeout)) {
            Err(Errno::INTR) => continue,
            Ok(0) if left.is_some_and(|left| left <= POLL_INTERVAL) => decoder.time_out(),
            Ok(0) => continue,
            // What is typed from now on is the editor's or the shell's.
            _ if !IS_RAW.load(SeqCst) => continue,
            ready => match ready.and_then(|_| rustix::io::read(input, &mut buffer)) {
                Ok(0) => return Ok(()),
                Err(Errno::INTR | Errno::AGAIN) => continue,
                count => decoder.feed(&buffer[..count?]),
            },
        };
        last_read = Instant::now();
        events.into_iter().for_each(on_event);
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
        HOOK.call_once(|| {
            let report = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                if crate::error::is_catching_panic() {
                    return;
                }
                restore_terminal();
                report(panic);
                // A workbench that has lost any of its threads would only seem to work.
                std::process::exit(101);
            }));
        });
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
        let size = rustix::termios::tcgetwinsize(io::stdout()).map_or((0, 0), |size| (size.ws_col, size.ws_row));
        Rect::new(0, 0, size.0.min(LARGEST), size.1.min(LARGEST))
    }

    /// Writes the cells that differ from the last frame, and returns the number of bytes written.
    pub fn show(&mut self, frame: Buffer) -> io::Result<usize> {
        let mut bytes = Vec::new();
        let last_frame =
            self.last_frame.take().filter(|last_frame| last_frame.area == frame.area).unwrap_or_else(|| {
                bytes.extend(b"\x1b[0m\x1b[2J");
                Buffer::empty(frame.area)
            });
        let changes = last_frame.diff(&frame);
        if !changes.is_empty() {
            CrosstermBackend::new(&mut bytes).draw(changes.into_iter())?;
        }
        self.last_frame = Some(frame);
        if bytes.is_empty() { Ok(0) } else { write(&bytes).map(|()| bytes.len()) }
    }

    /// Makes the next frame be written in full.
    pub fn invalidate(&mut self) {
        self.last_frame = None;
    }

    /// Restores the terminal while `work` runs, so that an editor or the shell can use it. Fails if the terminal is gone.
    pub fn with_normal_terminal<T>(&mut self, work: impl FnOnce() -> T) -> io::Result<T> {
        restore_terminal();
        let guard = self.input_lock.lock().unwrap_or_else(PoisonError::into_inner);
        if !is_connected() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let result = work();
        drop(guard);
        self.last_frame = None;
        enter_raw_screen().map(|()| result)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore_terminal();
    }
}
