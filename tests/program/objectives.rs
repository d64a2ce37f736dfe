//! Tests of preference and reward training. `reference` compares the preference losses with TRL's.

use serde_json::{Value, json};

use crate::support::*;

pub const GRPO: &str = "objective: grpo\nrewards: [chrf, {type: length, weight: 0.1}]\nnum_generations: 4\n\
                        train_batch_size: 8\nmax_completion_length: 8\nbeta: 0.05\nnum_iterations: 2";

pub fn dpo() -> String {
    "objective: dpo\ntrain_batch_size: 3".into()
}

/// A project of six steps, on pairs unless `config` is for GRPO.
pub fn project(config: &str) -> Project {
    let project = Project::new(&format!("{config}\nmax_steps: 6\nlearning_rate: 0.01\nval_rows: 4\neval_steps: 3"));
    if !config.contains("grpo") {
        let pairs = std::fs::read(format!("{ROOT}/tests/reference/objectives/data/preferences/train.jsonl")).unwrap();
        ["data/train.jsonl", "data/val.jsonl"].into_iter().for_each(|file| project.write(file, &pairs));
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

#[test]
fn pairs_train_the_same_in_each_tools_form() {
    let turn = |role: &str, text: &str| json!({"role": role, "content": text});
    let said = |from: &str, text: &str| json!({"from": from, "value": text});
    type Form<'a> = &'a dyn Fn([&str; 3]) -> Value;
    let forms: [Form; 5] = [
        &|[prompt, good, bad]| json!({"prompt": prompt, "chosen": good, "rejected": bad}),
        &|[prompt, good, bad]| json!({"instruction": prompt, "input": "", "chosen": good, "rejected": bad}),
        &|[prompt, good, bad]| json!({"prompt": [turn("user", prompt)], "chosen": [turn("assistant", good)], "rejected": [turn("assistant", bad)]}),
        &|[prompt, good, bad]| {
            let whole = |reply| json!([turn("user", prompt), turn("assistant", reply)]);
            json!({"chosen": whole(good), "rejected": whole(bad)})
        },
        &|[prompt, good, bad]| json!({"conversations": [said("human", prompt)], "chosen": said("gpt", good), "rejected": said("gpt", bad)}),
    ];
    let losses = forms.map(|form| {
        let project = Project::new("objective: simpo\nmax_steps: 2\nval_rows: 0");
        let rows = [["A train?", "Yes, a train.", "No."], ["A garden?", "No.", "A check."]];
        project.write("data/train.jsonl", rows.map(|row| format!("{}\n", form(row))).concat());
        project.json("train --run-dir run");
        project.rows("run", "reward_margin")
    });
    assert!(losses[0].len() == 2 && losses.iter().all(|own| *own == losses[0]));
    Project::new(&dpo()).fails("check", 2, "needs pairs");
}

#[test]
fn the_hybrid_families_share_a_pairs_prompt_without_changing_its_loss() {
    for name in ["qwen35moe", "granitemamba", "lfm2"] {
        let project = project("objective: simpo");
        let model = format!("--model {}", family(name));
        project.json(&format!("eval . {model} --data val --out pairs.jsonl"));
        let rows =
            |file| project.read(file).lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<Value>>();
        let pairs = rows("pairs.jsonl");
        let alone =
            pairs.iter().map(|pair| format!("{}\n", json!({"prompt": pair["prompt"], "completion": pair["rejected"]})));
        project.write("alone.jsonl", alone.collect::<String>());
        project.json(&format!("eval {model} --data alone.jsonl --out scored.jsonl"));
        assert!(!pairs.is_empty());
        pairs
            .iter()
            .zip(rows("scored.jsonl"))
            .for_each(|(pair, alone)| assert_close(&pair["rejected_loss"], &alone["loss"], 1e-4, name));
    }
}

#[test]
fn a_reward_command_runs_only_in_training_and_its_failure_saves_the_run() {
    let config = "objective: grpo\nrewards: [{type: command, command: sh reward.sh, timeout: 5}]\n\
                  num_generations: 2\ntrain_batch_size: 2\nmax_completion_length: 4\neval_on_start: false";
    for (failure, cause) in [
        ("echo broken >&2; exit 3", "broken"),
        ("echo NaN", "not a finite number"),
        ("sleep 600", "no answer in 5 seconds"),
    ] {
        let project = project(config);
        let script = format!(
            "touch started\nfor reward in 0 1 1 0; do read -r line; echo $reward; done\nread -r line\n{failure}\n"
        );
        project.write("reward.sh", script);
        project.json("check");
        assert!(!project.path("started").exists());
        project.fails("train --run-dir run", 1, cause);
        let record = project.record("run");
        assert_eq!((&record["status"], &record["step"]), (&json!("failed"), &json!(2)));
        assert!(project.rows("run", "reward").iter().all(|row| row["reward"] == 0.5));
    }
}
