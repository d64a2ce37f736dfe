//! Tests of preference and reward training. `reference` compares the preference losses with TRL's.

use serde_json::{Value, json};

use crate::support::*;

pub const GRPO: &str = "objective: grpo\nrewards: [chrf, {type: length, weight: 0.1}]\nnum_generations: 4\n\
                        train_batch_size: 8\nmax_completion_length: 8\nbeta: 0.05\nnum_iterations: 2";

/// GRPO with reward.sh, which is asked about two replies in a step, and four in an evaluation.
const COMMAND: &str = "objective: grpo\nrewards: [{type: command, command: sh reward.sh, timeout: 5}]\n\
                       num_generations: 2\ntrain_batch_size: 2\nmax_completion_length: 4\neval_on_start: false";

pub fn dpo() -> String {
    "objective: dpo\ntrain_batch_size: 3".into()
}

/// A project of six steps, on pairs unless `config` is for GRPO.
pub fn project(config: &str) -> Project {
    let project = Project::new(&format!("{config}\nmax_steps: 6\nlearning_rate: 0.01\nval_rows: 4\neval_steps: 3"));
    if !config.contains("grpo") {
        let file = format!("{ROOT}/tests/reference/objectives/data/preferences/train.jsonl");
        let mut pairs = parse_lines(&std::fs::read_to_string(file).unwrap());
        project.write("data/val.jsonl", json_lines(pairs.split_off(20)));
        project.write("data/train.jsonl", json_lines(pairs));
    }
    project
}

#[test]
fn each_objective_resumes_exactly() {
    for config in [&*dpo(), "objective: orpo", "objective: simpo", GRPO] {
        let project = project(config);
        project.json("train --run-dir whole");
        project.json("train --run-dir broken --stop-at 3");
        project.json("resume broken");
        assert_eq!(project.read("whole/metrics.jsonl"), project.read("broken/metrics.jsonl"), "{config}");
        assert!(project.rows("whole", "grad_norm").iter().any(|row| row["grad_norm"].as_f64() > Some(0.0)));
    }
}

/// One preference pair, in the form of each tool that is understood.
fn forms_of_pair(prompt: &str, good: &str, bad: &str) -> [Value; 5] {
    let user = json!({"role": "user", "content": prompt});
    let assistant = |text: &str| json!({"role": "assistant", "content": text});
    let said = |from: &str, text: &str| json!({"from": from, "value": text});
    [
        json!({"prompt": prompt, "chosen": good, "rejected": bad}),
        json!({"instruction": prompt, "input": "", "chosen": good, "rejected": bad}),
        json!({"prompt": [user], "chosen": [assistant(good)], "rejected": [assistant(bad)]}),
        json!({"chosen": [user, assistant(good)], "rejected": [user, assistant(bad)]}),
        json!({"conversations": [said("human", prompt)], "chosen": said("gpt", good), "rejected": said("gpt", bad)}),
    ]
}

#[test]
fn pairs_train_the_same_in_each_tools_form() {
    let first_rows = forms_of_pair("A train?", "Yes, a train.", "No.");
    let second_rows = forms_of_pair("A garden?", "No.", "A check.");
    let mut losses = Vec::new();
    for (first, second) in first_rows.iter().zip(&second_rows) {
        let project = Project::new("objective: simpo\nmax_steps: 2\nval_rows: 0");
        project.write("data/train.jsonl", format!("{first}\n{second}\n"));
        project.json("train --run-dir run");
        losses.push(project.rows("run", "reward_margin"));
    }

    assert_eq!(losses[0].len(), 2);
    assert!(losses.iter().all(|of_form| *of_form == losses[0]));
    Project::new(&dpo()).fails("check", 2, "needs pairs");
}

