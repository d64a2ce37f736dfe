//! Draws what surrounds every view: the header, the tabs, the banner and the footer.

use std::time::Duration;

use ratatui::{layout::Rect, text::Span};

use crate::{
    config::Timing,
    engine::protocol::{Phase, RunView},
    report::ProgressReport,
    runs::{Status, step_figure},
    text::{self, plural},
    tui::{
        action::{Action, ChatAction, MixAction, QueueAction, View},
        bindings::{BINDINGS, Binding, Scope},
        click::ClickTarget,
        state::State,
        theme::Role,
        widget::{Painter, text::width},
    },
};

/// The role and the word with which a run's phase is shown.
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

/// A line of progress: what is being done, and if its total is known, a bar `bar` cells wide and the amount done.
pub fn transfer(
    painter: &Painter,
    ProgressReport { what, done, total, in_bytes }: &ProgressReport,
    bar: u16,
) -> Vec<Span<'static>> {
    let share = *done as f64 / *total as f64;
    let figures = if *in_bytes {
        format!(" {} of {}", text::bytes(*done), text::bytes(*total))
    } else {
        format!(" {:>3.0}%", 100.0 * share)
    };
    let measured = painter
        .bar(Role::Accent, share, bar)
        .into_iter()
        .chain([painter.span(Role::Quiet, figures)])
        .filter(|_| *total > 0);
    [painter.span(Role::Accent, format_args!("{what} "))].into_iter().chain(measured).collect()
}

/// Draws the top line: the experiment, model and device at the left, and what the worker is doing at the right.
pub fn header(painter: &mut Painter, area: Rect, state: &State) {
    let run = state.active_run().cloned().or_else(|| state.shown_run());
    let mut status = match (state.current_progress(), &run) {
        (Some(busy), _) => transfer(painter, busy, area.width / 10),
        _ if state.worker.launching.is_some() => vec![painter.span(Role::Accent, "starting the run")],
        (_, Some(run)) => {
            let (role, word) = phase(run);
            let speed = run
                .tokens_per_second
                .filter(|_| run.is_active() && area.width >= 110)
                .map(|speed| format!("{speed:.0} tok/s"));
            let figures = step_figure(run.loss, run.reward).into_iter().chain(speed).chain(time_left(run));
            vec![
                painter.span(role, format_args!("● {word} ")),
                painter.span(Role::Text, format_args!("{}/{}", run.step, run.total)),
                painter.span(Role::Quiet, figures.map(|part| format!("  {part}")).collect::<String>()),
            ]
        }
        _ if state.worker.ready => vec![painter.span(Role::Good, "● ready")],
        _ => Vec::new(),
    };
    status.splice(
        0..0,
        state.worker.serving.iter().map(|url| {
            painter
                .span(Role::Accent, if area.width >= 130 { format!("serving at {url}  ") } else { "serving  ".into() })
        }),
    );
    let waiting = state.queue.iter().filter(|entry| entry.is_open()).count();
    status.splice(0..0, (waiting > 0).then(|| painter.span(Role::Accent, format_args!("{waiting} queued  "))));
    status.push(Span::raw(" "));
    let left = painter.right_aligned(area, status);
    let mut title = vec![
        painter.span(Role::Brand, " loradeck "),
        painter.span(Role::Title, format_args!(" {}", state.experiment.name())),
    ];
    for part in state.worker.model.iter().flat_map(|model| [&model.name, &model.device]) {
        let part = painter.span(Role::Quiet, format_args!(" · {part}"));
        title.extend(Some(part).filter(|part| width(&title) + part.width() <= left.width.into()));
    }
    painter.line(left, title);
}

pub fn tabs(painter: &mut Painter, area: Rect, state: &State) {
    let mut x = area.x;
    let is_roomy = View::ALL.iter().map(|view| view.name().len() + 4).sum::<usize>() <= area.width.into();
    for (view, key) in View::ALL.into_iter().zip(1..) {
        let spans = match view == state.view {
            true => vec![painter.span(Role::Selection, format_args!("[{key} {}]", view.name()))],
            false => {
                vec![
                    painter.span(Role::Key, format_args!(" {key} ")),
                    painter.span(Role::Quiet, format_args!("{}{}", view.name(), if is_roomy { " " } else { "" })),
                ]
            }
        };
        let tab = Rect { x, width: width(&spans) as u16, ..area }.intersection(area);
        x += tab.width;
        painter.click_targets.push((tab, ClickTarget::Action(Action::ShowView(view))));
        painter.line(tab, spans);
    }
}

