//! Tests that drive the workbench through a pseudo-terminal as a user would: they press keys, edit files, and read the
//! screen.

use std::os::unix::{
    fs::{MetadataExt, PermissionsExt},
    net::UnixStream,
};

use serde_json::json;

use crate::{support::*, terminal::Terminal};

/// A config whose run goes on until it is stopped.
const ENDLESS: &str =
    "max_steps: 1000000\nlr_scheduler_type: constant\nlearning_rate: 0.01\nval_rows: 3\nsave_steps: 10";

struct Losses {
    mix: f64,
    base: f64,
}

/// The losses that the Mixer shows, or `None` while they are not on screen.
fn losses(screen: &str) -> Option<Losses> {
    let (before, after) = screen.split_once(" · base ")?;
    let mix = before.rsplit(' ').next()?.parse().ok()?;
    let base = after.split(' ').next()?.parse().ok()?;
    Some(Losses { mix, base })
}

/// The start of the mix's reply and of the base model's.
struct Replies {
    mix: String,
    base: String,
}

/// The replies in the Mixer's preview pane.
fn preview_replies(screen: &str) -> Option<Replies> {
    Some(Replies { mix: reply_line(screen, "mix")?, base: reply_line(screen, "base")? })
}

/// The replies that stand side by side in the chat, or `None` until both have begun.
fn chat_replies(screen: &str) -> Option<Replies> {
    let line = screen.lines().skip_while(|line| !line.starts_with("│ base")).nth(1)?;
    let cells: Vec<_> = line.split('│').collect();
    let [_, base, mix, _] = cells[..] else {
        return None;
    };

    let base: String = base.trim().chars().take(20).collect();
    let mix: String = mix.trim().chars().take(20).collect();
    if base.is_empty() || mix.is_empty() {
        return None;
    }
    Some(Replies { mix, base })
}

/// The text after `label` in the preview pane.
fn reply_line(screen: &str, label: &str) -> Option<String> {
    let marker = format!("││ {label:<7}");
    let (_, reply) = screen.lines().find_map(|line| line.split_once(&marker))?;
    Some(reply.trim_end_matches([' ', '│']).into())
}

#[test]
fn train_edit_the_config_move_a_slider_and_see_the_output_change() {
    train_edit_and_slide(&[]);
}

/// Trains, edits the config during the run, and moves a slider, with these environment variables set.
pub fn train_edit_and_slide(variables: &[(&str, &str)]) {
    let project = Project::new(ENDLESS).with(variables);
    let _stop_on_drop = StopOnDrop(&project);
    let mut terminal = Terminal::open(&project, "", &[]);
    terminal.press("3").sees("model.layers.0–1 × 2");
    terminal.press("4").sees("self_attn.q_proj");
    terminal.press("1t").sees("● training");
    let run = project.only_run();
    project.await_step(&run, 30);

    project.configure(&ENDLESS.replace("0.01", "0.002"));
    let edit = until("the edit", || project.rows(&run, "changed").pop());
    assert_eq!(edit["changed"], json!({"learning_rate": 0.002}));
    project.await_step(&run, edit["step"].as_u64().unwrap() + 1);
    assert_eq!(project.rows(&run, "loss").pop().unwrap()["learning_rate"], 0.002);

    // A broken file changes nothing, not even the keys in it that are good.
    for (broken, expected) in [
        ("lerning_rate: 1", "train.yaml:8: unknown key"),
        ("lora: {target_modules: [q_prj]}", "train.yaml:8: no module matches"),
    ] {
        project.configure(&format!("{ENDLESS}\n{broken}"));
        terminal.sees(expected);
    }
    project.configure(&format!("{}\nseed: 7", ENDLESS.replace("0.01", "0.002")));
    terminal.sees("1 change pending: seed");
    project.configure(&ENDLESS.replace("0.01", "0.002").replace("1000000", "2"));
    terminal.sees("it would end now");
    terminal.press("n").sees("pending: max_steps");
    assert_eq!(project.rows(&run, "changed").len(), 1);

    project.write("data/train.jsonl", project.read("data/train.jsonl").repeat(2));
    terminal.sees("pending: max_steps, the data");
    terminal.press("x").sees("The data has changed");
    terminal.press("n");

    terminal.press("p").sees("● paused");
    slide_and_save(&project, &mut terminal);

    terminal.press("qx");
    assert_eq!(terminal.exit_status(), 0);
    assert_eq!(project.record(&run)["status"], "stopped");
    until_true("the terminal", || terminal.is_restored());
}