#[test]
fn the_hybrid_families_share_a_pairs_prompt_without_changing_its_loss() {
    for name in ["qwen35moe", "granitemamba", "lfm2"] {
        let project = project("objective: simpo");
        let model = format!("--model {}", family(name));
        project.json(&format!("eval . {model} --data val --out pairs.jsonl"));
        let pairs = parse_lines(&project.read("pairs.jsonl"));

        let alone = pairs.iter().map(|pair| json!({"prompt": pair["prompt"], "completion": pair["rejected"]}));
        project.write("alone.jsonl", json_lines(alone));
        project.json(&format!("eval {model} --data alone.jsonl --out scored.jsonl"));
        let scored = parse_lines(&project.read("scored.jsonl"));

        assert!(!pairs.is_empty());
        for (pair, alone) in pairs.iter().zip(scored) {
            assert_close(&pair["rejected_loss"], &alone["loss"], 1e-4, name);
        }
    }
}

#[test]
fn a_reward_command_runs_only_in_training_and_its_failure_saves_the_run() {
    for (failure, cause) in [
        ("echo broken >&2; exit 3", "broken"),
        ("echo NaN", "not a finite number"),
        ("sleep 600", "no answer in 5 seconds"),
    ] {
        let project = project(COMMAND);
        let script = format!(
            "touch started\nfor reward in 0 1 1 0; do read -r line; echo $reward; done\nread -r line\n{failure}\n"
        );
        project.write("reward.sh", script);
        project.json("check");
        assert!(!project.path("started").exists());

        project.fails("train --run-dir run", 1, cause);
        let record = project.record("run");
        assert_eq!(record["status"], "failed");
        assert_eq!(record["step"], 2);
        assert!(project.rows("run", "reward").iter().all(|row| row["reward"] == 0.5));
    }
}

#[test]
fn nothing_is_kept_that_a_stray_line_has_shifted() {
    // Steps 1 to 3 ask six questions, the evaluation four more, and so on.
    for (stray_at, steps, evaluations) in [(1, 0, 0), (6, 2, 0), (10, 3, 0), (16, 5, 1), (20, 6, 1)] {
        let project = project(COMMAND);
        let stray = format!("n=$((n + 1)); if [ $n = {stray_at} ] && mkdir once; then echo 7; sleep 0.2; fi");
        project.write("reward.sh", format!("while read -r line; do {stray}; echo 1; done"));

        project.fails("train --run-dir run", 1, "more lines than it was given replies");
        assert_eq!(project.record("run")["step"], steps);
        assert_eq!(project.rows("run", "eval_reward").len(), evaluations);
        assert!(project.rows("run", "reward").iter().all(|row| row["reward"] == 1.0));
        if steps == 6 {
            assert_eq!(project.json("resume run")["status"], "finished");
            assert_eq!(project.rows("run", "eval_reward").len(), 2);
        }
    }
}

#[test]
fn a_stray_line_of_a_program_that_reads_ahead_keeps_only_the_last_checkpoint() {
    let project = project(COMMAND);
    // It answers a step's two questions together, and in step 4 with a line too many.
    let answers =
        r"echo >> pairs; sleep 0.1; if [ $(wc -l < pairs) = 4 ]; then printf '7\n1\n1\n'; else printf '1\n1\n'; fi";
    project.write("reward.sh", format!("while read -r first && read -r second; do {answers}; done"));

    project.fails("train --run-dir run --set val_rows=0 --set save_steps=2", 1, "may have gone to the wrong replies");
    assert_eq!(project.record("run")["step"], 2);
    assert!(!project.path("run/checkpoint-3").exists());
}

/// A program that reads two questions at a time, and runs `on_start` first. Once it has given `$stray_at` pairs of answers
/// in all, it stays one answer behind until its input ends, as it does after a stray line if its answers are slow enough.
fn reading_ahead(on_start: &str) -> String {
    format!(
        r#"{on_start}
        while read -r first && read -r second; do
            echo >> pairs; sleep 0.05
            if [ $(wc -l < pairs) = "$stray_at" ]; then is_behind=1; fi
            if [ $is_behind ]; then printf '7\n7\n'; else printf '1\n1\n'; fi
        done
        if [ $is_behind ]; then sleep 0.7; echo 1; fi"#
    )
}

