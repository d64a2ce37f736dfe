//! Tests of judging and tuning a mix: `eval`'s rows and comparison, saved mixes, several sets, and the Results view.

use serde_json::{Value, json};

use crate::{cli::write_graph, objectives, support::*, terminal::Terminal};

const LABELS: [&str; 3] = ["billing", "shipping", "returns"];

/// A project with a trained run, and in `tickets` another experiment with one whose completions are labels.
fn two_tasks() -> Project {
    let common = "max_steps: 12\nlearning_rate: 0.02\nlora: {dropout: 0}";
    let project = Project::new(common);
    let rows = |range: std::ops::Range<usize>| {
        range.fold("id,text,label\n".to_owned(), |text, id| format!("{text}{id},About {} {id},{0}\n", LABELS[id % 3]))
    };
    project.write("tickets/data/train.csv", rows(100..130));
    project.write("tickets/data/val.csv", rows(0..12));
    let settings = "columns: {prompt: text, completion: label}\nsystem_prompt: Classify.";
    project.write(
        "tickets/train.yaml",
        format!("base_model: {}\ndata_dir: data\n{common}\n{settings}", json!(case("models/llama"))),
    );
    project.json("train --run-dir runs/pairs");
    project.json("train tickets --run-dir tickets/runs/labels");
    project
}

#[test]
fn eval_writes_each_row_and_compares_with_the_base() {
    let project = two_tasks();
    let result = project.json("eval tickets --generate --base --out rows.jsonl");
    let base = project.json("eval tickets --generate --scale tickets=0");
    for key in ["loss", "row_losses", "exact_match", "chrf", "wer", "accuracy", "macro_f1", "confusion"] {
        assert!(!base[key].is_null() && result["base"][key] == base[key], "{key}");
    }
    let difference = &result["difference"]["loss"];
    let expected = result["loss"].as_f64().unwrap() - base["loss"].as_f64().unwrap();
    assert_close(&difference["value"], &expected.into(), 1e-9, "the difference");
    assert!(difference["interval"][0].as_f64() < Some(expected) && difference["interval"][1].as_f64() < Some(0.0));

    let rows: Vec<Value> = project.read("rows.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(rows.len(), 12);
    for (index, row) in rows.iter().enumerate() {
        assert_eq!((&row["id"], &row["loss"]), (&json!(index.to_string()), &result["row_losses"][index]));
        assert!(row["base_loss"] == base["row_losses"][index] && row["base_reply"].is_string());
    }
    let right = rows.iter().filter(|row| row["reply"].as_str().unwrap().trim() == row["label"]).count();
    assert_eq!(result["accuracy"], right as f64 / 12.0);
    project.fails("eval tickets --out rows.jsonl", 2, "exists, and is not replaced");
    project.fails("eval --data tikets", 2, "is not a file, a split or an evaluation set");

    // Of one file, only the held-out rows are written, and a bad row shifts none.
    let line = |id: usize| {
        if id == 3 {
            "{\n".into()
        } else {
            format!("{}\n", json!({"id": id, "prompt": id.to_string(), "completion": "x".repeat(id)}))
        }
    };
    project.write("all.jsonl", (1..40).map(line).collect::<String>());
    let flags = "--set bad_rows=skip --set val_share=0.3";
    let all = project.json(&format!("eval --data all.jsonl {flags}"));
    project.json(&format!("eval --set data_dir=all.jsonl {flags} --out val.jsonl"));
    let written = project.read("val.jsonl");
    assert!((4..20).contains(&written.lines().count()));
    for row in written.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        assert_close(&row["loss"], &all["row_losses"][row["id"].as_u64().unwrap() as usize - 1], 1e-4, "a row's loss");
    }
    project.write("plain.txt", "One line of text.\nAnd another one.\n");
    project.fails("eval --data plain.txt", 0, "was read as plain text, with no references");
}

