//! Tests of the server, started by `serve` and from the workbench, each on a loopback port of its own.

mod applications;
mod named_mixes;

use std::{
    fs::File,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::{Child, Stdio},
};

use serde_json::{Value, json};

use crate::{support::*, terminal::Terminal};

const MIX: &str =
    "--model @models/llama --adapter a=@adapters/llama-lora --adapter b=@adapters/llama-dora --scale a=0.5";
const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";

/// A server's address, and its process if that is to be ended with it.
struct Server {
    address: String,
    process: Option<Child>,
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}

struct Response {
    status: u16,
    body: String,
}

impl Server {
    fn start(project: &Project, words: &str) -> Self {
        let log = File::create(project.path("server.log")).unwrap();
        let mut command = project.command(&format!("serve {words} --port 0 --json"));
        let mut process = command.stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let stdout = process.stdout.take().unwrap();
        let printed = serde_json::Deserializer::from_reader(stdout).into_iter::<Value>().next().unwrap().unwrap();
        let address = address_in(printed["url"].as_str().unwrap()).unwrap();
        Self { address, process: Some(process) }
    }

    /// Sends a request. `headers` are whole lines, and may replace `Host` and `Content-Length`.
    fn send(&self, path: &str, headers: &str, body: &str) -> TcpStream {
        let mut defaults = String::new();
        if !headers.contains("Host") {
            defaults += &format!("Host: {}\r\n", self.address);
        }
        if !headers.contains("Content-Length") {
            defaults += &format!("Content-Length: {}\r\n", body.len());
        }
        let method = if body.is_empty() { "GET" } else { "POST" };

        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.write_all(format!("{method} {path} HTTP/1.0\r\n{defaults}{headers}\r\n{body}").as_bytes()).unwrap();
        stream
    }

    /// Sends a request, and reads the whole response.
    fn call(&self, path: &str, headers: &str, body: &str) -> Response {
        let mut response = String::new();
        self.send(path, headers, body).read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        Response { status: head[9..12].parse().unwrap(), body: body.into() }
    }

