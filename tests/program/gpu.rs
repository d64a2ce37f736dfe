//! The CUDA build on the stand-in for the driver. `tests/gpu/test` runs these.

use std::process::Command;

use serde_json::{Value, json};

use crate::{
    reference::{Checker, FAMILIES, OPTIONS},
    released,
    support::*,
    workbench,
};

/// The tests share one cache of the kernels' check, unless they are about that check.
const ON_GPU: [(&str, &str); 2] = [("CUDA_VISIBLE_DEVICES", "0"), ("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"))];
const SHORT: &str =
    "max_steps: 3\nlogging_steps: 1\nval_rows: 0\nlearning_rate: 0.01\nlora: {dropout: 0.1}\nbf16: false";

/// A short run's project, with a cache of its own.
fn fresh_project() -> Project {
    let project = Project::new(SHORT).with(&ON_GPU);
    let cache = project.path("cache");
    project.with(&[("XDG_CACHE_HOME", cache.to_str().unwrap())])
}

/// Trains into a folder, and gives all that the program said.
fn train(project: &Project, run: &str) -> String {
    let output = project.command(&format!("train --run-dir {run}")).output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    stderr(&output)
}

fn assert_has_the_cpus_numbers(project: &Project, run: &str) {
    project.json(&format!("train --device cpu --run-dir {run}-cpu"));
    let found = project.rows(run, "loss");
    let expected = project.rows(&format!("{run}-cpu"), "loss");
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(&expected) {
        assert_close(&found["loss"], &expected["loss"], 1e-4, "a loss");
        assert_close(&found["grad_norm"], &expected["grad_norm"], 1e-3, "a gradient's norm");
    }
}

