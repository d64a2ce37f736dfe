//! Tests of model downloads, against a mock Hugging Face hub that the test serves on the loopback address.

use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    process::Output,
    sync::{Arc, Mutex},
};

use serde_json::json;

use crate::support::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const LATER_COMMIT: &str = "89abcdef0123456789abcdef0123456789abcdef";
const CACHE: &str = "hub/hub/models--open--model";

/// What goes wrong with the next request for the weights.
#[derive(Clone, Copy)]
enum Fault {
    Status(&'static str),
    /// The connection closes after 100,000 bytes of the file.
    Break,
    /// Nothing comes after that many bytes, but the connection stays open.
    Stall,
}

#[derive(Default)]
struct State {
    requests: Vec<String>,
    /// The faults to come, the last one first.
    faults: Vec<Fault>,
    /// Whether a 404 says nothing about its cause, as a proxy's does not.
    has_bare_404: bool,
    /// Whether every connection is closed at once.
    is_down: bool,
    /// The commit of every branch, once that is no longer `COMMIT`.
    moved_to: Option<&'static str>,
    /// Whether the branches move to `LATER_COMMIT` as soon as one has been asked for.
    moves_when_asked: bool,
}

/// A hub under the path `/mirror` that serves the tiny Llama as `open/model`, in any subfolder of that, and as
/// `gated/model` to the token `secret`. `open/adapter` is an adapter for it.
struct Hub {
    address: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}/mirror", listener.local_addr().unwrap());
        let hub = Self { address, state: Arc::default() };

        let state = hub.state.clone();
        std::thread::spawn(move || {
            let mut stalled = Vec::new();
            for stream in listener.incoming().flatten() {
                if let Some(stream) = answer(stream, &mut state.lock().unwrap()) {
                    stalled.push(stream);
                }
            }
        });
        hub
    }

    /// How many of the requests so far contain `text`.
    fn count_requests(&self, text: &str) -> usize {
        let state = self.state.lock().unwrap();
        state.requests.iter().filter(|request| request.contains(text)).count()
    }

    fn run(&self, project: &Project, words: &str, variables: &[(&str, &str)]) -> Output {
        let mut command = project.command(words);
        for name in ["HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN"] {
            command.env_remove(name);
        }
        command.envs([("HF_ENDPOINT", &*self.address), ("NO_PROXY", "*"), ("HF_HUB_DOWNLOAD_TIMEOUT", "2")]);
        command.envs(variables.iter().copied()).output().unwrap()
    }

    /// A project that trains `open/model` from this hub for two steps.
    fn project(&self, extra_lines: &str) -> Project {
        let variables =
            [("HF_ENDPOINT", &*self.address), ("HF_HUB_OFFLINE", "0"), ("HF_HUB_CACHE", ""), ("NO_PROXY", "*")];
        let project = Project::new("").with(&variables);
        project.write("train.yaml", format!("base_model: open/model\ndata_dir: data\nmax_steps: 2\n{extra_lines}"));
        project
    }

    fn move_branches(&self) {
        self.state.lock().unwrap().moved_to = Some(LATER_COMMIT);
    }

    fn generate(&self, project: &Project, model: &str, variables: &[(&str, &str)]) -> Output {
        self.run(project, &format!("generate --prompt a --max-new-tokens 3 --model {model}"), variables)
    }
}

struct Response {
    /// The status, and any headers on further lines.
    head: String,
    body: Vec<u8>,
}

impl Response {
    fn empty(head: &str) -> Self {
        Self { head: head.into(), body: Vec::new() }
    }
}

/// The response to a request for the file `name` at `path`, when nothing goes wrong.
fn respond(request: &str, path: &str, name: &str, state: &State) -> Response {
    if path.starts_with("/gated") && !request.contains("Bearer secret") {
        return Response::empty("401 No\r\nx-error-code: GatedRepo");
    }

    let is_of_adapter = path.starts_with("/open/adapter") || path.starts_with("/files/adapter");
    let folder = if is_of_adapter { "adapters/llama-lora" } else { "models/llama" };
    if let Ok(bytes) = std::fs::read(case(&format!("{folder}/{name}"))) {
        if path.contains("/resolve/") && !path.starts_with("/absent") {
            let commit = path.split('/').find(|part| part.len() == 40).or(state.moved_to).unwrap_or(COMMIT);
            let etag = name.replace('.', "-");
            let headers =
                format!("location: /mirror/files/{name}\r\nx-repo-commit: {commit}\r\nx-linked-etag: \"{etag}\"");
            return Response::empty(&format!("307 Elsewhere\r\n{headers}"));
        }
        if path.starts_with("/files") {
            let from: usize = match request.split_once("bytes=") {
                Some((_, range)) => range.split('-').next().unwrap().parse().unwrap(),
                None => 0,
            };
            let status = if from > 0 { "206 Part" } else { "200 OK" };
            return Response { head: status.into(), body: bytes[from..].to_vec() };
        }
    }

    if state.has_bare_404 {
        return Response::empty("404 Not Found");
    }
    Response::empty("404 Not Found\r\nx-error-code: EntryNotFound")
}

