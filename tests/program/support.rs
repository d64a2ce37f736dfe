//! Helpers for the end-to-end tests. The main one is [`Project`], a temporary folder in which to run the binary.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    time::{Duration, Instant},
};

use serde_json::Value;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_loradeck");
/// One thread each, since the tests run side by side, and the same precision on every processor.
pub const PROCESSOR: [(&str, &str); 2] = [("RAYON_NUM_THREADS", "1"), ("LORADECK_KERNELS", "no-bf16")];
/// The repository's root folder.
pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The absolute path of a fixture in tests/reference/cases, such as `models/llama`.
pub fn case(path: &str) -> String {
    format!("{ROOT}/tests/reference/cases/{path}")
}

/// The absolute path of a model in tests/reference/families, such as `qwen35`.
pub fn family(name: &str) -> String {
    format!("{ROOT}/tests/reference/families/models/{name}")
}

/// Polls `ready` until it returns a value. Panics after a minute, naming `what` it was waiting for.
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

/// Polls until `is_ready` returns true, with the time limit of [`until`].
#[track_caller]
pub fn until_true(what: &str, mut is_ready: impl FnMut() -> bool) {
    until(what, || is_ready().then_some(()));
}

/// Sends a signal, named as `kill` names it, such as `TERM`.
pub fn signal(pid: u32, name: &str) {
    let status = Command::new("sh").args(["-c", &format!("kill -{name} {pid}")]).status().unwrap();
    assert!(status.success());
}

pub fn copy_tree(from: impl AsRef<Path>, to: impl AsRef<Path>) {
    let status = Command::new("cp").arg("-R").arg(from.as_ref()).arg(to.as_ref()).status().unwrap();
    assert!(status.success());
}

pub fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

/// The text of a JSONL file with these rows.
pub fn json_lines(rows: impl IntoIterator<Item = Value>) -> String {
    rows.into_iter().map(|row| format!("{row}\n")).collect()
}

