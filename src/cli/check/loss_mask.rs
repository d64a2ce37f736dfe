//! Shows which parts of a row count towards the loss, as text and as JSON.

use serde_json::{Value, json};

use crate::{
    data::{Dataset, Sample, TextRun},
    text::{clip, display_path, printable},
};

/// A longer run of text is clipped.
const MAX_RUN_CHARS: usize = 1500;

/// Shows the first sampled row of each source that was not dropped.
pub fn show_loss_masks(data: &Dataset) -> String {
    let mut text = String::new();
    for (index, source) in data.sources.iter().enumerate() {
        let first_kept = data.samples.iter().find(|sample| sample.source == index && sample.sequence.is_some());
        let Some(sample) = first_kept else { continue };

        text += &format!("\nLine {}", sample.line);
        if data.sources.len() > 1 {
            text += &format!(" of {}", display_path(&source.path));
        }
        text += &format!(" as the model sees it, with the {} text ⟦marked⟧:\n", sample.flag_name());
        for line in marked_text(sample).lines() {
            text += &format!("  {line}\n");
        }
    }
    text
}

/// A row after templating, with brackets around the text that counts towards the loss.
fn marked_text(sample: &Sample) -> String {
    let mut sequences = Vec::new();
    for (index, runs) in sample.runs.iter().enumerate() {
        let mut sequence = String::new();
        if let Some(side) = sample.side(index) {
            sequence += &format!("({side})\n");
        }

        for TextRun { text, is_trained } in runs {
            let clipped = clip(text, MAX_RUN_CHARS);
            let shown = printable(&clipped);
            if *is_trained {
                sequence += &format!("⟦{shown}⟧");
            } else {
                sequence += &shown;
            }
        }
        sequences.push(sequence);
    }
    sequences.join("\n\n")
}

/// The runs of text in all of a row's sequences, each with whether it is trained.
pub fn row_json(sample: &Sample) -> Value {
    sample.runs.iter().flatten().map(run_json).collect()
}

/// The runs of text in the rejected side, if the row is a preference pair.
pub fn rejected_json(sample: &Sample) -> Option<Value> {
    if !sample.is_pair {
        return None;
    }
    // A pair has two sequences: the chosen side, and then the rejected one.
    let rejected = &sample.runs[1];
    Some(rejected.iter().map(run_json).collect())
}

fn run_json(run: &TextRun) -> Value {
    json!({"text": run.text, "trained": run.is_trained})
}
