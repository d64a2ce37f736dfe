//! The dialogs that can be shown over a view. While one is open, it takes all the keys.
//!
//! A dialog is plain data. Each choice holds a `DialogAction` and not a closure, so that tests can compare them.

use std::path::PathBuf;

use tui_input::Input;

use super::action::{Action, View};
use crate::{config::Selector, engine::protocol::Command, export::Format};

/// An open dialog, with what has been typed in it and how far it is scrolled.
#[derive(Clone, Debug)]
pub enum Dialog {
    Help {
        scroll: usize,
    },
    Message(MessageBox),
    /// One line of text input. `error` says why the text that was last submitted was refused.
    Input {
        purpose: InputPurpose,
        input: Input,
        error: Option<String>,
    },
    Picker(Picker),
}

/// Text to read, with any choices that it offers.
#[derive(Clone, Debug)]
pub struct MessageBox {
    pub title: String,
    pub text: String,
    pub is_error: bool,
    /// Each choice's key, label and action. Escape always closes the box without choosing.
    pub choices: Vec<(char, &'static str, DialogAction)>,
    pub scroll: usize,
}

/// What the text of an input dialog is for.
#[derive(Clone, Debug, PartialEq)]
pub enum InputPurpose {
    /// The value of this slider.
    Value(Selector),
    /// A prompt on which to preview the mix.
    Prompt,
    /// The filter of the view's list, which applies as it is typed.
    Filter,
    Export(Format),
    /// The port to serve on.
    Port,
}

/// A list that is searched by typing, such as the command palette.
#[derive(Clone, Debug)]
pub struct Picker {
    pub title: &'static str,
    pub items: Vec<PickerItem>,
    pub input: Input,
    pub cursor: usize,
    /// The typed text itself can be chosen, as an adapter's path or hub id.
    pub accepts_paths: bool,
}

/// One entry of a [`Picker`]. The label is shown at the left, and the detail at the right.
#[derive(Clone, Debug, PartialEq)]
pub struct PickerItem {
    pub label: String,
    pub detail: String,
    pub action: DialogAction,
}

/// What a choice in a dialog does.
#[derive(Clone, Debug, PartialEq)]
pub enum DialogAction {
    /// Run an action, after switching to the view if one is given.
    Run(Option<View>, Action),
    Send(Command),
    /// Add the adapter with this path or hub id to the mix.
    AddAdapter(String),
    Export(Format),
    SaveMix,
    ClearConversation,
    DropConversationAndQuit,
    LoadTheme(String),
    /// Stop the run in this folder, which another process is training.
    StopViaFile(PathBuf),
    /// Quit, and leave the run training.
    Detach,
    StopAndQuit,
    OpenOfflineExample,
}

impl Dialog {
    /// A message box. Text in backticks is highlighted as a key.
    pub fn message(title: &str, text: impl ToString, choices: Vec<(char, &'static str, DialogAction)>) -> Self {
        Self::Message(MessageBox { title: title.into(), text: text.to_string(), is_error: false, choices, scroll: 0 })
    }

    /// A message box with an error's border. Backticks in its text are shown as they are.
    pub fn error(title: &str, text: impl ToString, choices: Vec<(char, &'static str, DialogAction)>) -> Self {
        Self::Message(MessageBox { title: title.into(), text: text.to_string(), is_error: true, choices, scroll: 0 })
    }

    /// An input dialog that begins with the text `start`.
    pub fn input(purpose: InputPurpose, start: impl Into<String>) -> Self {
        Self::Input { purpose, input: Input::new(start.into()), error: None }
    }

    pub fn picker(title: &'static str, items: Vec<PickerItem>, accepts_paths: bool) -> Self {
        Self::Picker(Picker { title, items, input: Input::default(), cursor: 0, accepts_paths })
    }
}

impl Picker {
    /// The items that contain every typed word. Those whose label begins with the typed text come first.
    pub fn matching(&self) -> Vec<PickerItem> {
        let typed = self.input.value().trim();
        let lower = self.input.value().trim().to_lowercase();
        let has = |item: &&PickerItem| {
            lower
                .split_whitespace()
                .all(|word| [&item.label, &item.detail].iter().any(|text| text.to_lowercase().contains(word)))
        };
        let mut items: Vec<_> = self.items.iter().filter(has).cloned().collect();
        items.sort_by_key(|item| !item.label.starts_with(&lower));
        let own = (self.accepts_paths && !typed.is_empty()).then(|| PickerItem {
            label: typed.into(),
            detail: "as a path or hub id".into(),
            action: DialogAction::AddAdapter(typed.into()),
        });
        items.into_iter().chain(own).collect()
    }
}
