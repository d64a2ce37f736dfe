//! Runs the user's editor on a file, and waits for it to exit.

use std::{
    path::Path,
    process::{Child, Command, ExitStatus},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};

use super::terminal::is_connected;
use crate::{
    error::{Error, Result},
    files::file_name,
};

/// The editors that are known to take `+LINE`. Another might take it for a file's name.
const ACCEPT_LINE_ARGUMENT: [&str; 11] =
    ["vi", "vim", "nvim", "nano", "pico", "emacs", "emacsclient", "micro", "hx", "kak", "joe"];

/// Opens `file` in `$VISUAL`, `$EDITOR` or vi. The editor may be a command with arguments, so a shell runs it. The
/// file's name is passed as an argument, and is never parsed by the shell.
///
/// While the editor runs, SIGTSTP has its default action. Ctrl-Z stops the whole process group, and unless this process
/// stops too, the shell never gets the terminal back. SIGINT is ignored, so Ctrl-C reaches only the editor.
pub fn edit(file: &Path, line: Option<usize>) -> Result<()> {
    let _stop_handler = ReplacedHandler::install(libc::SIGTSTP, libc::SIG_DFL);
    let _interrupt_handler = ReplacedHandler::install(libc::SIGINT, libc::SIG_IGN);

    let editor = editor_command(file, line).spawn().map_err(Error::failure)?;
    let status = wait_while_connected(editor).map_err(Error::failure)?;
    if !status.success() {
        return Err(Error::failure(format!("it ended with {status}; set EDITOR to your editor's command")));
    }
    Ok(())
}

fn editor_command(file: &Path, line: Option<usize>) -> Command {
    let editor = chosen_editor();
    let first_word = editor.split_whitespace().next().unwrap_or_default();
    let program = file_name(Path::new(first_word));

    let mut command = Command::new("sh");
    // The second `sh` is the script's `$0`, so that the arguments after it are its `$@`.
    command.args(["-c", &format!("{editor} \"$@\""), "sh"]);
    if let Some(line) = line
        && ACCEPT_LINE_ARGUMENT.contains(&program.as_str())
    {
        command.arg(format!("+{line}"));
    }
    command.arg(file);
    command
}

fn chosen_editor() -> String {
    for variable in ["VISUAL", "EDITOR"] {
        if let Ok(editor) = std::env::var(variable)
            && !editor.is_empty()
        {
            return editor;
        }
    }
    "vi".into()
}

/// Waits for the editor. If the terminal goes away, the editor is told so and is not waited for.
fn wait_while_connected(mut editor: Child) -> std::io::Result<ExitStatus> {
    while is_connected() {
        if let Some(status) = editor.try_wait()? {
            return Ok(status);
        }
        std::thread::sleep(Duration::from_millis(20));
    }

    kill_process(Pid::from_child(&editor), Signal::HUP)?;
    Err(std::io::ErrorKind::BrokenPipe.into())
}

/// The handler that a signal had. Dropping this puts it back.
struct ReplacedHandler {
    signal: libc::c_int,
    before: libc::sigaction,
}

impl ReplacedHandler {
    /// Gives a signal the `disposition`, which is `SIG_DFL` or `SIG_IGN`.
    fn install(signal: libc::c_int, disposition: libc::sighandler_t) -> Self {
        // SAFETY: all zeros is a valid `sigaction`.
        let mut before: libc::sigaction = unsafe { std::mem::zeroed() };
        let action = libc::sigaction { sa_sigaction: disposition, ..before };

        // SAFETY: both pointers are valid, and what is installed is the default or the ignoring, which run no code.
        unsafe { libc::sigaction(signal, &action, &mut before) };
        Self { signal, before }
    }
}

impl Drop for ReplacedHandler {
    fn drop(&mut self) {
        // SAFETY: what is installed is the very handler that was there before.
        unsafe { libc::sigaction(self.signal, &self.before, std::ptr::null_mut()) };
    }
}
