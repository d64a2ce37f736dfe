//! Draws the Data view: a split's statistics, a histogram of its lengths, and its rows as the model sees them.

use ratatui::{
    layout::{
        Constraint::{Fill, Length},
        Layout, Rect,
    },
    text::Span,
};

use super::layout::{NO_TRAIN_FILE, columns, waiting};
use crate::{
    data::{DataWarning, Sample, TextRun},
    engine::views::{DataView, SplitView},
    text::{list, plural},
    tui::{
        state::State,
        theme::Role,
        widget::{Painter, Spans, block_glyph, row, text::wrap},
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let Some(data) = &state.worker.data else {
        no_data(painter, area, state);
        return;
    };
    let Some(split) = data.splits.get(state.split) else {
        no_data(painter, area, state);
        return;
    };

    let [top, bottom] = Layout::vertical([Length(6), Fill(1)]).areas(area);
    let [top_left, top_right] = Layout::horizontal([Fill(2), Fill(1)]).areas(top);
    let [bottom_left, bottom_right] = Layout::horizontal([Fill(2), Fill(3)]).areas(bottom);

    statistics(painter, top_left, data, split);
    histogram(painter, top_right, split);
    row_list(painter, bottom_left, state, split);
    if let Some(sample) = split.samples.get(state.list().cursor) {
        sample_with_mask(painter, bottom_right, sample);
    }
}

fn no_data(painter: &mut Painter, area: Rect, state: &State) {
    let inside = painter.pane(area, "Data", Vec::new());
    if state.experiment.train_file().is_some() {
        waiting(painter, inside, state, "data");
    } else {
        painter.placeholder(inside, NO_TRAIN_FILE);
    }
}

/// Draws the split's sizes, how many of its rows were changed or left out, and the warnings about the data.
fn statistics(painter: &mut Painter, area: Rect, data: &DataView, split: &SplitView) {
    let inside = painter.pane(area, &split.file, split_names(painter, data, split));

    let stats = &split.stats;
    let sizes = vec![painter.span(Role::Text, stats.sizes(&split.samples).join(" · "))];
    let counters = vec![
        counter(painter, stats.cut, "cut"),
        counter(painter, stats.dropped, "dropped"),
        counter(painter, stats.skipped, "skipped"),
        counter(painter, stats.duplicates, "repeated"),
    ];
    let mut lines = vec![sizes, counters];

    for warning in &data.warnings {
        // The line of counters already says how many rows were cut or dropped.
        if !matches!(warning, DataWarning::Truncated(_) | DataWarning::Dropped(_)) {
            lines.push(vec![painter.span(Role::Warning, warning)]);
        }
    }
    if !stats.injected.is_empty() {
        let counts = list(stats.injected.iter().map(|(op, rows)| format!("{op} {rows}")));
        lines.extend(painter.wrap_plain(Role::Quiet, &format!("rows with added noise: {counts}"), inside.width));
    }
    painter.lines(inside, lines);
}

/// The names of all splits, with the shown one marked.
fn split_names(painter: &Painter, data: &DataView, shown: &SplitView) -> Spans {
    let mut names = Vec::new();
    for split in &data.splits {
        if !names.is_empty() {
            names.push(Span::raw(" "));
        }
        if split.name == shown.name {
            names.push(painter.span(Role::Selection, format_args!("[{}]", split.name)));
        } else {
            names.push(painter.span(Role::Quiet, &split.name));
        }
    }
    names
}

fn counter(painter: &Painter, count: usize, what: &str) -> Span<'static> {
    let role = if count > 0 { Role::Warning } else { Role::Quiet };
    painter.span(role, format_args!("{count} {what}  "))
}

/// Draws the histogram of the rows' lengths in tokens, merging bins to fit the width.
fn histogram(painter: &mut Painter, area: Rect, split: &SplitView) {
    let note = painter.span(Role::Quiet, format_args!("1–{}", split.stats.longest));
    let inside = painter.pane(area, "Tokens per row", vec![note]);
    let width = usize::from(inside.width);
    let height = usize::from(inside.height);

    // Lengths are whole numbers, so with more bars than possible lengths some would always be empty.
    let bar_count = width.min(split.stats.longest);
    let bars = merged_bins(&split.lengths, bar_count);
    if bars.is_empty() {
        return;
    }
    let tallest = bars.iter().copied().fold(1.0, f64::max);

    for line in 0..height {
        let lines_below = height - 1 - line;
        let mut text = String::new();
        for column in 0..width {
            // If there are fewer bars than columns, a bar is several columns wide.
            let bar = bars[column * bars.len() / width];
            let bar_height = bar / tallest * height as f64;
            let on_this_line = bar_height - lines_below as f64;
            text.push(if on_this_line > 0.0 { block_glyph(on_this_line) } else { ' ' });
        }
        painter.text(row(inside, line), Role::First, text);
    }
}

