//! The header, the tabs, the banner and the footer.

use std::time::Duration;

use ratatui::{layout::Rect, text::Span};

use super::Hit;
use crate::{
    config::Timing,
    engine::protocol::{Phase, RunView},
    files::Transfer,
    text::{self, figure, plural},
    train::folder::Status,
    tui::{
        action::{Action, BINDINGS, Binding, Mixing, Scope, View},
        state::State,
        theme::Role,
        widget::{Painter, text::width},
    },
};

pub fn phase(run: &RunView) -> (Role, &'static str) {
    match run.phase {
        Phase::Training => (Role::Good, "training"),
        Phase::Evaluating => (Role::Good, "evaluating"),
        Phase::Paused => (Role::Warning, "paused"),
        Phase::Stopping => (Role::Warning, "stopping"),
        Phase::Ended(status) => (status_role(status), status.name()),
    }
}

pub fn status_role(status: Status) -> Role {
    match status {
        Status::Running => Role::Good,
        Status::Finished => Role::Accent,
        Status::Stopped => Role::Warning,
        Status::Failed | Status::Interrupted => Role::Error,
    }
}

pub fn time_left(run: &RunView) -> Option<String> {
    run.seconds_left.map(|seconds| format!("{} left", text::duration(Duration::from_secs_f64(seconds))))
}

pub fn transfer(p: &Painter, Transfer { what, done, total, in_bytes }: &Transfer, bar: u16) -> Vec<Span<'static>> {
    let share = *done as f64 / *total as f64;
    let figures = if *in_bytes {
        format!(" {} of {}", text::bytes(*done), text::bytes(*total))
    } else {
        format!(" {:>3.0}%", 100.0 * share)
    };
    let measured =
        p.bar(Role::Accent, share, bar).into_iter().chain([p.span(Role::Quiet, figures)]).filter(|_| *total > 0);
    [p.span(Role::Accent, format_args!("{what} "))].into_iter().chain(measured).collect()
}

pub fn header(p: &mut Painter, area: Rect, state: &State) {
    let run = state.active_run().cloned().or_else(|| state.shown_run());
    let mut status = match (state.busy(), &run) {
        (Some(busy), _) => transfer(p, busy, area.width / 10),
        _ if state.known.launching.is_some() => vec![p.span(Role::Accent, "starting the run")],
        (_, Some(run)) => {
            let (role, word) = phase(run);
            let speed = run
                .tokens_per_second
                .filter(|_| run.is_active() && area.width >= 110)
                .map(|speed| format!("{speed:.0} tok/s"));
            let figures =
                run.loss.map(|loss| format!("loss {}", figure(loss))).into_iter().chain(speed).chain(time_left(run));
            vec![
                p.span(role, format_args!("● {word} ")),
                p.span(Role::Text, format_args!("{}/{}", run.step, run.total)),
                p.span(Role::Quiet, figures.map(|part| format!("  {part}")).collect::<String>()),
            ]
        }
        _ if state.known.ready => vec![p.span(Role::Good, "● ready")],
        _ => Vec::new(),
    };
    status.push(Span::raw(" "));
    let left = p.right(area, status);
    let mut title =
        vec![p.span(Role::Brand, " loradeck "), p.span(Role::Title, format_args!(" {}", state.experiment.name()))];
    for part in state.known.model.iter().flat_map(|model| [&model.name, &model.device]) {
        let part = p.span(Role::Quiet, format_args!(" · {part}"));
        title.extend(Some(part).filter(|part| width(&title) + part.width() <= left.width.into()));
    }
    p.line(left, title);
}

pub fn tabs(p: &mut Painter, area: Rect, state: &State) {
    let mut x = area.x;
    for (view, key) in View::ALL.into_iter().zip(1..) {
        let spans = match view == state.view {
            true => vec![p.span(Role::Selection, format_args!("[{key} {}]", view.name()))],
            false => {
                vec![p.span(Role::Key, format_args!(" {key} ")), p.span(Role::Quiet, format_args!("{} ", view.name()))]
            }
        };
        let tab = Rect { x, width: width(&spans) as u16, ..area }.intersection(area);
        x += tab.width;
        p.hits.push((tab, Hit::Act(Action::Show(view))));
        p.line(tab, spans);
    }
}

