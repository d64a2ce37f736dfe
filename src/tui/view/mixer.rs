//! The sliders, with the evidence beside them.

use ratatui::layout::{Constraint::*, Layout, Rect};

use super::evidence;
use crate::{
    text::plural,
    tui::{
        rows::mixer::rows,
        state::State,
        theme::Role,
        widget::{
            Painter, level, row, slider,
            text::{fit, width},
        },
    },
};

pub fn draw(p: &mut Painter, area: Rect, state: &State) {
    let [left, right] = Layout::horizontal([Length((area.width * 2 / 5).clamp(38, 72)), Fill(1)]).areas(area);
    sliders(p, left, state);
    evidence::draw(p, right, state);
}

fn sliders(p: &mut Painter, area: Rect, state: &State) {
    let mix = &state.mixer_state.mix;
    let history = &state.history;
    let rows = rows(state);
    let side = history.other.as_ref().map(|_| p.span(Role::Accent, if history.on_b { "mix B" } else { "mix A" }));
    let saved = (!mix.adapters.is_empty()).then(|| {
        let word = if state.is_mix_saved() { "saved" } else { "not saved" };
        p.span(Role::Quiet, format_args!("{}{word}", if side.is_some() { " · " } else { "" }))
    });
    let inside = p.pane(area, "Adapters", side.into_iter().chain(saved).collect());
    if rows.is_empty() {
        let train = if state.experiment.file().is_some() {
            "`t` trains one, and its slider works while it learns.\n\n"
        } else {
            ""
        };
        return p.empty(
            inside,
            &format!("There is no adapter yet.\n\n{train}`o` adds one from a run, a folder or the hub."),
        );
    }
    let list = Rect { height: inside.height.saturating_sub(3), ..inside };
    let track = slider::track_width(inside.width.saturating_sub(32).clamp(10, 37));
    p.list(list, state.list(), rows.len(), |p, index, line| {
        let twig = &rows[index].twig;
        let label = &rows[index].label;
        let levels = &rows[index].levels;
        let is_heard =
            twig.adapter.as_ref().and_then(|name| mix.adapters.get(name)).is_some_and(|channel| mix.is_heard(channel));
        let left = match &twig.slider {
            Some(own) => slider::draw(p, line, track, own, mix.value(own), is_heard),
            None if twig.open == Some(true) => line,
            None => {
                let cells = levels.len().min((track + slider::FIGURE).into());
                let bars: String =
                    (0..cells).map(|cell| level(levels[cell * levels.len() / cells].abs() / slider::RANGE.1)).collect();
                p.right(
                    line,
                    [p.span(
                        if is_heard { Role::Accent } else { Role::Quiet },
                        format_args!("{bars:<0$}", (track + slider::FIGURE).into()),
                    )],
                )
            }
        };
        let role = match (index == state.list().cursor, twig.depth, &twig.slider) {
            (false, 0, _) if is_heard => Role::Title,
            (false, _, None) | (false, 0, _) => Role::Quiet,
            _ => Role::Text,
        };
        // The status must show, so it is the name that gives way.
        let status = rows[index]
            .status
            .iter()
            .map(|status| p.span(Role::Quiet, format_args!(" · {status}")))
            .collect::<Vec<_>>();
        let name = fit(
            vec![p.span(Role::Quiet, twig.lead()), p.span(role, label)],
            usize::from(left.width).saturating_sub(width(&status)),
        );
        p.line(left, [name, status].concat());
    });
    let selected = rows.get(state.list().cursor).and_then(|row| row.twig.adapter.as_ref());
    let from_end = |back: usize| row(inside, usize::from(inside.height).saturating_sub(back));
    if let Some(channel) = selected.and_then(|name| mix.adapters.get(name)) {
        p.put(from_end(3), Role::Quiet, format_args!("from {}", channel.origin()));
    }
    if let Some(report) = state.known.reports.iter().find(|report| Some(&report.adapter) == selected) {
        let set = report.modified_by_kind.iter().map(|(kind, count)| format!("{} {count}", kind.name()));
        let kinds: Vec<_> =
            set.chain(report.skipped_by_kind.values().map(|count| format!("{count} skipped"))).collect();
        p.put(from_end(2), Role::Quiet, format_args!("{} set", plural(report.modified_total, "target")));
        p.put(from_end(1), Role::Quiet, kinds.join(" · "));
    }
}
