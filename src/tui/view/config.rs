//! Draws the Config view: every setting, when an edit of it takes effect, and any error in the files.

use ratatui::layout::{Constraint::*, Layout, Rect};

use super::layout::{NO_MATCH, columns, search_note};
use crate::{
    config::{Timing, default_text, keys, show},
    files::file_name,
    text::display_path,
    tui::{
        rows::config::{description, rows},
        state::State,
        theme::Role,
        widget::{Painter, below},
    },
};

pub fn draw(painter: &mut Painter, area: Rect, state: &State) {
    let files = state.config();
    let pending = state.pending_changes();
    let running = state.worker.run_config.as_ref().filter(|_| state.active_run().is_some());
    let settings = rows(state);
    let problem = state
        .problem()
        .map(|problem| painter.wrap_plain(Role::Text, &problem.to_string(), area.width.saturating_sub(4)));
    let height = problem.as_ref().map_or(0, |lines| (lines.len().min(100) as u16 + 2).min(area.height / 2));
    let [top, upper, lower] = Layout::vertical([Length(height), Fill(1), Length(4)]).areas(area);
    if let Some(lines) = problem {
        let kept =
            if state.worker.accepted.is_some() { "the last good config is in use · `e` edit" } else { "`e` edit" };
        let inside = painter.pane_with_border(
            top,
            Role::Error,
            "Error",
            painter.wrap_with_keys(Role::Quiet, kept, u16::MAX).concat(),
        );
        painter.lines(inside, lines);
    }

    let title = files.file().map_or("Defaults".into(), display_path);
    let note = Some(search_note(painter, state)).filter(|note| !note.is_empty());
    let inside = painter.pane(upper, &title, note.unwrap_or(vec![painter.span(Role::Quiet, "defaults are faint")]));
    if settings.is_empty() {
        return painter.placeholder(inside, NO_MATCH);
    }
    let widths = [28, 0, 15, if inside.width >= 130 { inside.width - 86 } else { 0 }];
    for (column, heading) in columns(inside, widths).into_iter().zip(["key", "value", "an edit applies", "meaning"]) {
        painter.text(column, Role::Quiet, heading);
    }
    painter.list(below(inside, 1), state.list(), settings.len(), |painter, index, line| {
        let ([name, value, timing, meaning], Some((key, setting))) = (columns(line, widths), settings.get_index(index))
        else {
            return;
        };
        let shown = |value| if keys::holds_path(key) { display_path(show(value).as_ref()) } else { show(value) };
        let is_default = format!("{key}={}", default_text(key))
            .parse::<crate::config::Setting>()
            .is_ok_and(|default| show(&default.value) == show(setting));
        painter.text(name, Role::Text, key);
        match pending.iter().find(|change| change.key == *key).filter(|_| running.is_some()) {
            Some(change) => painter.line(
                value,
                [
                    painter.span(Role::Text, shown(&change.from)),
                    painter.span(Role::Warning, format_args!(" → {} (pending)", shown(&change.to))),
                ],
            ),
            None => painter.text(value, if is_default { Role::Quiet } else { Role::Accent }, shown(setting)),
        }
        match Timing::of(key) {
            Timing::Live => painter.text(timing, Role::Good, "● next step"),
            Timing::AtOnce => painter.text(timing, Role::Good, "● at once"),
            Timing::NewRun => painter.text(timing, Role::Quiet, "  in a new run"),
        }
        painter.text(meaning, Role::Quiet, description(key).replace('`', ""));
    });

    let Some((key, _)) = settings.get_index(state.list().cursor) else { return };
    let inside = painter.pane(
        lower,
        key,
        files.file_of(key).iter().map(|file| painter.span(Role::Quiet, file_name(file))).collect(),
    );
    painter.lines(inside, painter.wrap_with_keys(Role::Text, description(key), inside.width));
}
