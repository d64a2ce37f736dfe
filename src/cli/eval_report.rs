//! What `loradeck eval` prints, as JSON and as text.

use serde_json::{Value, json};

use super::output::table;
use crate::{
    data::Dataset,
    eval::{Confusion, Figure, Measure, Outcome, Summary, Tally},
    infer::Scores,
    text::{clip, list, quote},
};

/// With more labels than this, the text has no confusion table, which would not fit a screen.
const MAX_LABELS_SHOWN: usize = 20;

/// What one model has given on the dataset.
pub struct Evaluation {
    pub scores: Scores,
    pub tally: Tally,
    /// Each row's loss and last reply.
    pub rows: Vec<Outcome>,
}

/// One model's figures.
fn to_json(evaluation: &Evaluation) -> Value {
    let mut value = json!(evaluation.scores);
    let Summary { figures, confusion, .. } = evaluation.tally.summary(None);
    for figure in figures.iter().filter(|figure| figure.measure != Measure::Loss) {
        *entry(&mut value, &figure.measure) = json!(figure.value);
    }
    if let Some(confusion) = confusion {
        value["confusion"] = json!(confusion);
    }
    value
}

/// The place of a measure in a JSON object.
fn entry<'a>(object: &'a mut Value, measure: &Measure) -> &'a mut Value {
    match measure {
        Measure::Field(name) => &mut object["fields"][name],
        other => &mut object[other.to_string()],
    }
}

fn confusion_text(Confusion { labels, counts, other_replies }: &Confusion) -> String {
    let short = |label: &String| clip(label, 16).into_owned();
    let heading = ["reference \\ reply".into()].into_iter().chain(labels.iter().map(short)).chain(["no label".into()]);
    let line = |(label, counts): (&String, &Vec<usize>)| {
        [short(label)].into_iter().chain(counts.iter().map(usize::to_string)).collect()
    };
    let mut text = String::new();
    if labels.len() <= MAX_LABELS_SHOWN {
        text = format!(
            "\n\n{}",
            table([heading.collect()].into_iter().chain(labels.iter().zip(counts).map(line))).trim_end()
        );
    }
    if !other_replies.is_empty() {
        let replies = other_replies.iter().map(|(reply, count)| format!("{} ({count})", quote(&clip(reply, 40))));
        text += &format!("\nreplies that are not a label: {}", list(replies));
    }
    text
}

/// The report on a mix, and on the base model if that was evaluated too.
pub fn report(data: &Dataset, own: &Evaluation, base: Option<&Evaluation>) -> (Value, String) {
    let summary = own.tally.summary(base.map(|base| &base.tally));
    let mut value = to_json(own);
    let mut text =
        format!("loss {:.4} over {} trained tokens in {}", own.scores.loss, own.scores.tokens, data.describe());
    if let Some(base) = base {
        value["base"] = to_json(base);
        for figure in &summary.figures {
            *entry(&mut value["difference"], &figure.measure) =
                json!({"value": figure.difference(), "interval": figure.interval()});
        }
        let heading = ["", "base", "mix", "difference", "95% interval"].map(String::from).into();
        let lines = summary.figures.iter().map(|figure| figure.cells().into());
        text += &format!("\n\n{}", table([heading].into_iter().chain(lines)).trim_end());
    } else {
        let is_general =
            |figure: &&Figure| matches!(figure.measure, Measure::ExactMatch | Measure::Chrf | Measure::Wer);
        let (general, special): (Vec<_>, Vec<_>) = summary.figures.iter().skip(1).partition(is_general);
        for figures in [general, special].into_iter().filter(|figures| !figures.is_empty()) {
            let cell = |Figure { measure, value, .. }: &Figure| {
                let decimals = if *measure == Measure::Chrf { 2 } else { 3 };
                format!("{measure} {:.decimals$}", value.unwrap_or(f64::NAN))
            };
            text += &format!("\n{}", figures.into_iter().map(cell).collect::<Vec<_>>().join("  "));
        }
    }
    text.extend(summary.confusion.as_ref().map(confusion_text));
    (value, text)
}