/// Moves the run's slider in the Mixer, saves the mix, and edits the saved file.
fn slide_and_save(project: &Project, terminal: &mut Terminal) {
    terminal.press("2");
    terminal.finds("an adapter that matters", |screen| losses(screen).filter(|loss| loss.mix != loss.base));
    terminal.finds("two replies", |screen| {
        preview_replies(screen).filter(|reply| reply.mix != reply.base && !reply.base.is_empty())
    });

    terminal.press("0").finds("the base's loss", |screen| losses(screen).filter(|loss| loss.mix == loss.base));
    terminal.finds("the base's reply", |screen| preview_replies(screen).filter(|reply| reply.mix == reply.base));

    terminal.press("=0.35\rLlw").sees("saved mix.yaml");
    assert!(project.read("mix.yaml").contains("scale: 0.65"));
    project.write("mix.yaml", project.read("mix.yaml").replace("0.65", "-0.4"));
    terminal.sees("-0.40");
}

#[test]
fn a_run_outlives_its_viewers_and_a_dead_worker_is_reported() {
    let project = Project::new(ENDLESS);
    let _stop_on_drop = StopOnDrop(&project);
    let mut terminal = Terminal::open(&project, "", &[]);
    terminal.press("t").sees("● training");
    terminal.press("2").sees("by projection");
    terminal.press("H").sees("0.75");

    let run = project.only_run();
    let socket = project.record(&run)["worker"]["socket"].as_str().unwrap().to_owned();
    let socket_folder = std::path::Path::new(&socket).parent().unwrap();
    assert_eq!(std::fs::metadata(socket_folder).unwrap().mode() & 0o777, 0o700);
    let stalled = UnixStream::connect(&socket).unwrap();

    let mut second = Terminal::open(&project, "attach", &[]);
    second.press("2").sees("0.75");
    second.press("H");
    terminal.sees("0.50");
    terminal.signal("HUP");
    second.signal("KILL");
    assert_eq!(terminal.exit_status(), 129);

    // Nobody is watching, so the run does not change; whoever comes finds the edit pending.
    project.configure(&ENDLESS.replace("0.01", "0.002"));
    let step = project.rows(&run, "loss").len() as u64;
    project.await_step(&run, step + 20);
    let mut terminal = Terminal::open(&project, "", &[]);
    terminal.sees("1 change pending: learning_rate");
    assert!(project.rows(&run, "changed").is_empty());
    terminal.press("2").sees("0.50");
    terminal.press("7a");
    until("the edit", || project.rows(&run, "changed").pop());

    let worker = || project.record(&run)["worker"]["pid"].as_u64();
    let killed = worker().unwrap();
    signal(killed as u32, "KILL");
    terminal.sees("The background process has ended");
    terminal.press("r");
    until("the next worker", || worker().filter(|&pid| pid != killed));
    terminal.waits_for("its steps", |screen| screen.contains("● training") && screen.contains("tok/s"));

    let socket = project.record(&run)["worker"]["socket"].as_str().unwrap().to_owned();
    terminal.press("xy").sees("● stopped");
    terminal.press("q");
    drop(stalled);
    until_true("the idle worker's end", || !std::path::Path::new(&socket).exists());
}

#[test]
fn the_log_records_loading_commands_saves_and_errors() {
    for (level, logs_sliders) in [("", false), ("debug", true)] {
        let project = Project::new(ENDLESS).with(&[("RUST_LOG", level)]);
        let _stop_on_drop = StopOnDrop(&project);
        let mut terminal = Terminal::open(&project, "", &[]);
        terminal.press("t").sees("● training");
        let run = project.only_run();
        let log = || project.read(&format!("{run}/worker.log"));
        until_true("a save", || log().contains("INFO finished saving"));
        terminal.press("2").sees("by projection");
        terminal.press("H").sees("0.75");
        terminal.press("p").sees("● paused");
        project.configure(&format!("{ENDLESS}\nlora: {{target_modules: [q_prj]}}"));
        terminal.sees("no module matches");
        terminal.press("xy").sees("● stopped");

        let log = log();
        let mut rest = log.as_str();
        for expected in [
            "INFO worker started",
            "INFO loading the data",
            "INFO loaded the weights",
            "training from step 0",
            "saved checkpoint-10",
            "INFO command: Pause",
            "ERROR rejected the config",
            "INFO command: Stop",
            "stopped at step",
        ] {
            let Some((_, after)) = rest.split_once(expected) else {
                panic!("no `{expected}` in its place:\n{log}");
            };
            rest = after;
        }
        assert_eq!(log.contains("DEBUG command: MixerState"), logs_sliders, "{log}");
        assert!(!String::from_utf8_lossy(&terminal.bytes.lock().unwrap()).contains("INFO"));
    }
}