    #[track_caller]
    fn json(&self, path: &str, body: &Value) -> Value {
        let Response { status, body: text } = self.call(path, "", &body.to_string());
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// Asks for a stream, and gives its chunks.
    #[track_caller]
    fn chunks(&self, path: &str, mut body: Value) -> Vec<Value> {
        body["stream"] = true.into();
        let events = self.call(path, "", &body.to_string()).body;
        let mut lines: Vec<_> = events.lines().filter_map(|line| line.strip_prefix("data: ")).collect();
        assert_eq!(lines.pop(), Some("[DONE]"), "{events}");
        lines.into_iter().map(|chunk| serde_json::from_str(chunk).unwrap()).collect()
    }

    fn reply(&self, prompt: &str, fields: Value) -> Value {
        self.json(CHAT, &chat(prompt, fields))["choices"][0]["message"]["content"].clone()
    }
}

/// The first `127.0.0.1:PORT` in a text.
fn address_in(text: &str) -> Option<String> {
    let start = text.find("127.0.0.1:")?;
    let (address, _) = text[start..].split_once('/')?;
    Some(address.into())
}

/// A greedy request for 8 tokens, with further `fields`.
fn chat(prompt: &str, fields: Value) -> Value {
    let mut body = json!({"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 8});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

#[test]
fn each_model_and_set_of_scales_replies_as_generate_does_however_many_ask_at_once() {
    let project = Project::empty();
    let server = Server::start(&project, MIX);
    let listed: Value = serde_json::from_str(&server.call("/v1/models", "", "").body).unwrap();
    let names: Vec<_> = listed["data"].as_array().unwrap().iter().map(|model| model["id"].clone()).collect();
    assert_eq!(names, ["mix", "base", "a", "b"]);

    let cases = [
        (json!({"model": "mix"}), ""),
        (json!({"model": "base"}), "--scale a=0 --scale b=0"),
        (json!({"model": "a"}), "--scale a=1 --scale b=0"),
        (json!({"scales": ["b=-1", "a:*.v_proj=3"]}), "--scale b=-1 --scale a:*.v_proj=3"),
        (json!({"temperature": 1.5, "seed": 7, "top_k": 20}), "--temperature 1.5 --seed 7 --top-k 20"),
    ];
    let mut expected = Vec::new();
    for (_, flags) in &cases {
        let text = project.json(&format!("generate {MIX} {flags} --prompt hello --max-new-tokens 8"))["text"].clone();
        assert!(!expected.contains(&text));
        expected.push(text);
    }

    std::thread::scope(|scope| {
        for ((fields, _), expected) in cases.iter().zip(&expected).cycle().take(64) {
            scope.spawn(|| assert_eq!(server.reply("hello", fields.clone()), *expected));
        }
    });
}

#[test]
fn a_stream_adds_up_to_the_whole_reply_with_its_usage_and_log_probabilities() {
    let project = Project::new("system_prompt: Be brief.");
    let server = Server::start(&project, "");
    let fields = json!({"logprobs": true, "top_logprobs": 2});
    let whole = server.json(CHAT, &chat("hello", fields));
    let choice = &whole["choices"][0];
    assert_eq!(choice["finish_reason"], "length");
    assert_eq!(whole["usage"]["completion_tokens"], 8);
    let tokens = choice["logprobs"]["content"].as_array().unwrap();
    assert_eq!(tokens.len(), 8);
    assert!(tokens.iter().all(|token| token["logprob"] == token["top_logprobs"][0]["logprob"]));

    let chunks = server.chunks(CHAT, chat("hello", json!({"stream_options": {"include_usage": true}})));
    let text: String = chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str()).collect();
    assert_eq!(json!(text), choice["message"]["content"]);
    assert_eq!(chunks.last().unwrap()["usage"], whole["usage"]);

    let with_system =
        |text| json!({"messages": [{"role": "system", "content": text}, {"role": "user", "content": "hello"}]});
    assert_eq!(server.json(CHAT, &chat("", with_system("Be brief.")))["usage"], whole["usage"]);
    assert_ne!(server.json(CHAT, &chat("", with_system("No.")))["usage"], whole["usage"]);

    let stop = text.chars().rfind(char::is_ascii_alphabetic).unwrap().to_string();
    let stopped = &server.json(CHAT, &chat("hello", json!({"stop": stop})))["choices"][0];
    assert_eq!(stopped["message"]["content"], text[..text.find(&stop).unwrap()]);
    assert_eq!(stopped["finish_reason"], "stop");

    let completed = server.json(TEXT, &json!({"prompt": [5, 6, 7], "max_tokens": 2, "temperature": 0}));
    assert_eq!(completed["usage"], json!({"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}));
}

#[test]
fn each_adapter_is_served_in_its_own_prompt_format() {
    let project = Project::new("max_steps: 1\nval_rows: 0");
    project.write("rows.csv", "q,topic,a\nwhy,rain,green\n");
    let columns = |template: &str| json!({"prompt_template": template, "completion": "a"});
    for (run, settings) in [
        ("one", format!("columns={} --set system_prompt=Tidy", columns("Q:{q}="))),
        ("two", format!("columns={}", columns("On_{topic},{q}"))),
    ] {
        project.json(&format!("train --run-dir {run} --set data_dir=rows.csv --set {settings}"));
    }
    let server = Server::start(&project, "--model @models/llama --adapter one --adapter two");
    let prompt_of =
        |message: &str, fields: Value| server.json(CHAT, &chat(message, fields))["usage"]["prompt_tokens"].clone();

    let messages = json!([{"role": "system", "content": "Tidy"}, {"role": "user", "content": "Q:noon="}]);
    let of_one = prompt_of("", json!({"model": "base", "messages": messages}));
    assert_eq!(prompt_of("noon", json!({"model": "one"})), of_one);
    assert_eq!(prompt_of("Q:noon=", json!({"model": "mix"})), of_one);

    let of_two = prompt_of("On_river,noon", json!({"model": "base"}));
    assert_ne!(of_one, of_two);
    assert_eq!(prompt_of("topic: river\nq: noon", json!({"model": "two"})), of_two);
    assert_eq!(prompt_of("noon", json!({"scales": ["one=0"], "fields": {"topic": "river"}})), of_two);

    let refusal = server.call(CHAT, "", &chat("q: noon", json!({"model": "two"})).to_string());
    assert!(refusal.status == 400 && refusal.body.contains("lacks `topic`"), "{}", refusal.body);
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name_in_the_shape_of_openais_errors() {
    let project = Project::empty();
    let server = Server::start(&project, MIX);
    for (fields, status, parameter) in [
        (json!({"n": 0}), 400, "n"),
        (json!({"n": 129}), 400, "n"),
        (json!({"n": 128, "max_tokens": 400, "logprobs": true, "top_logprobs": 20}), 400, "logprobs"),
        (json!({"best_of": 2}), 400, "best_of"),
        (json!({"echo": true}), 400, "echo"),
        (json!({"tools": [{"type": "function", "function": {"name": "note"}}]}), 400, "tools"),
        (json!({"tool_choice": "required"}), 400, "tool_choice"),
        (json!({"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "n"}}]}]}), 400, "messages"),
        (json!({"response_format": {"type": "yaml"}}), 400, "response_format"),
        (json!({"structured_outputs": {"json": {"type": "array", "uniqueItems": true}}}), 400, "structured_outputs"),
        (json!({"structured_outputs": {"grammar": "root ::= 'a'"}}), 400, "structured_outputs"),
        (json!({"response_format": {"type": "json_object"}, "stop": "}"}), 400, "stop"),
        (json!({"messages": [{"role": "assistant", "content": "So", "prefix": true}]}), 400, "messages"),
        (json!({"verbosity": "low"}), 400, "verbosity"),
        (json!({"logit_bias": {"387": 1}}), 400, "logit_bias"),
        (json!({"presence_penalty": 3}), 400, "presence_penalty"),
        (json!({"reasoning_effort": "some"}), 400, "reasoning_effort"),
        (json!({"chat_template_kwargs": {"tools": []}}), 400, "chat_template_kwargs"),
        (json!({"temperature": -1}), 400, "temperature"),
        (json!({"max_tokens": 0}), 400, "max_tokens"),
        (json!({"max_tokens": 100_000}), 400, "messages"),
        (json!({"messages": [{"role": "user", "content": "word ".repeat(600)}]}), 400, "messages"),
        (json!({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}), 400, "messages"),
        (json!({"scales": ["c=1"]}), 400, "scales"),
        (json!({"model": "gpt-4"}), 404, "model"),
    ] {
        let Response { status: found, body } = server.call(CHAT, "", &chat("hello", fields).to_string());
        let error = &serde_json::from_str::<Value>(&body).unwrap()["error"];
        assert_eq!(found, status, "{body}");
        assert_eq!(error["param"], parameter, "{body}");
        assert!(error["message"].is_string(), "{body}");
    }
    assert_eq!(server.call(CHAT, "", "{").status, 400);
    assert_eq!(server.call(CHAT, "Content-Length: 5000000\r\n", "{").status, 413);
    assert_eq!(server.call("/v1/embeddings", "", "{}").status, 404);
}

#[test]
fn only_a_caller_with_the_key_and_no_web_page_is_let_in() {
    let project = Project::empty();
    project.fails(&format!("serve {MIX} --host 0.0.0.0 --port 0"), 2, "--api-key");
    let server = Server::start(&project, &format!("{MIX} --api-key secret"));
    let key = "Authorization: Bearer secret\r\n";
    for (headers, status) in [
        (String::new(), 401),
        ("Authorization: Bearer secre\r\n".into(), 401),
        (key.into(), 200),
        (format!("{key}Host: localhost:9\r\n"), 200),
        (format!("{key}Host: pages.example\r\n"), 403),
        (format!("{key}Origin: https://pages.example\r\n"), 403),
    ] {
        assert_eq!(server.call("/v1/models", &headers, "").status, status, "{headers}");
    }
}

#[test]
fn clients_that_stall_or_leave_take_no_places() {
    let project = Project::empty();
    let server = Server::start(&project, MIX);
    let stalled: Vec<_> = (0..300).map(|_| server.send(CHAT, "Content-Length: 9\r\n", "{")).collect();
    assert!(server.reply("hello", json!({})).is_string());
    drop(stalled);

    // More streams than there are places, each of which is left after its first chunk.
    let long = chat("hello", json!({"stream": true, "max_tokens": 480})).to_string();
    for _ in 0..300 {
        let mut lines = BufReader::new(server.send(CHAT, "", &long)).lines().map(Result::unwrap);
        assert!(lines.next().unwrap().contains("200"));
        assert!(lines.any(|line| line.starts_with("data: ")));
    }
    assert!(server.reply("hello", json!({})).is_string());
}

#[test]
fn a_short_request_is_answered_behind_a_flood_that_has_taken_every_place() {
    let project = Project::empty();
    copy_tree(case("models/llama"), project.path("model"));
    project.edit_json("model/config.json", |config| config["max_position_embeddings"] = json!(32_768));
    // The stop token's logit is made 0, so that no reply ends before its limit.
    let stop_token = 2;
    project.edit_rows("model", "model.embed_tokens.weight", |row, values| {
        if row == stop_token {
            values.fill(0.0);
        }
    });
    let server = Server::start(&project, "--model ./model");
    let expected = server.reply("noon", json!({}));

    let send_long = |tokens: usize| {
        server.send(CHAT, "", &chat("hello", json!({"stream": true, "max_tokens": tokens})).to_string())
    };
    let status_of = |client: &TcpStream| BufReader::new(client).lines().next().unwrap().unwrap();
    let mut flood = Vec::new();
    for _ in 0..256 {
        let client = send_long(30_000);
        assert!(status_of(&client).contains("200"));
        flood.push(client);
    }

    // Of those that come beyond the limit, the longest gives way, and does so before its stream has begun.
    let longest = send_long(31_000);
    flood.extend((0..20).map(|_| send_long(30_000)));
    assert!(status_of(&longest).contains("429"));

    assert_eq!(server.reply("noon", json!({})), expected);
    assert_eq!(server.reply("noon", json!({"n": 2})), expected);
    let streamed = server.call(CHAT, "", &chat("noon", json!({"stream": true})).to_string());
    assert!(streamed.status == 200 && streamed.body.contains(r#""finish_reason":"length""#), "{}", streamed.body);
}

#[test]
fn the_workbenchs_server_follows_the_run_and_the_sliders_and_leaves_the_runs_numbers_alone() {
    let project = Project::new("max_steps: 120\nlearning_rate: 0.01\nval_rows: 3\nlora: {dropout: 0.1}");
    let mut terminal = Terminal::open(&project, "", &[]);
    terminal.press("3").sees("model.layers");
    terminal.press("S\x7f\x7f\x7f\x7f0\r");
    let server = Server { address: terminal.finds("the address", address_in), process: None };
    until_true("the weights", || server.call("/health", "", "").status == 200);
    let base = server.reply("hello", json!({"model": "base"}));

    terminal.press("1t");
    let run = project.only_run();
    while project.record(&run)["status"] != "finished" {
        let Response { status, body } = server.call(CHAT, "", &chat("hello", json!({"temperature": 1})).to_string());
        assert!([200, 503].contains(&status), "{body}");
    }

    assert!(project.read(&format!("{run}/worker.log")).contains("POST /v1/chat/completions 200"));
    project.json("train --run-dir alone");
    assert_eq!(project.adapter_bytes(&format!("{run}/adapter")), project.adapter_bytes("alone/adapter"));
    let trained = project.json("generate --adapter alone --prompt hello --max-new-tokens 8")["text"].clone();
    assert_ne!(trained, base);
    until_true("the trained reply", || server.reply("hello", json!({})) == trained);

    terminal.press("2m");
    until_true("the base's reply", || server.reply("hello", json!({})) == base);
    terminal.press("S").sees("the server has stopped");
    until("a closed port", || TcpStream::connect(&server.address).err());
}
