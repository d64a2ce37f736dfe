//! Handles changes to the mix, with undo. A slider moves on screen at once, and the worker is told afterwards.

use std::{mem, time::Duration};

use super::{
    context::{Update, step_around},
    training::ANOTHER_RUN,
};
use crate::{
    config::{Mix, Selector},
    engine::protocol::{Command, Task},
    error::{Result, input_error},
    eval::Goal,
    text::{list, quote},
    tui::{
        action::{MixAction, SliderAction},
        dialog::{Choice, Dialog, DialogAction, InputPurpose, PathUse},
        message::Effect,
        rows,
        state::{SliderMove, State, Toast},
    },
};

/// Moves of one slider that are closer together than this are one step to undo.
const UNDO_MERGE_WINDOW: Duration = Duration::from_millis(600);
const MAX_UNDOS: usize = 200;

impl Update<'_> {
    pub(super) fn handle_mix_action(&mut self, action: MixAction) {
        let has_no_adapter = self.state.mixer_state.mix.adapters.is_empty();
        match action {
            MixAction::Save => self.request_save(),
            MixAction::SaveAs => self.show_dialog(Dialog::input(InputPurpose::MixName, "")),
            MixAction::LoadNamed => self.effects.push(Effect::PickNamedMix),
            MixAction::Undo => self.undo(),
            MixAction::Redo => self.redo(),
            MixAction::Swap => self.swap_mixes(),
            MixAction::Add => {
                self.effects.push(Effect::PickCheckpoint { run: None, path_use: PathUse::Adapter, first: Vec::new() });
            }
            MixAction::AddSet => self.show_dialog(Dialog::picker("Add a set", Vec::new(), Some(PathUse::Set))),
            MixAction::NextCurve => self.chart_next_quantity(),
            MixAction::TogglePrograms => self.toggle_programs(),
            MixAction::EditSets => self.pick_set(),
            MixAction::Probe(by) => self.cycle_probe(by),
            MixAction::Prompt => self.show_dialog(Dialog::input(InputPurpose::Prompt, "")),
            MixAction::Tune { .. } | MixAction::TuneToGoal | MixAction::Export if has_no_adapter => {
                self.state.show_toast("there is no adapter yet: press t to train one, or o to add one");
            }
            MixAction::Tune { layers } => self.start_tuning(Task::Tune { layers, goal: None }),
            MixAction::TuneToGoal => self.show_dialog(Dialog::input(InputPurpose::Goal, &self.state.history.goal)),
            MixAction::Export => self.pick_export_format(),
            MixAction::ToggleGrid => self.toggle_grid(),
            MixAction::DescribeSlider => self.ask_for_sentences(),
            MixAction::TrainSlider => self.train_slider(),
            MixAction::Fuse => self.fuse(),
        }
    }

    fn start_tuning(&mut self, task: Task) {
        // The tuned mix arrives later from the worker, so the step that undoes it is saved now.
        self.push_undo();
        self.send(Command::Task(task));
    }

    pub(super) fn tune_to_goal(&mut self, text: &str) -> Result<()> {
        text.parse::<Goal>()?;
        self.state.history.goal = text.into();
        self.start_tuning(Task::Tune { layers: false, goal: Some(text.into()) });
        Ok(())
    }

    pub(super) fn handle_slider_action(&mut self, action: SliderAction) {
        // No slider is on screen while sentences are being tried.
        if self.state.tried_sentences().is_some() {
            return;
        }
        let row = rows::selected(self.state).unwrap_or_default();
        let Some(adapter) = row.adapter else {
            self.state.show_toast("a slider needs a trained adapter: press t to train one");
            return;
        };

        match (action, row.slider) {
            (SliderAction::By(by), Some(slider)) => self.nudge_slider(&slider, by),
            // On a row with no slider, the keys for right and left unfold and fold it.
            (SliderAction::By(by), None) if by > 0.0 => self.expand_row(),
            (SliderAction::By(_), None) => self.collapse_row(),
            (SliderAction::To(value), Some(slider)) => self.jump_slider(&slider, value),
            (SliderAction::Type, Some(slider)) => self.show_dialog(Dialog::input(InputPurpose::Value(slider), "")),
            (SliderAction::To(_) | SliderAction::Type, None) => {
                self.state.show_toast("this row is a group: press enter to see its sliders");
            }
            (SliderAction::Mute, _) => self.change_mix(|mix| toggle_mute(mix, &adapter)),
            (SliderAction::Solo, _) => self.change_mix(|mix| toggle_solo(mix, &adapter)),
            (SliderAction::Remove, _) => self.remove_adapter(&adapter),
        }
    }

    /// Changes the mix, with an undo step if that made a difference.
    pub(super) fn change_mix(&mut self, change: impl FnOnce(&mut Mix)) {
        let mut mix = self.state.mixer_state.mix.clone();
        change(&mut mix);
        if mix != self.state.mixer_state.mix {
            self.push_undo();
            self.state.mixer_state.mix = mix;
        }
    }

    /// Saves the present mix as an undo step, and clears the redo steps.
    fn push_undo(&mut self) {
        let history = &mut self.state.history;
        history.undo.push(self.state.mixer_state.mix.clone());
        let excess = history.undo.len().saturating_sub(MAX_UNDOS);
        history.undo.drain(..excess);

        history.redo.clear();
        history.last_move = None;
    }

    fn undo(&mut self) {
        let Some(earlier) = self.state.history.undo.pop() else {
            self.state.show_toast("there is nothing to undo");
            return;
        };
        let undone = self.switch_to_mix(earlier);
        self.state.history.redo.push(undone);
    }

    fn redo(&mut self) {
        let Some(later) = self.state.history.redo.pop() else {
            self.state.show_toast("there is nothing to redo");
            return;
        };
        let earlier = self.switch_to_mix(later);
        self.state.history.undo.push(earlier);
    }

    /// Switches between the mixes 1 and 2. Mix 2 begins as what was last saved, or else as a copy of mix 1.
    fn swap_mixes(&mut self) {
        let history = &mut self.state.history;
        let other = match history.other.take() {
            Some(other) => other,
            None => history.saved.as_ref().unwrap_or(&self.state.mixer_state.mix).clone(),
        };
        if other == self.state.mixer_state.mix {
            self.state.show_toast("the two mixes are the same: change this one, and press f to switch");
        }

        let set_aside = self.switch_to_mix(other);
        self.state.history.other = Some(set_aside);
        self.state.history.is_on_second = !self.state.history.is_on_second;
    }

    /// Puts another version of the mix in use, and returns the one that was.
    fn switch_to_mix(&mut self, mix: Mix) -> Mix {
        self.state.history.last_move = None;
        mem::replace(&mut self.state.mixer_state.mix, mix)
    }

    /// Sets a slider's value. Quick moves of the same slider share one undo step.
    pub(super) fn set_slider(&mut self, slider: &Selector, value: f64) {
        let now = self.state.now;
        let mix_before = self.state.mixer_state.mix.clone();
        let is_continued = self.continues_last_move(slider);
        if is_continued {
            set_scale(&mut self.state.mixer_state.mix, slider, value);
        } else {
            self.change_mix(|mix| set_scale(mix, slider, value));
        }
        // A first move that changes nothing, such as a click on the handle, makes no undo step for the next to share.
        if is_continued || self.state.mixer_state.mix != mix_before {
            self.state.history.last_move = Some(SliderMove { slider: slider.clone(), moved_at: now });
        }

        let entry = self.state.mixer_state.mix.adapters.get(&slider.adapter);
        if entry.is_some_and(|entry| entry.muted) {
            // A drag would repeat this many times, so it is kept out of the list of messages.
            let text = "this adapter is muted: press m to turn it on".into();
            self.state.toast = Some(Toast { text, shown_at: now });
        }
    }

    fn continues_last_move(&self, slider: &Selector) -> bool {
        let Some(last) = &self.state.history.last_move else { return false };
        last.slider == *slider && self.state.now.duration_since(last.moved_at) < UNDO_MERGE_WINDOW
    }

    fn nudge_slider(&mut self, slider: &Selector, by: f64) {
        let value = self.state.mixer_state.mix.value(slider) + by;
        // Rounding to six decimals keeps errors from adding up, and adding 0 turns -0 into 0.
        let rounded = (value * 1e6).round() / 1e6 + 0.0;
        self.set_slider(slider, rounded);
    }

    /// Sets a slider's value in a new undo step.
    fn jump_slider(&mut self, slider: &Selector, value: f64) {
        self.state.history.last_move = None;
        self.set_slider(slider, value);
    }

    pub(super) fn set_slider_to_typed(&mut self, slider: &Selector, text: &str) -> Result<()> {
        let value = text.parse().map_err(|_| input_error!("{} is not a number", quote(text)))?;
        // A copy is set first, to find out whether the mix takes this value.
        self.state.mixer_state.mix.clone().set(slider, value)?;
        self.jump_slider(slider, value);
        Ok(())
    }

    /// Has the experiment written that fuses the adapters. The runtime then offers to train it.
    fn fuse(&mut self) {
        let mix = &self.state.mixer_state.mix;
        if mix.active().count() < 2 {
            self.state.show_toast("fusing needs two adapters that are turned on");
        } else if self.is_busy_with_run() {
            self.state.show_toast(ANOTHER_RUN);
        } else {
            self.effects.push(Effect::Fuse(Box::new(mix.clone())));
            self.state.show_toast("copying the adapters' rows…");
        }
    }

    fn remove_adapter(&mut self, adapter: &str) {
        self.change_mix(|mix| {
            mix.adapters.shift_remove(adapter);
        });
        self.state.show_toast(format_args!("removed {adapter} from the mix; press u to undo"));
    }

    /// Moves through the probes. From a typed prompt or a chosen row, it goes back to the probe that was shown before.
    fn cycle_probe(&mut self, by: isize) {
        if let Some(grid) = &mut self.state.mixer_state.grid {
            grid.page += by;
            return;
        }

        let probe_count = self.state.worker.preview.as_ref().map_or(0, |preview| preview.probes);
        let mixer_state = &mut self.state.mixer_state;
        let shows_probe = mixer_state.typed.is_none() && mixer_state.row.is_none();
        let step = if shows_probe { by } else { 0 };

        mixer_state.typed = None;
        mixer_state.row = None;
        mixer_state.probe = step_around(mixer_state.probe, step, probe_count.max(1));
    }

    /// Previews the mix on a typed prompt, or with no text on the probes again.
    pub(super) fn preview_prompt(&mut self, text: &str) {
        if let Some(grid) = &mut self.state.mixer_state.grid {
            grid.page = 0;
        }
        self.state.mixer_state.row = None;
        self.state.mixer_state.typed = if text.is_empty() { None } else { Some(text.into()) };
    }

    /// Saves the mix. It asks first if mix.yaml has adapters that were in no mix of this session, such as one that
    /// could not be loaded, because saving would drop them.
    fn request_save(&mut self) {
        let mut dropped_names = Vec::new();
        if let Some(saved) = &self.state.history.saved {
            for (name, entry) in &saved.adapters {
                if !has_been_in_mix(self.state, &entry.path) {
                    dropped_names.push(quote(name));
                }
            }
        }
        if dropped_names.is_empty() {
            self.save_mix();
            return;
        }

        let text = format!("The saved mix has {}, and this one does not.", list(dropped_names));
        let replace = Choice::new('y', "replace", DialogAction::SaveMix);
        self.show_dialog(Dialog::message("Replace the saved mix?", text, vec![replace]));
    }

    pub(super) fn save_mix(&mut self) {
        self.effects.push(Effect::SaveMix(Box::new(self.mix_with_losses())));
    }

    /// The mix with its loss on each set, as far as those are known.
    pub(super) fn mix_with_losses(&self) -> Mix {
        let mut mix = self.state.mixer_state.mix.clone();
        mix.losses.clear();
        for set in &self.state.worker.sets {
            if let Some(loss) = self.state.mix_loss(set) {
                mix.losses.insert(set.name.clone(), loss);
            }
        }
        mix
    }
}

