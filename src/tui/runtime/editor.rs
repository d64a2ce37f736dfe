//! Runs the user's editor on a file, and waits for it to exit.

use std::{
    path::Path,
    process::{Child, ExitStatus},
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
    let set_handler = |number, action: &libc::sigaction| {
        // SAFETY: all zeros is a valid `sigaction`, and what is installed is the default, the ignoring, or the very
        // handler that was there before.
        unsafe {
            let mut before = std::mem::zeroed();
            libc::sigaction(number, action, &mut before);
            before
        }
    };
    // SAFETY: as above.
    let plain = |handler| libc::sigaction { sa_sigaction: handler, ..unsafe { std::mem::zeroed() } };
    let handlers = [(libc::SIGTSTP, libc::SIG_DFL), (libc::SIGINT, libc::SIG_IGN)]
        .map(|(number, handler)| (number, set_handler(number, &plain(handler))));
    let editor =
        ["VISUAL", "EDITOR"].into_iter().find_map(|name| std::env::var(name).ok().filter(|editor| !editor.is_empty()));
    let editor = editor.as_deref().unwrap_or("vi");
    let program = file_name(editor.split_whitespace().next().unwrap_or_default().as_ref());
    let status = std::process::Command::new("sh")
        .args(["-c", &format!("{editor} \"$@\""), "sh"])
        .args(line.filter(|_| ACCEPT_LINE_ARGUMENT.contains(&program.as_str())).map(|line| format!("+{line}")))
        .arg(file)
        .spawn()
        .and_then(wait_while_connected);
    handlers.iter().for_each(|(number, handler)| _ = set_handler(*number, handler));
    let status = status.map_err(Error::failure)?;
    if status.success() {
        Ok(())
    } else {
        Err(Error::failure(format!("it ended with {status}; set EDITOR to your editor's command")))
    }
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
