//! Tests of model downloads, against a mock Hugging Face hub that the test serves on the loopback address.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
};

use crate::support::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves the tiny Llama as `open/model`, and as `gated/model` to the token `secret`. The first download of the weights
/// is cut short. Returns the server's URL and a log of the requests that it has received.
fn start_mock_hub() -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let requests = Arc::new(Mutex::new(Vec::<String>::new()));
    let (address, log) = (format!("http://{}", listener.local_addr().unwrap()), requests.clone());
    std::thread::spawn(move || {
        let mut has_broken = false;
        for mut stream in listener.incoming().flatten() {
            let lines: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let request = lines.join("\n");
            let path = lines[0].split(' ').nth(1).unwrap();
            let name = path.rsplit('/').next().unwrap();
            let from =
                request.split_once("bytes=").map_or(0, |(_, rest)| rest.split('-').next().unwrap().parse().unwrap());
            let (head, body) = match std::fs::read(case(&format!("models/llama/{name}"))) {
                _ if path.starts_with("/gated") && !request.contains("Bearer secret") => {
                    ("401 No\r\nx-error-code: GatedRepo".into(), Vec::new())
                }
                Ok(_) if path.contains("/resolve/") && !path.starts_with("/absent") => (
                    format!(
                        "307 Elsewhere\r\nlocation: /files/{name}\r\nx-repo-commit: {COMMIT}\r\nx-linked-etag: \"{}\"",
                        name.replace('.', "-")
                    ),
                    Vec::new(),
                ),
                Ok(bytes) if path.starts_with("/files") => {
                    (if from > 0 { "206 Part" } else { "200 OK" }.into(), bytes[from..].to_vec())
                }
                _ => ("404 Not Found".into(), Vec::new()),
            };
            let is_get = request.starts_with("GET");
            let breaks = is_get && body.len() > 100_000 && !std::mem::replace(&mut has_broken, true);
            let head = format!("HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
            log.lock().unwrap().push(request);
            let _ = stream.write_all(
                &[head.as_bytes(), &body[..if breaks { 100_000 } else { body.len() * usize::from(is_get) }]].concat(),
            );
        }
    });
    (address, requests)
}

#[test]
fn an_interrupted_download_resumes_into_the_hugging_face_cache() {
    let project = Project::empty();
    let (address, requests) = start_mock_hub();
    let generate = |model: &str, token: &str| {
        let mut command = project.command(&format!("generate --prompt a --max-new-tokens 3 --model {model}"));
        command
            .env_remove("HF_HUB_OFFLINE")
            .env_remove("HF_HUB_CACHE")
            .env("HF_ENDPOINT", &address)
            .env("HF_TOKEN", token)
            .env("NO_PROXY", "*")
            .output()
            .unwrap()
    };
    assert!(stderr(&generate("open/model", "")).contains("model.safetensors broke off"));
    assert_eq!(generate("open/model", "").stdout, generate("@models/llama", "").stdout);
    assert!(requests.lock().unwrap().iter().any(|request| request.contains("bytes=100000-")));
    assert_eq!(project.read("hub/hub/models--open--model/refs/main"), COMMIT);
    assert!(project.path(&format!("hub/hub/models--open--model/snapshots/{COMMIT}/model.safetensors")).is_symlink());

    let request_count = requests.lock().unwrap().len();
    assert!(generate("open/model", "").status.success() && requests.lock().unwrap().len() == request_count);
    assert!(stderr(&generate("gated/model", "")).contains("`gated/model` is gated: accept its terms"));
    assert!(generate("gated/model", "secret").status.success());
    assert!(stderr(&generate("absent/model", "")).contains("is no folder here, and the hub has no config.json"));
}
