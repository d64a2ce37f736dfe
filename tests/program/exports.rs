//! Tests of what an export replaces and leaves behind, and of what it tells other programs.

use std::{
    fs::{self, File},
    os::unix::process::ExitStatusExt,
};

use serde_json::{Value, json};

use crate::{support::*, terminal::Terminal};

const EXPORT: &str = "export --model @models/llama --adapter a=@adapters/llama-lora";

/// Replaces the first occurrence of some bytes in a file.
fn replace_bytes(project: &Project, name: &str, old: &str, new: &str) -> Vec<u8> {
    let mut bytes = fs::read(project.path(name)).unwrap();
    let start = bytes.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
    bytes.splice(start..start + old.len(), new.bytes());
    project.write(name, &bytes);
    bytes
}

#[test]
fn force_keeps_a_gguf_file_or_a_manifest_that_has_been_edited() {
    let project = Project::empty();
    for format in ["gguf", "gguf-adapter"] {
        let name = format!("{format}.gguf");
        let export = format!("{EXPORT} --format {format} --out {name} --force");
        project.json(&export);
        let written = fs::read(project.path(&name)).unwrap();

        let edited = replace_bytes(&project, &name, "content.strip()", "content.lower()");
        project.fails(&export, 2, "has been edited");
        assert!(fs::read(project.path(&name)).unwrap() == edited);

        let mut with_other_weight = written;
        *with_other_weight.last_mut().unwrap() ^= 1;
        project.write(&name, with_other_weight);
        project.fails(&export, 2, "has been edited");
    }

    let export = format!("{EXPORT} --format peft --out lora --force");
    project.json(&export);
    project.edit_json("lora/loradeck-export.json", |manifest| manifest["prompt"]["system_prompt"] = "Mine.".into());
    project.fails(&export, 2, "loradeck-export.json has been edited");
}

#[test]
fn force_moves_aside_the_files_of_an_export_that_has_no_checksums() {
    let project = Project::empty();
    let export = format!("{EXPORT} --format gguf --out a.gguf --force");
    project.json(&export);
    let old_file = replace_bytes(&project, "a.gguf", "loradeck.sha256", "loradeck.absent");
    let old_modelfile = "FROM \"\"\"./a.gguf\"\"\"\nSYSTEM \"\"\"Old.\"\"\"\n";
    project.write("Modelfile", old_modelfile);

    assert!(project.json(&export)["warning"].as_str().unwrap().contains("kept, as a.gguf.bak"));
    assert_eq!(project.names(""), ["Modelfile", "Modelfile.bak", "a.gguf", "a.gguf.bak"]);
    assert!(fs::read(project.path("a.gguf.bak")).unwrap() == old_file);
    assert_eq!(project.read("Modelfile.bak"), old_modelfile);
}

#[test]
fn no_modelfile_is_left_with_an_old_prompt_and_no_edit_of_one_is_lost() {
    let project = Project::empty();
    let export = |prompt: &str| format!("{EXPORT} --format gguf --out a.gguf --force --set system_prompt={prompt}");
    project.json(&export("First."));
    project.json(&export("Second."));
    assert_eq!(project.names(""), ["Modelfile", "a.gguf"]);
    assert!(project.read("Modelfile").contains("Second.") && !project.read("Modelfile").contains("First."));

    let written = project.read("Modelfile");
    let edited = written.clone() + "PARAMETER temperature 0\n";
    project.write("Modelfile", &edited);
    assert!(project.json(&export("Second."))["modelfile"].as_str().unwrap().ends_with("/Modelfile"));
    let file = fs::read(project.path("a.gguf")).unwrap();
    project.fails(&export("Third."), 2, "Modelfile has been edited");
    assert_eq!(project.read("Modelfile"), edited);
    assert!(fs::read(project.path("a.gguf")).unwrap() == file);

    project.write("Modelfile", &written);
    fs::remove_file(project.path("a.gguf")).unwrap();
    project.json(&export("Third.").replace("--force", ""));
    assert!(project.read("Modelfile").contains("Third."));
    assert_eq!(project.read("Modelfile.bak"), written);

    project.json(&format!("{EXPORT} --format gguf-adapter --out a.gguf --force"));
    assert_eq!(project.names(""), ["Modelfile.bak", "a.gguf"]);
}

/// A project with a model whose merged export waits midway, for as long as `model/tokenizer.model` is open for writing.
fn project_with_slow_model() -> Project {
    let project = Project::empty();
    copy_tree(case("models/llama"), project.path("model"));
    project.make_pipe("model/tokenizer.model");
    project
}

const SLOW_EXPORT: &str = "export --model ./model --format merged --out out";

fn hidden_names(project: &Project) -> Vec<String> {
    project.names("").into_iter().filter(|name| name.starts_with(".partial")).collect()
}