/// Answers one request. Returns the connection if it is to stay open.
fn answer(mut stream: TcpStream, state: &mut State) -> Option<TcpStream> {
    let lines: Vec<_> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    if state.is_down {
        return None;
    }
    let request = lines.join("\n");
    let path = lines[0].split(' ').nth(1)?.strip_prefix("/mirror").unwrap_or("/nothing");
    let name = path.rsplit('/').next()?;
    let is_get = request.starts_with("GET");

    let mut fault = None;
    if path == "/files/model.safetensors" {
        fault = state.faults.pop_if(|fault| is_get || matches!(fault, Fault::Status(_)));
    }
    let Response { head, body } = match fault {
        Some(Fault::Status(status)) => Response::empty(status),
        _ => respond(&request, path, name, state),
    };

    if state.moves_when_asked && path.contains("/main/") {
        state.moved_to = Some(LATER_COMMIT);
    }

    let head = format!("HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
    let sent = if !is_get {
        0
    } else if fault.is_some() {
        body.len().min(100_000)
    } else {
        body.len()
    };
    state.requests.push(request);
    let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
    matches!(fault, Some(Fault::Stall)).then_some(stream)
}

#[test]
fn a_download_outlasts_a_busy_hub_a_break_and_a_stall() {
    let project = Project::empty();
    let hub = Hub::start();
    let expected = hub.generate(&project, "@models/llama", &[]).stdout;

    let faults =
        [Fault::Status("429 Slow\r\nretry-after: 0"), Fault::Status("503 Busy"), Fault::Stall, Fault::Status("400 No")];
    hub.state.lock().unwrap().faults = faults.into_iter().rev().collect();
    assert!(stderr(&hub.generate(&project, "open/model", &[])).contains("it answered 400 for model.safetensors"));

    hub.state.lock().unwrap().faults = vec![Fault::Break];
    assert_eq!(hub.generate(&project, "open/model", &[]).stdout, expected);
    assert_eq!(hub.count_requests("bytes=100000-"), 4);
    assert!(!project.names(&format!("{CACHE}/blobs")).concat().contains("incomplete"));
    assert_eq!(project.read(&format!("{CACHE}/refs/main")), COMMIT);
    assert!(project.path(&format!("{CACHE}/snapshots/{COMMIT}/model.safetensors")).is_symlink());

    // With everything cached, the hub is only asked where the branch is, by the headers of its config.
    hub.state.lock().unwrap().requests.clear();
    assert!(hub.generate(&project, "open/model", &[]).status.success());
    assert_eq!(hub.count_requests("/resolve/main/config.json"), 1);
    assert_eq!(hub.count_requests("/config.json"), hub.count_requests(""));

    assert_eq!(hub.generate(&project, "open/model/small/v1", &[]).stdout, expected);
    assert!(project.path(&format!("{CACHE}/snapshots/{COMMIT}/small/v1/config.json")).exists());
    let absent = hub.generate(&project, "absent/model", &[]);
    assert!(stderr(&absent).contains("is not a local folder, and the hub has no config.json"));
}

/// Whether a new project with these variables can use the gated model. A refusal must give its reason.
fn is_let_in(hub: &Hub, variables: &[(&str, &str)]) -> bool {
    let project = Project::empty();
    project.write("my-token", "secret\n");
    let output = hub.generate(&project, "gated/model", variables);
    assert!(output.status.success() || stderr(&output).contains("`gated/model` is gated: accept its terms"));
    output.status.success()
}

#[test]
fn the_token_comes_from_where_huggingface_hub_takes_it() {
    let hub = Hub::start();
    assert!(is_let_in(&hub, &[("HF_TOKEN", "secret")]));
    assert!(is_let_in(&hub, &[("HF_TOKEN_PATH", "my-token")]));
    assert!(!is_let_in(&hub, &[]));
    assert!(!is_let_in(&hub, &[("HF_TOKEN", "secret"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]));
}

#[test]
fn the_cache_works_without_the_hub_but_an_unknown_template_is_not_taken_for_none() {
    let project = Project::empty();
    let hub = Hub::start();
    hub.state.lock().unwrap().has_bare_404 = true;
    let expected = hub.generate(&project, "open/model", &[]).stdout;
    assert!(!expected.is_empty());
    assert!(!project.path(&format!("{CACHE}/.no_exist")).exists());

    hub.state.lock().unwrap().is_down = true;
    assert_eq!(hub.generate(&project, "open/model", &[]).stdout, expected);

    let snapshot = format!("{CACHE}/snapshots/{COMMIT}");
    let _ = std::fs::remove_file(project.path(&format!("{snapshot}/chat_template.jinja")));
    project.edit_json(&format!("{snapshot}/tokenizer_config.json"), |config| config["chat_template"] = ().into());
    for variables in [&[("HF_HUB_OFFLINE", "1")][..], &[]] {
        let refused = hub.generate(&project, "open/model", variables);
        assert!(stderr(&refused).contains("whether the model has a chat template"));
        assert!(hub.generate(&project, "open/model --set chat_template=none", variables).status.success());
    }
}

#[test]
fn an_adapter_gets_the_revision_that_it_names_or_a_warning() {
    let project = Project::empty();
    let hub = Hub::start();
    copy_tree(case("adapters/llama-lora"), project.path("adapter"));
    project.edit_json("adapter/adapter_config.json", |config| {
        config["base_model_name_or_path"] = "open/model".into();
        config["revision"] = "v2".into();
    });
    assert!(hub.run(&project, "generate --prompt a --max-new-tokens 1 --adapter adapter", &[]).status.success());
    assert!(hub.state.lock().unwrap().requests[0].contains("/open/model/resolve/v2/config.json"));

    project.edit_json("adapter/adapter_config.json", |config| config["revision"] = "f".repeat(40).into());
    let warned = hub.generate(&project, "open/model@v2 --adapter adapter", &[]);
    assert!(stderr(&warned).contains("was made for revision `ffff"));
}

#[test]
fn a_new_run_takes_the_newest_commit_and_an_old_one_keeps_its_own() {
    let hub = Hub::start();
    let project = hub.project("tokenizer: open/words");
    project.json("train --run-dir old --stop-at 1");
    hub.move_branches();
    assert_eq!(project.json("check")["commits"], json!({"open/model": LATER_COMMIT, "open/words": LATER_COMMIT}));

    // `check` has downloaded no weights, so without the hub only the old commit can be trained.
    hub.state.lock().unwrap().is_down = true;
    let without_hub = project.json("train --run-dir without-hub");
    assert!(without_hub["warnings"].to_string().contains("`open/model` is used at its cached commit, 0123456"));
    assert_eq!(project.record("without-hub")["model_revision"], COMMIT);

    hub.state.lock().unwrap().is_down = false;
    project.json("train --run-dir new");
    assert_eq!(project.record("new")["model_revision"], LATER_COMMIT);
    assert_eq!(project.read(&format!("{CACHE}/refs/main")), LATER_COMMIT);

    // Any use of the later commit would now have to download it again.
    for repository in ["model", "words"] {
        let snapshot = format!("hub/hub/models--open--{repository}/snapshots/{LATER_COMMIT}");
        std::fs::remove_dir_all(project.path(&snapshot)).unwrap();
    }
    let before = hub.count_requests(LATER_COMMIT);
    project.json("resume old");
    project.json("eval --adapter old");
    project.json("generate --model open/model --adapter old --prompt a --max-new-tokens 1");
    assert_eq!(project.json("export --format peft --adapter old --out exported")["revision"], COMMIT);
    assert_eq!(hub.count_requests(LATER_COMMIT), before);

    assert_eq!(project.json("check --set init_adapter=old")["commits"]["open/model"], COMMIT);
}

#[test]
fn a_model_with_no_adapter_follows_its_branch_while_the_hub_can_be_reached() {
    let hub = Hub::start();
    let project = hub.project("");
    let generate = "generate --model open/model --prompt a --max-new-tokens 1";
    let cached_commit = || project.read(&format!("{CACHE}/refs/main"));
    project.json(generate);
    hub.move_branches();

    // This loads no weights, so the cache must go on taking the commit that has them.
    project.json("targets --model open/model");
    hub.state.lock().unwrap().is_down = true;
    project.fails(generate, 0, "`open/model` is used at its cached commit, 0123456");
    assert_eq!(cached_commit(), COMMIT);

    hub.state.lock().unwrap().is_down = false;
    project.fails(generate, 0, "has a new commit on the hub");
    assert_eq!(cached_commit(), LATER_COMMIT);
    assert!(project.path(&format!("{CACHE}/snapshots/{LATER_COMMIT}/model.safetensors")).exists());
}

#[test]
fn an_adapter_on_the_hub_follows_its_branch() {
    let hub = Hub::start();
    let project = hub.project("init_adapter: open/adapter");
    let generate = "generate --adapter open/adapter --prompt a --max-new-tokens 1";
    project.json(generate);
    hub.move_branches();
    assert_eq!(project.json("check")["commits"]["open/adapter"], LATER_COMMIT);

    let branch = "hub/hub/models--open--adapter/refs/main";
    assert_eq!(project.read(branch), COMMIT);
    project.json(generate);
    assert_eq!(project.read(branch), LATER_COMMIT);
}

#[test]
fn a_sweep_has_one_commit_until_it_has_ended() {
    let hub = Hub::start();
    let project = hub.project("");
    hub.state.lock().unwrap().moves_when_asked = true;
    let sweep = || {
        project.json("sweep --grid seed=1,2");
        let folder = format!("runs/{}", project.names("runs").pop().unwrap());
        let commits = [1, 2].map(|seed| project.record(&format!("{folder}/seed={seed}"))["model_revision"].clone());
        (folder, commits)
    };

    let (folder, commits) = sweep();
    assert_eq!(commits, [COMMIT; 2]);
    std::fs::remove_dir_all(project.path(&format!("{folder}/seed=2"))).unwrap();
    assert_eq!(sweep(), (folder.clone(), commits));

    let (next_folder, commits) = sweep();
    assert_eq!(next_folder, format!("{folder}-2"));
    assert_eq!(commits, [LATER_COMMIT; 2]);
}
