//! Ends a reward program, and all that it has started, when we are done with it or have been killed.
//!
//! A process cannot clean up after `kill -9`, so a small shell does it. That waits on a pipe which only we hold, and which
//! the kernel closes however we end. It then kills the program's process group. A child may have left the group, as those
//! of `setsid` and `timeout` do, so it also kills each process that has inherited a variable which we gave the program.

use std::{
    hash::{BuildHasher, RandomState},
    io::{self, Write},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

/// Its argument is the variable's name, and its first line of input the group. A process may start another while it is
/// being looked for, so the search is repeated.
const SCRIPT: &str = r#"
trap '' HUP INT QUIT TERM USR1 USR2
read -r group && { read -r nothing; kill -KILL "-$group"; }
for round in 1 2 3 4 5 6 7 8; do
    files=$(grep -lsF "$1=" /proc/[0-9]*/environ)
    [ -n "$files" ] || exit 0
    for file in $files; do
        folder=${file%/environ}
        kill -KILL "${folder#/proc/}"
    done
done
"#;

/// When it is dropped, the program and its children have been killed.
pub struct Reaper {
    shell: Child,
    /// The name of the variable, which no other process has.
    variable: String,
}

impl Reaper {
    pub fn start() -> io::Result<Self> {
        let random_number = RandomState::new().hash_one(std::process::id());
        let variable = format!("LORADECK_REWARD_{random_number:016X}");

        let mut command = Command::new("/bin/sh");
        command.args(["-c", SCRIPT, "loradeck-reward-reaper", &variable]).current_dir("/");
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // In a group of its own, it outlives a kill of ours.
        command.process_group(0);
        Ok(Self { shell: command.spawn()?, variable })
    }

    /// Starts the program that it is to end.
    pub fn spawn(&mut self, mut command: Command) -> io::Result<Child> {
        // In a group of its own, the program does not get the terminal's Ctrl-C before the run has saved.
        let child = command.env(&self.variable, "1").process_group(0).spawn()?;
        if let Some(stdin) = &mut self.shell.stdin {
            writeln!(stdin, "{}", child.id())?;
        }
        Ok(child)
    }

    /// Kills the program and its children, and waits until that is done.
    pub fn kill_all(&mut self) {
        // Waiting closes the shell's stdin first.
        let _ = self.shell.wait();
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        self.kill_all();
    }
}
