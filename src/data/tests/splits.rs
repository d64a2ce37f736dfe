//! Tests that rows keep their sides, that labels reach the training split, that a file is read in one version, and that
//! each of several sources has its own validation set.

use std::{collections::BTreeSet, fs, path::Path};

use serde_json::{Value, json};

use super::{error_text, experiment_with_seed_file, load_corpus};
use crate::{
    data::{Corpus, Split, SplitSizes, prepare},
    report::{Level, ProgressReport, Reporter, Silent},
};

fn load(file: &Path, reporter: &dyn Reporter) -> crate::Result<Corpus> {
    load_corpus(&[&format!("data_dir={}", file.display()), "val_share=0.3"], reporter)
}

fn table(numbers: impl Iterator<Item = usize>) -> String {
    let rows: String = numbers.map(|number| format!("{number},a\n")).collect();
    format!("prompt,completion\n{rows}")
}

/// The numbers of two digits that are set aside for validation, when a table of these numbers is written to `file`.
fn held_out(file: &Path, numbers: impl Iterator<Item = usize>) -> BTreeSet<usize> {
    fs::write(file, table(numbers)).unwrap();
    let val = load(file, &Silent).unwrap().val.unwrap();
    let numbers = val.samples.iter().map(|sample| sample.input.parse().unwrap());
    numbers.filter(|number| (10..100).contains(number)).collect()
}

#[test]
fn a_row_keeps_its_side_when_others_are_added_removed_or_reordered() {
    let file = tempfile::Builder::new().suffix(".csv").tempfile().unwrap();
    let first = held_out(file.path(), 10..100);
    // About 30% of the 90 rows are held out.
    assert!((18..36).contains(&first.len()), "{first:?}");

    assert_eq!(held_out(file.path(), 10..103), first);
    assert_eq!(held_out(file.path(), (0..120).rev()), first);
    let even: BTreeSet<_> = first.iter().copied().filter(|number| number % 2 == 0).collect();
    assert_eq!(held_out(file.path(), (10..100).step_by(2)), even);
}

/// Replaces this file whenever the reading of it reports progress.
struct Replacing<'a>(&'a Path);

impl Reporter for Replacing<'_> {
    fn progress(&self, _: ProgressReport) -> crate::Result<()> {
        crate::files::write_atomic(self.0, table(1..21))
    }

    fn tell(&self, _: Level, _: &str) {}
}

#[test]
fn a_file_that_is_replaced_while_it_is_read_is_refused() {
    let file = tempfile::Builder::new().suffix(".csv").tempfile().unwrap();
    fs::write(&file, table(0..20)).unwrap();
    let error = error_text(load(file.path(), &Replacing(file.path())));
    assert!(error.contains("changed while it was being read"), "{error}");
}

/// The size of each prepared split, and the completions in two of them.
#[derive(Debug)]
struct Prepared {
    rows: SplitSizes,
    train: BTreeSet<String>,
    val: BTreeSet<String>,
}

/// Prepares a seed file of 240 pairs. `row` gives each one's line from its number.
fn prepare_pairs(row: impl Fn(usize) -> String) -> Prepared {
    let folder = tempfile::tempdir().unwrap();
    let seed = folder.path().join("seed.tsv");
    let rows: String = (0..240).map(row).collect();
    fs::write(&seed, format!("prompt\tcompletion\n{rows}")).unwrap();

    let seed_path = format!("seed_path={}", seed.display());
    let experiment = experiment_with_seed_file(folder.path(), &[&seed_path, "ops.filler=0"]);
    let outcome = prepare(&experiment, &Silent).unwrap().outcome;
    Prepared {
        rows: outcome.rows,
        train: completions(&folder.path().join("data/train.jsonl")),
        val: completions(&folder.path().join("data/val.jsonl")),
    }
}

fn completions(file: &Path) -> BTreeSet<String> {
    let mut completions = BTreeSet::new();
    for line in fs::read_to_string(file).unwrap().lines() {
        let row: Value = serde_json::from_str(line).unwrap();
        completions.insert(row["completion"].to_string());
    }
    completions
}

#[test]
fn prepare_trains_every_label_and_still_keeps_the_forms_of_one_sentence_together() {
    // There are eight common labels, and a ninth that only two rows have.
    let tickets = prepare_pairs(|number| {
        let label = if number < 2 { 8 } else { number % 8 };
        format!("Ticket number {number}\tlabel {label}\n")
    });
    assert_eq!(tickets.rows, SplitSizes { train: 192, val: 24, test: 24 });
    assert_eq!(tickets.train.len(), 9, "{tickets:?}");
    assert!(tickets.val.len() > 4, "{tickets:?}");

    let intents = prepare_pairs(|number| format!("card arrival {} {number}?\tcard_arrival_{0}\n", number % 8));
    assert_eq!(intents.train.len(), 8);

    let sentences = prepare_pairs(|number| {
        format!("um {} send the report {} today\tSend the report {1} today.\n", number / 40, number % 40)
    });
    assert!(sentences.train.is_disjoint(&sentences.val));
    assert!(!sentences.val.is_empty());
}

#[test]
fn a_sources_validation_set_is_what_that_source_alone_would_give() {
    let folder = tempfile::tempdir().unwrap();
    let source = |name: &str, text: String, settings: &str| {
        fs::write(folder.path().join(name), text).unwrap();
        format!("{{path: {}, {settings}}}", json!(folder.path().join(name)))
    };
    let sources = [
        source("first.csv", table(0..60), "weight: 2"),
        source("single.csv", table(60..61), "weight: 1"),
        source("last.csv", table(100..160), "system_prompt: Be brief."),
    ];
    let load = |sources: &[String]| {
        let data_dir = format!("data_dir=[{}]", sources.join(", "));
        load_corpus(&[&data_dir, "val_share=0.5", "val_rows=5"], &Silent).unwrap()
    };

    let corpus = load(&sources);
    // A source of one row has none to set aside.
    let names: Vec<_> = corpus.sets().map(|set| set.name.as_str()).collect();
    assert_eq!(names, ["first", "last"]);
    assert_eq!(corpus.val.as_ref().unwrap().stats.rows, 10);

    for (set, index) in corpus.sets().zip([0, 2]) {
        let alone = load(&sources[index..=index]).split(Split::Val).unwrap();
        assert_eq!(set.data.token_hash(), alone.data.token_hash());
        assert_eq!(set.data.describe(), alone.data.describe());
        assert_eq!(set.data.stats, alone.data.stats);
        assert_eq!(set.data.samples, alone.data.samples);
    }
}