#[test]
fn the_data_follows_its_files_however_deep_they_lie() {
    let project = Project::empty();
    let rows = |count| "{\"text\": \"one two\"}\n".repeat(count);
    project.configure("");
    project.write("data/train/a.jsonl", rows(3));
    let terminal = Terminal::open(&project, "", &[]);
    terminal.sees("3 train rows");
    for (file, count, expected) in [
        ("train/a", 4, "4 train rows"),
        ("train/b", 1, "5 train rows"),
        ("train/b", 2, "6 train rows"),
        ("dev", 7, "7 val rows"),
    ] {
        project.write(&format!("data/{file}.jsonl"), rows(count));
        terminal.sees(expected);
    }

    project.write("data/train/b.csv", "");
    terminal.sees("it mixes");
    std::fs::rename(project.path("data/train/b.csv"), project.path("data/train/~$b.csv")).unwrap();
    terminal.waits_for("the end of the error", |screen| !screen.contains("it mixes"));
}

#[test]
fn a_data_file_beside_the_config_may_go_and_come_back() {
    let project = Project::empty();
    project.configure("");
    project.write("train.jsonl", "{\"text\": \"one two\"}\n");
    let terminal = Terminal::open(&project, "--set data_dir=.", &[]);
    terminal.sees("1 train row");
    std::fs::rename(project.path("train.jsonl"), project.path("old")).unwrap();
    terminal.sees("has no train file");
    project.write("train.jsonl", project.read("old").repeat(2));
    terminal.sees("2 train rows");
}

#[test]
fn the_editor_opens_at_the_mistake_or_at_the_selected_key() {
    let project = Project::new("");
    project.write("train.yaml", format!("# A comment.\n{}", project.read("train.yaml")));
    project.write("bin/vi", "#!/bin/sh\necho \"$1\" > opened");
    std::fs::set_permissions(project.path("bin/vi"), std::fs::Permissions::from_mode(0o755)).unwrap();

    let mut terminal = Terminal::open(&project, "", &[("EDITOR", "bin/vi")]);
    terminal.press("7e");
    until_true("the key's line", || project.read("opened") == "+2\n");
    until_true("the workbench's turn", || !terminal.is_restored());

    project.configure("\n\nlerning_rate: 1");
    terminal.sees("unknown key");
    terminal.press("e");
    until_true("the mistake's line", || project.read("opened") == "+5\n");
}

#[test]
fn moving_sliders_leaves_a_run_bit_identical() {
    let project =
        Project::new("max_steps: 60\nlearning_rate: 0.01\nval_rows: 3\neval_steps: 10\nlora: {use_dora: true}");
    project.json("train --run-dir plain");
    let mut terminal = Terminal::open(&project, "--adapter @adapters/llama-lora", &[]);
    terminal.press("2t");
    let run = project.only_run();

    let mut previews = 0;
    for keys in ["H", "0", "Gm", "gr"].iter().cycle() {
        if project.record(&run)["status"] == "finished" {
            break;
        }
        terminal.press(keys).finds("a preview", losses);
        std::thread::sleep(std::time::Duration::from_millis(30));
        previews += 1;
    }

    assert!(previews > 1);
    assert!(project.adapter_bytes(&format!("{run}/adapter")) == project.adapter_bytes("plain/adapter"));
    assert_eq!(project.read(&format!("{run}/metrics.jsonl")), project.read("plain/metrics.jsonl"));
}

#[test]
fn the_terminal_is_given_back_to_the_shell_to_an_editor_and_on_a_signal() {
    let project = Project::new("");
    let mut terminal = Terminal::open(&project, "", &[("EDITOR", "echo 'seed: 12345' >>")]);
    terminal.press("\x1a");
    until_true("the shell's turn", || terminal.is_restored());
    until_true("the workbench's turn", || {
        terminal.signal("CONT");
        !terminal.is_restored()
    });

    terminal.press("7e").sees("config reloaded: seed");
    terminal.signal("TERM");
    assert_eq!(terminal.exit_status(), 143);
    until_true("the terminal", || terminal.is_restored());
}

