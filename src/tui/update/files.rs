//! What the files say: hot reload, and runs that are followed from the disk.

use super::Update;
use crate::{
    config::{Change, Experiment, Mix, Setting, Timing, changes},
    engine::protocol::Command,
    error::Result,
    text::{display_path, list, plural},
    train::Plan,
    tui::{
        Theme,
        dialog::{Deed, Dialog},
        follow::Found,
        state::Watched,
    },
};

impl Update<'_> {
    /// A broken file changes nothing, and its error stays until it reads well.
    fn sound<T>(&mut self, file: Watched, loaded: Result<T>) -> Option<T> {
        self.state.broken.remove(&file);
        self.state.toast.take_if(|_| loaded.is_err());
        loaded.map_err(|error| self.state.broken.insert(file, error)).ok()
    }

    pub(super) fn configure(&mut self, live: Vec<Setting>) {
        let load = self.state.loads_at_once;
        self.send(Command::Configure { experiment: self.state.experiment.clone().into(), live, load });
    }

    pub(super) fn config(&mut self, loaded: Result<Experiment>) {
        let Some(experiment) = self.sound(Watched::Config, loaded) else { return };
        // Only what this save changed is applied. What differed before it stays pending.
        let changed = changes(self.state.config(), &experiment);
        let keys = list(changed.iter().map(|change| &change.key));
        self.state.tell(if changed.is_empty() { "files reloaded".into() } else { format!("config reloaded: {keys}") });
        // The worker may not have accepted the last save yet, and this one may take it back.
        let since_last = changes(&std::mem::replace(&mut self.state.experiment, experiment), &self.state.experiment);
        let changed: indexmap::IndexMap<_, _> =
            changed.into_iter().chain(since_last).map(|change| (change.key.clone(), change)).collect();
        let live = self.vetted(changed.into_values().filter(|change| change.timing() == Timing::Live).collect());
        self.configure(live);
    }

    /// The edits for the run, unless they would end it or remove checkpoints. Those it asks about.
    pub(super) fn vetted(&mut self, live: Vec<Change>) -> Vec<Setting> {
        let state = &*self.state;
        let settings: Vec<_> = live.iter().map(Change::setting).collect();
        let (Some(run), Some(running)) = (state.active_run(), &state.known.run_config) else { return Vec::new() };
        let Ok(edited) = running.overridden(settings.clone()) else { return Vec::new() };
        let total = Plan::steps(&edited.train, state.known.steps_per_epoch);
        let limit = |experiment: &Experiment| experiment.train.save_total_limit.map_or(usize::MAX, usize::from);
        let text = if total <= run.step + 1 && total < run.total {
            format!("The run would have {}, and has done {}: it would end now.", plural(total, "step"), run.step)
        } else if limit(&edited) < limit(running) && limit(&edited) <= run.checkpoints.len() {
            format!(
                "The run has {}, and would keep only {} from its next save on.",
                plural(run.checkpoints.len(), "checkpoint"),
                limit(&edited)
            )
        } else {
            return settings;
        };
        let choices = vec![('y', "apply", Deed::Send(Command::Edit(settings)))];
        self.show(Dialog::ask("Apply this edit?", text + "\nIf not, the edit stays pending.", choices));
        Vec::new()
    }

    pub(super) fn mix_file(&mut self, loaded: Result<Option<Mix>>) {
        let Some(saved) = self.sound(Watched::Mix, loaded).filter(|saved| *saved != self.state.history.saved) else {
            return;
        };
        self.state.history.saved = saved.clone();
        if let Some(saved) = saved {
            self.change_mix(|mix| mix.adapters = saved.adapters);
            self.state.tell("mix.yaml reloaded");
        }
    }

    pub(super) fn saved(&mut self, saved: Result<Mix>) {
        match saved {
            Ok(mix) => {
                self.state.history.saved = Some(mix);
                self.state.tell(format!("saved {}", display_path(&self.state.experiment.mix_file())));
            }
            Err(error) => self.show(Dialog::error("The mix was not saved", error, Vec::new())),
        }
    }

    pub(super) fn theme(&mut self, loaded: Result<Theme>) {
        if let Some(theme) = self.sound(Watched::Theme, loaded) {
            self.state.theme = theme;
        }
    }

    pub(super) fn found(&mut self, found: Found) {
        let state = &mut *self.state;
        match found {
            Found::Curves(run, curves) => drop(state.curves.insert(run, *curves)),
            Found::Record(run, record, checkpoints) => {
                if let Some(followed) = state.followed.as_mut().filter(|followed| followed.run == run) {
                    followed.record = Some((*record.clone(), checkpoints.clone()));
                }
            }
            Found::List(runs) => {
                // The selection stays on its run when others come or go.
                let cursor = crate::tui::action::View::Runs as usize;
                let sorted = crate::tui::rows::runs::sorted;
                let selected = sorted(state).get(state.lists[cursor].cursor).map(|(run, _)| run.clone());
                state.runs = Some(runs);
                state.lists[cursor].cursor =
                    sorted(state).iter().position(|(run, _)| Some(run) == selected.as_ref()).unwrap_or(0);
            }
        }
    }
}
