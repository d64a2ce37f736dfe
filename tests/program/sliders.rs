//! Tests of making a slider from words in the workbench, and of fusing it there.

use crate::{support::*, terminal::Terminal};

/// Types two sentences, waits for what the base model does with them, and trains the slider to its end.
fn make_slider(terminal: &mut Terminal) {
    terminal.press("nBe brief.\rSay more.\r").sees("sentence -1 mean");
    terminal.press("y").sees("-0.5 mean");
}

#[test]
fn a_slider_from_words_joins_a_task_adapter_and_can_be_fused_with_it() {
    let project = Project::new("max_steps: 1\nval_rows: 2\nsystem_prompt: Clean up the text.");
    let _stop_on_drop = StopOnDrop(&project);
    project.json("train --run-dir runs/task");
    let train_file = project.read("train.yaml");

    let mut terminal = Terminal::open(&project, "--adapter task=runs/task --scale task=0.7", &[]);
    terminal.press("2").sees("task");
    make_slider(&mut terminal);
    terminal.sees("-1  Say more.");
    terminal.press("!").sees("Messages, newest first");
    assert!(!terminal.screen().contains("system_prompt"), "{}", terminal.screen());
    terminal.press("\r");

    // It is an ordinary run of its own train file, which has no system prompt.
    assert_eq!(project.read("train.yaml"), train_file);
    assert!(!project.read("sliders/brief/train.yaml").contains("system_prompt"));
    let run = format!("runs/{}", project.names("runs")[0]);
    assert_eq!(project.record(&run)["status"], "finished");
    assert_eq!(project.read(&format!("{run}/worker.log")).matches("loading the weights").count(), 1);

    terminal.press("w").sees("saved mix.yaml");
    let mix = project.read("mix.yaml");
    assert!(mix.contains("brief:") && mix.contains("scale: 0.7") && !mix.contains("muted"), "{mix}");

    // The mix has the task's prompts, whichever adapter is first, and that is worth no warning.
    let generate = "generate --prompt Hello --max-new-tokens 4";
    let output = project.command(generate).output().unwrap();
    assert!(output.status.success() && !stderr(&output).contains("system_prompt"), "{}", stderr(&output));
    let of_task = project.json(&format!("{generate} --adapter runs/task"));
    let beside_slider = project.json(&format!("{generate} --adapter b={run} --adapter runs/task --scale b=1e-9"));
    assert_eq!(beside_slider["token_ids"], of_task["token_ids"]);

    terminal.press("F").sees("Wrote fused/train.yaml");
    assert!(project.read("fused/train.yaml").contains("scale: 0.7"));
    assert!(project.read("fused/rows/brief/train.jsonl").starts_with("{\"prompt\":"));
    terminal.press("y");
    let fused = until("the fused run", || project.names("runs").into_iter().find(|name| name.ends_with("-fused")));
    project.await_step(&format!("runs/{fused}"), 1);
}

#[test]
fn a_slider_needs_only_a_model() {
    let project = Project::empty();
    let _stop_on_drop = StopOnDrop(&project);
    let mut terminal = Terminal::open(&project, "--model @models/llama", &[]);
    terminal.sees("● ready");
    make_slider(&mut terminal);

    assert_eq!(project.names(""), ["runs", "sliders"]);
    assert_eq!(project.json("runs sliders/brief/train.yaml")["runs"].as_array().unwrap().len(), 1);
}
