//! Tests that rows keep their sides, that labels reach the training split, that a file is read in one version, and that
//! each of several sources has its own validation set.

use std::{collections::BTreeSet, fs, path::Path};

use super::experiment_with_seed_file;
use crate::{
    data::{Corpus, Split, now, prepare},
    model::Model,
    report::{Level, ProgressReport, Reporter, Silent},
    testing::{case, experiment},
};

fn load(file: &Path, reporter: &dyn Reporter) -> crate::Result<Corpus> {
    let experiment = experiment("llama", &[&format!("data_dir={}", file.display()), "val_share=0.3"]);
    Corpus::load(&experiment, &Model::named(&case("models/llama")).unwrap().tokenizer, now(), reporter)
}

fn table(numbers: impl Iterator<Item = usize>) -> String {
    numbers.fold("prompt,completion\n".into(), |text, number| text + &format!("{number},a\n"))
}

#[test]
fn a_row_keeps_its_side_when_others_are_added_removed_or_reordered() {
    let file = tempfile::Builder::new().suffix(".csv").tempfile().unwrap();
    let held_out = |numbers: &mut dyn Iterator<Item = usize>| {
        fs::write(&file, table(numbers)).unwrap();
        let val = load(file.path(), &Silent).unwrap().val.unwrap();
        val.samples
            .iter()
            .map(|sample| sample.input.parse().unwrap())
            .filter(|number| (10..100).contains(number))
            .collect::<BTreeSet<usize>>()
    };
    let first = held_out(&mut (10..100));
    assert!((18..36).contains(&first.len()), "{first:?}");
    assert!(held_out(&mut (10..103)) == first && held_out(&mut (0..120).rev()) == first);
    assert_eq!(held_out(&mut (10..100).step_by(2)), first.iter().copied().filter(|number| number % 2 == 0).collect());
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
    let error = load(file.path(), &Replacing(file.path())).err().unwrap();
    assert!(error.to_string().contains("changed while it was being read"), "{error}");
}

#[test]
fn prepare_trains_every_label_and_still_keeps_the_forms_of_one_sentence_together() {
    let splits = |row: &dyn Fn(usize) -> String| {
        let folder = tempfile::tempdir().unwrap();
        fs::write(
            folder.path().join("seed.tsv"),
            (0..240).fold("prompt\tcompletion\n".into(), |text: String, number| text + &row(number)),
        )
        .unwrap();
        let seed = format!("seed_path={}", folder.path().join("seed.tsv").display());
        let outcome = prepare(&experiment_with_seed_file(folder.path(), &[&seed, "ops.filler=0"]), &Silent).unwrap().0;
        let completions = |name: &str| {
            let text = fs::read_to_string(folder.path().join("data").join(name)).unwrap();
            text.lines()
                .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["completion"].to_string())
                .collect::<BTreeSet<_>>()
        };
        (outcome.rows, completions("train.jsonl"), completions("val.jsonl"))
    };
    let (rows, train, val) =
        splits(&|number| format!("Ticket number {number}\tlabel {}\n", if number < 2 { 8 } else { number % 8 }));
    assert!(rows == [192, 24, 24] && train.len() == 9 && val.len() > 4, "{rows:?} {train:?} {val:?}");
    assert_eq!(splits(&|number| format!("card arrival {} {number}?\tcard_arrival_{0}\n", number % 8)).1.len(), 8);
    let (_, train, val) = splits(&|number| {
        format!("um {} send the report {} today\tSend the report {1} today.\n", number / 40, number % 40)
    });
    assert!(train.is_disjoint(&val) && !val.is_empty());
}

#[test]
fn a_sources_validation_set_is_what_that_source_alone_would_give() {
    let folder = tempfile::tempdir().unwrap();
    let source = |name: &str, text: String, settings: &str| {
        fs::write(folder.path().join(name), text).unwrap();
        format!("{{path: {}, {settings}}}", serde_json::json!(folder.path().join(name)))
    };
    let sources = [
        source("first.csv", table(0..60), "weight: 2"),
        source("single.csv", table(60..61), "weight: 1"),
        source("last.csv", table(100..160), "system_prompt: Be brief."),
    ];
    let load = |sources: &[String]| {
        let data_dir = format!("data_dir=[{}]", sources.join(", "));
        let experiment = experiment("llama", &[&data_dir, "val_share=0.5", "val_rows=5"]);
        Corpus::load(&experiment, &Model::named(&case("models/llama")).unwrap().tokenizer, now(), &Silent).unwrap()
    };
    let corpus = load(&sources);
    // A source of one row has none to set aside.
    assert_eq!(Vec::from_iter(corpus.sets().map(|set| set.name.as_str())), ["first", "last"]);
    assert_eq!(corpus.val.as_ref().unwrap().stats.rows, 10);
    for (set, index) in corpus.sets().zip([0, 2]) {
        let alone = load(&sources[index..=index]).split(Split::Val).unwrap();
        assert_eq!((set.data.token_hash(), set.data.describe()), (alone.data.token_hash(), alone.data.describe()));
        assert_eq!((&set.data.stats, &set.data.samples), (&alone.data.stats, &alone.data.samples));
    }
}
