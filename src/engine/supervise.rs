//! The worker's side of a run: what it tells viewers, and what it does for them between layers.

use std::{
    sync::atomic::Ordering::SeqCst,
    time::{Duration, Instant},
};

use super::{
    Worker,
    preview::Scene,
    protocol::{Event, Phase, RunView, Severity},
};
use crate::{
    adapter::{Registry, Scales},
    config::Channel,
    error::Result,
    train::{
        Directive, Ending, News, Pace, Supervisor, Trainer,
        folder::{self, Status},
    },
};

/// The evidence is brought up to the adapter in training at most this often, and in at most this share of the time.
const REFRESH: Duration = Duration::from_secs(1);
const REFRESH_SHARE: f64 = 0.08;
/// How often the run's folder is asked whether someone wants a stop.
const STOP_POLL: Duration = Duration::from_millis(250);

pub(super) struct Session<'a> {
    worker: &'a mut Worker,
    hear: &'a mut dyn FnMut(&News),
    view: RunView,
    /// The adapter in training, alone and at 1, and the path that stands for it in the mix.
    scales: Scales,
    path: String,
    /// The inbox's epoch that has been attended to.
    attended: u64,
    next_refresh: Instant,
    next_poll: Instant,
    pace: Pace,
}

impl<'a> Session<'a> {
    pub fn run(worker: &'a mut Worker, trainer: Trainer, hear: &'a mut dyn FnMut(&News)) -> Result<Ending> {
        let adapter = trainer.adapter();
        let path = trainer.folder().to_string_lossy().into_owned();
        let now = Instant::now();
        let view = RunView {
            data_hash: Some(trainer.data_hash().into()),
            ..RunView::new(trainer.folder().into(), Phase::Training, trainer.steps_done(), 0)
        };
        let scales = Scales::new(&Registry::new([("", &*adapter)]));
        let mut session = Self {
            worker,
            hear,
            view,
            scales,
            path: path.clone(),
            attended: 0,
            next_refresh: now,
            next_poll: now,
            pace: Pace::default(),
        };
        session.view.count_checkpoints();
        session.set_live(Some((path.clone(), adapter)));
        session.worker.board.edit_mixer_state(|mixer_state| {
            if mixer_state.mix.adapters.values().all(|channel| channel.path != path) {
                // Two adapters for the same job would add up, so the new one is heard alone until the user says otherwise.
                for channel in mixer_state.mix.adapters.values_mut() {
                    (channel.muted, channel.solo) = (true, false);
                }
                mixer_state.mix.adapters.shift_insert(0, mixer_state.mix.name_for(&path), Channel::new(&path));
            }
        });
        let ending = trainer.run(&mut session);
        let status = ending.as_ref().map_or(Status::Failed, |ending| {
            if *ending == Ending::Finished { Status::Finished } else { Status::Stopped }
        });
        session.refresh();
        session.set_live(None);
        session.view.count_checkpoints();
        if session.view.checkpoints.is_empty() {
            session
                .worker
                .board
                .edit_mixer_state(|mixer_state| mixer_state.mix.adapters.retain(|_, channel| channel.path != path));
        }
        session.view.error = ending.as_ref().err().map(ToString::to_string);
        session.view.seconds_left = None;
        session.enter(Phase::Ended(status));
        ending
    }

    fn set_live(&mut self, live: Option<(String, std::sync::Arc<crate::adapter::Adapter>)>) {
        if let Some(stage) = &mut self.worker.stage {
            stage.deck.set_live(live);
            stage.previews.outdate(&self.path, &self.worker.board);
            stage.stale = true;
        }
    }

    fn enter(&mut self, phase: Phase) {
        self.view.phase = phase;
        self.worker.board.post(Event::Run(self.view.clone().into()));
    }

    fn is_watched(&self) -> bool {
        self.worker.board.viewers.load(SeqCst) > 0
    }