#[test]
fn an_interrupted_export_leaves_nothing_and_a_killed_one_only_until_the_next() {
    let project = project_with_slow_model();
    for (name, number) in [("TERM", libc::SIGTERM), ("USR1", libc::SIGUSR1), ("KILL", libc::SIGKILL)] {
        let mut child = project.spawn(SLOW_EXPORT);
        let _pipe = File::create(project.path("model/tokenizer.model")).unwrap();
        project.json(&format!("{EXPORT} --format peft --out other --force"));
        assert_eq!(hidden_names(&project).len(), 1, "another export has taken the folder of this one");

        signal(child.id(), name);
        assert_eq!(child.wait().unwrap().signal(), Some(number));
        assert_eq!(hidden_names(&project).len(), usize::from(name == "KILL"), "{name}");
    }

    project.json(&format!("{EXPORT} --format gguf-adapter --out a.gguf"));
    assert_eq!(project.names(""), ["a.gguf", "model", "other"]);
}

#[test]
fn an_export_under_nohup_outlasts_a_hang_up() {
    let project = project_with_slow_model();
    let mut command = project.command_of("nohup".as_ref(), "");
    let command = command.arg(BINARY).args(SLOW_EXPORT.split(' ')).stdout(File::create(project.path("log")).unwrap());
    let mut child = command.spawn().unwrap();

    let pipe = File::create(project.path("model/tokenizer.model")).unwrap();
    signal(child.id(), "HUP");
    drop(pipe);
    assert!(child.wait().unwrap().success());
}

/// The id of the worker whose current folder is the project's.
fn worker_of(project: &Project) -> Option<u32> {
    let folder = project.path("").canonicalize().unwrap();
    for process in fs::read_dir("/proc").unwrap().flatten() {
        let is_here = fs::read_link(process.path().join("cwd")).is_ok_and(|current| current == folder);
        if is_here && fs::read_to_string(process.path().join("cmdline")).unwrap_or_default().contains("\0worker\0") {
            return process.file_name().to_str()?.parse().ok();
        }
    }
    None
}

#[test]
fn a_worker_that_is_ended_during_an_export_leaves_nothing() {
    let project = project_with_slow_model();
    let mut terminal = Terminal::open(&project, "--model ./model --adapter a=@adapters/llama-lora", &[]);
    terminal.sees("changes 14 modules");
    terminal.press("emerged\r\x15out\r");

    let _pipe = File::create(project.path("model/tokenizer.model")).unwrap();
    assert_eq!(hidden_names(&project).len(), 1);
    signal(worker_of(&project).unwrap(), "TERM");
    until_true("the removal of the export", || hidden_names(&project).is_empty());
}

fn commands(exported: &Value) -> String {
    exported["serve"].as_array().unwrap().iter().map(|command| command.as_str().unwrap().to_owned() + "\n").collect()
}