/// A line under the tabs for something that must be seen in every view, with the keys that deal with it.
pub struct Banner {
    text: Span<'static>,
    keys: Vec<Span<'static>>,
}

/// The banner for an error in a file, or else for pending config changes, if there is either.
pub fn banner(painter: &Painter, state: &State) -> Option<Banner> {
    let keys = |text: &str| painter.wrap_with_keys(Role::Quiet, text, u16::MAX).concat();
    if let Some(problem) = state.problem().filter(|_| state.view != View::Config) {
        // A config file is shown without its folder, which would push the cause off the line.
        let is_config = |path: &std::path::Path| path.extension().is_some_and(|extension| extension == "yaml");
        let headline = problem.headline_with(|path| {
            if is_config(path) { crate::files::file_name(path) } else { text::display_path(path) }
        });
        return Some(Banner {
            text: painter.span(Role::Error, format_args!(" ✗ {headline}")), keys: keys("see `7` ")
        });
    }
    let pending = state.pending_changes();
    let names = text::list(pending.iter().map(|change| &change.key));
    let how = match (pending.iter().all(|change| change.timing() == Timing::Live), state.view) {
        (true, View::Config) => "press `a` to apply ",
        (true, _) => "`7`, then `a`, to apply ",
        _ => "`N` starts a new run ",
    };
    (!pending.is_empty()).then(|| Banner {
        text: painter.span(Role::Warning, format_args!(" ◆ {} pending: {names}", plural(pending.len(), "change"))),
        keys: keys(how),
    })
}

impl Banner {
    pub fn draw(self, painter: &mut Painter, area: Rect) {
        let left = painter.right_aligned(area, self.keys);
        painter.line(left, [self.text]);
    }
}

/// Whether the binding is useful in the present state, and so is worth room in the footer.
fn is_hint_relevant(binding: &Binding, state: &State) -> bool {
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
        Action::Apply => state.pending_changes().iter().any(|change| change.timing() == Timing::Live),
        Action::Move(_) => !matches!(state.view, View::Train | View::Results) && !Scope::Sliders.applies_in(state.view),
        Action::ToggleExpanded => matches!(state.view, View::Graph | View::Targets),
        Action::Mix(MixAction::Add) => true,
        Action::Slider(_) | Action::Mix(_) => has_sliders,
        Action::Chat(ChatAction::Write) => true,
        Action::Chat(ChatAction::AppendPair) => state.chat.turns.last().is_some_and(|turn| turn.rejected.is_some()),
        Action::Chat(_) => !state.chat.turns.is_empty(),
        Action::Queue(QueueAction::Add) => {
            state.experiment.file().is_some() && matches!(state.view, View::Train | View::Runs)
        }
        Action::Queue(_) => state.selected_entry().is_some(),
        Action::Runs(_) => state.selected_entry().is_none() && state.runs.as_ref().is_some_and(|runs| !runs.is_empty()),
        Action::Help => false,
        _ => true,
    }
}

/// Draws the bottom line: as many key hints as fit, and at the right the toast or the hint for help.
pub fn footer(painter: &mut Painter, area: Rect, state: &State) {
    let hint = |painter: &Painter, binding: &Binding| {
        [
            painter.span(Role::Key, format_args!(" {}", binding.short_label())),
            painter.span(Role::Quiet, format_args!(" {} ", binding.hint)),
        ]
    };
    let toast = match (&state.toast, &state.worker.working) {
        (_, Some(_)) => painter.wrap_with_keys(Role::Quiet, "`esc` cancels ", u16::MAX).concat(),
        (Some((text, _)), _) => vec![painter.span(Role::Warning, format_args!(" {text} "))],
        _ => BINDINGS
            .iter()
            .filter(|binding| binding.action() == Action::Help)
            .flat_map(|help| hint(painter, help))
            .collect(),
    };
    let mut room = painter.right_aligned(area, toast);
    for binding in BINDINGS.iter().filter(|binding| {
        !binding.hint.is_empty() && binding.scope.applies_in(state.view) && is_hint_relevant(binding, state)
    }) {
        let spans = hint(painter, binding);
        let Some(left) = room.width.checked_sub(width(&spans) as u16) else { break };
        painter.click_targets.push((Rect { width: room.width - left, ..room }, ClickTarget::Action(binding.action())));
        painter.line(room, spans);
        room = Rect { x: room.right() - left, width: left, ..room };
    }
}
