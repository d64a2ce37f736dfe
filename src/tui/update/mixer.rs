//! Changes to the mix. The handle moves here and now; the worker hears of it afterwards.

use std::time::Duration;

use super::{Effect, Update};
use crate::{
    config::{Channel, Mix, Selector},
    engine::protocol::{Command, Task},
    export::Format,
    text::{list, quote},
    tui::{
        action::{Mixing, Slide, View},
        dialog::{Deed, Dialog, Item, Purpose},
        rows,
        state::State,
    },
};

/// Moves of one slider that are closer together than this are one step to undo.
const ONE_GESTURE: Duration = Duration::from_millis(600);
const MOST_UNDOS: usize = 200;

impl Update<'_> {
    pub(super) fn remember(&mut self) {
        let history = &mut self.state.history;
        history.undo.push(self.state.mixer_state.mix.clone());
        history.undo.drain(..history.undo.len().saturating_sub(MOST_UNDOS));
        history.redo = Vec::new();
        history.last_move = None;
    }

    pub(super) fn change_mix(&mut self, change: impl FnOnce(&mut Mix)) {
        let mut mix = self.state.mixer_state.mix.clone();
        change(&mut mix);
        if mix != self.state.mixer_state.mix {
            self.remember();
            self.state.mixer_state.mix = mix;
        }
    }

    pub(super) fn slide(&mut self, slider: &Selector, value: f64) {
        let now = self.state.now;
        let continues = self
            .state
            .history
            .last_move
            .as_ref()
            .is_some_and(|(last, when)| last == slider && now.duration_since(*when) < ONE_GESTURE);
        let set = |mix: &mut Mix| {
            // A factor of 1 says nothing, so it is not kept.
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
        if self.state.mixer_state.mix.adapters.get(&slider.adapter).is_some_and(|channel| channel.muted) {
            self.state.toast = Some(("it is muted: m lets it be heard".into(), now));
        }
    }

    pub(super) fn slider(&mut self, slide: Slide) {
        let twig = rows::selected(self.state).unwrap_or_default();
        let Some(adapter) = twig.adapter else {
            return self.state.tell("there is no slider until there is an adapter: t trains one");
        };
        match (slide, twig.slider) {
            (Slide::By(by), Some(slider)) => {
                self.slide(&slider, ((self.state.mixer_state.mix.value(&slider) + by) * 1e6).round() / 1e6 + 0.0)
            }
            (Slide::By(by), None) => self.fold(Some(by > 0.0)),
            (Slide::To(value), Some(slider)) => {
                self.state.history.last_move = None;
                self.slide(&slider, value);
            }
            (Slide::Type, Some(slider)) => self.show(Dialog::input(Purpose::Value(slider), "")),
            (Slide::To(_) | Slide::Type, None) => self.state.tell("this row is a group: its sliders are inside it"),
            (Slide::Mute, _) => self.change_mix(|mix| {
                if let Some(own) = mix.adapters.get_mut(&adapter) {
                    (own.muted, own.solo) = (!own.muted, false);
                }
            }),
            (Slide::Solo, _) => self.change_mix(|mix| {
                mix.adapters.iter_mut().for_each(|(name, channel)| channel.solo = *name == adapter && !channel.solo)
            }),
            (Slide::Remove, _) => {
                self.change_mix(|mix| drop(mix.adapters.shift_remove(&adapter)));
                self.state.tell(format_args!("removed {adapter} from the mix; u undoes it"));
            }
        }
    }

    pub(super) fn add(&mut self, path: String) {
        self.state.view = View::Mixer;
        if let Some((name, _)) = self.state.mixer_state.mix.adapters.iter().find(|(_, channel)| channel.path == path) {
            return self.state.tell(format!("that is in the mix already, as {name}"));
        }
        self.state.list_mut().cursor = rows::twigs(self.state).len();
        self.change_mix(|mix| drop(mix.adapters.insert(mix.name_for(&path), Channel::new(path))));
    }

    /// Asks first if the file has adapters that were never on the desk, such as one that could not be loaded.
    fn save_mix(&mut self) {
        let State { history, mixer_state, .. } = &*self.state;
        let mixes = || history.undo.iter().chain(&history.redo).chain(&history.other).chain([&mixer_state.mix]);
        let was_here = |path: &str| mixes().any(|mix| mix.adapters.values().any(|channel| channel.path == path));
        let saved = history.saved.iter().flat_map(|saved| &saved.adapters);
        let lost: Vec<_> = saved.filter(|(_, channel)| !was_here(&channel.path)).map(|(name, _)| quote(name)).collect();
        if lost.is_empty() {
            return self.perform(Deed::SaveMix);
        }
        let text = format!("The saved mix has {}, and this one does not.", list(lost));
        self.show(Dialog::ask("Replace the saved mix?", text, vec![('y', "replace", Deed::SaveMix)]));
    }

    pub(super) fn mixing(&mut self, mixing: Mixing) {
        let state = &mut *self.state;
        let is_empty = self.sent.mix.adapters.is_empty();
        let history = &mut state.history;
        match mixing {
            Mixing::Save => self.save_mix(),
            Mixing::Undo | Mixing::Redo => {
                let (from, to) = if mixing == Mixing::Undo {
                    (&mut history.undo, &mut history.redo)
                } else {
                    (&mut history.redo, &mut history.undo)
                };
                let Some(mix) = from.pop() else { return state.tell("there is nothing further") };
                to.push(std::mem::replace(&mut state.mixer_state.mix, mix));
                history.last_move = None;
            }
            Mixing::Flip => {
                // B begins as what was last saved, or else as a copy of A.
                let other = history.other.take().or(history.saved.clone()).unwrap_or(state.mixer_state.mix.clone());
                history.other = Some(std::mem::replace(&mut state.mixer_state.mix, other));
                history.on_b = !history.on_b;
                history.last_move = None;
                if history.other.as_ref() == Some(&state.mixer_state.mix) {
                    state.tell("A and B are the same so far: change this one, and f flips");
                }
            }
            Mixing::Add => self.effects.push(Effect::Offer { run: None, branch: false }),
            Mixing::Probe(by) => {
                let count = state.known.preview.as_ref().map_or(0, |preview| preview.probes).max(1) as isize;
                let by = if state.mixer_state.typed.take().is_some() { 0 } else { by };
                state.mixer_state.probe = (state.mixer_state.probe as isize + by).rem_euclid(count) as usize;
            }
            Mixing::Prompt => self.show(Dialog::input(Purpose::Prompt, "")),
            Mixing::Tune { .. } | Mixing::Export if is_empty => {
                state.tell("there is no adapter yet: t trains one, and o adds one")
            }
            Mixing::Tune { layers } => {
                self.remember();
                self.send(Command::Task(Task::Tune { layers }));
            }
            Mixing::Export => {
                let formats = [
                    (Format::Peft, "peft", "one LoRA, for PEFT and vLLM"),
                    (Format::Merged, "merged", "a whole model, for transformers and Ollama"),
                    (Format::GgufAdapter, "gguf-adapter", "one LoRA, for llama.cpp"),
                ];
                let mut heard = state.known.adapters.iter().filter(|view| {
                    state
                        .mixer_state
                        .mix
                        .adapters
                        .get(&view.name)
                        .is_some_and(|own| state.mixer_state.mix.is_heard(own) && own.scale != 0.0)
                });
                let is_plain = heard.all(|view| view.is_plain);
                let formats = formats.into_iter().filter(|(format, ..)| is_plain || *format == Format::Merged);
                let item = |(format, label, detail): (_, &str, &str)| Item {
                    label: label.into(),
                    detail: detail.into(),
                    deed: Deed::Ask(Purpose::Export(format)),
                };
                self.show(Dialog::pick(
                    if is_plain { "Export the mix as" } else { "This mix is no plain LoRA, so it exports only as" },
                    formats.map(item).collect(),
                    false,
                ));
            }
        }
    }
}
