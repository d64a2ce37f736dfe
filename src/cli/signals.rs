//! Lets a signal end a command as it would by default, but only once the command's temporary folders are gone.

use signal_hook::{iterator::Signals, low_level::emulate_default_handler};

use crate::{
    error::{Error, Result},
    files::remove_temporaries,
    train::STOP_SIGNALS,
};

/// Starts a thread that waits for the signals which end a process. It is for commands that catch none themselves.
pub fn clean_up_on_signal() -> Result<()> {
    let mut numbers = STOP_SIGNALS.to_vec();
    numbers.push(libc::SIGHUP);
    // A command that was started by `nohup`, or in the background of a script, must go on ignoring what it ignores.
    numbers.retain(|&number| !is_ignored(number));

    let mut signals = Signals::new(numbers).map_err(Error::failure)?;
    std::thread::spawn(move || {
        if let Some(number) = signals.forever().next() {
            remove_temporaries();
            // This fails only for a signal that it does not know.
            let _ = emulate_default_handler(number);
        }
    });
    Ok(())
}

fn is_ignored(number: i32) -> bool {
    // SAFETY: a `sigaction` may be all zeros.
    let mut current: libc::sigaction = unsafe { std::mem::zeroed() };
    // SAFETY: with no new action, this only reads the current one.
    unsafe { libc::sigaction(number, std::ptr::null(), &mut current) };
    current.sa_sigaction == libc::SIG_IGN
}
