//! Digests what each reward program is: its command, the files that the command names, and the Python modules beside
//! them that those import. No program is started.

use std::{
    env,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use indexmap::IndexMap;

use super::python_imports::{imported_files, module_files};
use crate::{
    config::{Reward, TrainConfig},
    error::Result,
    files::digest,
    random::Key,
    runs::RewardProgram,
};

/// An option with one of these in its name says where the program writes.
const OUTPUT_OPTION_PARTS: [&str; 4] = ["log", "out", "output", "cache"];

/// Each of the config's reward programs as it is now, in the order of `rewards`. Built-in rewards have no entry.
pub fn digest_programs(config: &TrainConfig) -> Result<Vec<RewardProgram>> {
    let mut programs = Vec::new();
    for reward in config.rewards.iter() {
        programs.extend(digest_program(reward)?);
    }
    Ok(programs)
}

/// A reward's program as it is now, unless the reward is built in.
pub fn digest_program(reward: &Reward) -> Result<Option<RewardProgram>> {
    let Some(command) = &reward.0.command else { return Ok(None) };

    let mut files = IndexMap::new();
    for (name, path) in files_of_reward(reward) {
        files.insert(name, digest([path])?);
    }
    Ok(Some(RewardProgram { command: command.clone(), files }))
}

/// A hash of when the programs' files were written. Unlike their digests, it is quick however large they are.
pub fn programs_version(config: &TrainConfig) -> Key {
    let mut version = Key::default();
    for reward in config.rewards.iter() {
        for path in files_of_reward(reward).values() {
            let written_at = path.metadata().and_then(|metadata| metadata.modified()).ok();
            version = version.named(&format!("{written_at:?}"));
        }
    }
    version
}

fn files_of_reward(Reward(settings): &Reward) -> IndexMap<String, PathBuf> {
    let directory = settings.directory.as_deref().unwrap_or(Path::new("."));
    files_of(settings.command.as_deref().unwrap_or_default(), directory)
}

/// The files of a command that runs in `directory`, by their names.
fn files_of(command: &str, directory: &Path) -> IndexMap<String, PathBuf> {
    let words = shlex::split(command).unwrap_or_default();
    let Some((program, arguments)) = words.split_first() else {
        return IndexMap::new();
    };

    let mut named = Vec::new();
    add_named_files(arguments, directory, &mut named);

    // An upgrade of `python3` is no change of `python3 reward.py`.
    let mut files = IndexMap::new();
    if let Some(path) = find_program(program, directory) {
        let is_interpreter = !named.is_empty() && is_installed_binary(&path, directory);
        if !is_interpreter {
            files.insert(program.clone(), path);
        }
        // A program that is given by its path may be a Python script, whose imports count too.
        if program.contains('/') && !is_interpreter {
            named.push(program.into());
        }
    }

    let imported = imported_files(&named, directory);
    for name in named.into_iter().chain(imported) {
        files.insert(name.to_string_lossy().into(), directory.join(name));
    }
    files
}

/// Adds the files that these arguments name for the program to read. Those that it writes change by themselves.
fn add_named_files(arguments: &[String], directory: &Path, named: &mut Vec<PathBuf>) {
    let mut previous = "";
    for argument in arguments {
        let (option, value) = argument.split_once('=').unwrap_or((previous, argument));
        let is_python_module = previous == "-m";
        previous = argument;

        if is_python_module {
            named.extend(module_files(argument, Path::new(""), directory));
        } else if is_input_file(argument, option, directory) {
            named.push(argument.into());
        } else if is_input_file(value, option, directory) {
            named.push(value.into());
        } else {
            // The argument may be a command itself, as in `sh -c 'python3 reward.py'`.
            let inner_words = shlex::split(argument).unwrap_or_default();
            if inner_words.len() > 1 {
                add_named_files(&inner_words, directory, named);
            }
        }
    }
}

/// Whether `word`, which follows `option`, is a file that is neither a log nor a stream such as /dev/stderr.
fn is_input_file(word: &str, option: &str, directory: &Path) -> bool {
    let path = directory.join(word);
    // /dev/shm holds ordinary files.
    let is_stream = path.starts_with("/dev") && !path.starts_with("/dev/shm");
    let is_log = path.extension().is_some_and(|extension| extension == "log");
    let is_redirected = option.ends_with('>');
    let is_output = option.starts_with('-') && option.split(['-', '_']).any(|part| OUTPUT_OPTION_PARTS.contains(&part));

    path.is_file() && !(is_stream || is_log || is_redirected || is_output)
}

/// The file that runs as `program`. As in a shell, a bare name is looked up in PATH.
fn find_program(program: &str, directory: &Path) -> Option<PathBuf> {
    if program.contains('/') {
        let path = directory.join(program);
        return path.is_file().then_some(path);
    }

    let search_path = env::var_os("PATH")?;
    let mut candidates = env::split_paths(&search_path).map(|folder| directory.join(folder).join(program));
    candidates.find(|path| path.is_file())
}

/// Whether this is a compiled program from outside `directory`. A virtual environment only links to its Python.
fn is_installed_binary(path: &Path, directory: &Path) -> bool {
    let mut start = [0; 4];
    let is_read = File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    if is_read && start.starts_with(b"#!") {
        return false;
    }

    match (path.canonicalize(), directory.canonicalize()) {
        (Ok(path), Ok(directory)) => !path.starts_with(directory),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_files_are_those_that_it_names_or_imports_and_does_not_write() {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("reward.py", "import json, checks as c  # import unused\nfrom graders.style import tone, LIMIT\n"),
            ("checks.py", "def f():\n    import reward\n"),
            ("unused.py", ""),
            ("graders/__init__.py", ""),
            ("graders/__main__.py", "from . import words\n"),
            ("graders/style/tone.py", "from ..words import (\n    LIST,\n)\n"),
            ("graders/words.py", ""),
            ("run.sh", "#!/bin/sh\n"),
            ("my rules.json", ""),
            ("calls.log", ""),
            ("seen.jsonl", ""),
        ] {
            let path = folder.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }

        let imported = "checks.py graders/__init__.py graders/style/tone.py graders/words.py reward.py";
        for (command, expected) in [
            ("sh reward.py", imported),
            ("sh -c 'python3 reward.py 2> seen.jsonl'", imported),
            ("sh -m graders", "graders/__init__.py graders/__main__.py graders/words.py"),
            ("./run.sh --rules='my rules.json' calls.log /dev/null", "./run.sh my rules.json"),
            ("sh run.sh --log-file seen.jsonl --cache=seen.jsonl missing.txt .", "run.sh"),
            ("sh -c 'echo 1'", "sh"),
        ] {
            let mut names: Vec<_> = files_of(command, folder.path()).into_keys().collect();
            names.sort();
            assert_eq!(names.join(" "), expected, "{command}");
        }
    }
}
