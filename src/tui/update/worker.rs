//! What the worker says, and what happens when it is gone.

use super::{Effect, Update};
use crate::{
    engine::{
        Incoming,
        protocol::{Command, Event, MixerState, Notice, Phase, RunView, Severity},
    },
    error::{Error, ErrorKind},
    train::folder::Status,
    tui::{
        dialog::{Deed, Dialog},
        state::{Followed, Known, Link},
    },
};

impl Update<'_> {
    pub(super) fn worker(&mut self, incoming: Incoming) {
        match incoming {
            Incoming::Event(event) => self.event(event),
            Incoming::Lost(cause) => self.lost(cause),
            Incoming::Arrived(events) => {
                let (own, insists) =
                    if let Link::Joining { own, insists } = self.state.link { (own, insists) } else { (true, false) };
                self.state.link = Link::Joined { own };
                for event in events {
                    match event {
                        Event::MixerState(mixer_state) if insists || mixer_state.mix.adapters.is_empty() => {}
                        // What was said before we came is for the list of messages alone.
                        Event::Notices(notices) => {
                            self.state.messages.extend(notices.iter().map(|notice| notice.text.clone()));
                            self.state.known.last_notice = notices.last().cloned();
                        }
                        event => self.event(event),
                    }
                }
                self.sent = MixerState::default();
            }
        }
    }

    fn event(&mut self, event: Event) {
        let known = &mut self.state.known;
        match event {
            Event::Accepted(experiment) => known.accepted = Some(*experiment),
            Event::Problem(problem) => self.problem(problem),
            Event::Model(model) => known.model = Some(*model),
            Event::Planned(planned) => known.planned = Some(planned),
            Event::Data(data) => {
                self.state.split = self.state.split.min(data.splits.len().saturating_sub(1));
                known.data = Some(*data);
            }
            Event::Scouting(transfer) => known.scouting = transfer,
            Event::Loading(transfer) => known.loading = transfer,
            Event::Working(transfer) => known.working = transfer,
            Event::Ready(ready) => known.ready = ready,
            Event::MixerState(mixer_state)
                if mixer_state.author == self.state.mixer_state.author && !known.desk_crossed => {}
            // What is on screen and selected is each viewer's own, and is sent only when it changes here.
            Event::MixerState(MixerState { mix, probe, typed, .. }) => {
                known.desk_crossed = true;
                self.state.mixer_state = MixerState { mix, probe, typed, ..self.state.mixer_state.clone() };
                self.sent.clone_from(&self.state.mixer_state);
            }
            Event::Adapters(adapters) => known.adapters = adapters,
            Event::Reports(reports) => known.reports = reports,
            Event::Sizes(sizes) => known.sizes = sizes,
            Event::Preview(preview) => known.preview = Some(preview),
            Event::Curve(curve) => known.curve = curve,
            Event::Run(run) => self.run(*run),
            Event::RunConfig(experiment, steps_per_epoch) => {
                known.run_config = Some(*experiment);
                known.steps_per_epoch = steps_per_epoch;
            }
            Event::Insight(insight) => known.insight = insight,
            Event::Sample(sample) => known.sample = Some(sample),
            Event::Notices(notices) => {
                let seen = known.last_notice.as_ref().map_or(0, |notice| notice.serial);
                for notice in notices.into_iter().filter(|notice| notice.serial > seen) {
                    self.notice(notice);
                }
            }
        }
    }

    fn problem(&mut self, problem: Option<Error>) {
        if let Some(error) =
            problem.as_ref().filter(|error| error.kind() == ErrorKind::Network && self.state.can_go_offline)
        {
            let text = format!(
                "{}\n\nThere is an example that needs no download: a small model that learns English letter by letter.",
                error.headline()
            );
            self.show(Dialog::error(
                "The model hub cannot be reached",
                text,
                vec![('o', "open that example", Deed::Offline)],
            ));
        }
        self.state.toast.take_if(|_| problem.is_some());
        self.state.known.problem = problem;
    }

    fn notice(&mut self, notice: Notice) {
        let (title, rest) = notice.text.split_once('\n').unwrap_or((&notice.text, ""));
        match notice.severity {
            Severity::Info => self.state.tell(&notice.text),
            Severity::Result => self.show(Dialog::ask(title, rest, Vec::new())),
            // The same cause, twice in a row, is said once.
            Severity::Error if matches!(self.state.dialogs.back(), Some(Dialog::Message(open)) if open.text == notice.text) =>
                {}
            Severity::Error => {
                self.state.known.launching = None;
                self.show(Dialog::error("That did not work", &notice.text, Vec::new()));
            }
        }
        if notice.severity != Severity::Info {
            self.state.messages.push(notice.text.clone());
        }
        self.state.known.last_notice = Some(notice);
    }

    fn run(&mut self, run: RunView) {
        let state = &mut *self.state;
        let before = state.known.run.as_ref().filter(|before| before.folder == run.folder).map(RunView::is_active);
        if before != Some(true) && (run.is_active() || state.known.launching.is_some()) {
            state.followed = None;
            state.known.launching = None;
            state.known.sample.take_if(|_| before.is_none() && state.known.run.is_some());
        }
        state.followed.take_if(|followed| followed.run == run.folder);
        match (before, run.phase, &run.error) {
            (.., Phase::Ended(_), _) if state.quitting => return self.quit(),
            (Some(true), Phase::Ended(_), Some(error)) => {
                state.dialogs.push_back(Dialog::error("The run has failed", error, Vec::new()))
            }
            (Some(true), Phase::Ended(Status::Finished), _) => state.tell("the run has finished"),
            _ => {}
        }
        state.known.run = Some(run);
    }

    fn lost(&mut self, cause: Error) {
        let link = std::mem::replace(&mut self.state.link, Link::Lost);
        let known = std::mem::take(&mut self.state.known);
        let run = known.run.as_ref().map(|run| run.folder.clone());
        // The trees stay on screen until the next worker has drawn them.
        self.state.known = Known {
            model: known.model,
            planned: known.planned,
            data: known.data,
            adapters: known.adapters,
            ..Known::default()
        };
        self.state.followed = self.state.followed.take().or(run.clone().map(|run| Followed { run, record: None }));
        match link {
            _ if self.state.quitting => self.quit(),
            Link::Joining { own: false, .. } => {
                self.state.tell(format_args!("following the run's files only: {}", cause.headline()));
                self.rejoin();
            }
            // A process that trains one run ends with it, which is no news.
            Link::Joined { own: false } if known.run.is_some_and(|run| !run.is_active()) => {
                self.rejoin();
                if let Some(launch) = known.launching {
                    self.send(Command::Launch(launch));
                }
            }
            // It may also end before its last word is sent. Joining must wait: a killed worker's socket lingers.
            _ => {
                let may_end = link == Link::Joined { own: false };
                self.effects.push(Effect::Autopsy { run, cause: cause.to_string(), may_end });
            }
        }
    }
}
