//! Tests of the named mixes that the server offers as models.

use serde_json::{Value, json};

use super::{Server, address_in};
use crate::{support::*, terminal::Terminal};

fn models(server: &Server) -> Vec<Value> {
    let listed: Value = serde_json::from_str(&server.call("/v1/models", "", "").body).unwrap();
    listed["data"].as_array().into_iter().flatten().map(|model| model["id"].clone()).collect()
}

fn generated(project: &Project, flags: &str) -> Value {
    project.json(&format!("generate {flags} --prompt hello --max-new-tokens 8"))["text"].clone()
}

#[test]
fn each_named_mix_is_a_model_with_its_own_scales_and_prompt_format() {
    let project = Project::new("max_steps: 2\nval_rows: 2\nsystem_prompt: Answer as a pirate would.");
    project.json("train --run-dir pirate");
    project.configure("");

    let lora = case("adapters/llama-lora");
    let save = |name: &str, mix: Value| project.write(&format!("mix.{name}.yaml"), mix.to_string());
    save("half", json!({"adapters": {"a": {"path": lora, "scale": 0.5}, "off": {"path": "./pirate", "muted": true}}}));
    save("pirate", json!({"adapters": {"a": {"path": "./pirate"}, "b": {"path": lora, "scale": 0.5}}}));
    save("broken", json!({"adapters": {"a": {"path": "./gone"}}}));
    save("elsewhere", json!({"model": case("models/qwen3"), "adapters": {"a": {"path": lora}}}));
    save("dora", json!({"adapters": {"a": {"path": lora}}}));

    assert_eq!(models(&Server::start(&project, "--model @models/llama")), ["mix", "base"]);
    let server = Server::start(&project, "--adapter dora=@adapters/llama-dora");
    assert_eq!(models(&server), ["mix", "base", "dora", "half", "pirate"]);
    for name in ["broken", "elsewhere", "dora"] {
        until_true(name, || project.read("server.log").contains(&format!("the mix `{name}` is not served")));
    }

    let half = server.reply("hello", json!({"model": "half"}));
    let pirate = server.reply("hello", json!({"model": "pirate"}));
    assert_eq!(half, generated(&project, "--mix half"));
    assert_eq!(pirate, generated(&project, "--mix pirate"));
    assert_ne!(pirate, generated(&project, "--mix pirate --set system_prompt=null"));

    let scaled = server.reply("hello", json!({"model": "half", "scales": ["a=-1"]}));
    assert_eq!(scaled, generated(&project, "--mix half --scale a=-1"));
    assert_ne!(scaled, half);
}

#[test]
fn the_workbenchs_server_offers_a_mix_once_it_is_saved_and_not_as_the_sliders_go_on() {
    let project = Project::new("val_rows: 2");
    let mut terminal = Terminal::open(&project, "--adapter a=@adapters/llama-lora --scale a=0.5", &[]);
    terminal.press("2").sees("by projection");
    terminal.press("S\x7f\x7f\x7f\x7f0\r");
    let server = Server { address: terminal.finds("the address", address_in), process: None };
    until_true("the weights", || server.call("/health", "", "").status == 200);

    terminal.press("Mhalf\r");
    until_true("the new model", || models(&server) == ["mix", "base", "a", "half"]);
    let half = generated(&project, "--mix half");
    terminal.press("d");
    until_true("the adapter's removal", || models(&server) == ["mix", "base", "half"]);
    assert_eq!(server.reply("hello", json!({"model": "half"})), half);
    assert_ne!(server.reply("hello", json!({})), half);

    std::fs::remove_file(project.path("mix.half.yaml")).unwrap();
    until_true("the mix's removal", || models(&server) == ["mix", "base"]);
}
