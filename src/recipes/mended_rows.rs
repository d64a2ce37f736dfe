//! Reports the rows of a recipe's data that a run mends, while the tool takes them as they are.

use super::{
    import::Import,
    loaded::{Loaded, MAX_EXAMINED_ROWS},
    section::Given,
};
use crate::{
    config::Tool,
    data::{Corpus, DataWarning, Sequence},
    text::plural,
};

pub fn report(import: &mut Import, loaded: &Loaded) {
    let Some(corpus) = &loaded.literal_corpus else { return };
    report_held_out_rows(import, corpus);
    report_marked_replies(import, loaded, corpus);
    report_doubled_bos(import, loaded, corpus);
    report_doubled_stop(import, corpus);

    let rows_read = corpus.train.stats.rows + corpus.val.as_ref().map_or(0, |val| val.stats.rows);
    if import.tool() != Tool::Axolotl && rows_read >= MAX_EXAMINED_ROWS.get() {
        let doubt = format!("only the first {MAX_EXAMINED_ROWS} of each source were examined for this list");
        import.not_supported(&Given::absent("the rows"), doubt);
    }
}

/// The tools score a held-out row even if they train on it too.
fn report_held_out_rows(import: &mut Import, corpus: &Corpus) {
    for warning in &corpus.warnings {
        if let DataWarning::AlsoInTrain(rows) = warning {
            let what_happens = format!("those that are also trained on are not scored: {rows}");
            import.not_supported(&Given::absent("the held-out rows"), what_happens);
        }
    }
}

/// No tool reads `weight: 0` on a message. Axolotl reads only the key that `message_field_training` names.
fn report_marked_replies(import: &mut Import, loaded: &Loaded, corpus: &Corpus) {
    let mut rows = corpus.train.stats.with_marked_replies;
    for held_out in corpus.evaluated() {
        rows += held_out.stats.with_marked_replies;
    }

    if rows > 0 && !loaded.experiment.train.train_on_inputs {
        let what_happens = "a reply with a mark such as `weight: 0` is left out of the loss";
        import.not_supported(&Given::absent("marked replies"), what_happens);
    }
}

/// The tools put a BOS before a plain text even if that begins with one.
fn report_doubled_bos(import: &mut Import, loaded: &Loaded, corpus: &Corpus) {
    let Some(bos) = loaded.token_id(loaded.model.tokenizer.bos()) else { return };
    if corpus.train.text_rows == 0 {
        return;
    }

    let rows = count_sequences(corpus, |sequence| sequence.ids().starts_with(&[bos, bos]));
    if rows > 0 {
        let what_happens = format!("a text that begins with BOS gets no second one: {}", plural(rows, "row"));
        import.not_supported(&Given::absent("the start of a text"), what_happens);
    }
}

/// Axolotl and TRL add no second stop token themselves. LLaMA-Factory does, and so does any chat template.
fn report_doubled_stop(import: &mut Import, corpus: &Corpus) {
    let has_only_texts = corpus.train.text_rows == corpus.train.stats.rows;
    let has_template = corpus.encoder.template_source().is_some() && !has_only_texts;
    if !has_template && import.tool() != Tool::LlamaFactory {
        return;
    }

    let rows = count_sequences(corpus, |sequence| repeats_a_stop(sequence, &corpus.encoder.stops));
    if rows > 0 {
        let what_happens = format!("a reply that ends in a stop token gets no second one: {}", plural(rows, "row"));
        import.not_supported(&Given::absent("the end of a reply"), what_happens);
    }
}

fn repeats_a_stop(sequence: Sequence, stops: &[u32]) -> bool {
    sequence.trained().any(|position| {
        let id = sequence.id(position);
        position > 0 && sequence.id(position - 1) == id && stops.contains(&id)
    })
}

/// The number of training sequences for which `holds` is true.
fn count_sequences(corpus: &Corpus, holds: impl Fn(Sequence) -> bool) -> usize {
    let train = &corpus.train;
    (0..train.len()).filter(|&index| holds(train.sequence(index))).count()
}
