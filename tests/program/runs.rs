//! Tests that a run survives kills, signals, damaged files and a full disk.
//!
//! Most of them interrupt a run, resume it, and compare its files byte for byte with those of an uninterrupted run.

use std::{fs, process::Command, time::Duration};

use serde_json::json;

use crate::support::*;

/// A run of 60 steps that uses dropout, gradient accumulation, evaluation and the pruning of checkpoints.
const FULL_CONFIG: &str = "max_steps: 60\nlora: {r: 4, dropout: 0.2}\nlearning_rate: 0.01\ntrain_batch_size: 2\n\
    gradient_accumulation_steps: 2\nlogging_steps: 2\neval_steps: 7\nval_rows: 3\nsave_steps: 3\nsave_total_limit: 2";

/// Asserts that two runs have identical metrics, final adapters and last checkpoints.
#[track_caller]
fn assert_same_run(project: &Project, a: &str, b: &str) {
    assert_eq!(project.read(&format!("{a}/metrics.jsonl")), project.read(&format!("{b}/metrics.jsonl")));
    for folder in ["adapter", "checkpoint-60"] {
        assert!(
            project.adapter_bytes(&format!("{a}/{folder}")) == project.adapter_bytes(&format!("{b}/{folder}")),
            "{folder}"
        );
    }
}

/// A project with two runs of [`FULL_CONFIG`]: `whole` has finished, and `run` was stopped early by SIGTERM.
fn stopped_project() -> Project {
    let project = Project::new(FULL_CONFIG);
    project.json("train --run-dir whole");
    let mut child = project.spawn("train --run-dir run");
    project.await_step("run", 10);
    signal(child.id(), "TERM");
    assert_eq!(child.wait().unwrap().code(), Some(143));
    project
}

#[test]
fn a_run_killed_at_many_moments_ends_like_an_uninterrupted_one() {
    let project = Project::new(FULL_CONFIG);
    let mut child = project.spawn("train --run-dir killed --watch");
    project.await_step("killed", 2);
    // Frozen, it cannot reach its end before the edit has been saved.
    signal(child.id(), "STOP");
    project.configure(&FULL_CONFIG.replace("0.01", "0.003").replace("0.2", "0.1"));
    signal(child.id(), "CONT");
    let edit = until("the edit", || project.rows("killed", "changed").pop());
    assert_eq!(edit["changed"], json!({"lora.dropout": 0.1, "learning_rate": 0.003}));
    let mut kills = 0;
    let mut while_saving = 0;
    let is_saving = || project.names("killed").iter().any(|name| name.starts_with(".partial"));
    while child.try_wait().unwrap().is_none() {
        child.kill().unwrap();
        child.wait().unwrap();
        kills += 1;
        while_saving += usize::from(is_saving());
        child = project.spawn("resume killed");
        let pid = child.id();
        let step = project.record("killed")["step"].as_u64().unwrap();
        // The kills take turns: as the process starts, while it writes a checkpoint, and some time after one.
        let is_ready = || project.record("killed")["worker"]["pid"] == pid;
        let is_time_to_kill = || match kills % 3 {
            0 => true,
            1 => {
                is_ready()
                    && is_saving()
                    && project.rows("killed", "loss").last().is_some_and(|row| row["step"].as_u64() > Some(step + 2))
            }
            _ => is_ready() && project.record("killed")["step"].as_u64() > Some(step),
        };
        until("the moment", || (is_time_to_kill() || child.try_wait().unwrap().is_some()).then_some(()));
        std::thread::sleep(Duration::from_millis(if kills % 3 == 1 { 0 } else { kills * 7 % 30 }));
    }
    assert!(kills >= 6 && while_saving >= 1, "{kills} kills, {while_saving} while saving");

    // The run to compare with is a copy, reset to before its first step, that will replay the same edit.
    copy_tree(project.path("killed"), project.path("whole"));
    for name in project.names("whole").iter().filter(|name| name.starts_with("checkpoint") || *name == "adapter") {
        fs::remove_dir_all(project.path("whole").join(name)).unwrap();
    }
    project.write("whole/run.json", project.read("whole/run.json").replace("\"finished\"", "\"stopped\""));
    project.fails("resume whole", 2, "has no whole checkpoint to go on from");
    project.write("whole/run.json", project.read("whole/run.json").replacen("\"step\": 60", "\"step\": 0", 1));
    project.json("resume whole");
    assert_same_run(&project, "killed", "whole");
    assert_eq!(project.rows("killed", "changed"), [edit]);
    assert_eq!(project.names("killed"), project.names("whole"));
}

