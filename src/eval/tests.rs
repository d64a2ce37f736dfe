//! Checks the metrics and intervals against values worked out from their definitions, and the listing of rows.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    examples::Example,
    metrics::{Task, TextCounts},
    *,
};
use crate::{
    data::{Reference, ReplyParts},
    infer::LossSum,
    random::Key,
};

fn loss_outcome(loss: f64) -> Outcome {
    Outcome { loss: Some(LossSum { sum: loss, tokens: 1 }), ..Outcome::default() }
}

fn text(content: &str) -> ReplyParts {
    ReplyParts { content: content.into(), ..ReplyParts::default() }
}

/// A reply that calls each of these functions with its arguments.
fn calls(list: &[(&str, Value)]) -> ReplyParts {
    let calls: Vec<_> = list.iter().map(|(name, arguments)| json!({"name": name, "arguments": arguments})).collect();
    serde_json::from_value(json!({"tool_calls": calls})).unwrap()
}

fn ended(parts: ReplyParts) -> Generated {
    Generated { parts, is_cut: false, tokens: 1 }
}

fn reference_with(parts: ReplyParts) -> Reference {
    Reference { parts, ..Reference::default() }
}

fn outcome(loss: f64, reply: &str) -> Outcome {
    Outcome { replies: vec![ended(text(reply))], ..loss_outcome(loss) }
}

/// Counts a row for each reference and its reply.
fn tally_of_parts(task: &Task, rows: impl IntoIterator<Item = (ReplyParts, Generated)>) -> Tally {
    let mut tally = Tally::new(task);
    for (reference, reply) in rows {
        tally.add(&[reference_with(reference)], &Outcome { replies: vec![reply], ..loss_outcome(1.0) });
    }
    tally
}

