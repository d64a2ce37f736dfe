//! Draws what surrounds every view: the header, the tabs, the banner and the footer.

use std::{path::Path, time::Duration};

use ratatui::{layout::Rect, text::Span};

use crate::{
    config::Timing,
    engine::protocol::{Phase, RunView},
    files::file_name,
    report::ProgressReport,
    runs::{Status, step_figure},
    text::{self, plural},
    tui::{
        action::{Action, ChatAction, MixAction, QueueAction, View},
        bindings::{BINDINGS, Binding, Scope},
        click::ClickTarget,
        state::State,
        theme::Role,
        widget::{Painter, Spans, text::width},
    },
};

/// The word with which a run's phase is shown, and its role.
pub struct PhaseLabel {
    pub word: &'static str,
    pub role: Role,
}

impl PhaseLabel {
    pub fn of(phase: Phase) -> Self {
        match phase {
            Phase::Training => Self { word: "training", role: Role::Good },
            Phase::Evaluating => Self { word: "evaluating", role: Role::Good },
            Phase::Paused => Self { word: "paused", role: Role::Warning },
            Phase::Stopping => Self { word: "stopping", role: Role::Warning },
            Phase::Ended(status) => Self::of_status(status),
        }
    }

    pub fn of_status(status: Status) -> Self {
        let role = match status {
            Status::Running => Role::Good,
            Status::Finished => Role::Accent,
            Status::Stopped => Role::Warning,
            Status::Failed | Status::Interrupted => Role::Error,
        };
        Self { word: status.name(), role }
    }
}

pub fn time_left(run: &RunView) -> Option<String> {
    let time = Duration::from_secs_f64(run.seconds_left?);
    Some(format!("{} left", text::duration(time)))
}

/// A line of progress: what is being done, and if its total is known, a bar and the amount done.
pub fn progress_line(painter: &Painter, progress: &ProgressReport, bar_width: u16) -> Spans {
    let mut line = vec![painter.span(Role::Accent, format_args!("{} ", progress.what))];
    if progress.total == 0 {
        return line;
    }

    let share = progress.done as f64 / progress.total as f64;
    let amount = if progress.in_bytes {
        format!(" {} of {}", text::bytes(progress.done), text::bytes(progress.total))
    } else {
        format!(" {:>3.0}%", 100.0 * share)
    };
    line.extend(painter.bar(Role::Accent, share, bar_width));
    line.push(painter.span(Role::Quiet, amount));
    line
}

/// Draws the top line: the experiment, model and device at the left, and what the worker is doing at the right.
pub fn header(painter: &mut Painter, area: Rect, state: &State) {
    let mut status = Vec::new();
    let queued = state.queue.iter().filter(|entry| entry.is_open()).count();
    if queued > 0 {
        status.push(painter.span(Role::Accent, format_args!("{queued} queued  ")));
    }
    if let Some(url) = &state.worker.serving {
        // The address is left out of a narrow header, where it would take the room of the title.
        let serving = if area.width >= 130 { format!("serving at {url}  ") } else { "serving  ".into() };
        status.push(painter.span(Role::Accent, serving));
    }
    status.extend(worker_status(painter, state, area.width));
    status.push(Span::raw(" "));
    let left = painter.right_aligned(area, status);

    let mut title = vec![
        painter.span(Role::Brand, " loradeck "),
        painter.span(Role::Title, format_args!(" {}", state.experiment.name())),
    ];
    if let Some(model) = &state.worker.model {
        for detail in [&model.name, &model.device] {
            let detail = painter.span(Role::Quiet, format_args!(" · {detail}"));
            if width(&title) + detail.width() <= left.width.into() {
                title.push(detail);
            }
        }
    }
    painter.line(left, title);
}

