//! Tests that a command removes or replaces only what it has made itself.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use crate::support::*;

const EXPORT: &str = "export --model @models/llama --adapter a=@adapters/llama-lora";

#[test]
fn exports_at_once_keep_each_other_and_whatever_appears_meanwhile() {
    let project = Project::empty();
    let children =
        ["one", "two", "three"].map(|name| project.spawn(&format!("{EXPORT} --format merged --out x/{name}")));
    for mut child in children {
        assert!(child.wait().unwrap().success());
    }
    assert_eq!(project.names("x"), ["one", "three", "two"]);

    for (out, flags) in [("new", ""), ("x/one", "--force")] {
        // The export copies this file, and so waits after it has checked its destination.
        copy_tree(case("models/llama"), project.path("model"));
        project.make_pipe("model/tokenizer.model");
        let mut child = project.spawn(&format!("export --model ./model --format merged --out {out} {flags}"));
        let pipe = fs::File::create(project.path("model/tokenizer.model")).unwrap();
        project.write(&format!("{out}/mine.txt"), "mine");
        drop(pipe);

        assert_eq!(child.wait().unwrap().code(), Some(2));
        assert_eq!(project.read(&format!("{out}/mine.txt")), "mine");
    }
    assert!(project.path("x/one/model.safetensors").exists());
    assert_eq!(project.names("x").len(), 3);
}

#[test]
fn force_keeps_an_edited_export_and_a_link() {
    let project = Project::empty();
    project.json(&format!("{EXPORT} --format merged --out real"));
    symlink("real", project.path("link")).unwrap();
    project.json(&format!("{EXPORT} --format merged --out link --force"));
    assert!(project.path("link").is_symlink() && project.path("real/Modelfile").exists());

    project.write("real/Modelfile", "FROM .\nPARAMETER temperature 0\n");
    project.fails(&format!("{EXPORT} --format merged --out link --force"), 2, "real/Modelfile has been edited");

    // The first release wrote no hashes, and then the times decide.
    project.edit_json("real/loradeck-export.json", |manifest| manifest["sha256"] = ().into());
    let later = std::time::SystemTime::now() + std::time::Duration::from_secs(5);
    fs::File::open(project.path("real/Modelfile")).unwrap().set_modified(later).unwrap();
    project.fails(&format!("{EXPORT} --format merged --out real --force"), 2, "has been edited");

    symlink("nowhere", project.path("dangling")).unwrap();
    project.fails(&format!("{EXPORT} --format peft --out dangling --force"), 2, "a link that leads nowhere");
}

#[test]
fn a_resume_keeps_what_the_user_has_put_in_the_run() {
    let project = Project::new("max_steps: 2\nval_rows: 0\nsave_total_limit: 1");
    project.json("train --run-dir run");
    project.json("resume run --set max_steps=3");
    assert!(project.read("run/adapter/README.md").contains("step: 3"));

    let before = project.adapter_bytes("run/adapter");
    let config = project.read("run/adapter/adapter_config.json") + " ";
    let users_files = ["adapter/notes.txt", "adapter/more/a.gguf", "adapter/README.md", "checkpoint-3/notes.txt"];
    for name in users_files {
        project.write(&format!("run/{name}"), "mine");
    }
    project.write("run/adapter/adapter_config.json", &config);

    project.json("resume run --set max_steps=4");
    for name in users_files {
        assert_eq!(project.read(&format!("run/{name}")), "mine", "{name}");
    }
    assert!(project.adapter_bytes("run/adapter") != before);
    assert_eq!(project.read("run/adapter/adapter_config.json.bak"), config);
}

#[test]
fn tune_keeps_the_old_mix_its_other_adapters_and_a_better_result() {
    let project = Project::new("max_steps: 20\nlearning_rate: 0.01");
    project.json("train --run-dir run");
    let old = format!("# Mine.\nadapters:\n  other: {{path: {:?}, scale: 3}}\n", case("adapters/llama-lora"));
    project.write("mix.yaml", &old);
    fs::set_permissions(project.path("mix.yaml"), fs::Permissions::from_mode(0o600)).unwrap();

    let tuned = project.json("tune --adapter run --rows 4 --save");
    assert_eq!(tuned["saved"], true);
    assert_eq!(project.read("mix.yaml.bak"), old);
    assert!(project.read("mix.yaml").contains("other:"));
    assert_close(&project.json("eval")["loss"], &tuned["loss"], 1e-6, "the saved mix's loss");
    for name in ["mix.yaml", "mix.yaml.bak"] {
        let mode = project.path(name).metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o600, "{name}");
    }

    let good = project.read("mix.yaml");
    project.fails(
        "tune --adapter @adapters/llama-lora --rows 4 --save",
        0,
        "mix.yaml is not written, since the result is worse",
    );
    assert_eq!(project.read("mix.yaml"), good);
}

#[test]
fn a_renamed_run_goes_on_in_its_own_folder_and_can_be_stopped() {
    let project = Project::new("max_steps: 1000000\nval_rows: 0\nsave_steps: 2");
    let mut child = project.spawn("train --run-dir run");
    project.await_step("run", 2);

    fs::rename(project.path("run"), project.path("moved")).unwrap();
    project.json("train --run-dir run --set max_steps=1");
    let names = project.names("run");
    let record = project.read("run/run.json");

    project.await_step("moved", project.record("moved")["step"].as_u64().unwrap() + 6);
    let stopped = project.json("stop moved");
    assert!(child.wait().unwrap().success());
    assert_eq!(stopped["status"], "stopped");
    assert!(project.path(&format!("moved/checkpoint-{}", stopped["step"])).exists());
    assert_eq!(project.names("run"), names);
    assert_eq!(project.read("run/run.json"), record);
}

#[test]
fn of_several_inits_at_once_one_writes_and_equal_sweeps_take_turns() {
    let project = Project::new("max_steps: 3\nval_rows: 0");
    let children: Vec<_> =
        (0..6).map(|number| project.spawn(&format!("init new --model owner/model-{number}"))).collect();
    let mut winners = Vec::new();
    for (number, mut child) in children.into_iter().enumerate() {
        if child.wait().unwrap().success() {
            winners.push(number);
        }
    }
    assert_eq!(winners.len(), 1);
    assert!(project.read("new/train.yaml").contains(&format!("owner/model-{}", winners[0])));

    let mut first = project.spawn("sweep --grid seed=1,2 --unranked");
    let mut second = project.spawn("sweep --grid seed=1,2 --unranked");
    assert!(first.wait().unwrap().success());
    assert!(second.wait().unwrap().success());
    assert_eq!(project.rows(&format!("{}/seed=2", project.only_run()), "loss").len(), 3);
}