#[test]
fn signals_and_stop_save_first_a_hang_up_does_nothing_and_the_folder_can_move() {
    let project = stopped_project();
    assert!(project.path(&format!("run/checkpoint-{}", project.record("run")["step"])).exists());
    for (name, status) in [("INT", 130), ("USR1", 138)] {
        let step = project.record("run")["step"].as_u64().unwrap();
        let mut child = project.spawn("train --run-dir run --resume");
        project.await_step("run", step + 2);
        signal(child.id(), "HUP");
        project.await_step("run", step + 4);
        signal(child.id(), name);
        assert_eq!((child.wait().unwrap().code(), &project.record("run")["status"]), (Some(status), &json!("stopped")));
    }
    fs::rename(project.path("run"), project.path("moved")).unwrap();
    project.json("resume moved");
    assert_same_run(&project, "moved", "whole");
    let best = format!("checkpoint-{}", project.record("moved")["best"]["step"]);
    assert!(project.adapter_bytes("moved/adapter") == project.adapter_bytes(&format!("moved/{best}")));
    assert_eq!(project.names("moved").iter().filter(|name| name.starts_with("checkpoint")).count(), 2);
}

#[test]
fn a_run_has_one_writer_and_is_never_trained_over() {
    let project = Project::new("max_steps: 1000000\nval_rows: 0");
    project.fails("train --detach --set lora.target_modules=[nothing]", 2, "no module matches");
    project.json("train --detach");
    let run = project.only_run();
    project.await_step(&run, 1);
    assert!(project.json("runs")["runs"][0]["loss"].is_number());
    project.fails(&format!("resume {run}"), 2, "a run has one writer");
    project.fails(&format!("train --run-dir {run}"), 2, "never trained over");
    project.fails("train --run-dir data", 2, "is not empty");
    assert_eq!(project.json("stop")["status"], "stopped");

    // A writer on another host is known by its heartbeat, where locks are not shared.
    let mut record = project.record(&run);
    record["status"] = json!("running");
    record["worker"] = json!({"host": "elsewhere", "pid": 1, "socket": null});
    project.write(&format!("{run}/run.json"), record.to_string());
    project.fails(&format!("resume {run}"), 2, "by process 1 on elsewhere");
    fs::File::open(project.path(&run).join("lock")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(project.json("runs")["runs"][0]["status"], "interrupted");
}

#[test]
fn runs_that_start_at_once_get_folders_of_their_own() {
    let project = Project::new("max_steps: 1\nval_rows: 0");
    let children: Vec<_> = (0..4).map(|_| project.spawn("train")).collect();
    assert!(children.into_iter().all(|mut child| child.wait().unwrap().success()));
    assert_eq!(project.names("runs").len(), 4);
    project.fails("resume", 2, "several runs could be meant");
}

#[test]
fn a_truncated_metrics_line_and_a_damaged_checkpoint_are_reported_and_lose_nothing() {
    let project = stopped_project();
    let newest = format!("run/checkpoint-{}/optimizer.safetensors", project.record("run")["step"]);
    let mut bytes = fs::read(project.path(&newest)).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    project.write(&newest, bytes);
    project.write("run/metrics.jsonl", project.read("run/metrics.jsonl") + "{\"step\": 9");
    let message = project.fails("resume run", 0, "is damaged (optimizer.safetensors is not as it was written)");
    assert!(
        message.contains("metrics.jsonl was cut short")
            && project.names("run").iter().any(|name| name.starts_with("damaged-"))
    );
    assert_same_run(&project, "run", "whole");
}

#[test]
fn a_damaged_best_checkpoint_never_replaces_its_good_copy() {
    let project = Project::new("max_steps: 6\neval_steps: 2\nlearning_rate: 0.01\ngreater_is_better: true");
    assert_eq!(project.json("train --run-dir run")["best"]["step"], 2);
    let good = project.adapter_bytes("run/adapter");
    project.write("run/checkpoint-2/adapter_model.safetensors", &good[..100]);
    project.fails("resume run --set max_steps=8", 0, "the best checkpoint, of step 2, is damaged");
    assert!(project.adapter_bytes("run/adapter") == good);
}

#[test]
fn stop_with_an_exact_name_or_a_train_file_leaves_other_runs_alone() {
    let project = Project::new("max_steps: 1000000\nval_rows: 0");
    project.write("other.yaml", project.read("train.yaml"));
    project.json("train other.yaml --run-dir runs/seed=1 --set max_steps=1");
    let mut child = project.spawn("train --run-dir runs/seed=10");
    project.await_step("runs/seed=10", 1);
    let outputs = ["stop seed=1", "stop other.yaml"].map(|words| project.command(words).output().unwrap());
    let is_still_running = child.try_wait().unwrap().is_none() && project.record("runs/seed=10")["status"] == "running";
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(is_still_running, "{outputs:?}");
}

#[test]
fn the_events_are_framed_as_tensorboard_reads_them_and_hold_each_loss() {
    let project = stopped_project();
    project.json("resume run");
    let events = fs::read(project.path("run/events.out.tfevents.0.loradeck")).unwrap();
    let masked_crc = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let mut rest = &events[..];
    let mut losses = Vec::new();
    while let Some((length, after)) = rest.split_first_chunk() {
        let (event, end) = after[4..].split_at(u64::from_le_bytes(*length) as usize);
        assert!(after[..4] == masked_crc(length) && end[..4] == masked_crc(event));
        let values = event.windows(15).filter_map(|field| field.strip_prefix(b"train/loss\x15"));
        losses.extend(values.map(|value| f32::from_le_bytes(value.try_into().unwrap())));
        rest = &end[4..];
    }
    let logged: Vec<_> = project.rows("run", "loss").iter().map(|row| row["loss"].as_f64().unwrap() as f32).collect();
    assert!(losses.len() == 30 && losses == logged);
}

#[test]
fn changed_data_a_newer_format_and_other_settings_are_refused() {
    let project = stopped_project();
    let metrics = project.read("run/metrics.jsonl");
    let record = project.read("run/run.json");
    let config = project.read("run/config/train.yaml");
    project.fails("resume run --set quantize=q8 --set max_steps=3", 2, "cannot end at 3");
    project.fails("resume run --set quantize=q8 --set learning_rate=-1", 2, "must be 0 or more");
    assert_eq!(project.read("run/config/train.yaml"), config);
    project.fails("resume run --set lora.r=8", 2, "cannot go on with another `lora.r`");
    project.fails("resume run --set train_batch_size=1", 2, "must stay 4");
    project.write("run/run.json", record.replace("\"format\": 2", "\"format\": 3"));
    project.fails("resume run", 2, "has format 3");
    project.write("run/run.json", record);
    assert_eq!(project.read("run/metrics.jsonl"), metrics);
    project.json(
        "resume run --set train_batch_size=1 --set gradient_accumulation_steps=4 --set gradient_checkpointing=true",
    );
    assert_close(&project.record("run")["loss"], &project.record("whole")["loss"], 1e-3, "the last loss");
}

#[test]
fn on_a_full_disk_the_run_stays_in_memory_until_it_can_be_saved() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};
    let project = stopped_project();
    // A limit on a file's size fails writes as a full disk does, and needs no privilege.
    for (words, run) in [("resume run", "run"), ("train --run-dir new", "new")] {
        let script = format!("ulimit -S -f 100; exec \"$0\" {words} 2>said");
        let mut command = Command::new("sh");
        let mut child = command
            .args(["-c", &script, BINARY])
            .envs(PROCESSOR)
            .current_dir(project.path(""))
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap();
        project.await_step(run, 60);
        until("the warning", || project.read("said").contains("is kept in memory").then_some(()));
        assert!(child.try_wait().unwrap().is_none() && !project.path(&format!("{run}/checkpoint-60")).exists());
        prlimit(Some(Pid::from_child(&child)), Resource::Fsize, Rlimit { current: None, maximum: None }).unwrap();
        assert!(child.wait().unwrap().success());
        assert_same_run(&project, run, "whole");
    }
}