#[test]
fn users_text_stays_text_whether_it_is_data_or_typed_or_pasted() {
    let project = Project::new("");
    project.write(
        "data/train.jsonl",
        json!({"prompt": "東京\u{1b}]0;owned\u{7}\u{9b}2J 🙂", "completion": "x"}).to_string(),
    );
    let mut terminal = Terminal::open(&project, "", &[("NO_COLOR", "1")]);
    terminal.press("5").sees("東京␛]0;owned␇");
    terminal.press("\x1b[200~qt\x1b[201~2iqtx1\x1b[200~ q\rt\x1b[201~\r").sees("qtx1 q↵t");

    let written = String::from_utf8_lossy(&terminal.bytes.lock().unwrap()).into_owned();
    assert!(!written.contains("\x1b]0;"));
    assert!(!written.contains('\u{9b}'));
    assert!(!written.contains("[38;"));
    assert!(!project.path("runs").exists());
}

#[test]
fn the_mixer_alone_adds_refuses_and_exports() {
    let project = Project::empty();
    let mut terminal = Terminal::open(&project, "--model @models/llama --adapter a=@adapters/llama-lora", &[]);
    terminal.sees("changes 14 modules");
    terminal.sees("Why do leaves change colour");
    terminal.finds("the drift", |screen| {
        let line = screen.lines().find(|line| line.contains("A general"))?;
        line.trim_end_matches(['│', ' ']).rsplit(' ').next()?.parse::<f64>().ok().filter(|drift| *drift > 0.0)
    });
    terminal.press(&format!("o{}\r", case("adapters/qwen3-lora"))).sees("made for another");
    terminal.press(&format!("\ro{}\r", case("adapters/llama-ia3"))).sees("changes 6 modules");
    terminal.press("ihello\r").finds("a preview", losses);
    terminal.press("memerged\r\x15out\r").sees("exported out");
    terminal.press("\rw").sees("saved mix.yaml");
    assert_eq!(project.json("targets")["total"], 20);
}

#[test]
fn auto_tune_moves_the_sliders_and_can_be_undone() {
    let project = Project::new("");
    let mut terminal = Terminal::open(&project, "--adapter a=@adapters/llama-lora --scale a=1.93", &[]);
    terminal.press("2").sees("by projection");
    terminal.press("a").sees("that it did not search on");
    terminal.press("\r").waits_for("a moved slider", |screen| screen.contains("by layer") && !screen.contains("1.93"));
    terminal.press("u").sees("1.93");
    terminal.press("Hq").sees("--scale=a=1.68");
}

#[test]
fn the_data_and_the_probes_follow_their_files() {
    let project = Project::new("");
    let rows = project.read("data/train.jsonl");
    project.write("data/train.jsonl", format!("{rows}{{\"prompt\": \"a\"}}\n"));
    let mut terminal = Terminal::open(&project, "--adapter @adapters/llama-lora", &[]);
    terminal.press("5").sees("train.jsonl:21");
    project.write("data/train.jsonl", format!("{{\"prompt\": \"mended\", \"completion\": \"b\"}}\n{rows}"));
    terminal.sees("mended");
    project.configure("probes: [my own probe]");
    terminal.press("2").sees("my own probe");
}

#[test]
fn the_runs_view_follows_a_sweep_and_attaches_resumes_mixes_and_branches() {
    let project = Project::new(ENDLESS);
    let _stop_on_drop = StopOnDrop(&project);
    let mut terminal = Terminal::open(&project, "", &[]);
    terminal.press("6").sees("There is no run yet");
    let mut sweep = project.spawn("sweep --grid seed=5 --grid lora.r=2");
    terminal.sees("2, 5");
    terminal.press("\r").sees("tok/s");
    terminal.press("xy").sees("● stopped");
    assert!(sweep.wait().unwrap().success());
    terminal.press("6").sees("stopped  ");
    assert!(!terminal.screen().contains("The background process has ended"));

    terminal.press("m").sees("Add an adapter");
    terminal.press("step\r").sees("from checkpoint-");
    terminal.press("6r").sees("● training");
    terminal.press("xy").sees("● stopped");
    terminal.press("6").sees("stopped  ");
    terminal.press("n").sees("Start a new run from");
    terminal.press("\r").sees("● training");
    let branch = until("the branch", || project.names("runs").into_iter().find(|name| !name.starts_with("sweep")));
    assert!(project.path(&format!("runs/{branch}/config/init_adapter")).exists());
}

