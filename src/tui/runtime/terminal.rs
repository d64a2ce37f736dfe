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
    time::Duration,
};

use crossterm::{event, terminal};
use ratatui::{
    backend::{Backend, CrosstermBackend},
    buffer::Buffer,
    layout::Rect,
};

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

/// The terminal while the workbench has it. Dropping this restores the terminal.
pub struct Screen {
    /// What is on the terminal now, or `None` if that is not known.
    last_frame: Option<Buffer>,
    /// Held by the input thread while it reads, and by `with_normal_terminal` to keep that thread from reading.
    input_lock: Arc<Mutex<()>>,
}

impl Screen {
    /// Takes over the terminal. `on_event` is called with each input event, on a thread that is never joined, because
    /// crossterm's `poll` spins for ever once the terminal is gone.
    pub fn open(on_event: impl Fn(event::Event) + Send + 'static) -> io::Result<Self> {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let report = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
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
            loop {
                while !IS_RAW.load(SeqCst) {
                    std::thread::sleep(Duration::from_millis(20));
                }
                let _guard = input_lock.lock();
                match event::poll(Duration::from_millis(200)).and_then(|ready| ready.then(event::read).transpose()) {
                    Ok(event) => event.into_iter().for_each(&on_event),
                    Err(_) => return,
                }
            }
        });
        Ok(screen)
    }

    /// Whether the terminal still exists. It does not after a hang-up.
    pub fn is_connected(&self) -> bool {
        rustix::termios::tcgetattr(io::stdin()).is_ok()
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

    /// Restores the terminal while `work` runs, so that an editor or the shell can use it.
    pub fn with_normal_terminal<T>(&mut self, work: impl FnOnce() -> T) -> io::Result<T> {
        restore_terminal();
        let guard = self.input_lock.lock().unwrap_or_else(PoisonError::into_inner);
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