#[test]
fn a_read_only_folder_is_refused_and_left_as_it_was() {
    let project = stopped_project();
    let before = (project.names("run"), project.read("run/run.json"), project.read("run/metrics.jsonl"));
    let chmod =
        |mode| assert!(Command::new("chmod").args(["-R", mode]).arg(project.path("run")).status().unwrap().success());
    chmod("a-w");
    for words in ["resume run", "train --run-dir run/new"] {
        // Root writes anywhere, unless it gives that right up.
        let wrapper = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"];
        let wrapper = if rustix::process::geteuid().is_root() { &wrapper[..] } else { &[] };
        let mut command = Command::new("env");
        let message = stderr(
            &command.args(wrapper).arg(BINARY).args(words.split(' ')).current_dir(project.path("")).output().unwrap(),
        );
        assert!(message.contains("cannot write run/") && message.contains("Permission denied"), "{message}");
    }
    assert_eq!((project.names("run"), project.read("run/run.json"), project.read("run/metrics.jsonl")), before);
    chmod("u+w");
    project.json("resume run");
    assert_same_run(&project, "run", "whole");
}

#[test]
fn steps_that_are_not_finite_are_never_applied_and_three_name_their_rows() {
    let project = Project::new(
        "max_steps: 20\nlearning_rate: 1e30\nwarmup_ratio: 0\nshuffle: false\ntrain_batch_size: 2\nsave_steps: 1",
    );
    project.fails(
        "train --run-dir run",
        1,
        "3 steps in a row were not finite, on lines 3, 4; 5, 6; 7, 8 of data/train.jsonl",
    );
    assert!(!project.read("run/metrics.jsonl").contains("null") && project.record("run")["status"] == "failed");
    assert!(!project.names("run").iter().any(|name| name.starts_with("checkpoint") || name == "adapter"));
    for short in ["max_steps=1", "max_steps=2 --set val_rows=0"] {
        project.fails(&format!("train --set {short}"), 1, "the run's last loss is not finite");
    }
    project.fails(
        "train --set max_steps=1 --set val_rows=0 --set learning_rate=1e39",
        1,
        "not finite, and is not saved",
    );
}

#[test]
fn a_resume_can_overrule_the_edit_that_ruined_a_run() {
    let project = stopped_project();
    project.write("run/edits.json", r#"[{"step": 57, "changed": {"learning_rate": 1e30, "save_steps": 100}}]"#);
    project.json("resume run --set learning_rate=0.01");
    assert_eq!(project.rows("run", "changed"), [json!({"step": 57, "changed": {"save_steps": 100}})]);
    assert!(project.adapter_bytes("run/checkpoint-60") == project.adapter_bytes("whole/checkpoint-60"));
}
