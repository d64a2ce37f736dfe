//! Draws the Data view: a split's statistics, a histogram of its lengths, and its rows as the model sees them.

use ratatui::{
    layout::{Constraint::*, Layout, Rect},
    text::Span,
};

use super::layout::{NO_TRAIN_FILE, columns, waiting};
use crate::{
    data::{DataWarning, Sample},
    engine::views::SplitView,
    text::{list, plural},
    tui::{
        state::State,
        theme::Role,
        widget::{Painter, block_glyph, row, text::wrap},
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let Some((data, split)) = state.worker.data.as_ref().and_then(|data| Some((data, data.splits.get(state.split)?)))
    else {
        let inside = painter.pane(area, "Data", Vec::new());
        return match state.experiment.file() {
            Some(_) => waiting(painter, inside, state, "data"),
            None => painter.placeholder(inside, NO_TRAIN_FILE),
        };
    };
    let [top, bottom] = Layout::vertical([Length(6), Fill(1)]).areas(area);
    let [facts, lengths] = Layout::horizontal([Fill(2), Fill(1)]).areas(top);
    let [rows, shown] = Layout::horizontal([Fill(2), Fill(3)]).areas(bottom);

    let names = data.splits.iter().flat_map(|other| {
        [
            Span::raw(" "),
            if other.name == split.name {
                painter.span(Role::Selection, format_args!("[{}]", other.name))
            } else {
                painter.span(Role::Quiet, &other.name)
            },
        ]
    });
    let inside = painter.pane(facts, &split.file, names.skip(1).collect());
    let stats = &split.stats;
    let counter = |number: usize, what: &str| {
        painter.span(if number > 0 { Role::Warning } else { Role::Quiet }, format_args!("{number} {what}  "))
    };
    let mut lines = vec![
        vec![painter.span(Role::Text, stats.sizes(&split.samples).join(" · "))],
        vec![
            counter(stats.cut, "cut"),
            counter(stats.dropped, "dropped"),
            counter(stats.skipped, "skipped"),
            counter(stats.duplicates, "repeated"),
        ],
    ];
    // The line of counters above already says how many rows were cut or dropped.
    lines.extend(
        data.warnings
            .iter()
            .filter(|warning| !matches!(warning, DataWarning::Truncated(_) | DataWarning::Dropped(_)))
            .map(|warning| vec![painter.span(Role::Warning, warning)]),
    );
    let injected = (!stats.injected.is_empty()).then(|| {
        format!("rows with added noise: {}", list(stats.injected.iter().map(|(op, rows)| format!("{op} {rows}"))))
    });
    lines.extend(injected.iter().flat_map(|text| painter.wrap_plain(Role::Quiet, text, inside.width)));
    painter.lines(inside, lines);
    histogram(painter, lengths, split);

    let note = (split.samples.len() < stats.rows)
        .then(|| painter.span(Role::Quiet, format_args!("first {}", split.samples.len())));
    let inside = painter.pane(rows, "Rows", note.into_iter().collect());
    painter.list(inside, state.list(), split.samples.len(), |painter, index, line| {
        let [number, input] = columns(line, [3, 0]);
        let sample = &split.samples[index];
        painter.right_aligned(number, [painter.span(Role::Quiet, sample.line)]);
        painter.line(
            input,
            truncation_label(sample)
                .map(|label| painter.span(Role::Warning, format_args!("{label} ")))
                .into_iter()
                .chain([painter.span(Role::Text, &sample.input)]),
        );
    });
    if let Some(sample) = split.samples.get(state.list().cursor) {
        sample_with_mask(painter, shown, sample);
    }
}

/// The word that flags a row that was dropped or cut short.
fn truncation_label(sample: &Sample) -> Option<&'static str> {
    if sample.sequence.is_none() { Some("dropped") } else { sample.cut.then_some("cut") }
}

/// Draws the histogram of the rows' lengths in tokens, merging bins to fit the width.
fn histogram(painter: &mut Painter, area: Rect, split: &SplitView) {
    let inside = painter.pane(
        area,
        "Tokens per row",
        vec![painter.span(Role::Quiet, format_args!("0–{}", split.stats.longest))],
    );
    let cells = usize::from(inside.width).min(split.stats.longest);
    let height = usize::from(inside.height);
    let bins = split.lengths.len();
    let sum = |cell: usize| {
        split.lengths[cell * bins / cells..((cell + 1) * bins / cells).max(cell * bins / cells + 1)]
            .iter()
            .sum::<usize>() as f64
    };
    let most = (0..cells).map(sum).fold(1.0, f64::max);
    for line in 0..height {
        let bar = |cell| {
            Some(sum(cell) / most * height as f64 - (height - 1 - line) as f64)
                .filter(|&above| above > 0.0)
                .map_or(' ', block_glyph)
        };
        painter.text(
            row(inside, line),
            Role::First,
            (0..usize::from(inside.width)).map(|at| bar(at * cells / usize::from(inside.width))).collect::<String>(),
        );
    }
}

/// Draws a row after the chat template, with the tokens that count towards the loss highlighted.
fn sample_with_mask(painter: &mut Painter, area: Rect, sample: &Sample) {
    let title = format!(
        "Line {} · {}{}",
        sample.line,
        plural(sample.tokens, "token"),
        truncation_label(sample).map(|label| format!(" · {label}")).unwrap_or_default()
    );
    let inside =
        painter.pane(area, &title, vec![painter.span(Role::Trained, format_args!("{} text", sample.flag_name()))]);
    if sample.runs.is_empty() {
        return painter.placeholder(inside, "This row has nothing to train, so it is left out.");
    }
    let mut lines = Vec::new();
    for (index, runs) in sample.runs.iter().enumerate() {
        // The rejected side's prompt is the same, so it is not shown again.
        let (prompt, reply) =
            runs.split_at(runs.iter().position(|(_, trained)| *trained).filter(|_| sample.is_pair).unwrap_or(0));
        let label = sample.side(index).map(|side| (format!("({side}) "), false));
        let runs: Vec<_> = prompt.iter().filter(|_| index == 0).chain(&label).chain(reply).collect();
        let mut line = Vec::new();
        for (piece, trained) in
            runs.iter().flat_map(|(text, trained)| text.split_inclusive('\n').map(move |piece| (piece, *trained)))
        {
            line.push(painter.span(if trained { Role::Trained } else { Role::Quiet }, piece));
            lines.extend(
                piece
                    .ends_with('\n')
                    .then(|| wrap(std::mem::take(&mut line), inside.width.into()))
                    .into_iter()
                    .flatten(),
            );
        }
        lines.extend(wrap(line, inside.width.into()).into_iter().chain([Vec::new()]));
    }
    lines.extend(
        (!sample.ops.is_empty())
            .then(|| painter.wrap_plain(Role::Accent, &format!("added noise: {}", sample.ops.join(", ")), inside.width))
            .into_iter()
            .flatten(),
    );
    // The trained tokens are at the end, so it is the middle of a long row that is left out.
    let height = usize::from(inside.height);
    let head = usize::from(inside.height) / 3;
    if lines.len() > height && height > 2 {
        let hidden = lines.len() - height + 1;
        lines.splice(
            head..head + hidden,
            [vec![painter.span(Role::Warning, format_args!("… {} …", plural(hidden, "more line")))]],
        );
    }
    painter.lines(inside, lines);
}
