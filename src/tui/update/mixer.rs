//! Handles changes to the mix, with undo. A slider moves on screen at once, and the worker is told afterwards.

use std::{path::PathBuf, time::Duration};

use super::context::Update;
use crate::{
    config::{Mix, Selector},
    engine::protocol::{Command, Task},
    export::{Format, Request},
    text::{list, quote},
    tui::{
        action::{MixAction, SliderAction},
        dialog::{Dialog, DialogAction, InputPurpose, PathUse, PickerItem},
        message::Effect,
        rows,
        state::State,
    },
};

/// Moves of one slider that are closer together than this are one step to undo.
const UNDO_MERGE_WINDOW: Duration = Duration::from_millis(600);
const MAX_UNDOS: usize = 200;

impl Update<'_> {
    /// Saves the present mix as an undo step, and clears the redo steps.
    pub(super) fn push_undo(&mut self) {
        let history = &mut self.state.history;
        history.undo.push(self.state.mixer_state.mix.clone());
        history.undo.drain(..history.undo.len().saturating_sub(MAX_UNDOS));
        history.redo = Vec::new();
        history.last_move = None;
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

    /// Sets a slider's value. Quick moves of the same slider share one undo step.
    pub(super) fn set_slider(&mut self, slider: &Selector, value: f64) {
        let now = self.state.now;
        let continues = self
            .state
            .history
            .last_move
            .as_ref()
            .is_some_and(|(last, when)| last == slider && now.duration_since(*when) < UNDO_MERGE_WINDOW);
        let set = |mix: &mut Mix| {
            // A glob's factor of 1 changes nothing, so it is removed from the mix.
            if let (Ok(()), Some(glob), 1.0) = (mix.set(slider, value), &slider.glob, value) {
                mix.adapters[&slider.adapter].scales.shift_remove(glob);
            }
        };
        if continues {
            set(&mut self.state.mixer_state.mix)
        } else {
            self.change_mix(set)
        }
        self.state.history.last_move = Some((slider.clone(), now));
        if self.state.mixer_state.mix.adapters.get(&slider.adapter).is_some_and(|entry| entry.muted) {
            self.state.toast = Some(("this adapter is muted: press m to turn it on".into(), now));
        }
    }

    pub(super) fn handle_slider_action(&mut self, action: SliderAction) {
        let tree_row = rows::selected(self.state).unwrap_or_default();
        let Some(adapter) = tree_row.adapter else {
            return self.state.show_toast("a slider needs a trained adapter: press t to train one");
        };
        match (action, tree_row.slider) {
            (SliderAction::By(by), Some(slider)) => {
                self.set_slider(&slider, ((self.state.mixer_state.mix.value(&slider) + by) * 1e6).round() / 1e6 + 0.0)
            }
            (SliderAction::By(by), None) => self.fold(Some(by > 0.0)),
            (SliderAction::To(value), Some(slider)) => {
                self.state.history.last_move = None;
                self.set_slider(&slider, value);
            }
            (SliderAction::Type, Some(slider)) => self.show_dialog(Dialog::input(InputPurpose::Value(slider), "")),
            (SliderAction::To(_) | SliderAction::Type, None) => {
                self.state.show_toast("this row is a group: press enter to see its sliders")
            }
            (SliderAction::Mute, _) => self.change_mix(|mix| {
                if let Some(own) = mix.adapters.get_mut(&adapter) {
                    (own.muted, own.solo) = (!own.muted, false);
                }
            }),
            (SliderAction::Solo, _) => self.change_mix(|mix| {
                mix.adapters.iter_mut().for_each(|(name, entry)| entry.solo = *name == adapter && !entry.solo)
            }),
            (SliderAction::Remove, _) => {
                self.change_mix(|mix| drop(mix.adapters.shift_remove(&adapter)));
                self.state.show_toast(format_args!("removed {adapter} from the mix; press u to undo"));
            }
        }
    }

    /// Asks the worker to export the mix to `out`, which is an absolute path.
    pub(super) fn export(&mut self, format: Format, out: PathBuf) {
        self.send(Command::Task(Task::Export(Request { format, out, dtype: None, quant: None, force: false })));
    }

    /// Saves the mix. It asks first if mix.yaml has adapters that were in no mix of this session, such as one that
    /// could not be loaded, because saving would drop them.
    fn save_mix(&mut self) {
        let State { history, mixer_state, .. } = &*self.state;
        let mixes = || history.undo.iter().chain(&history.redo).chain(&history.other).chain([&mixer_state.mix]);
        let was_here = |path: &str| mixes().any(|mix| mix.adapters.values().any(|entry| entry.path == path));
        let saved = history.saved.iter().flat_map(|saved| &saved.adapters);
        let lost: Vec<_> = saved.filter(|(_, entry)| !was_here(&entry.path)).map(|(name, _)| quote(name)).collect();
        if lost.is_empty() {
            return self.handle_dialog_action(DialogAction::SaveMix);
        }
        let text = format!("The saved mix has {}, and this one does not.", list(lost));
        self.show_dialog(Dialog::message(
            "Replace the saved mix?",
            text,
            vec![('y', "replace", DialogAction::SaveMix)],
        ));
    }

    pub(super) fn handle_mix_action(&mut self, action: MixAction) {
        let state = &mut *self.state;
        let is_empty = self.sent.mix.adapters.is_empty();
        let history = &mut state.history;
        match action {
            MixAction::Save => self.save_mix(),
            MixAction::Undo | MixAction::Redo => {
                let (from, to) = if action == MixAction::Undo {
                    (&mut history.undo, &mut history.redo)
                } else {
                    (&mut history.redo, &mut history.undo)
                };
                let Some(mix) = from.pop() else {
                    return state.show_toast(if action == MixAction::Undo {
                        "there is nothing to undo"
                    } else {
                        "there is nothing to redo"
                    });
                };
                to.push(std::mem::replace(&mut state.mixer_state.mix, mix));
                history.last_move = None;
            }
            MixAction::SwapAB => {
                // B begins as what was last saved, or else as a copy of A.
                let other = history.other.take().or(history.saved.clone()).unwrap_or(state.mixer_state.mix.clone());
                history.other = Some(std::mem::replace(&mut state.mixer_state.mix, other));
                history.on_b = !history.on_b;
                history.last_move = None;
                if history.other.as_ref() == Some(&state.mixer_state.mix) {
                    state.show_toast("the two mixes are the same: change this one, and press f to switch");
                }
            }
            MixAction::Add => {
                self.effects.push(Effect::PickCheckpoint { run: None, path_use: PathUse::Adapter, first: Vec::new() })
            }
            MixAction::AddSet => self.show_dialog(Dialog::picker("Add a set", Vec::new(), Some(PathUse::Set))),
            MixAction::EditSets => self.pick_set(),
            MixAction::Probe(by) => {
                let count = state.worker.preview.as_ref().map_or(0, |preview| preview.probes).max(1) as isize;
                let by = if state.mixer_state.typed.take().is_some() | state.mixer_state.row.take().is_some() {
                    0
                } else {
                    by
                };
                state.mixer_state.probe = (state.mixer_state.probe as isize + by).rem_euclid(count) as usize;
            }
            MixAction::Prompt => self.show_dialog(Dialog::input(InputPurpose::Prompt, "")),
            MixAction::Tune { .. } | MixAction::Export if is_empty => {
                state.show_toast("there is no adapter yet: press t to train one, or o to add one")
            }
            MixAction::Tune { layers } => {
                self.push_undo();
                self.send(Command::Task(Task::Tune { layers }));
            }
            MixAction::Export => {
                let formats = [
                    (Format::Peft, "peft", "one LoRA, for PEFT and vLLM"),
                    (Format::Merged, "merged", "a whole model, for transformers and vLLM"),
                    (Format::GgufAdapter, "gguf-adapter", "one LoRA, for llama.cpp with the base's GGUF file"),
                    (Format::Gguf, "gguf", "a whole model in one file (q8_0), for llama.cpp and Ollama"),
                ];
                let mut active = state.worker.adapters.iter().filter(|view| {
                    state
                        .mixer_state
                        .mix
                        .adapters
                        .get(&view.name)
                        .is_some_and(|own| state.mixer_state.mix.is_applied(own) && own.scale != 0.0)
                });
                let is_plain = active.all(|view| view.is_plain);
                let formats = formats
                    .into_iter()
                    .filter(|(format, ..)| is_plain || matches!(format, Format::Merged | Format::Gguf));
                let item = |(format, label, detail): (_, &str, &str)| PickerItem {
                    label: label.into(),
                    detail: detail.into(),
                    action: DialogAction::Export(format),
                };
                self.show_dialog(Dialog::picker(
                    if is_plain { "Export the mix as" } else { "This mix is not a plain LoRA, so it exports only as" },
                    formats.map(item).collect(),
                    None,
                ));
            }
        }
    }
}