fn worker_status(painter: &Painter, state: &State, header_width: u16) -> Spans {
    if let Some(progress) = state.current_progress() {
        let bar_width = header_width / 10;
        return progress_line(painter, progress, bar_width);
    }
    if state.worker.launching.is_some() {
        return vec![painter.span(Role::Accent, "starting the run")];
    }
    if let Some(run) = state.active_run() {
        return run_status(painter, run, header_width);
    }
    if let Some(run) = state.shown_run() {
        return run_status(painter, &run, header_width);
    }
    if state.worker.ready {
        return vec![painter.span(Role::Good, "● ready")];
    }
    Vec::new()
}

fn run_status(painter: &Painter, run: &RunView, header_width: u16) -> Spans {
    let mut figures = String::new();
    if let Some(figure) = step_figure(run.loss, run.reward) {
        figures += &format!("  {figure}");
    }
    if let Some(speed) = run.tokens_per_second
        && run.is_active()
        && header_width >= 110
    {
        figures += &format!("  {speed:.0} tok/s");
    }
    if let Some(time) = time_left(run) {
        figures += &format!("  {time}");
    }

    let phase = PhaseLabel::of(run.phase);
    vec![
        painter.span(phase.role, format_args!("● {} ", phase.word)),
        painter.span(Role::Text, format_args!("{}/{}", run.step, run.total)),
        painter.span(Role::Quiet, figures),
    ]
}

pub fn tabs(painter: &mut Painter, area: Rect, state: &State) {
    // Besides its name, a tab has its key, a space on each side of that, and the padding after it: 4 cells.
    let padded_width: usize = View::ALL.iter().map(|view| view.name().len() + 4).sum();
    let padding = if padded_width <= area.width.into() { " " } else { "" };

    let mut x = area.x;
    for (view, key) in View::ALL.into_iter().zip(1..) {
        let name = view.name();
        let spans = if view == state.view {
            vec![painter.span(Role::Selection, format_args!("[{key} {name}]"))]
        } else {
            vec![
                painter.span(Role::Key, format_args!(" {key} ")),
                painter.span(Role::Quiet, format_args!("{name}{padding}")),
            ]
        };

        let tab = Rect { x, width: width(&spans) as u16, ..area }.intersection(area);
        painter.make_clickable(tab, ClickTarget::Action(Action::ShowView(view)));
        painter.line(tab, spans);
        x += tab.width;
    }
}

/// A line under the tabs for something that must be seen in every view, with the keys that deal with it.
pub struct Banner {
    text: Span<'static>,
    keys: Spans,
}

impl Banner {
    pub fn draw(self, painter: &mut Painter, area: Rect) {
        let left = painter.right_aligned(area, self.keys);
        painter.line(left, [self.text]);
    }
}

/// The banner for an error in a file, or else for pending config changes, if there is either.
pub fn banner(painter: &Painter, state: &State) -> Option<Banner> {
    // The Config view shows the whole error itself.
    if let Some(problem) = state.problem()
        && state.view != View::Config
    {
        let headline = problem.headline_with(path_in_banner);
        let text = painter.span(Role::Error, format_args!(" ✗ {headline}"));
        return Some(Banner { text, keys: painter.with_keys(Role::Quiet, "see `7` ") });
    }

    let pending = state.pending_changes();
    if pending.is_empty() {
        return None;
    }
    let needs_new_run = pending.iter().any(|change| change.timing() != Timing::Live);
    let keys = if needs_new_run {
        "`N` starts a new run "
    } else if state.view == View::Config {
        "press `a` to apply "
    } else {
        "`7`, then `a`, to apply "
    };
    let count = plural(pending.len(), "change");
    let names = text::list(pending.iter().map(|change| &change.key));
    let text = painter.span(Role::Warning, format_args!(" ◆ {count} pending: {names}"));
    Some(Banner { text, keys: painter.with_keys(Role::Quiet, keys) })
}

/// A config file is shown without its folder, which would push the cause off the line.
fn path_in_banner(path: &Path) -> String {
    let is_config = path.extension().is_some_and(|extension| extension == "yaml");
    if is_config { file_name(path) } else { text::display_path(path) }
}

