//! Runs the binary in a pseudo-terminal and emulates the screen, so that a test can press keys and read what is shown.

use std::{
    io::{Read, Write},
    sync::{Arc, Mutex},
};

use portable_pty::{Child, CommandBuilder, MasterPty, PtySize, native_pty_system};

use crate::support::*;

/// A running workbench on a screen of 120 columns by 32 rows. Dropping it kills the process.
pub struct Terminal {
    pub parser: Arc<Mutex<vt100::Parser>>,
    /// All that the program has written.
    pub bytes: Arc<Mutex<Vec<u8>>>,
    keys: Box<dyn Write + Send>,
    child: Box<dyn Child + Send + Sync>,
    /// Kept so that the pseudo-terminal stays open.
    _master: Box<dyn MasterPty + Send>,
}

/// Copies what the program writes to `bytes` and to the emulated screen, until the terminal closes.
fn relay_output(mut reader: impl Read, parser: &Mutex<vt100::Parser>, bytes: &Mutex<Vec<u8>>) {
    let mut buffer = [0; 4096];
    let mut undecoded = Vec::new();
    while let Ok(count) = reader.read(&mut buffer) {
        if count == 0 {
            break;
        }
        bytes.lock().unwrap().extend(&buffer[..count]);

        undecoded.extend(&buffer[..count]);
        let text = undecoded.utf8_chunks().next().map_or(String::new(), |chunk| chunk.valid().into());
        undecoded.drain(..text.len());
        // vt100 draws nothing for U+FFFD, where a terminal draws one cell.
        parser.lock().unwrap().process(text.replace('\u{fffd}', "?").as_bytes());
    }
}

/// Prints the screen if it is dropped during a panic.
struct ShowOnFailure<'a>(&'a Terminal);

impl Drop for ShowOnFailure<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.0.screen());
        }
    }
}

impl Terminal {
    /// Starts the workbench with these arguments and environment variables, and waits for its first frame.
    pub fn open(project: &Project, words: &str, variables: &[(&str, &str)]) -> Self {
        let base_command = project.command(words);
        let mut command = CommandBuilder::new(BINARY);
        command.args(base_command.get_args());
        command.cwd(project.path(""));
        for (name, value) in base_command.get_envs() {
            command.env(name, value.unwrap_or_default());
        }
        command.env("TERM", "xterm-256color");
        command.env("VISUAL", "");
        for (name, value) in variables {
            command.env(name, value);
        }

        let pair = native_pty_system().openpty(PtySize { rows: 32, cols: 120, ..PtySize::default() }).unwrap();
        let child = pair.slave.spawn_command(command).unwrap();
        let reader = pair.master.try_clone_reader().unwrap();
        let parser = Arc::new(Mutex::new(vt100::Parser::new(32.try_into().unwrap(), 120.try_into().unwrap(), 0)));
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let terminal = Self {
            parser: parser.clone(),
            bytes: bytes.clone(),
            keys: pair.master.take_writer().unwrap(),
            child,
            _master: pair.master,
        };

        std::thread::spawn(move || relay_output(reader, &parser, &bytes));
        terminal.sees("1 Train");
        terminal
    }

    pub fn press(&mut self, keys: &str) -> &mut Self {
        self.keys.write_all(keys.as_bytes()).unwrap();
        self
    }

    pub fn screen(&self) -> String {
        self.parser.lock().unwrap().screen().contents()
    }

    /// Waits until `find` returns a value for the screen's text. On a timeout, the screen is printed.
    #[track_caller]
    pub fn finds<T>(&self, what: &str, find: impl Fn(&str) -> Option<T>) -> T {
        let _show = ShowOnFailure(self);
        until(what, || find(&self.screen()))
    }

    /// Waits until `is_ready` returns true for the screen's text.
    #[track_caller]
    pub fn waits_for(&self, what: &str, is_ready: impl Fn(&str) -> bool) {
        self.finds(what, |screen| is_ready(screen).then_some(()));
    }

    /// Waits until `text` is on the screen.
    #[track_caller]
    pub fn sees(&self, text: &str) {
        self.waits_for(text, |screen| screen.contains(text));
    }

    /// Whether the terminal is as a shell expects it.
    pub fn is_restored(&self) -> bool {
        let parser = self.parser.lock().unwrap();
        let screen = parser.screen();
        !screen.alternate_screen()
            && !screen.hide_cursor()
            && !screen.bracketed_paste()
            && screen.mouse_protocol_mode() == vt100::MouseProtocolMode::None
    }

    pub fn signal(&self, name: &str) {
        signal(self.child.process_id().unwrap(), name);
    }

    pub fn exit_status(&mut self) -> u32 {
        until("the workbench's end", || self.child.try_wait().unwrap()).exit_code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|ended| ended.is_none()) {
            self.signal("KILL");
        }
    }
}