#[test]
fn a_line_that_is_hidden_until_the_programs_end_spoils_nothing_that_is_saved() {
    // Steps 1 to 3 ask three pairs of questions, the evaluation two more, and so on.
    for (stray_at, flags, saved_step) in [
        (3, "--set val_rows=0 --set save_steps=2 --set save_total_limit=1", 2),
        (3, "--set val_rows=0 --set save_steps=2 --stop-at 3", 2),
        (5, "", 3),
        (8, "", 3),
    ] {
        let project = project(COMMAND);
        project.write("reward.sh", reading_ahead(&format!("stray_at={stray_at}")));
        project.fails(&format!("train --run-dir run {flags}"), 1, "more lines than it was given replies");

        let record = project.record("run");
        let checkpoint = format!("checkpoint-{saved_step}");
        let mut checkpoints = project.names("run");
        checkpoints.retain(|name| name.starts_with("checkpoint"));
        assert_eq!(record["step"], saved_step);
        assert_eq!(checkpoints, [checkpoint.as_str()]);
        assert_eq!(project.adapter_bytes("run/adapter"), project.adapter_bytes(&format!("run/{checkpoint}")));
        assert!(project.rows("run", "eval_reward").iter().all(|row| row["eval_reward"] == 1.0));
    }
}

#[test]
fn only_a_program_that_reads_ahead_is_started_again_and_only_if_it_is_unchanged() {
    let train = "train --run-dir run --set val_rows=0 --set save_steps=2";
    let line_by_line = "echo >> starts; while read -r line; do echo 1; done".to_owned();
    for (program, starts) in [(line_by_line, 1), (reading_ahead("echo >> starts"), 3)] {
        let project = project(COMMAND);
        project.write("reward.sh", program);
        assert_eq!(project.json(train)["status"], "finished");
        assert_eq!(project.read("starts").lines().count(), starts);
    }

    let project = project(COMMAND);
    project.write("reward.sh", reading_ahead("echo >> reward.sh"));
    project.fails(train, 1, "`reward.sh` has changed during the run");
    assert_eq!(project.record("run")["step"], 2);
}

#[test]
fn a_dpo_runs_reward_accuracy_must_beat_chance() {
    // Each validation pair is also there the other way round, so every trained model ranks exactly half of them correctly.
    let project = project(&dpo());
    let pair = |chosen: &str, rejected: &str| json!({"prompt": "A train?", "chosen": chosen, "rejected": rejected});
    project.write("data/val.jsonl", json_lines([pair("Yes.", "No."), pair("No.", "Yes.")]));

    let result = project.json("train --run-dir run --set metric_for_best_model=reward_accuracy --set max_steps=2");
    assert_eq!(result["baseline"]["eval_reward_accuracy"], 0.0);
    assert_eq!(result["best"]["value"], 0.5);
    assert_eq!(result["beats_baseline"], false);
    assert!(result["remarks"][0].as_str().unwrap().starts_with("No checkpoint beats chance"));
}

#[test]
fn a_reward_programs_children_end_with_the_run() {
    let is_running = |pid: &str| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status"));
        status.is_ok_and(|status| !status.contains("zombie"))
    };
    // The second child leaves the process group, and the third has none of the variables.
    let children =
        "sleep 600 & echo $! >> pids; setsid sleep 600 & echo $! >> pids; env -i sleep 600 & echo $! >> pids";

    for (answer, steps, stop) in [
        ("1", 1, None),
        ("wrong", 1, None),
        ("1", 9999, Some("INT")),
        ("1", 9999, Some("TERM")),
        ("1", 9999, Some("KILL")),
    ] {
        let project = project(COMMAND);
        project.write("reward.sh", format!("{children}\nwhile read -r line; do echo {answer}; done"));
        let mut trainer = project.spawn(&format!("train --run-dir run --set max_steps={steps}"));
        if let Some(name) = stop {
            project.await_step("run", 1);
            signal(trainer.id(), name);
        }
        trainer.wait().unwrap();

        let pids = project.read("pids");
        assert_eq!(pids.lines().count(), 3);
        until_true("the children's end", || !pids.lines().any(is_running));
    }
}