#[test]
fn tuning_weighs_several_sets_and_the_saved_mix_works_anywhere() {
    let project = two_tasks();
    let adapters = "--adapter a=runs/pairs --adapter b=tickets/runs/labels";
    let scale_of_b = |result: &Value| result["scales"][1].as_str().unwrap()[2..].parse::<f64>().unwrap();
    let alone = project.json(&format!("tune {adapters} --data val --rows 4"));
    let both = project.json(&format!("tune {adapters} --rows 4 --weight tickets=3 --save"));
    assert!(scale_of_b(&both) > scale_of_b(&alone) + 0.2, "{both} {alone}");
    let sets = both["sets"].as_array().unwrap();
    assert_eq!(
        (&sets[0]["name"], &sets[1]["name"], &sets[1]["weight"]),
        (&json!("val"), &json!("tickets"), &json!(3.0))
    );
    let mean = (sets[0]["after"].as_f64().unwrap() + 3.0 * sets[1]["after"].as_f64().unwrap()) / 4.0;
    assert_close(&both["held_out"]["after"], &mean.into(), 1e-9, "the weighted mean");
    assert!(both["warnings"].to_string().contains("too few rows") && both["saved"] == true);
    assert!(project.read("mix.yaml").contains("losses:"));

    // The other experiment reads its rows with its own columns and system prompt, as the set did.
    std::fs::rename(project.path("mix.yaml"), project.path("both.yaml")).unwrap();
    assert_close(&project.json("eval tickets --mix both.yaml")["loss"], &sets[1]["loss"], 1e-6, "the loss on tickets");
    assert_close(&project.json("eval --mix both.yaml")["loss"], &sets[0]["loss"], 1e-6, "the loss on val");
    project.fails(&format!("tune {adapters} --weight ticket=1"), 2, "did you mean `tickets`?");
    project.fails("generate --mix none.yaml --prompt a", 2, "none.yaml");
}