#[test]
fn vllm_is_named_only_for_an_adapter_that_it_serves_whole() {
    let project = Project::new("max_steps: 1\nval_rows: 0");
    project.json("train --run-dir head --set lora.target_modules=[q_proj,lm_head]");
    let llama = "--model @models/llama --adapter";
    let cases = [
        (format!("{llama} @../objectives/adapters/llama-saved"), "modules_to_save"),
        (format!("{llama} @../objectives/adapters/llama-tokens"), "modules_to_save"),
        (format!("{llama} head"), "the output head"),
        ("--model @models/gpt2 --adapter @adapters/gpt2-lora".into(), "GPT-2"),
    ];
    for (index, (mix, obstacle)) in cases.into_iter().enumerate() {
        let exported = project.json(&format!("export {mix} --format peft --out {index}"));
        assert!(commands(&exported).starts_with("loradeck serve --model "), "{exported}");
        assert!(exported["warning"].as_str().unwrap().contains(obstacle), "{exported}");
    }

    let exported = project.json(&format!("{EXPORT} --format peft --out a,b --set template_args.mark=1"));
    let flags = r#"--lora-modules '{"name":"mix","path":"a,b"}' --default-chat-template-kwargs '{"mark":1}'"#;
    assert!(commands(&exported).contains(flags), "{exported}");

    let experts = "--model @../families/models/qwen3moe --adapter @../families/adapters/qwen3moe-experts";
    let exported = project.json(&format!("export {experts} --format peft --out experts"));
    assert!(commands(&exported).contains(r#""is_3d_lora_weight":true}' --enable-mixed-moe-lora-format"#), "{exported}");
}

#[test]
fn llama_cpp_and_ollama_are_told_the_template_and_that_thinking_is_off() {
    let project = Project::empty();
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}\
                    {% if add_generation_prompt %}assistant: {% if enable_thinking %}<think>{% endif %}{% endif %}";
    project.write("tokenizer_config.json", json!({"chat_template": template}).to_string());
    let export = format!("{EXPORT} --set chat_template=tokenizer_config.json");
    let no_thinking = r#"--chat-template-kwargs '{"enable_thinking":false}'"#;

    let adapter = commands(&project.json(&format!("{export} --format gguf-adapter --out a.gguf")));
    assert!(adapter.contains(&format!("--jinja --chat-template '{template}' {no_thinking}")), "{adapter}");
    assert!(commands(&project.json(&format!("{export} --format gguf --out b.gguf"))).contains(no_thinking));
    assert!(project.read("Modelfile").contains("\nPARSER passthrough\n"));

    project.json(&format!("{export} --format merged --out merged"));
    assert!(project.read("merged/Modelfile").contains(r#"{{- "<|im_end|>assistant: " }}"#));
}

#[test]
fn a_system_prompt_that_a_modelfile_cannot_hold_is_whole_in_its_template() {
    let project = Project::new("system_prompt: \"10\\u00a0km\"");
    project.json(&format!("{EXPORT} . --format gguf --out a.gguf"));

    let modelfile = project.read("Modelfile");
    for part in [r#"SYSTEM """10km""""#, r#"if and .System (ne .System "10km")"#, r"system\n10\U000000a0km<|im_end|>"] {
        assert!(modelfile.contains(part), "{part} is not in {modelfile}");
    }
}

#[test]
fn gemma_4_gets_the_renderer_of_ollama_that_writes_its_prompts_or_none() {
    let project = Project::empty();
    let export = format!("export --model {} --format gguf --quant f32 --out a.gguf --force", family("gemma4"));
    let turns = "{% for m in messages %}<|turn>{{ m.role.replace('assistant', 'model') }}\n{{ m.content }}<turn|>\n\
                 {% endfor %}{% if add_generation_prompt %}<|turn>model\n";
    for (start, end, lines) in [
        ("", "", "RENDERER gemma4-small\nPARSER passthrough"),
        ("", "<|channel>thought\n<channel|>", "RENDERER gemma4-large\nPARSER passthrough"),
        ("<|turn>system\n<|think|>\n<turn|>\n", "", "RENDERER gemma4-small\nPARSER gemma4"),
    ] {
        project.write("own.jinja", format!("<bos>{start}{turns}{end}{{% endif %}}"));
        let exported = project.json(&format!("{export} --set chat_template=own.jinja"));
        assert!(commands(&exported).contains("ollama create"), "{exported}");
        assert!(project.read("Modelfile").contains(lines), "{lines}");
    }

    let exported = project.json(&export);
    assert!(!commands(&exported).contains("ollama"));
    assert!(exported["warning"].as_str().unwrap().contains("Ollama ignores every template for Gemma 4"));
    assert!(project.read("Modelfile").contains("RENDERER none") && !project.read("Modelfile").contains("TEMPLATE"));
}

#[test]
fn the_commands_limit_the_context_to_where_llama_cpp_is_right() {
    let project = Project::empty();
    copy_tree(case("models/mistral"), project.path("model"));
    let export = "export --model ./model --format gguf --out a.gguf --force";

    project.edit_json("model/config.json", |config| config["sliding_window"] = 256.into());
    assert!(commands(&project.json(export)).contains(" --ctx-size 256\n"));
    assert!(project.read("Modelfile").contains("PARAMETER num_ctx 256\n"));

    project.edit_json("model/config.json", |config| config["max_position_embeddings"] = 256.into());
    let exported = project.json(export);
    assert!(!commands(&exported).contains("--ctx-size") && exported["warning"].is_null(), "{exported}");
}

#[test]
fn what_ollama_cannot_do_with_an_export_is_named() {
    let project = Project::empty();
    let exported = project.json(&format!("export --model {} --format gguf --out a.gguf", family("qwen3vl")));
    assert!(!commands(&exported).contains("ollama"));
    assert!(exported["warning"].as_str().unwrap().contains("vision tower"));
}

#[test]
fn a_merged_qwen_makes_transformers_keep_the_decoder_of_its_added_tokens() {
    let project = Project::empty();
    let settings_in = |folder: &str| -> Value {
        serde_json::from_str(&project.read(&format!("{folder}/tokenizer_config.json"))).unwrap()
    };

    project.json("export --model @models/qwen2 --set added_tokens=[Rückgabe] --format merged --out first");
    project.json("export --model ./first --format merged --out second");
    for folder in ["first", "second"] {
        let settings = settings_in(folder);
        assert_eq!(settings["tokenizer_class"], "PreTrainedTokenizerFast");
        let (module, class) = settings["auto_map"]["AutoTokenizer"][1].as_str().unwrap().split_once('.').unwrap();
        assert!(project.read(&format!("{folder}/{module}.py")).contains(&format!("class {class}(")));
    }

    // No other export needs code.
    project.json("export --model @models/qwen2 --set added_tokens=[refund] --format merged --out plain");
    project.json("export --model @models/qwen3 --set added_tokens=[Rückgabe] --format merged --out qwen3");
    for folder in ["plain", "qwen3"] {
        assert_eq!(settings_in(folder)["auto_map"], Value::Null);
        assert_eq!(settings_in(folder)["model_input_names"], json!(["input_ids", "attention_mask"]));
    }
}
