//! From a message to a new state, and to the effects that the runtime is to bring about.

mod actions;
mod files;
mod input;
mod mixer;
mod worker;

use std::{path::PathBuf, time::Duration};

use super::{
    ExitInfo, Theme,
    action::View,
    dialog::Dialog,
    follow::Found,
    rows,
    state::{Link, State},
    view::Hits,
};
use crate::{
    config::{Experiment, Mix},
    engine::{
        Incoming,
        protocol::{Command, Focus},
    },
    error::Result,
};

pub const TOAST: Duration = Duration::from_secs(6);

pub enum Message {
    Input(crossterm::event::Event),
    Worker(Incoming),
    Found(Found),
    Config(Box<Result<Experiment>>),
    Mix(Result<Option<Mix>>),
    Theme(Result<Theme>),
    /// The outcome of an effect.
    Saved(Result<Mix>),
    Show(Dialog),
    /// A worker that is gone had ended with its run.
    Rejoin,
    Tick,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Send(Command),
    /// Join the worker at a socket, or with `None` this experiment's own.
    Join(Option<PathBuf>),
    /// Find out whether this run went with its worker, and say so with this cause. A worker that `may_end` with its
    /// run is news only if the run was cut off.
    Autopsy {
        run: Option<PathBuf>,
        cause: String,
        may_end: bool,
    },
    SaveMix(Mix),
    /// Offer the checkpoints of a run, or of all runs: for the mixer, or with `branch` to train from.
    Offer {
        run: Option<PathBuf>,
        branch: bool,
    },
    StopByFile(PathBuf),
    Edit(PathBuf, Option<usize>),
    Theme(String),
    Offline,
    Suspend,
    Redraw,
    Quit(ExitInfo),
}

/// The state, with the effects asked for so far.
struct Update<'a> {
    state: &'a mut State,
    effects: Vec<Effect>,
    /// The desk as the worker has it.
    sent: crate::engine::protocol::MixerState,
}

pub fn update(state: &mut State, message: Message, hits: &Hits) -> Vec<Effect> {
    let mut update = Update { sent: state.mixer_state.clone(), state, effects: Vec::new() };
    match message {
        Message::Input(event) => {
            // A line in the footer has been read by the time that a key is pressed.
            update.state.toast.take_if(|_| event.is_key());
            update.input(event, hits);
        }
        Message::Worker(incoming) => update.worker(incoming),
        Message::Found(found) => update.found(found),
        Message::Config(loaded) => update.config(*loaded),
        Message::Mix(loaded) => update.mix_file(loaded),
        Message::Theme(loaded) => update.theme(loaded),
        Message::Saved(saved) => update.saved(saved),
        Message::Show(dialog) => update.show(dialog),
        Message::Rejoin => update.rejoin(),
        Message::Tick => {}
    }
    update.settle();
    update.effects
}

impl Update<'_> {
    fn send(&mut self, command: Command) {
        if let Command::Launch(launch) = &command {
            self.state.known.launching = Some(launch.clone());
            self.state.view = if self.state.view == View::Runs { View::Train } else { self.state.view };
            // A data file may be new, or saved this very moment.
            self.configure(Vec::new());
        }
        self.rejoin();
        self.effects.push(Effect::Send(command));
    }

    fn rejoin(&mut self) {
        if self.state.link == Link::Lost {
            self.state.link = Link::Joining { own: true, insists: false };
            self.effects.push(Effect::Join(None));
            self.configure(Vec::new());
        }
    }

    fn show(&mut self, dialog: Dialog) {
        self.state.dialogs.push_back(dialog);
    }

    /// Keeps what follows from the rest in step with it, and tells the worker of a changed desk.
    fn settle(&mut self) {
        let state = &mut *self.state;
        state.toast.take_if(|(_, since)| state.now.duration_since(*since) >= TOAST);
        let twigs = rows::twigs(state);
        state.list_mut().cursor = state.list().cursor.min(twigs.len().saturating_sub(1));
        let wanted = state.interest().curves;
        state.curves.retain(|run, _| wanted.contains(run));
        state.mixer_state.focus = match state.view {
            View::Mixer => Focus::Mixer,
            View::Targets => Focus::Targets,
            _ => Focus::Elsewhere,
        };
        let selected = twigs.into_iter().nth(state.list().cursor).filter(|_| state.view == View::Mixer);
        state.mixer_state.slider =
            selected.and_then(|twig| twig.slider.or(Some(crate::config::Selector::adapter(&twig.adapter?))));
        if state.mixer_state != self.sent && matches!(state.link, Link::Joined { .. }) {
            state.known.desk_crossed = false;
            self.effects.insert(0, Effect::Send(Command::MixerState(state.mixer_state.clone())));
        }
    }
}
