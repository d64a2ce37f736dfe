//! Tests of the queue and of successive halving.

use serde_json::{Value, json};

use crate::{support::*, terminal::Terminal};

const ENDLESS: &str = "max_steps: 1000000\nval_rows: 0\nsave_steps: 5";

fn parent_of(pid: u32) -> u32 {
    let parent = std::process::Command::new("ps").args(["-o", "ppid=", "-p", &pid.to_string()]).output().unwrap();
    String::from_utf8_lossy(&parent.stdout).trim().parse().unwrap()
}

/// Kills the scheduler that has started the process `trainer`, and waits until it has gone.
fn kill_scheduler(project: &Project, trainer: u32) {
    signal(parent_of(trainer), "KILL");
    until_true("the scheduler's end", || project.json("queue")["running"] == false);
}

fn queued(project: &Project) -> Vec<Value> {
    project.json("queue")["queue"].as_array().unwrap().clone()
}

fn run_of(entry: &Value) -> &str {
    entry["run_dir"].as_str().unwrap()
}

/// The id of the process that trains a queue's entry, if there is one.
fn trainer_of(project: &Project, entry: &Value) -> Option<u32> {
    let pid = project.record(run_of(entry))["worker"]["pid"].as_u64()?;
    Some(pid as u32)
}

#[track_caller]
fn await_another_trainer(project: &Project, entry: &Value, killed: u32) {
    until_true("another trainer", || trainer_of(project, entry).is_some_and(|pid| pid != killed));
}

#[test]
fn the_queue_waits_for_the_device_keeps_its_order_and_outlives_killed_processes() {
    let project = Project::new(ENDLESS);
    let _stop_on_drop = StopOnDrop(&project);
    let first = project.json("queue add")["queue"][0].clone();
    project.await_step(run_of(&first), 7);

    project.json("queue add --set max_steps=3 --grid seed=1,2,3 --unranked");
    // The queued runs have the config as it was.
    project.configure("learning_rate: 0.5");
    project.json("queue move 4 2");
    project.json("queue cancel 3");
    let waiting = queued(&project).split_off(1);
    let labels: Vec<_> = waiting.iter().map(|entry| (entry["label"].clone(), entry["state"].clone())).collect();
    assert_eq!(labels, [(json!("seed=3"), json!("waiting")), (json!("seed=2"), json!("waiting"))]);

    let killed = trainer_of(&project, &first).unwrap();
    signal(killed, "KILL");
    await_another_trainer(&project, &first, killed);

    let killed = trainer_of(&project, &first).unwrap();
    kill_scheduler(&project, killed);
    signal(killed, "KILL");
    until_true("the killed run to be listed as waiting", || queued(&project)[0]["state"] == "waiting");
    project.json("queue start");
    await_another_trainer(&project, &first, killed);
    assert!(waiting.iter().all(|entry| project.record(run_of(entry)).is_null()));

    project.json("queue cancel 1");
    until_true("an empty queue", || queued(&project).is_empty());
    let records: Vec<_> = waiting.iter().map(|entry| project.record(run_of(entry))).collect();
    assert_eq!(project.record(run_of(&first))["status"], "stopped");
    for record in &records {
        assert_eq!(record["status"], "finished");
        assert_eq!(record["settings"]["learning_rate"], 2e-4);
    }
    assert!(records[0]["started"].as_str() < records[1]["started"].as_str());
}

#[test]
fn a_run_that_is_stopped_leaves_the_list_even_with_no_scheduler() {
    let project = Project::new(ENDLESS);
    let _stop_on_drop = StopOnDrop(&project);
    let first = project.json("queue add")["queue"][0].clone();
    project.await_step(run_of(&first), 1);
    project.json("queue add --grid seed=1,2 --unranked");
    kill_scheduler(&project, trainer_of(&project, &first).unwrap());
    assert_eq!(queued(&project)[0]["state"], "training");

    project.json(&format!("stop {}", run_of(&first)));
    let labels = || queued(&project).iter().map(|entry| entry["label"].clone()).collect::<Value>();
    assert_eq!(labels(), json!(["seed=1", "seed=2"]));
    project.json("queue move 2 1");
    assert_eq!(labels(), json!(["seed=2", "seed=1"]));
}

#[test]
fn a_failed_run_stays_listed_with_its_error_and_the_next_one_trains() {
    let project = Project::new("max_steps: 2");
    project.json("queue add --set data_dir=missing.jsonl");
    let good = project.json("queue add")["queue"][1].clone();
    until_true("the good run", || queued(&project).len() == 1);
    assert_eq!(project.record(run_of(&good))["status"], "finished");
    assert!(queued(&project)[0]["error"].as_str().unwrap().contains("missing.jsonl"));

    project.fails("queue cancel 2", 2, "there is no run 2");
    let failed = project.path(run_of(&queued(&project)[0]));
    assert!(failed.join("worker.log").exists());
    assert_eq!(project.json("queue cancel 1")["queue"], json!([]));
    assert!(!failed.exists());
}

