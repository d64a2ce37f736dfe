//! The dialogs that can be shown over a view. While one is open, it takes all the keys.
//!
//! A dialog is plain data. Each choice holds a `DialogAction` and not a closure, so that tests can compare them.

use std::path::PathBuf;

use tui_input::Input;

use super::action::{Action, View};
use crate::{
    config::Selector,
    engine::protocol::{Command, Scored},
    eval::Side,
    export::Format,
};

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
    /// The weight of the set of this name.
    Weight(String),
    /// The grid to queue.
    Queue,
}

/// A list that is searched by typing, such as the command palette.
#[derive(Clone, Debug)]
pub struct Picker {
    pub title: &'static str,
    pub items: Vec<PickerItem>,
    pub input: Input,
    pub cursor: usize,
    /// If given, the typed text itself can be chosen as a path, for this use.
    pub path_use: Option<PathUse>,
    /// The paths that begin with the typed text. A folder's ends in a slash.
    pub completions: Vec<String>,
}

/// What a chosen path is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PathUse {
    /// An adapter for the mix.
    Adapter,
    /// The adapter from which a new run starts.
    NewRun,
    /// The adapter or mix file for one side of the Results view.
    Results(Side),
    /// Rows on which the mix is scored.
    Set,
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
    /// Take this path or hub id.
    UsePath(PathUse, String),
    /// Make this the model for one side of the Results view.
    Score(Side, Scored),
    AskWeight(String),
    RemoveSet(String),
    /// Take the run in this folder out of the queue.
    CancelQueued(PathBuf),
    Export(Format),
    /// Open this file in the editor, at this line.
    EditRow(PathBuf, usize),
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

    pub fn picker(title: &'static str, items: Vec<PickerItem>, path_use: Option<PathUse>) -> Self {
        Self::Picker(Picker { title, items, input: Input::default(), cursor: 0, path_use, completions: Vec::new() })
    }
}

impl Picker {
    /// The items that contain every typed word. Those whose label begins with the typed text come first, and paths last.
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
        let Some(path_use) = self.path_use.filter(|_| !typed.is_empty()) else { return items };
        let item = |path: &str, detail: &str| PickerItem {
            label: path.into(),
            detail: detail.into(),
            action: DialogAction::UsePath(path_use, path.into()),
        };
        let own = item(typed, if path_use == PathUse::Set { "as a path" } else { "as a path or hub id" });
        let mut paths: Vec<_> = self.completions.iter().map(|path| item(path, "")).collect();
        // A folder that has been typed to its end is meant itself, and any other text is likely to be unfinished.
        paths.insert(if typed.ends_with('/') { 0 } else { paths.len() }, own);
        items.into_iter().chain(paths).collect()
    }

    /// The text that the tab key gives: the selected path if the cursor was moved to one, or else as much as all the
    /// completions begin with.
    pub fn completed(&self) -> Option<String> {
        let selected = self.matching().into_iter().nth(self.cursor).map(|item| item.label);
        let first = self.completions.first()?;
        let ends = first.char_indices().map(|(at, letter)| at + letter.len_utf8());
        let shared = ends.take_while(|&end| self.completions.iter().all(|path| path.starts_with(&first[..end]))).last();
        selected
            .filter(|label| self.cursor > 0 && self.completions.contains(label))
            .or(shared.map(|end| first[..end].into()))
    }
}