#[test]
fn the_results_view_lists_rows_and_the_mixer_takes_another_experiment() {
    let project = two_tasks();
    let loss = format!("{:.3}", project.json("eval")["loss"].as_f64().unwrap());
    project.write("editor", "#!/bin/sh\necho \"$@\" > edited\n");
    std::fs::set_permissions(project.path("editor"), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let mut terminal = Terminal::open(&project, "", &[("EDITOR", "./editor")]);
    terminal.press("9").sees("mix against base, 20 rows");
    terminal.sees(&loss);
    terminal.press("s").sees("highest loss first");
    terminal.press("e");
    until("the editor", || project.read("edited").contains("data/val.jsonl").then_some(()));
    terminal.sees("highest loss first");
    terminal.press("m").sees("A row of val");

    terminal.press("otick\t").sees("tickets/data/");
    terminal.press("\r").sees("labels · best");
    terminal.press("\r").sees("B tickets");
    terminal.press("ostep 12\r").sees("replaced the checkpoint of");
    terminal.press("9").sees("[val] tickets");
    terminal.press("]").sees("[tickets]");
    terminal.sees("mix against base, 12 rows");
    terminal.press("c").sees("macro_f1");
    terminal.sees("↓reference reply→");
    terminal.press("c/returns 11\r").sees("1 row with");
    terminal.sees("val.csv, line 13");
}

/// The three validation rows lack a label, and are too few to show by themselves that they are labels.
#[test]
fn eval_the_workbench_and_a_runs_own_evaluation_agree_on_every_metric() {
    let project = Project::empty();
    let table = |ids: &[usize]| {
        let lines = ids.iter().map(|id| format!("About {} {id},{0}\n", LABELS[id % 3]));
        format!("prompt,completion\n{}", lines.collect::<String>())
    };
    project.write("data/train.csv", table(&(100..130).collect::<Vec<_>>()));
    project.write("data/val.csv", table(&[0, 1, 3]));
    project.write("other.jsonl", std::fs::read(case("data/pairs/train.jsonl")).unwrap());
    project
        .configure("max_steps: 12\nlearning_rate: 0.02\nmetric_for_best_model: chrf\neval_sets: {other: other.jsonl}");
    project.json("train --run-dir runs/one");

    let evaluated = project.json("eval --generate --base");
    let record = project.record("runs/one");
    for metric in ["loss", "exact_match", "chrf", "wer"] {
        let key = format!("eval_{metric}");
        assert_close(&record["evaluation"][&key], &evaluated[metric], 1e-6, metric);
        assert_close(&record["baseline"][&key], &evaluated["base"][metric], 1e-6, metric);
    }
    assert_close(&record["evaluation"]["eval_other_loss"], &project.json("eval --data other")["loss"], 1e-6, "the set");
    assert_eq!(evaluated["confusion"]["labels"], json!(["billing", "returns", "shipping"]));

    let metrics: Vec<_> = evaluated["difference"].as_object().unwrap().keys().map(String::as_str).collect();
    assert_eq!(metrics.len(), 8);
    assert_workbench_shows(&project, &evaluated, &metrics, &["loss", "accuracy"]);

    for (config, flags) in [
        ("objective: dpo", "--set beta=0.7"),
        ("objective: dpo\nloss_type: ipo\ninit_adapter: first", ""),
        ("objective: orpo", ""),
        ("objective: simpo", "--set simpo_gamma=2"),
    ] {
        assert_agreement_on_pairs(config, flags);
    }
    assert_agreement_on_rewards();
}

/// Asserts that Results shows these `metrics` as `eval --base` has `evaluated` them, and the Mixer those `in_mixer`.
fn assert_workbench_shows(project: &Project, evaluated: &Value, metrics: &[&str], in_mixer: &[&str]) {
    let mut terminal = Terminal::open(project, "", &[]);
    let rows = evaluated["row_losses"].as_array().unwrap().len();
    terminal.press("9").sees(&format!("mix against base, {rows} rows"));
    terminal.press("c");

    for &metric in metrics {
        let decimals = if matches!(metric, "chrf" | "length") { 1 } else { 3 };
        let shown = |figures: &Value| format!("{:.decimals$}", figures[metric].as_f64().unwrap());
        let is_compared = !evaluated["difference"][metric]["value"].is_null();
        let of_base = if is_compared { shown(&evaluated["base"]) } else { "-".into() };
        let expected = [metric.into(), of_base, shown(evaluated)];
        terminal.finds(&expected.join(" "), |screen| {
            let words: Vec<_> = screen.split([' ', '│', '\n']).filter(|word| !word.is_empty()).collect();
            words.windows(3).any(|cells| cells == expected).then_some(())
        });
    }
    terminal.press("2");
    for &metric in in_mixer {
        terminal.sees(&format!("→ {:.3}", evaluated[metric].as_f64().unwrap()));
    }
}

/// The run is trained with `flags` that `eval` is not given, and its `init_adapter` is changed afterwards.
fn assert_agreement_on_pairs(config: &str, flags: &str) {
    let project = objectives::project(config);
    let has_init_adapter = config.contains("init_adapter");
    let train_first = |seed: u32| {
        project.json(&format!("train --run-dir first --set init_adapter=null --set max_steps=2 --set seed={seed}"));
    };
    if has_init_adapter {
        train_first(1);
    }
    // At a higher rate every pair would soon be ranked correctly, by any measure.
    project.json(&format!("train --run-dir runs/one --set learning_rate=0.0001 {flags}"));
    if has_init_adapter {
        std::fs::remove_dir_all(project.path("first")).unwrap();
        train_first(2);
    }

    let evaluated = project.json("eval --base");
    let record = project.record("runs/one");
    let metrics = ["reward_accuracy", "reward_margin", "objective_loss"];
    for (metric, key) in metrics.into_iter().zip(["eval_reward_accuracy", "eval_reward_margin", "eval_loss"]) {
        assert_close(&record["evaluation"][key], &evaluated[metric], 1e-9, metric);
        if !has_init_adapter {
            assert_close(&record["baseline"][key], &evaluated["base"][metric], 1e-9, metric);
        }
    }

    let base_is_reference = config == "objective: dpo";
    assert_eq!(evaluated["difference"]["reward_accuracy"]["value"].is_null(), base_is_reference);
    if base_is_reference {
        let alone = Project::empty();
        let [run, data] = ["runs/one", "data/val.jsonl"].map(|name| project.path(name).display().to_string());
        let without_config = alone.json(&format!("eval --adapter {run} --data {data}"));
        assert_eq!(without_config["reward_margin"], evaluated["reward_margin"]);
        assert_workbench_shows(&project, &evaluated, &metrics, &["objective_loss", "reward_accuracy"]);
    }
}

/// A project that has trained by GRPO, with a program that rewards a question's length, and marks that it has run.
fn rewarded_project() -> Project {
    let rewards = "[{type: chrf, weight: 3}, {type: command, command: sh reward.sh, weight: 0.01}]";
    let project = objectives::project(&format!(
        "objective: grpo\nrewards: {rewards}\nnum_generations: 4\ntrain_batch_size: 4\nmax_completion_length: 6"
    ));
    project.write("reward.sh", "touch started; while read -r line; do echo ${#line}; done");
    project.json("train --run-dir runs/one");
    std::fs::remove_file(project.path("started")).unwrap();
    project
}

fn assert_agreement_on_rewards() {
    let project = rewarded_project();
    let record = project.record("runs/one");
    for flags in ["", "--generate"] {
        let evaluated = project.json(&format!("eval --base {flags}"));
        assert_close(&record["evaluation"]["eval_reward"], &evaluated["reward"], 1e-9, "the reward");
        assert_close(&record["baseline"]["eval_reward"], &evaluated["base"]["reward"], 1e-9, "the base's reward");
    }

    // The reply that is compared with the reference is not cut at `max_completion_length`.
    let evaluated = project.json("eval --base --generate");
    assert_eq!(evaluated["chrf"], project.json("eval --generate --no-rewards")["chrf"]);
    assert_workbench_shows(&project, &evaluated, &["reward", "chrf"], &["loss"]);
}

#[test]
fn a_program_that_only_a_runs_record_names_is_not_started() {
    let project = rewarded_project();
    let elsewhere = Project::empty();
    let [run, data] = ["runs/one", "data/val.jsonl"].map(|name| project.path(name).display().to_string());
    elsewhere.fails(&format!("eval --adapter {run} --data {data}"), 0, "`sh reward.sh` is not among");
    elsewhere.fails(&format!("eval {run}/config --adapter {run}"), 0, "`sh reward.sh` is not among");
    assert!(project.json("eval --no-rewards").get("reward").is_none());

    project.configure("");
    project.fails("eval", 0, "`sh reward.sh` is not among");
    assert!(!project.path("started").exists());
}

#[test]
fn tuning_lowers_the_loss_of_the_runs_objective() {
    for (project, kind, metric, sign) in [
        (objectives::project("objective: dpo"), "objective_loss", "objective_loss", 1.0),
        (rewarded_project(), "negative_reward", "reward", -1.0),
    ] {
        project.json("train --run-dir runs/one --resume");
        let tuned = project.json("tune --adapter a=runs/one --rows 2");
        assert_eq!(tuned["sets"][0]["loss_kind"], kind);

        let scale = tuned["scales"][0].as_str().unwrap();
        let evaluated = project.json(&format!("eval --adapter a=runs/one --scale {scale}"));
        assert_close(&tuned["loss"], &json!(sign * evaluated[metric].as_f64().unwrap()), 1e-3, kind);
    }
}

#[test]
fn the_base_in_results_has_untrained_new_modules() {
    let project = Project::new("max_steps: 4\nlearning_rate: 0.02\nval_rows: 3");
    write_graph(&project, "- also: {mlp: {width: 64, inner: 8}}");
    project.json("train --run-dir runs/one");

    let evaluated = project.json("eval --base");
    assert_ne!(evaluated["base"]["loss"], project.json("eval --adapter a=runs/one --scale a=0")["loss"]);
    assert_workbench_shows(&project, &evaluated, &["loss"], &["loss"]);
}

#[test]
fn eval_measures_general_prompts_when_asked_or_when_there_are_no_rows() {
    let project = Project::new("eval_rewards: [{type: regex, pattern: '^', weight: 3}]");
    let adapter = "--adapter a=@adapters/llama-lora";
    let with_rows = project.json(&format!("eval {adapter} --drift --generate"));
    assert!(with_rows["drift"].as_f64() > Some(0.0) && with_rows["length"].as_f64() > Some(0.0));
    assert_eq!([&with_rows["reward"], &with_rows["general"]["reward"]], [3.0, 3.0]);
    assert!(project.json(&format!("eval {adapter}")).get("drift").is_none());

    let alone = Project::empty().json(&format!("eval --model @models/llama {adapter}"));
    assert_eq!(alone["drift"], with_rows["drift"]);
    assert_eq!(alone["general"]["length"], with_rows["general"]["length"]);

    let at_zero = Project::empty().json(&format!("eval --model @models/llama {adapter} --scale a=0"));
    assert_eq!(at_zero["drift"], 0.0);
    assert_eq!(at_zero["general"]["length"], alone["general"]["base"]["length"]);
}

#[test]
fn tuning_uses_eval_rewards_only_where_its_goal_names_them() {
    let project = Project::new("eval_rewards: [{type: command, command: sh reward.sh}]");
    project.write("reward.sh", "touch started; while read -r line; do echo 1; done");
    project.json("tune --adapter a=@adapters/llama-lora --rows 4");
    assert!(!project.path("started").exists());

    let mut tune = project.command("tune --adapter a=@adapters/llama-lora --rows 4");
    json_of(tune.args(["--goal", "min loss, general.reward >= 1"]));
    assert!(project.path("started").exists());
}
