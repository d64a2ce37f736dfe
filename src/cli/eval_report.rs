//! What `loradeck eval` prints, as JSON and as text.

use serde_json::{Value, json};

use super::table::table;
use crate::{
    data::Dataset,
    eval::{Compared, Confusion, Figure, FigureCells, Measure, SetScores, Summary},
    infer::LossSum,
    text::{clip, list, quote},
};

/// With more labels than this, the text has no confusion table, which would not fit a screen.
const MAX_LABELS_SHOWN: usize = 20;
/// The lengths to which a label, and a reply that is no label, are clipped.
const MAX_LABEL_CHARS: usize = 16;
const MAX_REPLY_CHARS: usize = 40;

pub struct Report {
    pub json: Value,
    pub text: String,
}

/// The report on a mix, and on the base model if that was evaluated too.
pub fn report(data: &Dataset, of_mix: &SetScores, of_base: Option<&SetScores>) -> Report {
    let summary = of_mix.tally.summary(of_base.map(|base| &base.tally));
    let mut json = to_json(of_mix, data);
    let mut text = format!("loss {:.4} over {} trained tokens in {}", of_mix.loss, of_mix.tokens, data.describe());

    if let Some(base) = of_base {
        json["base"] = to_json(base, data);
        for figure in &summary.figures {
            let difference = json!({"value": figure.difference(), "interval": figure.interval()});
            *slot_for(&mut json["difference"], &figure.measure) = difference;
        }
        text += &comparison_text(&summary);
    } else {
        text += &figures_text(&summary);
    }
    text += &cuts_text(&summary, of_mix, of_base.is_some());

    if let Some(confusion) = &summary.confusion {
        text += &confusion_text(confusion);
    }
    Report { json, text }
}

/// One model's figures. A row's loss is null if the row was skipped as bad, or has no trained token.
fn to_json(scores: &SetScores, data: &Dataset) -> Value {
    let row_losses = data.in_file_order(scores.rows.iter().map(|row| row.loss.and_then(LossSum::mean)));
    let mut json = json!({"loss": scores.loss, "tokens": scores.tokens, "row_losses": row_losses});

    let Summary { figures, confusion, cuts, .. } = scores.tally.summary(None);
    for figure in figures.iter().filter(|figure| figure.measure != Measure::Loss) {
        *slot_for(&mut json, &figure.measure) = json!(figure.value);
    }
    if scores.rows.iter().any(|row| !row.shown_replies().is_empty()) {
        json["cut_replies"] = cuts.judged.replies.into();
    }
    if let Some(confusion) = confusion {
        json["confusion"] = json!(confusion);
    }
    json
}

/// The place of a measure in a JSON object.
fn slot_for<'a>(object: &'a mut Value, measure: &Measure) -> &'a mut Value {
    match measure {
        Measure::Field(name) => &mut object["fields"][name],
        other => &mut object[other.to_string()],
    }
}

/// A table of two models' figures.
fn comparison_text(summary: &Summary) -> String {
    let mut lines = vec![["", "base", "mix", "difference", "95% interval"].map(String::from).into()];
    for figure in &summary.figures {
        let FigureCells { name, other, value, difference, interval, verdict } = figure.cells();
        lines.push(vec![name, other, value, difference, interval, verdict]);
    }
    format!("\n\n{}", table(lines).trim_end())
}

/// A line with the measures of any text, and one with those of this kind of task.
fn figures_text(summary: &Summary) -> String {
    let mut general = Vec::new();
    let mut of_task = Vec::new();
    for figure in &summary.figures {
        match figure.measure {
            Measure::Loss => {}
            Measure::ExactMatch | Measure::Chrf | Measure::Wer | Measure::Length => general.push(figure_text(figure)),
            _ => of_task.push(figure_text(figure)),
        }
    }

    let mut text = String::new();
    for cells in [general, of_task] {
        if !cells.is_empty() {
            text += &format!("\n{}", cells.join("  "));
        }
    }
    text
}

/// Says how many replies were cut, if any was, and what would give them more room.
fn cuts_text(summary: &Summary, of_mix: &SetScores, has_base: bool) -> String {
    // The judged model is the mix, and the baseline is the base model.
    let Compared { judged, baseline } = summary.cuts;
    if judged.replies + baseline.replies == 0 {
        return String::new();
    }

    let mut text = if has_base {
        format!("\n\nreplies cut at their limit: {baseline} of base, {judged} of mix")
    } else {
        format!("\nreplies cut at their limit: {judged}")
    };
    if of_mix.rows.iter().any(|row| row.rewarded.is_some()) {
        text += ". For a reward, that is `max_completion_length`.";
    } else if judged.in_reasoning + baseline.in_reasoning > 0 {
        text += ". `--reasoning-tokens` gives more room to reason.";
    }
    if of_mix.rows.iter().any(|row| !row.replies.is_empty()) {
        text += "\n`length` counts a cut reply only up to its limit";
    }
    text
}

fn figure_text(Figure { measure, value, .. }: &Figure) -> String {
    let decimals = match measure {
        Measure::Length => 1,
        // It runs from 0 to 100.
        Measure::Chrf => 2,
        _ => 3,
    };
    format!("{measure} {:.decimals$}", value.unwrap_or(f64::NAN))
}

fn confusion_text(Confusion { labels, counts, other_replies }: &Confusion) -> String {
    let mut text = String::new();
    if labels.len() <= MAX_LABELS_SHOWN {
        let short_labels: Vec<_> = labels.iter().map(|label| clip(label, MAX_LABEL_CHARS).into_owned()).collect();

        let mut heading = vec!["reference \\ reply".to_owned()];
        heading.extend(short_labels.iter().cloned());
        // Each label's counts end with one more, for the replies that are none of the labels.
        heading.push("no label".into());

        let mut lines = vec![heading];
        for (label, counts_by_reply) in short_labels.into_iter().zip(counts) {
            let mut line = vec![label];
            line.extend(counts_by_reply.iter().map(usize::to_string));
            lines.push(line);
        }
        text += &format!("\n\n{}", table(lines).trim_end());
    }

    if !other_replies.is_empty() {
        let replies =
            other_replies.iter().map(|(reply, count)| format!("{} ({count})", quote(&clip(reply, MAX_REPLY_CHARS))));
        text += &format!("\nreplies that are not a label: {}", list(replies));
    }
    text
}