/// The rows in the text of a JSONL file.
pub fn parse_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Runs a command with `--json`, asserts that it succeeds, and parses what it printed.
#[track_caller]
pub fn json_of(command: &mut Command) -> Value {
    let output = command.arg("--json").output().unwrap();
    assert!(output.status.success(), "{command:?} failed:\n{}", stderr(&output));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Replaces `@path`, at the start of a word or after `=`, with the fixture [`case`]`(path)`.
fn expand_fixture(word: &str) -> String {
    match word.split_once('@') {
        Some((start, path)) if start.is_empty() || start.ends_with('=') => format!("{start}{}", case(path)),
        _ => word.into(),
    }
}

/// A temporary working folder for the binary. All relative paths in its methods start there.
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
        for (name, value) in variables {
            self.variables.push((name.to_string(), value.to_string()));
        }
        self
    }

    /// A project with 20 train rows, 20 val rows, and a train.yaml for the tiny Llama that ends with `extra_lines`.
    pub fn new(extra_lines: &str) -> Self {
        let project = Self::empty();
        project.write("data/train.jsonl", fs::read(case("data/pairs/train.jsonl")).unwrap());
        project.write("data/val.jsonl", fs::read(case("data/chat/train.jsonl")).unwrap());
        project.configure(extra_lines);
        project
    }

    /// Replaces train.yaml with one for the tiny Llama. `extra_lines` begin at its line 3.
    pub fn configure(&self, extra_lines: &str) {
        let model = Value::from(case("models/llama"));
        self.write("train.yaml", format!("base_model: {model}\ndata_dir: data\n{extra_lines}\n"));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    /// A file's text, or an empty string if it cannot be read.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// The sorted names of a folder's entries, or none if the folder is missing.
    pub fn names(&self, folder: &str) -> Vec<String> {
        let Ok(entries) = fs::read_dir(self.path(folder)) else {
            return Vec::new();
        };

        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// A command that runs the binary offline and on the CPU, with `words` split at whitespace as its arguments. In a
    /// word, `@path` at the start or after `=` stands for the fixture [`case`]`(path)`.
    pub fn command(&self, words: &str) -> Command {
        self.command_of(BINARY.as_ref(), words)
    }

    /// A command as [`Self::command`] makes it, for another copy of the binary.
    pub fn command_of(&self, program: &Path, words: &str) -> Command {
        let mut command = Command::new(program);
        command.args(words.split_whitespace().map(expand_fixture));
        command.current_dir(self.folder.path()).stdin(Stdio::null());

        command
            .envs(PROCESSOR)
            .env("HF_HUB_OFFLINE", "1")
            .env("HF_HOME", self.path("hub"))
            .env("CUDA_VISIBLE_DEVICES", "")
            .envs(self.variables.clone());
        command
    }

    /// Runs the binary with `--json`, asserts that it succeeds, and parses what it printed.
    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        json_of(&mut self.command(words))
    }

    /// Runs the binary, asserts that it exits with `status` and that its stderr contains `expected`, and returns its
    /// stderr. A `status` of 0 checks a warning.
    #[track_caller]
    pub fn fails(&self, words: &str, status: i32, expected: &str) -> String {
        let output = self.command(words).output().unwrap();
        let error_output = stderr(&output);
        assert!(
            output.status.code() == Some(status) && error_output.contains(expected),
            "`{words}` gave {} and said:\n{error_output}",
            output.status
        );
        error_output
    }

    /// Starts the binary in the background, discarding its output.
    pub fn spawn(&self, words: &str) -> Child {
        self.command(words).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    }

    /// The rows of a run's metrics.jsonl that have `key`. A half-written last line is skipped.
    pub fn rows(&self, run: &str, key: &str) -> Vec<Value> {
        let text = self.read(&format!("{run}/metrics.jsonl"));
        let rows = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        rows.filter(|row| row.get(key).is_some()).collect()
    }

    /// Waits until a run has logged the loss of `step` or of a later step.
    #[track_caller]
    pub fn await_step(&self, run: &str, step: u64) {
        until_true(&format!("step {step}"), || {
            let rows = self.rows(run, "loss");
            rows.last().is_some_and(|row| row["step"].as_u64() >= Some(step))
        });
    }

    /// A run's run.json, or null if it has none yet.
    pub fn record(&self, run: &str) -> Value {
        serde_json::from_str(&self.read(&format!("{run}/run.json"))).unwrap_or_default()
    }

    pub fn adapter_bytes(&self, folder: &str) -> Vec<u8> {
        fs::read(self.path(folder).join("adapter_model.safetensors")).unwrap()
    }

    /// Rewrites a JSON file as `edit` changes it.
    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut value = serde_json::from_str(&self.read(name)).unwrap();
        edit(&mut value);
        self.write(name, value.to_string());
    }

    /// Rewrites each row of a model's matrix of f32 values as `edit` changes it. It is given the row's index.
    pub fn edit_rows(&self, model: &str, tensor: &str, edit: impl Fn(usize, &mut [f32])) {
        use loradeck::candle_core::{DType, Device, Tensor, safetensors};

        let path = self.path(model).join("model.safetensors");
        let mut tensors = safetensors::load(&path, &Device::Cpu).unwrap();
        let mut rows = tensors[tensor].to_dtype(DType::F32).unwrap().to_vec2::<f32>().unwrap();
        for (index, row) in rows.iter_mut().enumerate() {
            edit(index, row);
        }

        tensors.insert(tensor.into(), Tensor::new(rows, &Device::Cpu).unwrap());
        safetensors::save(&tensors, path).unwrap();
    }

    /// Makes a named pipe, which holds up a command that reads it until something is written to it.
    pub fn make_pipe(&self, name: &str) {
        let _ = fs::remove_file(self.path(name));
        let status = Command::new("mkfifo").arg(self.path(name)).status().unwrap();
        assert!(status.success());
    }

    /// Waits for a run to appear under `runs`, and returns its relative path.
    pub fn only_run(&self) -> String {
        let name = until("a run", || self.names("runs").pop());
        format!("runs/{name}")
    }
}

/// Empties a project's queue and stops its runs when it is dropped, so that a failed test leaves no process behind.
pub struct StopOnDrop<'a>(pub &'a Project);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        let project = self.0;
        let try_command = |words: &str| project.command(words).output().is_ok_and(|output| output.status.success());
        while try_command("queue cancel 1 runs") {}

        // Each run is named, because a bare `stop` refuses to choose among several. That one finds a run of a sweep.
        for name in project.names("runs") {
            if project.path(&format!("runs/{name}/lock")).exists() {
                try_command(&format!("stop runs/{name}"));
            }
        }
        try_command("stop");
    }
}

/// Asserts that two JSON numbers agree within a relative `tolerance`.
#[track_caller]
pub fn assert_close(found: &Value, expected: &Value, tolerance: f64, what: &str) {
    let found = found.as_f64().unwrap();
    let expected = expected.as_f64().unwrap();
    assert!(
        (found - expected).abs() <= tolerance * expected.abs() + 1e-12,
        "{what} is {found}, and should be {expected}"
    );
}
