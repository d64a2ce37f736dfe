//! Checks the metrics and intervals against values worked out from their definitions, and the listing of rows.

use std::sync::Arc;

use super::{
    examples::Example,
    metrics::{Task, TextCounts},
    *,
};
use crate::{infer::LossSum, random::Key};

fn loss_outcome(loss: f64) -> Outcome {
    Outcome { loss: Some(LossSum { sum: loss, tokens: 1 }), ..Outcome::default() }
}

fn outcome(loss: f64, reply: &str) -> Outcome {
    Outcome { reply: Some(reply.into()), ..loss_outcome(loss) }
}

fn tally(references: &[&str], replies: &[&str]) -> Tally {
    let mut tally = Tally::new(&Task::of(references, std::iter::empty()));
    for (reference, reply) in references.iter().zip(replies) {
        tally.add(reference, &outcome(1.0, reply));
    }
    tally
}

fn value(summary: &Summary, measure: Measure) -> f64 {
    summary.figures.iter().find(|figure| figure.measure == measure).unwrap().value.unwrap()
}

#[test]
fn labels_get_accuracy_macro_f1_and_a_confusion_table() {
    let summary = tally(&["a", "a", "a", "b", "b", "c"], &["a", " a\n", "b", "b", "Paris", "a"]).summary(None);
    assert_eq!(value(&summary, Measure::Accuracy), 0.5);
    assert!((value(&summary, Measure::MacroF1) - (2.0 / 3.0 + 0.5 + 0.0) / 3.0).abs() < 1e-12);
    assert!((value(&summary, Measure::NoLabel) - 1.0 / 6.0).abs() < 1e-12);

    let confusion = summary.confusion.unwrap();
    assert_eq!(confusion.counts, [[2, 1, 0, 0], [0, 1, 0, 1], [1, 0, 0, 0]]);
    assert_eq!(confusion.other_replies, [("Paris".into(), 1)]);

    assert_eq!(Task::of(&["a", "b"], std::iter::empty()), Task::Text);
    assert_eq!(
        Task::of(&["a", "b"], ["c", "b", "a"].into_iter()),
        Task::Labels(["a", "b", "c"].map(String::from).into())
    );
}

#[test]
fn json_gets_the_share_that_parses_and_each_field() {
    let references = [r#"{"n": 1, "at": {"city": "Oslo"}}"#, r#"{"n": 2, "at": {"city": "Rome"}}"#, r#"{"n": 3}"#];
    let replies = [r#"{"at":{"city":"Oslo"},"n":1.0}"#, r#"{"n": 2, "at": "Rome"}"#, r#"{"n": 3"#];
    let summary = tally(&references, &replies).summary(None);

    assert_eq!(value(&summary, Measure::ValidJson), 2.0 / 3.0);
    assert_eq!(value(&summary, Measure::Field("n".into())), 2.0 / 3.0);
    assert_eq!(value(&summary, Measure::Field("at.city".into())), 0.5);
    assert!(Task::of(&references, std::iter::empty()).is_right(replies[0], references[0]));
}

/// The figure of the loss for two models whose losses differ by so much, row by row.
fn loss_figure(differences: &[f64]) -> Figure {
    let mut judged = Tally::new(&Task::Text);
    let mut baseline = Tally::new(&Task::Text);
    for (row, difference) in differences.iter().enumerate() {
        judged.add("", &loss_outcome(row as f64 + difference));
        baseline.add("", &loss_outcome(row as f64));
    }
    judged.summary(Some(&baseline)).figures.remove(0)
}

#[test]
fn the_interval_is_the_paired_t_interval_and_holds_the_truth_as_often_as_it_should() {
    // The standard deviation is √3.5, and t is 2.5706 for 5 degrees of freedom.
    let six = loss_figure(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    assert!((six.margin.unwrap() - 2.5706 * (3.5f64 / 6.0).sqrt()).abs() < 1e-3);
    assert_eq!(six.is_better(), Some(false));
    assert_eq!(loss_figure(&[1.0, 2.0]).margin, None);

    let mut draws = Key(1).draws();
    let mut false_alarms = 0;
    for _ in 0..200 {
        let noise: Vec<_> = (0..600).map(|_| f64::from(draws.normal())).collect();
        if loss_figure(&noise).is_better().is_some() {
            false_alarms += 1;
        }
    }
    assert!((3..=18).contains(&false_alarms), "{false_alarms}");
}

fn example(line: usize) -> Example {
    Example { input: format!("Row {line}"), reference: "yes".into(), rejected: None, file: 0, line }
}

/// Lists the table's rows, and returns the line of each in its file.
fn lines(table: &mut Table, order: Order, filter: RowFilter, search: &str) -> Vec<usize> {
    table.list(&Listing { order, filter, search: search.into() });
    table.listed_rows(0, 9).iter().map(|row| row.line).collect()
}

#[test]
fn rows_are_sorted_filtered_and_searched_while_they_come_in() {
    let examples = Examples { all: (0..4).map(example).collect(), files: vec!["val.csv".into()], task: Task::Text };
    let outcomes = Compared {
        judged: vec![outcome(1.0, "yes"), outcome(3.0, "no"), outcome(2.0, "yes")],
        baseline: vec![outcome(4.0, "no"), outcome(5.0, "no"), outcome(0.5, "yes")],
    };
    let mut table = Table::new(Arc::new(examples), outcomes);

    assert_eq!(table.summary().rows, 3);
    assert_eq!(lines(&mut table, Order::Change, RowFilter::All, ""), [2, 1, 0, 3]);
    assert_eq!(lines(&mut table, Order::File, RowFilter::Wrong, ""), [1]);
    assert_eq!(lines(&mut table, Order::File, RowFilter::Worse, ""), [2]);
    assert_eq!(lines(&mut table, Order::File, RowFilter::All, "rOW 3"), [3]);
    assert_eq!(lines(&mut table, Order::Loss, RowFilter::All, ""), [1, 2, 0, 3]);

    table.set_outcome(Side::Judged, 3, outcome(f64::NAN, ""));
    assert_eq!(lines(&mut table, Order::Loss, RowFilter::All, ""), [3, 1, 2, 0]);
}

/// The expected figures are sacrebleu 2's and jiwer 4's.
#[test]
fn text_metrics_agree_with_the_usual_tools() {
    let pairs = [
        ["The cat sat on a mat.", "The cat sat on the mat."],
        ["Zürich  is\nnear", "Zürich is near"],
        ["Yes ", "Yes"],
        ["", "No, not at all"],
        ["a b c d", "ab"],
    ];
    let mut counts = TextCounts::default();
    for [reply, reference] in pairs {
        counts.count(reply, reference);
    }

    let found = counts.metrics();
    assert_eq!(found.exact_match, 0.2);
    assert!((found.chrf - 62.650695439242924).abs() < 1e-9, "{found:?}");
    assert!((found.wer - 0.7333333333333333).abs() < 1e-12, "{found:?}");
}