    /// Brings the sample and the desk's evidence up to the adapter as it is now.
    fn refresh(&mut self) {
        let start = Instant::now();
        let board = self.worker.board.clone();
        let is_watched = self.is_watched();
        let Some(stage) = self.worker.stage.as_mut().filter(|_| is_watched) else { return };
        self.view.memory = Some(stage.setup.placement.used_memory());
        self.view.gpu = stage.setup.placement.gpu();
        stage.previews.outdate(&self.path, &board);
        if stage.setup.model.graph_source.is_some() {
            stage.previews.forget_base();
        }
        let scene = Scene {
            board: &board,
            epoch: board.epoch(),
            setup: &stage.setup,
            deck: &stage.deck,
            mixer_state: &Default::default(),
        };
        // A sample that fails or gives way is tried again at the next refresh.
        let _ = stage.previews.sample(&scene, &self.scales, self.view.step);
        self.worker.attend(board.epoch(), false);
        self.next_refresh = Instant::now() + REFRESH.max(start.elapsed().div_f64(REFRESH_SHARE));
    }
}

impl Supervisor for Session<'_> {
    fn pause(&mut self) -> bool {
        let board = self.worker.board.clone();
        loop {
            if Instant::now() >= self.next_poll {
                self.next_poll = Instant::now() + STOP_POLL;
                if folder::stop_is_requested(&self.view.folder) && self.view.phase != Phase::Stopping {
                    board.change(|inbox| inbox.stop = true);
                }
            }
            let epoch = board.epoch();
            if epoch == self.attended && self.view.phase != Phase::Paused {
                return self.view.phase == Phase::Stopping;
            }
            let (stop, paused) = {
                let mut inbox = board.inbox();
                // Of a new config, only the probes show before the run has ended.
                if let Some((stage, newer)) = self
                    .worker
                    .stage
                    .as_mut()
                    .zip(inbox.setup.as_mut())
                    .filter(|(stage, newer)| stage.setup.model.name() == newer.model.name())
                {
                    stage.setup.probes.clone_from(&newer.probes);
                }
                (inbox.stop, inbox.paused)
            };
            match (stop, paused, self.view.phase) {
                (true, ..) => self.enter(Phase::Stopping),
                (_, true, _) => self.enter(Phase::Paused),
                (.., Phase::Paused) => self.enter(Phase::Training),
                _ => {}
            }
            if std::mem::replace(&mut self.attended, epoch) != epoch && !stop {
                self.worker.attend(epoch, paused);
            }
            if paused && !stop {
                board.wait(epoch, STOP_POLL);
            }
        }
    }

    fn direct(&mut self) -> Directive {
        let due = Instant::now() >= self.next_refresh;
        if due {
            self.refresh();
        }
        let stop = self.pause();
        if self.view.phase == Phase::Evaluating {
            self.enter(Phase::Training);
        }
        Directive {
            stop,
            edits: std::mem::take(&mut self.worker.board.inbox().edits),
            wants_insight: due && self.is_watched(),
        }
    }

    fn hear(&mut self, news: News) {
        (self.hear)(&news);
        let board = &self.worker.board;
        let view = &mut self.view;
        match news {
            News::Step { step, loss, tokens, time, insight } => {
                self.pace.add(time, tokens);
                view.step = step;
                view.loss = loss.or(view.loss);
                view.tokens_per_second = Some(self.pace.tokens_per_second());
                view.seconds_left = Some(self.pace.seconds_for(view.total.saturating_sub(step)));
                if let Some(insight) = insight {
                    board.post(Event::Insight(insight));
                }
            }
            News::Config(experiment, plan) => {
                view.total = plan.total;
                board.post(Event::RunConfig(experiment, plan.steps_per_epoch));
            }
            News::Evaluating if view.phase == Phase::Training => view.phase = Phase::Evaluating,
            News::Saved => view.count_checkpoints(),
            News::Notice(notice) => board.notice(Severity::Info, notice),
            News::Evaluating | News::Row(_) => {}
        }
        self.enter(self.view.phase);
    }
}