#[test]
fn halving_drops_the_worse_runs_which_resume_to_the_numbers_of_whole_ones() {
    let project = Project::new("max_steps: 12\nval_rows: 4\neval_steps: 6");
    let sweep = "sweep --grid learning_rate=0,1e-5,1e-3,1e-2 --halve-at 0.25,0.5";
    let result = project.json(sweep);
    let runs = result["runs"].as_array().unwrap();
    let summary: Vec<_> =
        runs.iter().map(|run| (run["settings"]["learning_rate"].clone(), run["step"].clone())).collect();
    assert_eq!(json!(summary), json!([[1e-2, 12], [1e-3, 6], [1e-5, 3], [0.0, 3]]));
    assert_eq!(result["dropped"].as_array().unwrap().len(), 3);
    assert_eq!(project.json(sweep), result);

    project.json(&format!("resume {}", run_of(&runs[2])));
    for (run, rate) in [(&runs[0], "1e-2"), (&runs[2], "1e-5")] {
        project.json(&format!("train --run-dir {rate} --set learning_rate={rate}"));
        assert_eq!(
            project.read(&format!("{}/metrics.jsonl", run_of(run))),
            project.read(&format!("{rate}/metrics.jsonl"))
        );
    }
    project.fails("sweep --grid seed=1,2 --halve-at 0.5,0.25", 2, "must rise");
}

#[test]
fn halving_ranks_runs_that_have_logged_no_loss_and_those_that_stopped_early() {
    let project = Project::new("max_steps: 24\nval_rows: 0\nlogging_steps: 10");
    let result = project.json("sweep --grid learning_rate=0,0.02 --halve-at 0.25");
    assert_eq!(result["dropped"], json!(["learning_rate=0"]));

    let project = Project::new("max_steps: 24\nval_rows: 4\neval_steps: 2\nearly_stopping_threshold: 100");
    // The two runs that end at their first evaluation are the worse half, so both others go on.
    let result =
        project.json("sweep --grid learning_rate=0.02,0.021 --grid early_stopping_patience=1,50 --halve-at 0.5");
    assert_eq!(result["dropped"], json!([]));
}

#[test]
fn the_queue_goes_on_after_the_program_is_replaced() {
    let project = Project::new(ENDLESS);
    let _stop_on_drop = StopOnDrop(&project);
    let program = project.path("loradeck");
    std::fs::copy(BINARY, &program).unwrap();
    let mut add = project.command_of(&program, "queue add");
    until("the copy to start", || add.output().ok());
    project.await_step(run_of(&queued(&project)[0]), 1);
    let second = project.json("queue add --set max_steps=2")["queue"][1].clone();

    let newer = project.path("newer");
    std::os::unix::fs::symlink(BINARY, &newer).unwrap();
    std::fs::rename(newer, program).unwrap();

    project.json("queue cancel 1");
    until_true("an empty queue", || project.json("queue runs")["queue"] == json!([]));
    assert_eq!(project.record(run_of(&second))["status"], "finished");
}

#[test]
fn the_workbench_queues_a_grid_while_it_trains_and_the_queue_outlives_it() {
    // Runs of different lengths can be ranked only on validation rows.
    let project = Project::new("max_steps: 1000000\nval_rows: 1\nsave_steps: 5");
    let _stop_on_drop = StopOnDrop(&project);
    let mut terminal = Terminal::open(&project, "", &[]);
    terminal.press("t").sees("● training");
    let first_run = project.only_run();

    terminal.press("Qmax_steps=2, 3,4\r").sees("3 queued");
    terminal.press("6").sees("3   waiting    max_steps=4");
    terminal.sees("1 run, sorted by start time");
    terminal.press("GK").sees("2   waiting    max_steps=4");
    terminal.press("jd").sees("2 queued");

    let waiting = queued(&project);
    drop(terminal);
    assert!(waiting.iter().all(|entry| entry["state"] == "waiting"));
    assert_eq!(waiting[1]["label"], "max_steps=4");

    project.json(&format!("stop {first_run}"));
    until_true("an empty queue", || queued(&project).is_empty());
    assert_eq!(project.record(run_of(&waiting[1]))["step"], 4);
}

#[test]
fn a_sweeps_run_that_is_sent_a_signal_counts_as_stopped() {
    let project = Project::new(ENDLESS);
    let _stop_on_drop = StopOnDrop(&project);
    let mut sweep = project.spawn("sweep --grid seed=1");
    let run = format!("{}/seed=1", project.only_run());
    project.await_step(&run, 1);

    signal(trainer_of(&project, &json!({"run_dir": run})).unwrap(), "TERM");
    assert!(sweep.wait().unwrap().success());
    assert_eq!(project.record(&run)["status"], "stopped");
}

#[cfg(target_os = "linux")]
#[test]
fn the_scheduler_outlasts_a_time_in_which_it_can_write_nothing() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};

    let project = Project::new(ENDLESS);
    let _stop_on_drop = StopOnDrop(&project);
    let first = project.json("queue add")["queue"][0].clone();
    project.await_step(run_of(&first), 1);
    let second = project.json("queue add --set max_steps=2")["queue"][1].clone();

    let trainer = trainer_of(&project, &first).unwrap();
    let scheduler = Pid::from_raw(parent_of(trainer) as i32);
    let no_room = Rlimit { current: Some(0), ..rustix::process::getrlimit(Resource::Fsize) };
    let usual_limit = prlimit(scheduler, Resource::Fsize, no_room).unwrap();
    project.json(&format!("stop {}", run_of(&first)));
    until_true("the scheduler to see the stop", || !std::path::Path::new(&format!("/proc/{trainer}")).exists());

    // An edit waits for that of the scheduler, and survives it.
    let third = project.json("queue add --set max_steps=1");
    assert_eq!(third["queue"][0]["state"], "training");
    assert!(project.record(run_of(&second)).is_null());

    prlimit(scheduler, Resource::Fsize, usual_limit).unwrap();
    until_true("an empty queue", || queued(&project).is_empty());
    assert_eq!(project.record(run_of(&first))["status"], "stopped");
    for entry in [&second, &third["queue"][2]] {
        assert_eq!(project.record(run_of(entry))["status"], "finished");
    }
}
