//! Tests of bf16 products on the CPU. A processor without the instruction imitates it, so they run on every machine.

use serde_json::{Value, json};

use crate::{objectives, support::*};

const KERNELS_VARIABLE: &str = "LORADECK_KERNELS";
const FORCED: [(&str, &str); 1] = [(KERNELS_VARIABLE, "force-bf16")];
const CONFIG: &str = "device: cpu\nbf16: true\nmax_steps: 6\nlearning_rate: 0.01\nlora: {dropout: 0.1}\neval_steps: 3";

fn losses(project: &Project, run: &str) -> Vec<Value> {
    project.rows(run, "loss").iter().map(|row| row["loss"].clone()).collect()
}

fn has_the_instruction() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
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
}

#[test]
fn a_run_that_began_in_bf16_goes_on_in_f32_only_where_it_must_and_says_so() {
    let project = Project::new(CONFIG).with(&FORCED);
    project.json("train --run-dir run --stop-at 2");

    let mut resume = project.command("resume run --stop-at 4 --set bf16=true");
    let resumed = resume.env_remove(KERNELS_VARIABLE).output().unwrap();
    assert!(resumed.status.success());
    assert_eq!(stderr(&resumed).contains("so it goes on in f32"), !has_the_instruction());
    assert_eq!(project.record("run")["device"], if has_the_instruction() { "cpu bf16" } else { "cpu f32" });

    project.json("resume run");
    assert_eq!(project.record("run")["device"], "cpu bf16");
}

/// Such are the runs of a release in which `bf16` had no effect on a CPU.
#[test]
fn a_run_that_began_in_f32_keeps_it_until_it_is_told_otherwise() {
    let project = Project::new(CONFIG).with(&FORCED);
    project.json("train --run-dir whole --set bf16=false");
    project.json("train --run-dir run --set bf16=false --stop-at 2");

    project.write("run/config/train.yaml", project.read("run/config/train.yaml").replace("bf16: false", "bf16: true"));
    project.json("resume run --stop-at 4");
    assert_eq!(project.record("run")["settings"]["bf16"], true);
    assert_eq!(losses(&project, "run"), losses(&project, "whole")[..4]);

    project.json("resume run --set bf16=true");
    assert_eq!(project.record("run")["bf16_products"], json!(true));
    assert_ne!(losses(&project, "run")[4], losses(&project, "whole")[4]);
}
