//! Handles the worker's events.
//!
//! An event is the newest value of one part of the worker's state, so most are simply stored.

use super::context::Update;
use crate::{
    engine::{
        Incoming,
        protocol::{Event, Launch, MixerState, Notice, Phase, RunView, Severity},
    },
    error::{Error, ErrorKind},
    runs::Status,
    tui::{
        action::View,
        dialog::{Choice, Dialog, DialogAction},
        state::SliderDraft,
    },
};

impl Update<'_> {
    pub(super) fn handle_worker(&mut self, incoming: Incoming) {
        match incoming {
            Incoming::Arrived(events) => self.handle_connected(events),
            Incoming::Event(event) => self.handle_event(event),
            Incoming::Lost(cause) => self.handle_lost(cause),
        }
    }

    pub(super) fn handle_event(&mut self, event: Event) {
        let worker = &mut self.state.worker;
        match event {
            Event::Accepted(experiment) => worker.accepted = Some(*experiment),
            Event::Problem(problem) => self.handle_problem(problem),
            Event::Model(model) => worker.model = Some(*model),
            Event::Planned(planned) => worker.planned = Some(planned),
            Event::Data(data) => {
                let last_split = data.splits.len().saturating_sub(1);
                self.state.split = self.state.split.min(last_split);
                worker.data = Some(*data);
            }
            Event::Planning(progress) => worker.planning = progress,
            Event::Loading(progress) => worker.loading = progress,
            Event::TaskProgress(progress) => worker.working = progress,
            Event::Ready { is_ready } => worker.ready = is_ready,
            Event::MixerState(shared) => self.handle_mixer_state(*shared),
            Event::Adapters(adapters) => worker.adapters = adapters,
            Event::Reports(reports) => worker.reports = reports,
            Event::DeltaNorms(sizes) => worker.sizes = sizes,
            Event::Grid(grid) => worker.grid = *grid,
            Event::Preview(preview) => worker.preview = Some(*preview),
            Event::Curve(curve) => worker.curve = curve,
            Event::SetFigures(sets) => worker.sets = sets,
            Event::Results(page) => self.handle_results_page(*page),
            Event::Run(run) => self.handle_run(*run),
            Event::RunConfig { experiment, steps_per_epoch } => {
                worker.run_config = Some(*experiment);
                worker.steps_per_epoch = steps_per_epoch;
            }
            Event::StepDiagnostics(diagnostics) => worker.diagnostics = diagnostics,
            Event::Sample(sample) => worker.sample = Some(*sample),
            Event::Group(group) => worker.group = group,
            Event::ChatFormat(format) => worker.chat_format = *format,
            Event::Chat(replies) => self.handle_chat_replies(*replies),
            Event::Serving(url) => self.handle_serving(url),
            Event::Notices(notices) => self.handle_notices(notices),
        }
    }

    /// Stores why the worker cannot use the config. If the hub is unreachable, it offers the offline example.
    fn handle_problem(&mut self, problem: Option<Error>) {
        if let Some(error) = &problem {
            self.state.toast = None;
            if error.kind() == ErrorKind::Network && self.state.has_offline_example {
                self.offer_offline_example(error);
            }
        }
        self.state.worker.problem = problem;
    }

    fn offer_offline_example(&mut self, error: &Error) {
        let text = format!(
            "{}\n\nThere is an example that needs no download: a small model that learns English letter by letter.",
            error.headline()
        );
        let open = Choice::new('o', "open that example", DialogAction::OpenOfflineExample);
        self.show_dialog(Dialog::error("The model hub cannot be reached", text, vec![open]));
    }

    /// Takes the mixer state that all viewers share, unless it is only the echo of ours.
    fn handle_mixer_state(&mut self, shared: MixerState) {
        let ours = &mut self.state.mixer_state;
        // Our own echo counts only if another viewer's state came before it, and so has replaced ours on screen.
        let is_our_echo = shared.author == ours.author;
        if is_our_echo && !self.state.worker.saw_other_viewer {
            return;
        }
        self.state.worker.saw_other_viewer = true;

        // A new run's adapter comes first in the mix, and is the one that the user will want to move.
        let has_new_first = shared.mix.adapters.first().is_some_and(|(name, _)| !ours.mix.adapters.contains_key(name));

        // The view and the selected slider are each viewer's own, so they are not taken from the worker.
        ours.mix = shared.mix;
        ours.probe = shared.probe;
        ours.typed = shared.typed;
        ours.row = shared.row;
        // The worker has this state already, so it is not sent back.
        self.sent.clone_from(ours);
        if has_new_first {
            self.state.list_of_mut(View::Mixer).cursor = 0;
        }
    }

    fn handle_serving(&mut self, url: Option<String>) {
        match &url {
            Some(url) => self.state.show_toast(format!("serving at {url}")),
            None => self.state.show_toast("the server has stopped"),
        }
        self.state.worker.serving = url;
    }

    fn handle_notices(&mut self, notices: Vec<Notice>) {
        let last_serial = self.state.worker.last_notice.as_ref().map_or(0, |notice| notice.serial);
        for notice in notices {
            if notice.serial > last_serial {
                self.show_notice(&notice);
                self.state.worker.last_notice = Some(notice);
            }
        }
    }

    /// Shows a notice as a toast or in a dialog, according to its severity, and keeps it in the list of messages.
    fn show_notice(&mut self, notice: &Notice) {
        match notice.severity {
            Severity::Info => self.state.show_toast(&notice.text),
            Severity::Result => {
                self.state.messages.push(notice.text.clone());
                let title = notice.title.as_deref().unwrap_or("Done");
                self.show_dialog(Dialog::message(title, &notice.text, Vec::new()));
            }
            Severity::Error => {
                self.state.messages.push(notice.text.clone());
                self.state.worker.launching = None;
                // An error that is waiting in a dialog already is not shown twice.
                if !self.last_dialog_says(&notice.text) {
                    self.show_error("That did not work", &notice.text);
                }
            }
        }
    }

    fn last_dialog_says(&self, text: &str) -> bool {
        matches!(self.state.dialogs.back(), Some(Dialog::Message(message)) if message.text == text)
    }

    /// Stores the run's progress. A run that has just started replaces any followed run, and one that ends is
    /// announced.
    fn handle_run(&mut self, run: RunView) {
        let state = &mut *self.state;
        let was_active = state.active_run().is_some_and(|before| before.folder == run.folder);
        let replaces_other_run = state.worker.run.as_ref().is_some_and(|before| before.folder != run.folder);

        // A run that we launched may have ended by the time of its first report.
        let has_just_started = !was_active && (run.is_active() || state.worker.launching.is_some());
        if has_just_started {
            state.followed = None;
            if matches!(state.worker.launching.take(), Some(Launch::Slider(_))) {
                state.slider_draft = SliderDraft::default();
            }
            if replaces_other_run {
                state.worker.sample = None;
            }
        }
        // A run that the worker reports on need not be followed from its files.
        let is_followed = state.followed.as_ref().is_some_and(|followed| followed.folder == run.folder);
        if is_followed {
            state.followed = None;
        }

        if let Phase::Ended(status) = run.phase {
            if state.quitting {
                self.quit();
                return;
            }
            if was_active {
                self.announce_end(&run, status);
            }
        }
        self.state.worker.run = Some(run);
    }

    fn announce_end(&mut self, run: &RunView, status: Status) {
        if let Some(error) = &run.error {
            self.show_error("The run has failed", error);
        } else if status == Status::Finished {
            let text = run.remarks.first().map_or("the run has finished", String::as_str);
            self.state.show_toast(text);
        }
    }
}