/// The stand-in's log of a command, which has a line for each transfer to the host.
fn transfers(project: &Project, command: &mut Command) -> Vec<Value> {
    project.write("launches", "");
    json_of(command.env("STAND_IN_LOG", project.path("launches")));
    project.read("launches").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The names of the kernels that a command launches.
fn launched(project: &Project, words: &str) -> Vec<String> {
    let transfers = transfers(project, &mut project.command(words));
    transfers.iter().flat_map(|transfer| transfer["kernels"].as_object().unwrap().keys().cloned()).collect()
}

/// How often a kernel is launched in all of a log.
fn launches(transfers: &[Value], kernel: &str) -> u64 {
    transfers.iter().filter_map(|transfer| transfer["kernels"][kernel].as_u64()).sum()
}

/// The figures of the jobs of tests/gpu/count that have this word in their names.
fn counted(word: &str) -> Value {
    json_of(Command::new(format!("{ROOT}/tests/gpu/count")).args([BINARY, word]))
}

/// A mistake in a kernel's source: the first `right` in `file` becomes `wrong`.
struct Mistake {
    file: &'static str,
    right: &'static str,
    wrong: &'static str,
}

/// Makes the project load f32 kernels that are built with these mistakes.
fn plant(project: Project, mistakes: &[Mistake]) -> Project {
    let folder = project.path("kernels");
    copy_tree(format!("{ROOT}/src/ops/kernels"), &folder);
    for Mistake { file, right, wrong } in mistakes {
        let source = project.read(&format!("kernels/{file}"));
        assert!(source.contains(right), "{file} has no `{right}`");
        project.write(&format!("kernels/{file}"), source.replacen(right, wrong, 1));
    }

    let folder = folder.to_str().unwrap();
    let targets = [format!("CHANGED={folder}"), format!("{folder}/f32.fatbin")];
    let mut make = Command::new("make");
    make.args(["--silent", "-C", &format!("{ROOT}/tests/gpu/stand-in")]).args(targets);
    assert!(make.status().unwrap().success());
    project.with(&[("LORADECK_KERNEL_DIR", folder)])
}

#[test]
fn the_fused_kernels_give_the_reference_numbers() {
    let project = Project::new(SHORT).with(&ON_GPU);
    train(&project, "run");
    let kernels = &project.record("run")["kernels"];
    assert_eq!(kernels["backend"], "fused");
    assert_eq!(kernels["composed"], json!([]));
    assert_eq!(kernels["fused"].as_array().unwrap().len(), 22);
    Checker { cases: OPTIONS, variables: &ON_GPU, flags: "--device cuda --set bf16=false", tolerance: 1e-4 }
        .check_all();
}

#[test]
fn the_fused_kernels_give_the_numbers_of_the_hybrid_sparse_and_quantised_models() {
    Checker { cases: FAMILIES, variables: &ON_GPU, flags: "--device cuda --set bf16=false", tolerance: 1e-4 }
        .check_all();
}

#[test]
fn sixteen_bit_training_on_the_fused_kernels_stays_near_them() {
    Checker::check_sixteen_bits(&ON_GPU);
}

#[test]
fn released_runs_resume_on_a_gpu_with_their_own_dropout_masks() {
    released::resume_variants(&ON_GPU, "--set device=cuda --set bf16=false");
}

#[test]
fn the_fused_kernels_give_the_numbers_of_preference_training() {
    let flags = "--device cuda --set bf16=false";
    Checker { cases: crate::reference::OBJECTIVES, variables: &ON_GPU, flags, tolerance: 1e-4 }.check_all();
}

#[test]
fn the_fused_kernels_give_the_numbers_of_distillation() {
    let flags = "--device cuda --set bf16=false";
    Checker { cases: crate::reference::TEACHERS, variables: &ON_GPU, flags, tolerance: 1e-4 }.check_all();
}

#[test]
fn grpo_samples_and_trains_on_a_gpu_as_on_a_cpu() {
    let project = crate::objectives::project(&format!("{}\nbf16: false", crate::objectives::GRPO)).with(&ON_GPU);
    project.json("train --device cuda --run-dir gpu");
    project.json("train --device cpu --run-dir cpu");

    let found = project.rows("gpu", "reward");
    let expected = project.rows("cpu", "reward");
    assert_eq!(found.len(), 6);
    assert_eq!(expected.len(), 6);
    for (found, expected) in found.iter().zip(&expected) {
        assert_eq!(found["reward"], expected["reward"]);
        assert_close(&found["grad_norm"], &expected["grad_norm"], 1e-3, "a gradient's norm");
    }
}

#[test]
fn rollouts_are_grouped_alike_however_little_memory_is_free() {
    let project = crate::objectives::project(crate::objectives::GRPO).with(&ON_GPU);
    // The kernels' check would be the peak.
    project.json("generate --prompt hello --max-new-tokens 1");
    let roomy = transfers(&project, &mut project.command("train --run-dir roomy"));
    let peak = roomy.last().unwrap()["peak_bytes"].as_f64().unwrap();

    // Once the pool keeps what the first step has freed, the card has nothing left.
    let taken = (80_000.0 - 1.01 * peak / 1e6).to_string();
    let mut train = project.command("train --run-dir crowded --ignore-memory");
    let crowded = transfers(&project, train.env("STAND_IN_TAKEN_MB", taken));
    assert!(launches(&roomy, "loradeck_pick_bf16") > 0);
    assert_eq!(launches(&crowded, "loradeck_pick_bf16"), launches(&roomy, "loradeck_pick_bf16"));
    assert_eq!(project.adapter_bytes("crowded/adapter"), project.adapter_bytes("roomy/adapter"));
}

#[test]
fn an_old_driver_is_named_and_the_cpu_is_used() {
    let project = fresh_project().with(&[("STAND_IN_CUDA", "11080")]);
    let reason = "the NVIDIA driver supports CUDA 11.8, and this build needs CUDA 1";
    let said = train(&project, "run");
    assert!(said.contains("the CPU is used") && said.contains(reason), "{said}");
    assert_eq!(project.record("run")["kernels"]["backend"], "cpu");
    project.fails("train --device cuda", 2, reason);
}

#[test]
fn a_first_start_says_so_and_gives_the_drivers_compiler_little_to_do() {
    let project = fresh_project();
    assert!(train(&project, "first").contains("the first use of this GPU"));
    assert!(!train(&project, "second").contains("the first use of this GPU"));

    // DoRA needs candle's arithmetic, but not its kernels for quantised weights, which are the largest.
    let dora = transfers(&project, &mut project.command("train --set quantize=q4 --set lora.use_dora=true"));
    assert!(dora.last().unwrap()["compiled_bytes"].as_u64().unwrap() < 5_000_000, "{:?}", dora.last());

    for words in ["train --set bf16=true", "generate --set quantize=q4 --prompt hello --max-new-tokens 2"] {
        let log = transfers(&project, &mut project.command(words));
        // All of candle's kernels are more than 10 MB, and its casts and fills are less than half a megabyte.
        assert!(log.last().unwrap()["compiled_bytes"].as_u64().unwrap() < 1_000_000, "{words}: {:?}", log.last());
    }
}

#[cfg(feature = "mpi")]
#[test]
fn ranks_sum_on_their_cards_or_say_why_not_and_give_the_numbers_of_one() {
    let project = Project::new(SHORT).with(&ON_GPU);
    project.json("train --run-dir alone");
    for (run, cards, fault, reason) in [
        ("nccl", "9.0,9.0", "", None),
        ("one-card", "9.0", "", Some("invalid usage")),
        ("refused", "9.0,9.0", "refuses", Some("MPI rank 1: NCCL reports: unhandled error")),
        ("wrong", "9.0,9.0", "wrong", Some("its sum differs from MPI's")),
    ] {
        let mut command = crate::ranks::with_mpi::mpirun(&project, 2, &format!("train --run-dir {run}"));
        command.envs(ON_GPU).envs([
            ("CUDA_VISIBLE_DEVICES", "0,1"),
            ("STAND_IN_CARDS", cards),
            ("STAND_IN_NCCL", fault),
        ]);
        let log = transfers(&project, &mut command);
        let said = project.read(&format!("{run}/worker.log"));
        match reason {
            Some(reason) => assert!(said.contains("NCCL cannot be used") && said.contains(reason), "{said}"),
            // Each of two ranks sums once at the start, and a loss and a gradient in each of three steps.
            None => assert!(!said.contains("NCCL") && launches(&log, "nccl") == 14, "{said}"),
        }

        let steps = project.rows(run, "loss");
        assert_eq!(steps.len(), 3);
        for (found, expected) in steps.iter().zip(project.rows("alone", "loss")) {
            assert_close(&found["loss"], &expected["loss"], 1e-4, run);
            assert_close(&found["grad_norm"], &expected["grad_norm"], 1e-4, run);
        }
    }
}

#[test]
fn the_workbench_trains_and_slides_on_a_gpu() {
    workbench::train_edit_and_slide(&ON_GPU);
}

#[test]
fn a_step_launches_only_our_kernels_cublas_and_copies() {
    for family in ["llama", "gemma3", "gpt2", "phi3", "qwen2"] {
        let project = Project::new(SHORT).with(&ON_GPU);
        let words = format!("train --model @models/{family} --set bf16=true");
        project.json(&words);
        let names = launched(&project, &words);
        assert!(names.contains(&"loradeck_attention_dkv_64_bf16".into()));
        assert!(names.contains(&"loradeck_lora_gradient_bf16".into()));

        // Gemma scales its embeddings with one of candle's, and weights that are stored in f32 are cast as they load.
        let allowed = ["loradeck_", "cublas", "memcpy", "memset", "copy2d_", "affine_bf16", "cast_"];
        let others: Vec<_> = names.iter().filter(|name| !allowed.iter().any(|start| name.starts_with(start))).collect();
        assert!(others.is_empty(), "{family} launches {others:?}");
    }
}

#[test]
fn the_order_of_threads_and_blocks_changes_no_bit() {
    let with_experts = |name| format!("--model {} --set lora.target_parameters=[gate_up_proj,down_proj]", family(name));
    for model in [String::new(), with_experts("qwen35moe"), format!("--model {}", family("granitemamba"))] {
        let project = Project::new(SHORT).with(&ON_GPU);
        let mut adapters = Vec::new();
        for order in ["forward", "backward", "shuffled"] {
            let mut command = project.command(&format!("train {model} --set bf16=true --run-dir {order}"));
            json_of(command.env("STAND_IN_ORDER", order));
            adapters.push(project.adapter_bytes(&format!("{order}/adapter")));
        }
        assert!(adapters[0] == adapters[1] && adapters[0] == adapters[2], "{model}");
    }
}

#[test]
fn a_wrong_kernel_and_one_without_its_barrier_are_named_and_replaced() {
    let wrong_sign = Mistake { file: "rope.cuh", right: "x1[i] * c[i] - x2[i]", wrong: "x1[i] * c[i] + x2[i]" };
    let no_barrier = Mistake { file: "optimizer.cuh", right: "__syncthreads();", wrong: "" };
    let project = plant(fresh_project(), &[wrong_sign, no_barrier]);

    // The second start has the verdicts from the cache, and warns all the same.
    for run in ["first", "second"] {
        let said = train(&project, run);
        assert!(said.contains("warning: the fused kernel `rope` differs from the composed form"), "{said}");
        assert!(said.contains("warning: the fused kernel `optimizer` gives values that are not finite"), "{said}");
        assert_eq!(project.record(run)["kernels"]["composed"], json!(["rope", "optimizer"]));
        assert!(project.read(&format!("{run}/worker.log")).contains("`rope`"));
    }
    assert_has_the_cpus_numbers(&project, "second");

    // The folder has no kernels for the other two types.
    let output = project.command("doctor --json").output().unwrap();
    let found: Value = serde_json::from_slice(&output.stdout).unwrap();
    let faults = found["fused"].as_array().unwrap().iter().filter(|row| row["dtype"] == "f32" && row["ok"] == false);
    assert_eq!(faults.map(|row| row["kernel"].as_str().unwrap()).collect::<Vec<_>>(), ["rope", "optimizer"]);
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(found["ok"], false);
}

#[test]
fn a_kernel_that_crashes_is_left_out_from_the_next_start_on() {
    let no_guard = Mistake { file: "norm.cuh", right: "if (warpwise_row() >= size_t(norm.rows)) return;", wrong: "" };
    let project = plant(fresh_project(), &[no_guard]);
    let said = project.fails("train --run-dir first", 1, "the fused kernel `norm` crashed");
    assert!(said.contains("of a tensor of") && said.contains("Start loradeck again"), "{said}");

    assert!(train(&project, "second").contains("warning: the fused kernel `norm` has crashed"));
    assert_eq!(project.record("second")["kernels"]["composed"], json!(["norm"]));
    assert_has_the_cpus_numbers(&project, "second");
}

#[test]
fn kernels_that_do_not_load_are_all_replaced() {
    let project = fresh_project().with(&[("LORADECK_KERNEL_DIR", "kernels")]);
    project.write("kernels/f32.fatbin", "not a module");
    assert!(train(&project, "run").contains("cannot load kernels/f32.fatbin"));
    assert_eq!(project.record("run")["kernels"]["backend"], "composed");
    assert_has_the_cpus_numbers(&project, "run");
}

#[test]
fn the_check_runs_once_for_each_card_and_driver() {
    let mut project = fresh_project().with(&[("STAND_IN_CARDS", "9.0,9.0")]);
    for (card, driver, is_new) in
        [("0", "1", true), ("0", "1", false), ("1", "1", true), ("0", "2", true), ("0", "1", false)]
    {
        project = project.with(&[("CUDA_VISIBLE_DEVICES", card), ("STAND_IN_DRIVER", driver)]);
        // The model has no heads of this size.
        let has_checked = launched(&project, "eval --set val_rows=1").contains(&"loradeck_attention_512_f32".into());
        assert_eq!(has_checked, is_new, "card {card} with driver {driver}");
    }
}

#[test]
fn cards_are_found_through_cuda_whatever_nvml_says() {
    let cards = [("STAND_IN_CARDS", "8.6:24000,9.0:80000,8.0:40000")];
    for (visible, nvml, expected) in [
        ("0,1,2", "STAND_IN_NO_NVML", "using cuda:1, Stand-in 1, with 80.0 GB free"),
        ("2,0", "UNUSED", "using cuda:0, Stand-in 2, with 40.0 GB free"),
        ("GPU-a0a0,GPU-a2", "UNUSED", "using cuda:1, Stand-in 2, with 40.0 GB free"),
        ("", "UNUSED", "no GPU is visible"),
    ] {
        let project = Project::new(SHORT).with(&cards).with(&[("CUDA_VISIBLE_DEVICES", visible), (nvml, "1")]);
        let warnings = project.json("check")["warnings"].to_string();
        assert!(warnings.contains(expected), "{warnings}");
    }
}

#[test]
fn one_binary_serves_capability_8_and_up_and_refuses_an_older_card_clearly() {
    for (card, composed) in [("8.0", json!([])), ("8.9", json!(["attention512"])), ("12.0", json!(["attention512"]))] {
        let project = fresh_project().with(&[("STAND_IN_CARDS", card)]);
        assert!(!train(&project, "run").contains("warning"));
        assert_eq!(project.record("run")["kernels"]["composed"], composed, "{card}");
    }

    let small = fresh_project().with(&[("STAND_IN_CARDS", "8.6")]);
    small.json("train --set bf16=true --run-dir run");
    assert_eq!(small.record("run")["kernels"]["composed"], json!([]));
    fresh_project().with(&[("STAND_IN_CARDS", "7.5")]).fails("train", 1, "Build again with CUDA_COMPUTE_CAP=75");
}

/// The figures of the first job that has this word in its name, whose estimate of memory must be near its peak.
fn counted_with_good_estimate(word: &str) -> Value {
    let job = counted(word)[0].clone();
    assert_close(&job["estimate_bytes"], &job["peak_bytes"], 0.05, "the estimate");
    job
}

#[test]
fn a_step_at_full_size_stays_within_its_launches_traffic_and_memory() {
    let chat = counted_with_good_estimate("0.5B, 8 ");
    assert!(chat["launches"].as_u64().unwrap() <= 1500);
    assert_eq!(chat["uploads"], 1);
    assert_eq!(chat["waits"], 1);

    let long = counted_with_good_estimate("1B, ");
    assert!(long["other_bytes"].as_u64().unwrap() <= 60_000_000_000);
    assert!(long["peak_bytes"].as_u64().unwrap() <= 7_000_000_000);

    let quantised = counted_with_good_estimate("true quantize=q4");
    assert!(quantised["peak_bytes"].as_u64().unwrap() <= 9_000_000_000);
}

#[test]
fn a_token_reads_a_quantised_weight_once_and_as_it_is_stored() {
    let token = &counted("a token of 1B quantize=q4")[0];
    assert!(token["read_bytes"].as_f64().unwrap() <= 1.2 * token["stored_bytes"].as_f64().unwrap(), "{token}");
}

#[test]
fn a_vocabulary_of_odd_size_gets_cublass_fast_kernels() {
    let job = &counted("odd vocabulary")[0];
    assert!(job["kernels"]["cublas"].is_u64() && job["kernels"]["cublas_unaligned"].is_null(), "{job}");
    assert_close(&job["estimate_bytes"], &job["peak_bytes"], 0.05, "the estimate");
}

/// How often a job launches the kernels of its hybrid and sparse layers. Those of the loss are left out: it takes the
/// tokens in chunks, so that their logits never exist all at once.
fn launches_in_layers(job: &Value) -> u64 {
    let mut total = 0;
    for (name, count) in job["kernels"].as_object().unwrap() {
        if ["scan", "conv", "expert", "group", "rout", "gat"].iter().any(|part| name.contains(part)) {
            total += count.as_u64().unwrap();
        }
    }
    total
}

#[test]
fn launches_grow_with_neither_the_tokens_nor_the_experts() {
    for (word, count) in [("hybrid", 2), ("sparse", 3)] {
        let jobs = counted(word);
        let jobs = jobs.as_array().unwrap();
        assert_eq!(jobs.len(), count);
        assert!(launches_in_layers(&jobs[0]) > 0);

        for job in jobs {
            assert_eq!(job["uploads"], 1);
            assert_eq!(job["waits"], 1);
            assert_close(&job["estimate_bytes"], &job["peak_bytes"], 0.1, "the estimate");
            assert_eq!(launches_in_layers(job), launches_in_layers(&jobs[0]), "{job}");
            assert_close(&job["launches"], &jobs[0]["launches"], 0.05, "the number of launches");
        }
    }
}
