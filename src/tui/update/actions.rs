//! What the actions and a dialog's choices do.

use std::path::PathBuf;

use super::{Effect, Update};
use crate::{
    config::{Change, Timing, flatten},
    data::own_files,
    engine::protocol::{Command, Launch, Phase},
    export::Format,
    files::Repo,
    text::{display_path, shell_word},
    train::folder::Status,
    tui::{
        ExitInfo,
        action::{Action, BINDINGS, Listing, Scope, View},
        dialog::{Deed, Dialog, Item, Purpose},
        rows,
        state::{Followed, Known, Link, State, Watched},
        theme::SHIPPED,
    },
};

impl Update<'_> {
    pub(super) fn act(&mut self, action: Action) {
        let state = &mut *self.state;
        match action {
            Action::Show(view) => state.view = view,
            Action::Cycle(by) => {
                state.view = View::ALL[(state.view as isize + by).rem_euclid(View::ALL.len() as isize) as usize]
            }
            Action::Train | Action::TrainAnyway | Action::Restart => self.train(action),
            Action::Pause => match state.active_run().filter(|_| state.followed.is_none()).map(|run| run.phase) {
                Some(phase) => self.send(Command::Pause(phase != Phase::Paused)),
                None => state.tell("the run that is shown is not training here"),
            },
            Action::Stop => self.stop(),
            Action::ResumeShown => match state.shown_run() {
                Some(run) => {
                    self.resume(run.folder, if let Phase::Ended(status) = run.phase { status } else { Status::Running })
                }
                None => state.tell("there is no run to resume"),
            },
            Action::Help => self.show(Dialog::Help { scroll: 0 }),
            Action::Palette => self.show(Dialog::pick("Commands", commands(), false)),
            Action::Messages => {
                let recent: Vec<_> = state.messages.iter().rev().cloned().collect();
                self.show(Dialog::ask(
                    "Messages, newest first",
                    if recent.is_empty() { "None yet.".into() } else { recent.join("\n") },
                    Vec::new(),
                ));
            }
            Action::Themes => {
                let item = |(name, _): (&str, _)| Item {
                    label: name.into(),
                    detail: String::new(),
                    deed: Deed::Theme(name.into()),
                };
                self.show(Dialog::pick("Theme", SHIPPED.map(item).into(), false));
            }
            Action::Quit if (state.active_run().is_some() || state.known.launching.is_some()) && !state.quitting => {
                let choices = vec![('d', "detach", Deed::Detach), ('x', "stop and quit", Deed::StopAndQuit)];
                let text = format!(
                    "Detached, it goes on by itself, and `loradeck` here brings it back.\nOr stop it. {}",
                    state.after_a_stop()
                );
                self.show(Dialog::ask("A run is training", text, choices));
            }
            Action::Quit => self.quit(),
            Action::Suspend => self.effects.push(Effect::Suspend),
            Action::Redraw => self.effects.push(Effect::Redraw),
            Action::Cancel if state.known.working.is_some() => self.send(Command::CancelTask),
            Action::Cancel => {
                state.list_mut().filter.clear();
                state.toast = None;
                state.mixer_state.typed = state.mixer_state.typed.take().filter(|_| state.view != View::Mixer);
            }
            Action::Move(by) => state.list_mut().cursor = state.list().cursor.saturating_add_signed(by),
            Action::Fold => self.fold(None),
            Action::Open(open) => self.fold(Some(open)),
            Action::Filter => {
                let start = state.list().filter.clone();
                self.show(Dialog::input(Purpose::Filter, start));
            }
            Action::Slider(slide) => self.slider(slide),
            Action::Mix(mixing) => self.mixing(mixing),
            Action::OtherSplit => {
                state.split = (state.split + 1) % state.known.data.as_ref().map_or(1, |data| data.splits.len().max(1))
            }
            Action::Runs(listing) => self.listing(listing),
            Action::Edit => self.edit(),
            Action::Apply => {
                let live = state
                    .pending()
                    .into_iter()
                    .filter(|change| change.timing() == Timing::Live)
                    .collect::<Vec<Change>>();
                match (live.is_empty(), self.vetted(live)) {
                    (true, _) => self.state.tell("no live edit is pending"),
                    (_, safe) => self.send(Command::Edit(safe)),
                }
            }
        }
    }

    pub(super) fn perform(&mut self, deed: Deed) {
        match deed {
            Deed::Act(view, action) => {
                self.state.view = view.unwrap_or(self.state.view);
                self.act(action);
            }
            Deed::Send(command) => self.send(command),
            Deed::Add(path) => self.add(Repo::resolve(".".as_ref(), &path)),
            Deed::Ask(purpose) => {
                let ending = match purpose {
                    Purpose::Export(Format::Peft) => "-lora",
                    Purpose::Export(Format::GgufAdapter) => ".gguf",
                    _ => "-merged",
                };
                let experiment = &self.state.experiment;
                let numbers = std::iter::once(String::new()).chain((2..).map(|number| format!("-{number}")));
                let mut paths =
                    numbers.map(|number| experiment.root.join("exports").join(experiment.name() + &number + ending));
                let free = paths.find(|path| !path.exists()).unwrap_or_default();
                self.show(Dialog::input(purpose, display_path(&free)));
            }
            Deed::SaveMix => self.effects.push(Effect::SaveMix(self.state.mixer_state.mix.clone())),
            Deed::Theme(name) => self.effects.push(Effect::Theme(name)),
            Deed::StopByFile(run) => self.effects.push(Effect::StopByFile(run)),
            Deed::Detach => {
                let run = self.state.active_run();
                let how = if run.is_some_and(|run| run.phase == Phase::Paused) { "stays paused" } else { "goes on" };
                let place = run.map_or(&self.state.experiment.root, |run| &run.folder);
                let words =
                    Some(format!("The run {how}. To come back: loradeck attach {}", shell_word(&display_path(place))));
                self.effects.push(Effect::Quit(ExitInfo { words, signal: None }));
            }
            Deed::StopAndQuit if self.state.active_run().is_none() => {
                self.send(Command::Stop);
                self.quit();
            }
            Deed::StopAndQuit => {
                self.state.quitting = true;
                self.send(Command::Stop);
            }
            Deed::Offline => self.effects.push(Effect::Offline),
        }
    }

    /// A mix that was worked on and not saved ends with the worker, so the way back to it is left in the terminal.
    pub(super) fn quit(&mut self) {
        let State { mixer_state, history, experiment, .. } = &*self.state;
        let subject = match experiment.file() {
            Some(file) => vec![display_path(file)],
            None => experiment
                .train
                .base_model
                .iter()
                .flat_map(|model| ["--model".into(), display_path(model.as_ref())])
                .collect(),
        };
        let adapters = mixer_state
            .mix
            .adapters
            .iter()
            .map(|(name, own)| format!("--adapter={name}={}", display_path(own.path.as_ref())));
        let scales = mixer_state.mix.settings().into_iter().map(|scale| format!("--scale={scale}"));
        let command: Vec<_> = subject.into_iter().chain(adapters).chain(scales).map(|word| shell_word(&word)).collect();
        let words = (!history.undo.is_empty() && !mixer_state.mix.adapters.is_empty() && !self.state.is_mix_saved())
            .then(|| format!("The mix was not saved. To have it back:\n  loradeck {}", command.join(" ")));
        self.effects.push(Effect::Quit(ExitInfo { words, signal: None }));
    }

    fn train(&mut self, action: Action) {
        let state = &mut *self.state;
        let launch = Command::Launch(Launch::New { from: None, ignore_memory: action == Action::TrainAnyway });
        let problem = state.broken.get(&Watched::Config).or(state.known.problem.as_ref()).cloned();
        match (state.active_run().map(|run| run.step), problem) {
            _ if state.experiment.file().is_none() => {
                state.tell("this is only the mixer: `loradeck init` writes a config to train with")
            }
            (Some(_), _) if action != Action::Restart => {
                state.tell("a run is training: N starts a new one in its place")
            }
            (_, Some(problem)) if state.known.accepted.is_none() => {
                self.configure(Vec::new());
                self.show(Dialog::error("It cannot train yet", problem, Vec::new()));
            }
            (None, Some(problem)) if problem.kind() == crate::ErrorKind::Input => {
                self.show(Dialog::error(
                    "The config is broken",
                    problem,
                    vec![('y', "train with the last good one", Deed::Send(launch))],
                ));
            }
            (Some(step), _) => {
                let text = format!("The present run stops at step {step}. {}", state.after_a_stop());
                self.show(Dialog::ask("Start a new run?", text, vec![('y', "start", Deed::Send(launch))]));
            }
            (None, _) if state.known.launching.is_some() => {}
            (None, _) => self.send(launch),
        }
    }

    fn stop(&mut self) {
        let (run, deed) = match (
            self.state.shown_run().filter(|run| run.is_active() && self.state.followed.is_some()),
            self.state.active_run().cloned(),
        ) {
            (Some(run), _) => (run.clone(), Deed::StopByFile(run.folder)),
            (_, Some(run)) => (run, Deed::Send(Command::Stop)),
            _ if self.state.known.launching.take().is_some() => return self.send(Command::Stop),
            _ => return self.state.tell("no run is training"),
        };
        let text = format!(
            "{} is at step {} of {}.\n{}",
            crate::files::file_name(&run.folder),
            run.step,
            run.total,
            self.state.after_a_stop()
        );
        self.show(Dialog::ask("Stop the run?", text, vec![('y', "stop", deed)]));
    }

    fn resume(&mut self, run: PathBuf, status: Status) {
        match status {
            Status::Running | Status::Finished => self.state.tell(format_args!("that run is {}", status.name())),
            _ if self.state.active_run().is_some() => self.state.tell("another run is training here: x stops it"),
            _ => self.send(Command::Launch(Launch::Resume(run))),
        }
    }

    /// Opens, closes or toggles the selected row. Closing what is closed goes to its parent.
    pub(super) fn fold(&mut self, open: Option<bool>) {
        let twigs = rows::twigs(self.state);
        let list = self.state.list_mut();
        let Some(twig) = twigs.get(list.cursor) else { return };
        if twig.open.is_some() && twig.open != open {
            if !list.toggled.remove(&twig.id) {
                list.toggled.insert(twig.id.clone());
            }
        } else if open == Some(false) {
            list.cursor =
                twigs[..list.cursor].iter().rposition(|above| above.depth < twig.depth).unwrap_or(list.cursor);
        }
    }

    fn listing(&mut self, listing: Listing) {
        let state = &mut *self.state;
        let Some((run, record)) = rows::runs::sorted(state).get(state.list().cursor).map(|found| (*found).clone())
        else {
            return;
        };
        match listing {
            Listing::Sort => state.sort = (state.sort + 1) % rows::runs::SORTS.len(),
            Listing::Mark if state.marked.contains(&run) => state.marked.retain(|marked| *marked != run),
            Listing::Mark => state.marked.push(run),
            Listing::Resume => self.resume(run, record.status),
            Listing::Branch if state.active_run().is_some() => state.tell("another run is training here: x stops it"),
            Listing::Branch | Listing::Load => {
                self.effects.push(Effect::Offer { run: Some(run), branch: listing == Listing::Branch })
            }
            Listing::Attach => {
                state.view = View::Train;
                let is_own = state.known.run.as_ref().is_some_and(|own| own.folder == run);
                let kept = state.followed.take().filter(|followed| followed.run == run);
                state.followed = kept.or(Some(Followed { run, record: None })).filter(|_| !is_own);
                let socket = record
                    .worker
                    .filter(|worker| record.status == Status::Running && worker.is_here())
                    .and_then(|worker| worker.socket);
                if socket.is_some() && state.followed.is_some() {
                    state.link = Link::Joining { own: false, insists: false };
                    state.known = Known::default();
                    self.effects.push(Effect::Join(socket));
                    self.configure(Vec::new());
                }
            }
        }
    }

    /// Opens the file that is broken at its mistake, or else the one that has the selected key at that key.
    fn edit(&mut self) {
        let state = &*self.state;
        let experiment = &self.state.experiment;
        let files =
            [experiment.watched(), own_files(experiment), vec![experiment.mix_file()], state.theme.files.clone()];
        let broken = state.problem().and_then(crate::Error::location).map(|(file, line)| (file.to_owned(), line));
        let broken = broken.filter(|(file, _)| files.iter().flatten().any(|own| own == file));
        let selected = flatten(experiment)
            .get_index(state.list().cursor)
            .and_then(|(key, _)| Some((experiment.file_of(key)?, experiment.line_of(key))));
        let (file, line) = broken.or(selected).unwrap_or((experiment.mix_file(), None));
        self.effects.push(Effect::Edit(file, line));
    }
}

/// Every action that makes sense by name.
fn commands() -> Vec<Item> {
    let views = View::ALL.iter().zip(1..).map(|(&view, key)| Item {
        label: format!("go to {}", view.name()),
        detail: key.to_string(),
        deed: Deed::Act(None, Action::Show(view)),
    });
    let named = BINDINGS.iter().filter(|binding| {
        binding.scope != Scope::Moving && binding.keys.iter().all(|(_, action)| *action == binding.action())
    });
    let mut named: Vec<_> = named.filter(|binding| binding.action() != Action::Palette).collect();
    named.sort_by_key(|binding| binding.scope != Scope::Everywhere);
    let item = |binding: &crate::tui::action::Binding| {
        let view = match binding.scope {
            Scope::Only(view) => Some(view),
            Scope::Sliders => Some(View::Mixer),
            _ => None,
        };
        let detail = view.map_or(binding.label(), |view| format!("{} in {}", binding.label(), view.name()));
        Item { label: binding.help.into(), detail, deed: Deed::Act(view, binding.action()) }
    };
    named.into_iter().map(item).chain(views).collect()
}
