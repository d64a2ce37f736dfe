//! Tests of bf16 products on the CPU. A processor without the instruction imitates it, so they run on every machine.

use serde_json::{Value, json};

use crate::{objectives, support::*};

const KERNELS_VARIABLE: &str = "LORADECK_KERNELS";
const FORCED: [(&str, &str); 1] = [(KERNELS_VARIABLE, "force-bf16")];
const CONFIG: &str = "device: cpu\nmax_steps: 6\nlearning_rate: 0.01\nlora: {dropout: 0.1}\neval_steps: 3";

fn losses(project: &Project, run: &str) -> Vec<Value> {
    project.rows(run, "loss").iter().map(|row| row["loss"].clone()).collect()
}

#[test]
fn a_processor_without_the_instruction_is_mentioned_only_to_a_user_who_asks_for_it() {
    let project = Project::new(CONFIG);
    let says_so = |flags: &str| stderr(&project.command(flags).output().unwrap()).contains("no AVX512-BF16");
    assert!(!says_so("train --run-dir plain"));
    assert!(says_so("train --run-dir asked --set bf16=true"));
}

#[test]
fn training_in_bf16_stays_near_f32_evaluates_in_f32_and_resumes_exactly() {
    for model in [case("models/llama"), family("qwen35moe")] {
        let project = Project::new(CONFIG).with(&FORCED);
        project.json(&format!("train --model {model} --run-dir f32 --set bf16=false"));
        project.json(&format!("train --model {model} --run-dir whole"));
        assert_eq!(project.record("f32")["device"], "cpu f32");
        assert_eq!(project.record("whole")["device"], "cpu bf16");
        assert_eq!(project.record("whole")["baseline"], project.record("f32")["baseline"]);
        for (found, exact) in losses(&project, "whole").iter().zip(&losses(&project, "f32")) {
            assert_ne!(found, exact);
            assert_close(found, exact, 0.02, &model);
        }

        project.json(&format!("train --model {model} --run-dir broken --stop-at 2"));
        project.json("resume broken");
        assert_eq!(project.read("whole/metrics.jsonl"), project.read("broken/metrics.jsonl"));
        assert!(project.adapter_bytes("whole/adapter") == project.adapter_bytes("broken/adapter"));
    }
}

#[test]
fn the_reference_has_the_precision_of_the_model_that_is_trained() {
    let config = format!("{}\ndevice: cpu\nbf16: true\nlora: {{modules_to_save: [lm_head]}}", objectives::dpo());
    let project = objectives::project(&config).with(&FORCED);
    project.json("train --run-dir pairs --stop-at 1");
    assert_eq!(project.rows("pairs", "reward_margin")[0]["reward_margin"], 0.0);
    assert_eq!(project.record("pairs")["baseline"]["eval_reward_margin"], 0.0);

    let project = objectives::project(&format!("{}\ndevice: cpu\nbf16: true", objectives::GRPO)).with(&FORCED);
    project.json("train --run-dir rewards --stop-at 1");
    assert_eq!(project.rows("rewards", "kl")[0]["kl"], 0.0);

    // The general rows may come only with the fourth step, so the adapter is held at its start.
    let project = Project::new(&format!("{CONFIG}\nkeep: 1.0")).with(&FORCED);
    project.json("train --run-dir kept --set learning_rate=1e-30 --stop-at 4");
    assert!(project.rows("kept", "drift")[0]["drift"].as_f64().unwrap().abs() < 1e-7);
}

#[test]
fn a_run_that_began_in_bf16_goes_on_in_f32_only_where_it_must_and_says_so() {
    let project = Project::new(CONFIG).with(&FORCED);
    project.json("train --run-dir run --stop-at 2");

    let resumed = project.command("resume run --stop-at 4").env(KERNELS_VARIABLE, "no-bf16").output().unwrap();
    assert!(resumed.status.success());
    assert!(stderr(&resumed).contains("so it goes on in f32"));
    assert_eq!(project.record("run")["device"], "cpu f32");

    project.json("resume run");
    assert_eq!(project.record("run")["device"], "cpu bf16");
}

/// Such are the runs of a release in which `bf16` had no effect on a CPU.
#[test]
fn a_run_that_began_in_f32_keeps_it_until_it_is_told_otherwise() {
    let project = Project::new(CONFIG).with(&FORCED);
    project.json("train --run-dir whole --set bf16=false");
    project.json("train --run-dir run --set bf16=false --stop-at 2");

    let stored_config = project.read("run/config/train.yaml");
    for (stored, steps) in [(json!(null), 3), (json!(true), 4)] {
        project.write("run/config/train.yaml", stored_config.replace("bf16: false", &format!("bf16: {stored}")));
        project.json(&format!("resume run --stop-at {steps}"));
        assert_eq!(project.record("run")["settings"]["bf16"], stored);
        assert_eq!(losses(&project, "run"), losses(&project, "whole")[..steps]);
    }

    project.json("resume run --set bf16=true");
    assert_eq!(project.record("run")["bf16_products"], json!(true));
    assert_ne!(losses(&project, "run")[4], losses(&project, "whole")[4]);
}