/// Sets a slider in the mix. A value that the mix refuses changes nothing.
fn set_scale(mix: &mut Mix, slider: &Selector, value: f64) {
    if mix.set(slider, value).is_err() {
        return;
    }
    // A slider with a glob is a factor for the modules that match it. A factor of 1 changes nothing, so it is removed.
    if let Some(glob) = &slider.glob
        && value == 1.0
    {
        mix.adapters[&slider.adapter].scales.shift_remove(glob);
    }
}

fn toggle_mute(mix: &mut Mix, adapter: &str) {
    if let Some(entry) = mix.adapters.get_mut(adapter) {
        entry.muted = !entry.muted;
        entry.solo = false;
    }
}

/// A solo adapter silences the others, and making one solo ends that for any other.
fn toggle_solo(mix: &mut Mix, adapter: &str) {
    for (name, entry) in &mut mix.adapters {
        entry.solo = name == adapter && !entry.solo;
    }
}

/// Whether the adapter at `path` is in the present mix, or in one that undo, redo or the swap would bring back.
fn has_been_in_mix(state: &State, path: &str) -> bool {
    let has_adapter = |mix: &Mix| mix.adapters.values().any(|entry| entry.path == path);
    has_adapter(&state.mixer_state.mix)
        || state.history.undo.iter().any(has_adapter)
        || state.history.redo.iter().any(has_adapter)
        || state.history.other.as_ref().is_some_and(has_adapter)
}
