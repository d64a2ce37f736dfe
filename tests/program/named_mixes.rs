//! Tests of mixes that are saved under a name, on the command line and in the workbench.

use crate::{support::*, terminal::Terminal};

#[test]
fn tune_saves_under_a_name_by_which_any_command_finds_the_mix() {
    let project = Project::new("");
    let handwritten = format!("# Mine.\nadapters: {{b: {{path: {:?}}}}}\n", case("adapters/llama-ia3"));
    project.write("mix.yaml", &handwritten);

    let tune = "tune --adapter a=@adapters/llama-lora --scale a=4 --rows 8 --save-as";
    let tuned = project.json(&format!("{tune} first"));
    assert_eq!(tuned["saved"], true);
    assert_eq!(project.read("mix.yaml"), handwritten);
    assert_eq!(project.json("eval --mix first")["loss"], tuned["loss"]);

    let elsewhere = Project::empty();
    assert_eq!(elsewhere.json(&format!("eval {} --mix first", project.path("").display()))["loss"], tuned["loss"]);

    project.fails("eval --mix frist", 2, "did you mean `first`?");
    project.fails(&format!("{tune} ../first"), 2, "a mix's name is letters and digits");
    project.fails(&format!("{tune} a"), 2, "an adapter is named `a` too");
    assert_eq!(project.names(""), ["data", "mix.first.yaml", "mix.yaml", "train.yaml"]);

    // A file that has the name is meant first.
    project.write("first", &handwritten);
    assert_eq!(project.json("eval --mix first")["loss"], project.json("eval")["loss"]);
}

#[test]
fn the_mixer_saves_and_brings_back_a_named_mix_and_results_compares_with_it() {
    let project = Project::new("val_rows: 3");
    let mut terminal = Terminal::open(&project, "--adapter a=@adapters/llama-lora --scale a=0.37", &[]);
    terminal.press("2").sees("by projection");
    terminal.press("Ma/b\r").sees("a mix's name is letters and digits");
    terminal.press("\x15faint\r").sees("saved as faint");

    terminal.press("=1.93\r").sees("1.93");
    terminal.press("b").sees("a=0.37");
    terminal.press("\r").waits_for("the saved scale", |screen| screen.contains("0.37") && !screen.contains("1.93"));
    terminal.press("u").sees("1.93");

    terminal.press("9b").sees("a=0.37");
    terminal.press("faint\r").sees("mix against faint");
}
