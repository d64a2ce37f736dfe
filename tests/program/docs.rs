//! Tests that the manual's links lead somewhere, that the example experiments in configs/ load, and that the library
//! works as its documentation shows.

use crate::support::*;

#[test]
fn every_link_in_the_manual_leads_to_a_file_and_a_heading() {
    let read = |path: &std::path::Path| std::fs::read_to_string(path).unwrap();
    let anchor = |line: &str| {
        let heading = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase();
        Some(heading.replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "").replace(' ', "-"))
    };
    let pages = glob::glob(&format!("{}/docs/*.md", glob::Pattern::escape(ROOT))).unwrap().map(Result::unwrap);
    let mut count = 0;
    for page in pages.chain([format!("{ROOT}/README.md").into()]) {
        for link in read(&page).split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0)) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = || read(&target).lines().filter_map(anchor).any(|own| own == heading);
            assert!(target.exists() && (heading.is_empty() || has_heading()), "{link} in {}", page.display());
            count += 1;
        }
    }
    assert!(count > 100);
}

#[test]
fn every_shipped_experiment_loads() {
    let folders: Vec<_> = std::fs::read_dir(format!("{ROOT}/configs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_dir())
        .collect();
    assert_eq!(folders.len(), 6);
    for folder in &folders {
        loradeck::Experiment::load(folder).unwrap();
    }
}

/// `check` needs only shapes, so the tiny Llama with SmolLM2's sizes in its config stands in for that model.
#[test]
fn the_surgery_example_builds_on_a_model_of_its_shape() {
    let project = Project::empty();
    copy_tree(case("models/llama"), project.path("m"));
    project.write(
        "m/config.json",
        project
            .read("m/config.json")
            .replace(": 64,", ": 576,")
            .replace("\"num_hidden_layers\": 2", "\"num_hidden_layers\": 30"),
    );
    assert_eq!(project.json(&format!("check {ROOT}/configs/surgery --model m"))["targets"], 2 * 28);
}

#[test]
fn the_library_loads_scales_and_trains() {
    use loradeck::{Deck, Experiment, Model, candle_core::Device};
    let project = Project::new("max_steps: 8\nval_rows: 0");
    let run =
        loradeck::train(&Experiment::load(project.path("")).unwrap().with("learning_rate", "0.03").unwrap(), None)
            .unwrap();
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