/// The heights of `count` bars, each of which is the sum of its share of the bins, and of one bin at least.
fn merged_bins(bins: &[usize], count: usize) -> Vec<f64> {
    let mut bars = Vec::with_capacity(count);
    for bar in 0..count {
        let start = bar * bins.len() / count;
        let end = ((bar + 1) * bins.len() / count).max(start + 1);
        let rows: usize = bins[start..end].iter().sum();
        bars.push(rows as f64);
    }
    bars
}

fn row_list(painter: &mut Painter, area: Rect, state: &State, split: &SplitView) {
    let count = split.samples.len();
    let mut note = Vec::new();
    if count < split.stats.rows {
        note.push(painter.span(Role::Quiet, format_args!("first {count}")));
    }
    let inside = painter.pane(area, "Rows", note);

    painter.list(inside, state.list(), count, |painter, index, line| {
        sample_row(painter, line, &split.samples[index]);
    });
}

fn sample_row(painter: &mut Painter, line: Rect, sample: &Sample) {
    // The column whose width is 0 takes the rest of the line.
    let [number_cell, input_cell] = columns(line, [3, 0]);
    painter.right_aligned_text(number_cell, Role::Quiet, sample.line);

    let mut input = Vec::new();
    if let Some(label) = truncation_label(sample) {
        input.push(painter.span(Role::Warning, format_args!("{label} ")));
    }
    input.push(painter.span(Role::Text, &sample.input));
    painter.line(input_cell, input);
}

/// The word that flags a row that was dropped or cut short.
fn truncation_label(sample: &Sample) -> Option<&'static str> {
    if sample.sequence.is_none() {
        Some("dropped")
    } else if sample.cut {
        Some("cut")
    } else {
        None
    }
}

/// Draws a row after the chat template, with the tokens that count towards the loss highlighted.
fn sample_with_mask(painter: &mut Painter, area: Rect, sample: &Sample) {
    let mut title = format!("Line {} · {}", sample.line, plural(sample.tokens, "token"));
    if let Some(label) = truncation_label(sample) {
        title += &format!(" · {label}");
    }
    let legend = painter.span(Role::Trained, format_args!("{} text", sample.flag_name()));
    let inside = painter.pane(area, &title, vec![legend]);
    if sample.runs.is_empty() {
        painter.placeholder(inside, "This row has nothing to train, so it is left out.");
        return;
    }

    let mut lines = Vec::new();
    // `runs` has a list of text runs for each of the row's sequences.
    for sequence in 0..sample.runs.len() {
        lines.extend(sequence_lines(painter, sample, sequence, inside.width));
        lines.push(Vec::new());
    }
    if !sample.ops.is_empty() {
        let noise = format!("added noise: {}", sample.ops.join(", "));
        lines.extend(painter.wrap_plain(Role::Accent, &noise, inside.width));
    }

    // The trained tokens are at the end, so it is the middle of a long row that is left out.
    let height = usize::from(inside.height);
    if lines.len() > height && height > 2 {
        let head_lines = height / 3;
        // One more line is hidden to make room for the notice.
        let hidden = lines.len() - height + 1;
        let notice = vec![painter.span(Role::Warning, format_args!("… {} …", plural(hidden, "more line")))];
        lines.splice(head_lines..head_lines + hidden, [notice]);
    }
    painter.lines(inside, lines);
}

/// The wrapped text of one of a row's sequences. Those of a pair are labelled where their replies begin.
fn sequence_lines(painter: &Painter, sample: &Sample, index: usize, width: u16) -> Vec<Spans> {
    let mut text = MaskedText { width: width.into(), lines: Vec::new(), unwrapped: Vec::new() };
    let runs = &sample.runs[index];

    if let Some(side) = sample.side(index) {
        let reply_start = runs.iter().position(|run| run.is_trained).unwrap_or(0);
        let (prompt, reply) = runs.split_at(reply_start);
        // The rejected side's prompt is the same, so it is not shown again.
        if index == 0 {
            text.add_runs(painter, prompt);
        }
        text.unwrapped.push(painter.span(Role::Quiet, format_args!("({side}) ")));
        text.add_runs(painter, reply);
    } else {
        text.add_runs(painter, runs);
    }

    text.end_line();
    text.lines
}

/// Lays out runs of trained and untrained text as wrapped lines.
struct MaskedText {
    width: usize,
    lines: Vec<Spans>,
    /// The text since the last line break.
    unwrapped: Spans,
}

impl MaskedText {
    fn add_runs(&mut self, painter: &Painter, runs: &[TextRun]) {
        for TextRun { text, is_trained } in runs {
            let role = if *is_trained { Role::Trained } else { Role::Quiet };
            for piece in text.split_inclusive('\n') {
                self.unwrapped.push(painter.span(role, piece));
                if piece.ends_with('\n') {
                    self.end_line();
                }
            }
        }
    }

    fn end_line(&mut self) {
        let line = std::mem::take(&mut self.unwrapped);
        self.lines.extend(wrap(line, self.width));
    }
}
