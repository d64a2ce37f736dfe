//! Rows as the model sees them.

use ratatui::{
    layout::{Constraint::*, Layout, Rect},
    text::Span,
};

use super::columns;
use crate::{
    data::Sample,
    engine::views::SplitView,
    text::{count, list, plural},
    tui::{
        state::State,
        theme::Role,
        widget::{Painter, level, row, text::wrap},
    },
};

pub fn draw(p: &mut Painter, area: Rect, state: &State) {
    let Some((data, split)) = state.known.data.as_ref().and_then(|data| Some((data, data.splits.get(state.split)?)))
    else {
        let inside = p.pane(area, "Data", Vec::new());
        return match state.experiment.file() {
            Some(_) => super::waiting(p, inside, state, "data"),
            None => p.empty(inside, "There is no data: this is only the mixer, which `2` opens."),
        };
    };
    let [top, bottom] = Layout::vertical([Length(6), Fill(1)]).areas(area);
    let [facts, lengths] = Layout::horizontal([Fill(2), Fill(1)]).areas(top);
    let [rows, shown] = Layout::horizontal([Fill(2), Fill(3)]).areas(bottom);

    let names = data.splits.iter().flat_map(|other| {
        [
            Span::raw(" "),
            if other.name == split.name {
                p.span(Role::Accent, format_args!("[{}]", other.name))
            } else {
                p.span(Role::Quiet, &other.name)
            },
        ]
    });
    let inside = p.pane(facts, &split.file, names.skip(1).collect());
    let stats = &split.stats;
    let tally = |number: usize, what: &str| {
        p.span(if number > 0 { Role::Warning } else { Role::Quiet }, format_args!("{number} {what}  "))
    };
    let mut lines = vec![
        vec![p.span(
            Role::Text,
            format_args!(
                "{} · {} tokens · {} trained",
                plural(stats.rows, "row"),
                count(stats.tokens),
                count(stats.trained_tokens)
            ),
        )],
        vec![
            tally(stats.cut, "cut"),
            tally(stats.dropped, "dropped"),
            tally(stats.skipped, "skipped"),
            tally(stats.duplicates, "repeated"),
        ],
    ];
    lines.extend(
        data.warnings
            .iter()
            .filter(|warning| !warning.contains("cut at") && !warning.contains("dropped,"))
            .map(|warning| vec![p.span(Role::Warning, warning)]),
    );
    let injected = (!stats.injected.is_empty())
        .then(|| format!("inject: {}", list(stats.injected.iter().map(|(op, rows)| format!("{op} {rows}")))));
    lines.extend(injected.iter().flat_map(|text| p.verbatim(Role::Quiet, text, inside.width)));
    p.lines(inside, lines);
    histogram(p, lengths, split);

    let note =
        (split.samples.len() < stats.rows).then(|| p.span(Role::Quiet, format_args!("first {}", split.samples.len())));
    let inside = p.pane(rows, "Rows", note.into_iter().collect());
    p.list(inside, state.list(), split.samples.len(), |p, index, line| {
        let [number, input] = columns(line, [3, 0]);
        let sample = &split.samples[index];
        p.right(number, [p.span(Role::Quiet, sample.line)]);
        p.line(
            input,
            fault(sample)
                .map(|fault| p.span(Role::Warning, format_args!("{fault} ")))
                .into_iter()
                .chain([p.span(Role::Text, &sample.input)]),
        );
    });
    if let Some(sample) = split.samples.get(state.list().cursor) {
        masked(p, shown, sample);
    }
}

fn fault(sample: &Sample) -> Option<&'static str> {
    if sample.sequence.is_none() { Some("dropped") } else { sample.cut.then_some("cut") }
}

fn histogram(p: &mut Painter, area: Rect, split: &SplitView) {
    let inside = p.pane(area, "Lengths", vec![p.span(Role::Quiet, format_args!("1 to {}", split.stats.longest))]);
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
                .map_or(' ', level)
        };
        p.put(
            row(inside, line),
            Role::First,
            (0..usize::from(inside.width)).map(|at| bar(at * cells / usize::from(inside.width))).collect::<String>(),
        );
    }
}

fn masked(p: &mut Painter, area: Rect, sample: &Sample) {
    let title = format!(
        "Line {} · {}{}",
        sample.line,
        plural(sample.tokens, "token"),
        fault(sample).map(|fault| format!(" · {fault}")).unwrap_or_default()
    );
    let inside = p.pane(area, &title, vec![p.span(Role::Trained, "trained")]);
    if sample.runs.is_empty() {
        return p.empty(inside, "This row has nothing to train, so it is left out.");
    }
    let mut lines = Vec::new();
    for runs in &sample.runs {
        let mut line = Vec::new();
        for (piece, trained) in
            runs.iter().flat_map(|(text, trained)| text.split_inclusive('\n').map(move |piece| (piece, *trained)))
        {
            line.push(p.span(if trained { Role::Trained } else { Role::Quiet }, piece));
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
            .then(|| p.verbatim(Role::Accent, &format!("inject: {}", sample.ops.join(", ")), inside.width))
            .into_iter()
            .flatten(),
    );
    // What is trained is at the end, so a long row gives up its middle.
    let height = usize::from(inside.height);
    let head = usize::from(inside.height) / 3;
    if lines.len() > height && height > 2 {
        let hidden = lines.len() - height + 1;
        lines.splice(
            head..head + hidden,
            [vec![p.span(Role::Warning, format_args!("… {} …", plural(hidden, "more line")))]],
        );
    }
    p.lines(inside, lines);
}
