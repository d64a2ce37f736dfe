//! What can lie over a view and take the keys.

use std::path::PathBuf;

use tui_input::Input;

use super::action::{Action, View};
use crate::{config::Selector, engine::protocol::Command, export::Format};

#[derive(Clone, Debug)]
pub enum Dialog {
    Help { scroll: usize },
    Message(Message),
    Input { purpose: Purpose, input: Input, mistake: Option<String> },
    Picker(Picker),
}

#[derive(Clone, Debug)]
pub struct Message {
    pub title: String,
    pub text: String,
    pub is_error: bool,
    /// Besides Escape, which does nothing.
    pub choices: Vec<(char, &'static str, Deed)>,
    pub scroll: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Purpose {
    Value(Selector),
    Prompt,
    Filter,
    Export(Format),
}

#[derive(Clone, Debug)]
pub struct Picker {
    pub title: &'static str,
    pub items: Vec<Item>,
    pub input: Input,
    pub cursor: usize,
    /// What is typed may also be an adapter's path or hub id.
    pub takes_paths: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub label: String,
    pub detail: String,
    pub deed: Deed,
}

/// What a choice in a dialog does.
#[derive(Clone, Debug, PartialEq)]
pub enum Deed {
    /// In the given view, if it needs one.
    Act(Option<View>, Action),
    Send(Command),
    Add(String),
    Ask(Purpose),
    SaveMix,
    Theme(String),
    StopByFile(PathBuf),
    Detach,
    StopAndQuit,
    Offline,
}

impl Dialog {
    pub fn ask(title: &str, text: impl ToString, choices: Vec<(char, &'static str, Deed)>) -> Self {
        Self::Message(Message { title: title.into(), text: text.to_string(), is_error: false, choices, scroll: 0 })
    }

    pub fn error(title: &str, text: impl ToString, choices: Vec<(char, &'static str, Deed)>) -> Self {
        Self::Message(Message { title: title.into(), text: text.to_string(), is_error: true, choices, scroll: 0 })
    }

    pub fn input(purpose: Purpose, start: impl Into<String>) -> Self {
        Self::Input { purpose, input: Input::new(start.into()), mistake: None }
    }

    pub fn pick(title: &'static str, items: Vec<Item>, takes_paths: bool) -> Self {
        Self::Picker(Picker { title, items, input: Input::default(), cursor: 0, takes_paths })
    }
}

impl Picker {
    /// The items that have every typed word, those that begin with it first.
    pub fn matching(&self) -> Vec<Item> {
        let typed = self.input.value().trim();
        let lower = self.input.value().trim().to_lowercase();
        let has = |item: &&Item| {
            lower
                .split_whitespace()
                .all(|word| [&item.label, &item.detail].iter().any(|text| text.to_lowercase().contains(word)))
        };
        let mut items: Vec<_> = self.items.iter().filter(has).cloned().collect();
        items.sort_by_key(|item| !item.label.starts_with(&lower));
        let own = (self.takes_paths && !typed.is_empty()).then(|| Item {
            label: typed.into(),
            detail: "as a path or hub id".into(),
            deed: Deed::Add(typed.into()),
        });
        items.into_iter().chain(own).collect()
    }
}
