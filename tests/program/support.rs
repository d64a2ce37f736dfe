//! A folder in which to run the program on the tiny reference models.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    time::{Duration, Instant},
};

use serde_json::Value;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_loradeck");
pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub fn case(path: &str) -> String {
    format!("{ROOT}/tests/reference/cases/{path}")
}

/// Waits until `ready` gives something. The limit only ends a test that has failed.
#[track_caller]
pub fn until<T>(what: &str, mut ready: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = ready() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub fn signal(pid: u32, name: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{name} {pid}")]).status().unwrap().success());
}

pub fn copy_tree(from: impl AsRef<Path>, to: impl AsRef<Path>) {
    assert!(Command::new("cp").arg("-R").args([from.as_ref(), to.as_ref()]).status().unwrap().success());
}

pub fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

/// The one JSON object that a command that went well has printed.
#[track_caller]
pub fn json_of(command: &mut Command) -> Value {
    let output = command.arg("--json").output().unwrap();
    assert!(output.status.success(), "{command:?} failed:\n{}", stderr(&output));
    serde_json::from_slice(&output.stdout).unwrap()
}

pub struct Project {
    folder: TempDir,
    /// Environment variables for the program.
    variables: Vec<(String, String)>,
}

impl Project {
    pub fn empty() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), variables: Vec::new() }
    }

    /// Sets environment variables for every command from now on.
    pub fn with(mut self, variables: &[(&str, &str)]) -> Self {
        self.variables.extend(variables.iter().map(|(name, value)| (name.to_string(), value.to_string())));
        self
    }

    /// A train.yaml for the tiny Llama, with `more` lines, and 20 train and 20 val rows.
    pub fn new(more: &str) -> Self {
        let project = Self::empty();
        project.write("data/train.jsonl", fs::read(case("data/pairs/train.jsonl")).unwrap());
        project.write("data/val.jsonl", fs::read(case("data/chat/train.jsonl")).unwrap());
        project.configure(more);
        project
    }

    pub fn configure(&self, more: &str) {
        self.write(
            "train.yaml",
            format!("base_model: {}\ndata_dir: data\n{more}\n", Value::from(case("models/llama"))),
        );
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn names(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The program with some words, of which `@path` is among the reference cases.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(BINARY);
        let word = |word: &str| {
            word.split_once('@')
                .filter(|(start, _)| start.is_empty() || start.ends_with('='))
                .map_or(word.into(), |(start, path)| format!("{start}{}", case(path)))
        };
        command.args(words.split_whitespace().map(word)).current_dir(self.folder.path()).stdin(Stdio::null());
        // One thread each, since the tests run side by side.
        command
            .env("RAYON_NUM_THREADS", "1")
            .env("HF_HUB_OFFLINE", "1")
            .env("HF_HOME", self.path("hub"))
            .env("CUDA_VISIBLE_DEVICES", "")
            .envs(self.variables.clone());
        command
    }

    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        json_of(&mut self.command(words))
    }

    /// Holds that a command ends with this status and says this, and gives all that it said.
    #[track_caller]
    pub fn fails(&self, words: &str, status: i32, expected: &str) -> String {
        let output = self.command(words).output().unwrap();
        let said = stderr(&output);
        assert!(
            output.status.code() == Some(status) && said.contains(expected),
            "`{words}` gave {} and said:\n{said}",
            output.status
        );
        said
    }

    pub fn spawn(&self, words: &str) -> Child {
        self.command(words).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    }

    /// The whole rows of a run's metrics that have `key`.
    pub fn rows(&self, run: &str, key: &str) -> Vec<Value> {
        let rows = self
            .read(&format!("{run}/metrics.jsonl"))
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect::<Vec<Value>>();
        rows.into_iter().filter(|row| row.get(key).is_some()).collect()
    }

    #[track_caller]
    pub fn await_step(&self, run: &str, step: u64) {
        until(&format!("step {step}"), || {
            self.rows(run, "loss").last().filter(|row| row["step"].as_u64() >= Some(step)).map(drop)
        });
    }

    pub fn record(&self, run: &str) -> Value {
        serde_json::from_str(&self.read(&format!("{run}/run.json"))).unwrap_or_default()
    }

    pub fn adapter_bytes(&self, folder: &str) -> Vec<u8> {
        fs::read(self.path(folder).join("adapter_model.safetensors")).unwrap()
    }

    /// The folder of the only run under `runs`.
    pub fn only_run(&self) -> String {
        until("a run", || self.names("runs").pop().map(|name| format!("runs/{name}")))
    }
}

#[track_caller]
pub fn assert_close(found: &Value, expected: &Value, tolerance: f64, what: &str) {
    let found = found.as_f64().unwrap();
    let expected = expected.as_f64().unwrap();
    assert!(
        (found - expected).abs() <= tolerance * expected.abs() + 1e-12,
        "{what} is {found}, and should be {expected}"
    );
}