#[test]
fn without_the_hub_the_demo_offers_the_example_that_needs_none() {
    let project = Project::empty();
    let mut terminal = Terminal::open(&project, "", &[]);
    terminal.sees("The model hub cannot be reached");
    terminal.press("o").sees("parameters in new modules");
    assert_eq!(project.names("loradeck-demo"), ["bytes", "data.yaml", "inject.yaml", "seed.txt", "train.yaml"]);
}

#[test]
fn sequences_that_come_in_pieces_never_act_as_keys_and_ctrl_c_ends_an_endless_paste() {
    let project = Project::new("");
    let mut terminal = Terminal::open(&project, "--adapter one=@adapters/llama-lora", &[]);
    terminal.press("2").finds("a preview", losses);
    for rest in ["[A", "[200~dw t\x1b[201~", "]11;rgb:dddd/aaaa/eeee\x07"] {
        terminal.press("\x1b");
        std::thread::sleep(std::time::Duration::from_millis(250));
        terminal.press(rest);
    }
    terminal.press("i").press("marker").sees("marker");
    assert!(terminal.screen().contains("one") && !terminal.screen().contains("tuning"));
    terminal.press("\r").press("\x1b[200~dw t").press("\x03");
    assert_eq!(terminal.exit_status(), 0);
    assert_eq!(project.names(""), ["data", "train.yaml"]);
}

#[test]
fn the_workbench_ends_if_its_terminal_closes_as_it_is_handed_over() {
    use portable_pty::{CommandBuilder, PtySize, native_pty_system};
    use std::io::{Read, Write};
    let project = Project::new("");
    for (key, wait) in [("e", 0), ("e", 30), ("\x1a", 0), ("\x1a", 30)] {
        let pair = native_pty_system().openpty(PtySize { rows: 24, cols: 80, ..PtySize::default() }).unwrap();
        let mut command = CommandBuilder::new(BINARY);
        command.cwd(project.path(""));
        command.env("VISUAL", "sleep 5 #");
        let mut child = pair.slave.spawn_command(command).unwrap();
        pair.master.try_clone_reader().unwrap().read_exact(&mut [0; 200]).unwrap();
        pair.master.take_writer().unwrap().write_all(key.as_bytes()).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(wait));
        drop(pair);
        until("the workbench's end", || child.try_wait().unwrap());
    }
}

#[test]
fn a_bad_adapter_or_template_is_an_error_on_screen_and_the_run_goes_on() {
    let project = Project::new("max_steps: 1000000\nval_rows: 0");
    let alignment = [
        &b"GGUF\x03\0\0\0"[..],
        &[0; 8],
        &[1, 0, 0, 0, 0, 0, 0, 0, 17, 0, 0, 0, 0, 0, 0, 0],
        b"general.alignment",
        &[4, 0, 0, 0, 0, 0, 0, 0],
    ];
    project.write("bad.gguf", alignment.concat());
    project.write("bad.jinja", format!("{{{{ {}1 }}}}", "1+".repeat(20_000)));

    let _workers = StopOnDrop(&project);
    let mut terminal = Terminal::open(&project, "", &[]);
    terminal.press("t");
    let run = project.only_run();
    project.await_step(&run, 1);
    project.write("mix.yaml", "adapters: {bad: {path: ./bad.gguf}}");
    terminal.sees("not a GGUF file");
    terminal.press("\r");
    project.configure("max_steps: 1000000\nval_rows: 0\nchat_template: bad.jinja");
    terminal.sees("more than 1000");
    project.await_step(&run, project.rows(&run, "loss").len() as u64 + 2);
}

#[test]
fn a_slider_rewrites_a_reply_in_chat_during_a_run_and_a_correction_becomes_data() {
    let project = Project::new(ENDLESS);
    let _stop_on_drop = StopOnDrop(&project);
    let mut terminal = Terminal::open(&project, "", &[]);
    terminal.press("t").sees("● training");
    project.await_step(&project.only_run(), 30);
    terminal.press("8ihello\r\x1b").sees("hello");

    terminal.sees("Press i to write a message");
    terminal.press("b").finds("two replies", |screen| chat_replies(screen).filter(|reply| reply.base != reply.mix));
    terminal.press("0").finds("equal replies", |screen| chat_replies(screen).filter(|reply| reply.base == reply.mix));

    terminal.press("c").sees("Correct the reply");
    terminal.press(" Bye.\r").sees("corrected");
    terminal.press("a").sees("appended to");
    assert!(project.read("chat.jsonl").ends_with(" Bye.\"}]}\n"));
    project.json("check --set data_dir=chat.jsonl --set val_rows=0");
}