/// Draws the bottom line: as many key hints as fit, and at the right the toast or the hint for help.
pub fn footer(painter: &mut Painter, area: Rect, state: &State) {
    let mut room = painter.right_aligned(area, footer_note(painter, state));
    for binding in BINDINGS {
        let has_hint_here = !binding.hint.is_empty() && binding.scope.applies_in(state.view);
        if !has_hint_here || !is_hint_relevant(binding, state) {
            continue;
        }
        let spans = hint(painter, binding);
        let hint_width = width(&spans) as u16;
        if hint_width > room.width {
            break;
        }

        painter.make_clickable(Rect { width: hint_width, ..room }, ClickTarget::Action(binding.action()));
        painter.line(room, spans);
        room.x += hint_width;
        room.width -= hint_width;
    }
}

/// What the footer shows at its right.
fn footer_note(painter: &Painter, state: &State) -> Spans {
    if state.worker.working.is_some() {
        return painter.with_keys(Role::Quiet, "`esc` cancels ");
    }
    if let Some(toast) = &state.toast {
        return vec![painter.span(Role::Warning, format_args!(" {} ", toast.text))];
    }
    if state.tried_sentences().is_some() {
        return painter.with_keys(Role::Quiet, "`n` reword  `i` your prompt  `esc` cancel ");
    }
    let help = BINDINGS.iter().filter(|binding| binding.action() == Action::Help);
    help.flat_map(|binding| hint(painter, binding)).collect()
}

fn hint(painter: &Painter, binding: &Binding) -> [Span<'static>; 2] {
    [
        painter.span(Role::Key, format_args!(" {}", binding.short_label())),
        painter.span(Role::Quiet, format_args!(" {} ", binding.hint)),
    ]
}

/// Whether the binding is useful in the present state, and so is worth room in the footer.
fn is_hint_relevant(binding: &Binding, state: &State) -> bool {
    let is_running = state.active_run().is_some();
    let has_train_file = state.experiment.train_file().is_some();
    let has_sliders = !state.mixer_state.mix.adapters.is_empty();
    let has_runs = state.runs.as_ref().is_some_and(|runs| !runs.is_empty());
    let shown_phase = state.shown_run().map(|run| run.phase);

    if state.tried_sentences().is_some() {
        return binding.action() == Action::Mix(MixAction::TrainSlider);
    }

    match binding.action() {
        Action::Train => !is_running && has_train_file,
        Action::Pause => is_running,
        Action::Stop => shown_phase.is_some_and(|phase| !matches!(phase, Phase::Ended(_))),
        Action::ResumeShown => {
            let has_ended_early = matches!(shown_phase, Some(Phase::Ended(status)) if status != Status::Finished);
            state.view == View::Train && has_ended_early
        }
        Action::Apply => state.pending_changes().iter().any(|change| change.timing() == Timing::Live),
        // The Train view has no list, and the Results view and those with sliders need the room for their own keys.
        Action::Move(_) => !matches!(state.view, View::Train | View::Results) && !Scope::Sliders.applies_in(state.view),
        Action::ToggleExpanded => matches!(state.view, View::Graph | View::Targets),
        Action::Mix(MixAction::Add | MixAction::DescribeSlider) => true,
        Action::Mix(MixAction::TrainSlider) => false,
        Action::Slider(_) | Action::Mix(_) => has_sliders,
        Action::Chat(ChatAction::Write) => true,
        Action::Chat(ChatAction::AppendPair) => state.chat.turns.iter().any(|turn| turn.rejected.is_some()),
        Action::Chat(_) => !state.chat.turns.is_empty(),
        Action::Queue(QueueAction::Add) => has_train_file && matches!(state.view, View::Train | View::Runs),
        Action::Queue(_) => state.selected_entry().is_some(),
        Action::Runs(_) => state.selected_entry().is_none() && has_runs,
        // It is shown at the right of the footer.
        Action::Help => false,
        _ => true,
    }
}