/// What must not be missed in any view, with what to press.
pub struct Banner {
    text: Span<'static>,
    keys: Vec<Span<'static>>,
}

pub fn banner(p: &Painter, state: &State) -> Option<Banner> {
    let keys = |text: &str| p.prose(Role::Quiet, text, u16::MAX).concat();
    if let Some(problem) = state.problem().filter(|_| state.view != View::Config) {
        // The file's folder says nothing here, and would push the cause off the line.
        let is_config = |path: &std::path::Path| path.extension().is_some_and(|extension| extension == "yaml");
        let headline = problem.headline_with(|path| {
            if is_config(path) { crate::files::file_name(path) } else { text::display_path(path) }
        });
        return Some(Banner { text: p.span(Role::Error, format_args!(" ✗ {headline}")), keys: keys("press `7` ") });
    }
    let pending = state.pending();
    let names = text::list(pending.iter().map(|change| &change.key));
    let how = match (pending.iter().all(|change| change.timing() == Timing::Live), state.view) {
        (true, View::Config) => "`a` applies ",
        (true, _) => "`7` then `a` applies ",
        _ => "`N` starts a new run ",
    };
    (!pending.is_empty()).then(|| Banner {
        text: p.span(Role::Warning, format_args!(" ◆ {} pending: {names}", plural(pending.len(), "change"))),
        keys: keys(how),
    })
}

impl Banner {
    pub fn draw(self, p: &mut Painter, area: Rect) {
        let left = p.right(area, self.keys);
        p.line(left, [self.text]);
    }
}

/// Whether a hint is worth its room as things stand.
fn is_apt(binding: &Binding, state: &State) -> bool {
    let is_running = state.active_run().is_some();
    let shown = state.shown_run().map(|run| run.phase);
    let has_sliders = !state.mixer_state.mix.adapters.is_empty();
    match binding.action() {
        Action::Train => !is_running && state.experiment.file().is_some(),
        Action::Pause => is_running,
        Action::Stop => shown.is_some_and(|phase| !matches!(phase, Phase::Ended(_))),
        Action::ResumeShown => {
            state.view == View::Train && matches!(shown, Some(Phase::Ended(status)) if status != Status::Finished)
        }
        Action::Apply => state.pending().iter().any(|change| change.timing() == Timing::Live),
        Action::Move(_) => state.view != View::Train && !Scope::Sliders.holds_in(state.view),
        Action::Fold => matches!(state.view, View::Graph | View::Targets),
        Action::Mix(Mixing::Add) => true,
        Action::Slider(_) | Action::Mix(_) => has_sliders,
        Action::Help => false,
        _ => true,
    }
}

pub fn footer(p: &mut Painter, area: Rect, state: &State) {
    let hint = |p: &Painter, binding: &Binding| {
        [
            p.span(Role::Key, format_args!(" {}", binding.short_label())),
            p.span(Role::Quiet, format_args!(" {} ", binding.hint)),
        ]
    };
    let toast = match (&state.toast, &state.known.working) {
        (_, Some(_)) => p.prose(Role::Quiet, "`esc` cancels ", u16::MAX).concat(),
        (Some((text, _)), _) => vec![p.span(Role::Warning, format_args!(" {text} "))],
        _ => {
            BINDINGS.iter().filter(|binding| binding.action() == Action::Help).flat_map(|help| hint(p, help)).collect()
        }
    };
    let mut room = p.right(area, toast);
    for binding in BINDINGS
        .iter()
        .filter(|binding| !binding.hint.is_empty() && binding.scope.holds_in(state.view) && is_apt(binding, state))
    {
        let spans = hint(p, binding);
        let Some(left) = room.width.checked_sub(width(&spans) as u16) else { break };
        p.hits.push((Rect { width: room.width - left, ..room }, Hit::Act(binding.action())));
        p.line(room, spans);
        room = Rect { x: room.right() - left, width: left, ..room };
    }
}