#[test]
fn a_run_goes_on_with_a_changed_reward_program_only_when_told_to() {
    let project = project(COMMAND);
    let write_program = |reward: u32| project.write("reward.sh", format!("while read -r line; do echo {reward}; done"));
    write_program(5);
    project.json("train --run-dir run --stop-at 3");
    copy_tree(project.path("run"), project.path("older"));
    project.edit_json("older/run.json", |record| {
        record.as_object_mut().unwrap().remove("reward_programs").unwrap();
    });

    write_program(1);
    project.fails("resume run", 2, "`reward.sh` has changed");
    project.fails("train --run-dir run --resume", 2, "--accept-changed-rewards");
    project.json("resume older");

    // The old program's higher rewards do not keep its checkpoint the best, and the change is accepted once.
    project.json("resume run --accept-changed-rewards --stop-at 4");
    assert_eq!(project.json("resume run")["best"]["value"], 1.0);
}

#[test]
fn a_run_that_samples_does_not_go_on_with_other_stop_tokens() {
    let project = project(GRPO);
    copy_tree(case("models/llama"), project.path("model"));
    project.json("train --run-dir run --set base_model=./model --set special_tokens=[<new>] --stop-at 1");
    project.json("resume run --stop-at 2");

    project.write("model/generation_config.json", r#"{"eos_token_id": [2, 40]}"#);
    project.fails("resume run", 2, "the stop tokens of");
}

#[test]
fn an_edit_of_the_reward_weights_holds_from_the_next_step() {
    let project = project(&GRPO.replace("num_iterations: 2", "num_iterations: 1"));
    project.json("train --run-dir run --stop-at 3");
    project.json("resume run --set reward_weights=[0,2]");
    let rows = project.rows("run", "reward");
    assert_eq!(rows.len(), 6);

    for (rows, chrf_weight, length_weight) in [(&rows[..3], 1.0, 0.1), (&rows[3..], 0.0, 2.0)] {
        for row in rows {
            let chrf = row["rewards"]["chrf"].as_f64().unwrap();
            let length = row["rewards"]["length"].as_f64().unwrap();
            let weighted = chrf_weight * chrf + length_weight * length;
            assert_close(&row["reward"], &json!(weighted), 1e-6, "the weighted reward");
        }
    }
}

#[test]
fn init_recognises_pairs_and_check_warns_of_those_that_teach_little() {
    let project = Project::empty();
    let pair = |chosen: &str, rejected: &str| json!({"prompt": "A train?", "chosen": chosen, "rejected": rejected});
    let long = "a garden ".repeat(40);
    let mut rows: Vec<_> = (0..30).map(|row| pair(&format!("Yes, it is the train {row}."), "No.")).collect();
    rows.push(pair("No.", "No."));
    rows.push(pair(&format!("{long} yes"), &format!("{long} no")));
    project.write("pairs.jsonl", json_lines(rows));

    project.json("init mine --data pairs.jsonl --model @models/llama");
    assert!(project.read("mine/train.yaml").contains("objective: dpo"));
    let said = project.json("check mine --set val_share=0 --set max_seq_length=64").to_string();
    for warning in [
        "1 train row with the same reply",
        "1 train row whose two sides are the same once",
        "chosen reply is the longer",
    ] {
        assert!(said.contains(warning), "{warning} is not in {said}");
    }
}

#[test]
fn each_objective_trains_every_kind_of_layer() {
    for name in ["qwen35moe", "granitemamba", "gemma4", "gptoss", "lfm2"] {
        for config in [&*dpo(), GRPO] {
            let project = project(config);
            project.json(&format!("train --run-dir run --model {} --set max_steps=2 --set val_rows=0", family(name)));
            let rows = project.rows("run", "loss");
            assert!(rows.len() == 2 && rows[0]["grad_norm"].as_f64() > Some(0.0), "{name}: {rows:?}");
            // The first step's model is the reference, although another pass has computed that.
            let gap = rows[0].get("kl").unwrap_or(&rows[0]["reward_margin"]);
            assert!(gap.as_f64().unwrap().abs() < 1e-4, "{name}: {gap}");
        }
    }
}