fn tally(references: &[&str], replies: &[&str]) -> Tally {
    let mut tally = Tally::new(&Task::of(references, std::iter::empty()));
    for (reference, reply) in references.iter().zip(replies) {
        tally.add(&[reference_with(text(reference))], &outcome(1.0, reply));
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
    assert_eq!(value(&summary, Measure::FieldAccuracy), 3.0 / 5.0);
    assert_eq!(value(&summary, Measure::Field("n".into())), 2.0 / 3.0);
    assert_eq!(value(&summary, Measure::Field("at.city".into())), 0.5);
    assert!(Task::of(&references, std::iter::empty()).is_right(&ended(text(replies[0])), &text(references[0])));
}

#[test]
fn calls_are_judged_by_their_tools_and_their_arguments_in_any_order() {
    let note = ("note", json!({"count": 2, "at": {"x": 1, "y": 2}}));
    let same_note = ("note", json!({"at": {"y": 2, "x": 1.0}, "count": 2}));
    let other_note = ("note", json!({"count": "2", "at": {"x": 1, "y": 2}}));
    let time = ("time", json!({}));
    let one_note = calls(std::slice::from_ref(&note));
    let rows = [
        (calls(&[note.clone(), time.clone()]), calls(&[time.clone(), same_note])),
        (one_note.clone(), calls(&[other_note])),
        (calls(&[note.clone(), time.clone()]), calls(&[note.clone(), note])),
        (one_note.clone(), text("")),
        (text(""), calls(&[time])),
        (text("Hello."), text("Hello.")),
    ];
    let summary = tally_of_parts(&Task::Text, rows.map(|(reference, reply)| (reference, ended(reply)))).summary(None);

    assert_eq!(value(&summary, Measure::CallAccuracy), 1.0 / 5.0);
    assert_eq!(value(&summary, Measure::ToolAccuracy), 2.0 / 5.0);
    assert_eq!(value(&summary, Measure::MissedCalls), 1.0 / 4.0);
    assert_eq!(value(&summary, Measure::UnwantedCalls), 1.0 / 2.0);
    assert_eq!(value(&summary, Measure::ExactMatch), 2.0 / 6.0);

    let silent = tally_of_parts(&Task::Text, [(one_note, ended(text("")))]).summary(None);
    let names: Vec<_> = silent.figures.iter().map(|figure| figure.measure.to_string()).collect();
    assert_eq!(names, ["loss", "call_accuracy", "tool_accuracy", "missed_calls", "exact_match", "length"]);
    assert_eq!(value(&silent, Measure::ExactMatch), 0.0);
}

#[test]
fn two_models_have_the_same_measures_if_only_one_calls_a_tool() {
    let answering = tally_of_parts(&Task::Text, [(text("Hi"), ended(text("Hi")))]);
    let calling = tally_of_parts(&Task::Text, [(text("Hi"), ended(calls(&[("time", json!({}))])))]);

    let figures = answering.summary(Some(&calling)).figures;
    assert_eq!(figures[1].measure, Measure::UnwantedCalls);
    assert_eq!([figures[1].value, figures[1].other], [Some(0.0), Some(1.0)]);
    assert_eq!(figures[2].measure, Measure::ExactMatch);
    assert_eq!([figures[2].value, figures[2].other], [Some(1.0), Some(0.0)]);
}

#[test]
fn a_thought_that_was_cut_is_counted_and_is_no_blank_answer() {
    let thought = ReplyParts { reasoning: "It is spam.".into(), ..ReplyParts::default() };
    let rows = [
        (text("spam"), ended(ReplyParts { content: "spam".into(), ..thought.clone() })),
        (text(""), Generated { parts: thought, is_cut: true, tokens: 9 }),
    ];
    let summary = tally_of_parts(&Task::Labels(vec![String::new(), "spam".into()]), rows).summary(None);

    assert_eq!(value(&summary, Measure::Accuracy), 0.5);
    assert_eq!(value(&summary, Measure::ExactMatch), 0.5);
    assert_eq!(value(&summary, Measure::Length), 5.0);
    assert_eq!(summary.cuts.judged.replies, 1);
    assert_eq!(summary.cuts.judged.in_reasoning, 1);
}

/// The figure of the loss for two models whose losses differ by so much, row by row.
fn loss_figure(differences: &[f64]) -> Figure {
    let mut judged = Tally::new(&Task::Text);
    let mut baseline = Tally::new(&Task::Text);
    for (row, difference) in differences.iter().enumerate() {
        judged.add(&[], &loss_outcome(row as f64 + difference));
        baseline.add(&[], &loss_outcome(row as f64));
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
    let references = vec![reference_with(text("yes"))];
    Example { inputs: vec![format!("Row {line}")], references, rejected: None, file: 0, line }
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

#[test]
fn a_row_with_several_replies_shows_the_first_that_is_wrong() {
    let call = calls(&[("note", json!({"text": "Jam"}))]);
    let references = vec![reference_with(call.clone()), reference_with(text("Noted."))];
    let conversation =
        |line| Example { inputs: vec![String::new(); 2], references: references.clone(), ..example(line) };
    let examples =
        Examples { all: (0..2).map(conversation).collect(), files: vec!["val.jsonl".into()], task: Task::Text };
    let answering = |answer| Outcome { replies: vec![ended(call.clone()), ended(text(answer))], ..loss_outcome(1.0) };
    let outcomes = Compared { judged: vec![answering("Noted."), answering("No.")], baseline: Vec::new() };
    let mut table = Table::new(Arc::new(examples), outcomes);

    assert_eq!(lines(&mut table, Order::File, RowFilter::Wrong, ""), [1]);
    assert_eq!(lines(&mut table, Order::File, RowFilter::All, "jam"), [0, 1]);
    let shown: Vec<_> = table.listed_rows(0, 2).into_iter().map(|row| row.replies.judged.unwrap().parts).collect();
    assert_eq!(shown, [call, text("No.")]);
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
    assert!((found.chrf - 62.650695439242924).abs() < 1e-9, "{found:?}");
    assert!((found.wer - 0.7333333333333333).abs() < 1e-12, "{found:?}");
}
