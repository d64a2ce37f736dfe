//! Tests that the manual's links lead somewhere, that the example experiments in configs/ load, and that the library
//! works as its documentation shows.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::support::*;

/// The name by which a link refers to the heading on this line, if the line is a heading.
fn anchor_of(line: &str) -> Option<String> {
    let heading = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase();
    let without_punctuation = heading.replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "");
    Some(without_punctuation.replace(' ', "-"))
}

fn has_heading(page: &Path, heading: &str) -> bool {
    let text = fs::read_to_string(page).unwrap();
    text.lines().filter_map(anchor_of).any(|anchor| anchor == heading)
}

#[test]
fn every_link_in_the_manual_leads_to_a_file_and_a_heading() {
    let pattern = format!("{}/docs/*.md", glob::Pattern::escape(ROOT));
    let mut pages: Vec<PathBuf> = glob::glob(&pattern).unwrap().map(Result::unwrap).collect();
    pages.push(format!("{ROOT}/README.md").into());

    let mut count = 0;
    for page in pages {
        let text = fs::read_to_string(&page).unwrap();
        for rest in text.split("](").skip(1) {
            let Some((link, _)) = rest.split_once(')') else {
                continue;
            };
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };

            assert!(target.exists(), "{link} in {}", page.display());
            assert!(heading.is_empty() || has_heading(&target, heading), "{link} in {}", page.display());
            count += 1;
        }
    }
    assert!(count > 100);
}

#[test]
fn every_shipped_experiment_loads() {
    let entries = fs::read_dir(format!("{ROOT}/configs")).unwrap();
    let folders: Vec<_> = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    assert_eq!(folders.len(), 10);
    for folder in &folders {
        loradeck::Experiment::load(folder).unwrap();
    }
}

/// `check` needs only shapes, so the tiny Llama with SmolLM2's sizes in its config stands in for that model.
#[test]
fn the_surgery_example_builds_on_a_model_of_its_shape() {
    let project = Project::empty();
    copy_tree(case("models/llama"), project.path("m"));
    let config = project.read("m/config.json");
    let config = config.replace(": 64,", ": 576,");
    let config = config.replace("\"num_hidden_layers\": 2", "\"num_hidden_layers\": 30");
    project.write("m/config.json", config);

    assert_eq!(project.json(&format!("check {ROOT}/configs/surgery --model m"))["targets"], 2 * 28);
}

#[test]
fn the_library_loads_scales_and_trains() {
    use loradeck::{Deck, Experiment, Model, candle_core::Device};

    let project = Project::new("max_steps: 8\nval_rows: 0");
    let experiment = Experiment::load(project.path("")).unwrap().with("learning_rate", "0.03").unwrap();
    let run = loradeck::train(&experiment, None).unwrap();

    let mut deck = Deck::new(Model::load(&case("models/llama"), &Device::Cpu).unwrap());
    let base = deck.generate("Hello", 8).unwrap();
    deck.load("new", &run).unwrap();
    assert_ne!(deck.generate("Hello", 8).unwrap(), base);

    assert_eq!(deck.set_scale("new", None, 0.0).unwrap().modified_total, 14);
    assert_eq!(deck.generate("Hello", 8).unwrap(), base);

    deck.set_scale("new", None, 1e38).unwrap();
    assert!(deck.generate("Hello", 8).unwrap_err().to_string().contains("not finite"));

    project.configure("system_prompt: Be brief.");
    let mut deck = Deck::for_experiment(&Experiment::load(project.path("")).unwrap()).unwrap();
    assert_ne!(deck.generate("Hello", 8).unwrap(), base);
    assert!(deck.load("new", &run).unwrap().is_empty());
    assert_eq!(project.json("generate --prompt Hello --max-new-tokens 8")["text"], deck.generate("Hello", 8).unwrap());
}
