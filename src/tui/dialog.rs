//! The dialogs that can be shown over a view. While one is open, it takes all the keys.
//!
//! A dialog is plain data. Each choice holds a `DialogAction` and not a closure, so that tests can compare them.

use std::path::PathBuf;

use tui_input::Input;

use super::action::{Action, ChatAction, View};
use crate::{
    config::{MixName, Selector},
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
    /// Escape always closes the box without choosing.
    pub choices: Vec<Choice>,
    pub scroll: usize,
}

/// A key that closes a message box and does something.
#[derive(Clone, Debug)]
pub struct Choice {
    pub key: char,
    pub label: &'static str,
    pub action: DialogAction,
}

impl Choice {
    pub fn new(key: char, label: &'static str, action: DialogAction) -> Self {
        Self { key, label, action }
    }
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
    /// The name under which to save the mix.
    MixName,
    /// The goal to tune to.
    Goal,
    /// The grid to queue.
    Queue,
    /// What a new slider is to do at 1.
    MoreSentence,
    /// What it is to do at −1, if anything.
    LessSentence,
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

impl PickerItem {
    pub fn new(label: impl Into<String>, detail: impl Into<String>, action: DialogAction) -> Self {
        Self { label: label.into(), detail: detail.into(), action }
    }

    /// Whether each word of `search`, which is in lower case, is in the label or in the detail.
    fn has_every_word(&self, search: &str) -> bool {
        let label = self.label.to_lowercase();
        let detail = self.detail.to_lowercase();
        search.split_whitespace().all(|word| label.contains(word) || detail.contains(word))
    }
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
    /// Put the mix of this name in the Mixer.
    LoadNamedMix(MixName),
    /// Make the mix of this name the model for one side of the Results view.
    ScoreNamedMix(Side, MixName),
    /// Do this in the Chat view, although it drops a correction.
    DropCorrection(ChatAction),
    /// Close the editor of a correction without taking its text.
    CancelCorrection,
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
    pub fn message(title: &str, text: impl ToString, choices: Vec<Choice>) -> Self {
        Self::Message(MessageBox { title: title.into(), text: text.to_string(), is_error: false, choices, scroll: 0 })
    }

    /// A message box with an error's border. Backticks in its text are shown as they are.
    pub fn error(title: &str, text: impl ToString, choices: Vec<Choice>) -> Self {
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
        let search = typed.to_lowercase();

        let mut items: Vec<_> = self.items.iter().filter(|item| item.has_every_word(&search)).cloned().collect();
        // The sort is stable, and `false` comes first.
        items.sort_by_key(|item| !item.label.to_lowercase().starts_with(&search));

        if let Some(path_use) = self.path_use
            && !typed.is_empty()
        {
            items.extend(self.path_items(path_use, typed));
        }
        items
    }

    /// An item for each completion of the typed text, and one for that text itself.
    fn path_items(&self, path_use: PathUse, typed: &str) -> Vec<PickerItem> {
        let mut items = Vec::new();
        for path in &self.completions {
            items.push(PickerItem::new(path, "", DialogAction::UsePath(path_use, path.clone())));
        }

        let detail = if path_use == PathUse::Set { "as a path" } else { "as a path or hub id" };
        let as_typed = PickerItem::new(typed, detail, DialogAction::UsePath(path_use, typed.into()));
        // A folder that has been typed to its end is meant itself, and any other text is likely to be unfinished.
        if typed.ends_with('/') {
            items.insert(0, as_typed);
        } else {
            items.push(as_typed);
        }
        items
    }

    /// The item under the cursor.
    pub fn selected(&self) -> Option<PickerItem> {
        self.matching().into_iter().nth(self.cursor)
    }

    /// The text that the tab key gives: the selected path if the cursor was moved to one, or else as much as all the
    /// completions begin with.
    pub fn completed(&self) -> Option<String> {
        if self.cursor > 0
            && let Some(selected) = self.selected()
            && self.completions.contains(&selected.label)
        {
            return Some(selected.label);
        }

        let mut common_prefix = self.completions.first()?.clone();
        while !self.completions.iter().all(|path| path.starts_with(&common_prefix)) {
            common_prefix.pop();
        }
        if common_prefix.is_empty() { None } else { Some(common_prefix) }
    }
}
