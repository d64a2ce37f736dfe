//! The terminal: taking it, giving it back whatever happens, and writing only what has changed.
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

/// The other screen, no cursor, bracketed paste, and the mouse's buttons and drags but not its every motion.
const TAKE: &[u8] = b"\x1b[?1049h\x1b[?25l\x1b[?2004h\x1b[?1002h\x1b[?1006h";
const GIVE_BACK: &[u8] = b"\x1b[?1006l\x1b[?1002l\x1b[?2004l\x1b[0m\x1b[?25h\x1b[?1049l";

static TAKEN: AtomicBool = AtomicBool::new(false);

fn write(bytes: &[u8]) -> io::Result<()> {
    io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())
}

fn take() -> io::Result<()> {
    TAKEN.store(true, SeqCst);
    terminal::enable_raw_mode().and_then(|()| write(TAKE))
}

fn give_back() {
    if TAKEN.swap(false, SeqCst) {
        let _ = (write(GIVE_BACK), terminal::disable_raw_mode());
    }
}

pub struct Screen {
    shown: Option<Buffer>,
    /// Held by the input thread while it reads.
    keyboard: Arc<Mutex<()>>,
}

impl Screen {
    /// `hear` is called with each input event, on a thread that is never joined: crossterm's `poll` spins for ever
    /// once the terminal is gone.
    pub fn open(hear: impl Fn(event::Event) + Send + 'static) -> io::Result<Self> {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let report = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                give_back();
                report(panic);
                // A workbench that has lost any of its threads would only seem to work.
                std::process::exit(101);
            }));
        });
        let screen = Self { shown: None, keyboard: Arc::default() };
        take()?;
        let keyboard = screen.keyboard.clone();
        std::thread::spawn(move || {
            loop {
                while !TAKEN.load(SeqCst) {
                    std::thread::sleep(Duration::from_millis(20));
                }
                let _turn = keyboard.lock();
                match event::poll(Duration::from_millis(200)).and_then(|ready| ready.then(event::read).transpose()) {
                    Ok(event) => event.into_iter().for_each(&hear),
                    Err(_) => return,
                }
            }
        });
        Ok(screen)
    }

    pub fn is_there(&self) -> bool {
        rustix::termios::tcgetattr(io::stdin()).is_ok()
    }

    pub fn area(&self) -> Rect {
        // Larger than any real terminal, and small enough to hold in memory.
        const LARGEST: u16 = 1000;
        let size = rustix::termios::tcgetwinsize(io::stdout()).map_or((0, 0), |size| (size.ws_col, size.ws_row));
        Rect::new(0, 0, size.0.min(LARGEST), size.1.min(LARGEST))
    }

    /// Gives the bytes that it took.
    pub fn show(&mut self, frame: Buffer) -> io::Result<usize> {
        let mut bytes = Vec::new();
        let shown = self.shown.take().filter(|shown| shown.area == frame.area).unwrap_or_else(|| {
            bytes.extend(b"\x1b[0m\x1b[2J");
            Buffer::empty(frame.area)
        });
        let changes = shown.diff(&frame);
        if !changes.is_empty() {
            CrosstermBackend::new(&mut bytes).draw(changes.into_iter())?;
        }
        self.shown = Some(frame);
        if bytes.is_empty() { Ok(0) } else { write(&bytes).map(|()| bytes.len()) }
    }

    /// The next frame is written whole.
    pub fn forget(&mut self) {
        self.shown = None;
    }

    /// Lends the terminal to an editor, or to the shell.
    pub fn lend<T>(&mut self, borrower: impl FnOnce() -> T) -> io::Result<T> {
        give_back();
        let turn = self.keyboard.lock().unwrap_or_else(PoisonError::into_inner);
        let result = borrower();
        drop(turn);
        self.shown = None;
        take().map(|()| result)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        give_back();
    }
}
