//! The one table of actions. It feeds the keys, the footer, the help, the palette and the manual's list.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum View {
    #[default]
    Train,
    Mixer,
    Graph,
    Targets,
    Data,
    Runs,
    Config,
}

impl View {
    pub const ALL: [Self; 7] =
        [Self::Train, Self::Mixer, Self::Graph, Self::Targets, Self::Data, Self::Runs, Self::Config];

    pub fn name(self) -> &'static str {
        ["Train", "Mixer", "Graph", "Targets", "Data", "Runs", "Config"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Show(View),
    Cycle(isize),
    Train,
    TrainAnyway,
    Restart,
    Pause,
    Stop,
    ResumeShown,
    Help,
    Palette,
    Messages,
    Themes,
    Quit,
    Suspend,
    Redraw,
    Cancel,
    Move(isize),
    Fold,
    Open(bool),
    Filter,
    Slider(Slide),
    Mix(Mixing),
    OtherSplit,
    Runs(Listing),
    Edit,
    Apply,
}

/// What acts on the selected slider, or on its adapter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Slide {
    By(f64),
    To(f64),
    Type,
    Mute,
    Solo,
    Remove,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mixing {
    Save,
    Undo,
    Redo,
    Flip,
    Add,
    Probe(isize),
    Prompt,
    Tune { layers: bool },
    Export,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Listing {
    Attach,
    Mark,
    Sort,
    Resume,
    Branch,
    Load,
}

/// The views in which a binding holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Everywhere,
    Moving,
    Sliders,
    Only(View),
}

impl Scope {
    pub fn holds_in(self, view: View) -> bool {
        match self {
            Self::Everywhere | Self::Moving => true,
            Self::Sliders => matches!(view, View::Mixer | View::Targets),
            Self::Only(own) => own == view,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Everywhere => "Everywhere",
            Self::Moving => "Moving",
            Self::Sliders => "Sliders",
            Self::Only(view) => view.name(),
        }
    }
}

pub struct Binding {
    pub scope: Scope,
    /// Each key with its action. With no key, it is in the palette only.
    pub keys: &'static [(&'static str, Action)],
    /// Its word in the footer, or nothing.
    pub hint: &'static str,
    pub help: &'static str,
}

const fn bind(
    scope: Scope,
    keys: &'static [(&'static str, Action)],
    hint: &'static str,
    help: &'static str,
) -> Binding {
    Binding { scope, keys, hint, help }
}

/// A view's own bindings come before those that hold everywhere, and so win over them.
#[rustfmt::skip]
pub const BINDINGS: &[Binding] = {
    use Action::*;
    use Scope::*;
    use Slide::{By, To};
    const MIXER: Scope = Only(View::Mixer);
    const RUNS: Scope = Only(View::Runs);
    &[
        bind(Sliders, &[("←", Slider(By(-0.05))), ("→", Slider(By(0.05))), ("h", Slider(By(-0.05))), ("l", Slider(By(0.05)))], "adjust", "move the slider by 0.05"),
        bind(Sliders, &[("H", Slider(By(-0.25))), ("L", Slider(By(0.25)))], "", "move it by 0.25"),
        bind(Sliders, &[(",", Slider(By(-0.01))), (".", Slider(By(0.01)))], "", "move it by 0.01"),
        bind(Sliders, &[("0", Slider(To(0.0)))], "", "set the slider to 0"),
        bind(Sliders, &[("r", Slider(To(1.0)))], "", "set the slider back to 1"),
        bind(Sliders, &[("=", Slider(Slide::Type))], "type", "type a value"),
        bind(Sliders, &[("m", Slider(Slide::Mute))], "mute", "mute the adapter"),
        bind(Sliders, &[("s", Slider(Slide::Solo))], "solo", "solo the adapter"),
        bind(Sliders, &[("w", Mix(Mixing::Save))], "save", "write the mix to mix.yaml"),
        bind(Sliders, &[("u", Mix(Mixing::Undo))], "", "undo"),
        bind(Sliders, &[("U", Mix(Mixing::Redo))], "", "redo"),
        bind(MIXER, &[("i", Mix(Mixing::Prompt))], "", "type a prompt"),
        bind(MIXER, &[("[", Mix(Mixing::Probe(-1))), ("]", Mix(Mixing::Probe(1)))], "", "the previous or next probe"),
        bind(MIXER, &[("o", Mix(Mixing::Add))], "add", "add an adapter or checkpoint"),
        bind(MIXER, &[("d", Slider(Slide::Remove))], "", "remove the adapter from the mix"),
        bind(MIXER, &[("f", Mix(Mixing::Flip))], "flip", "flip between mixes A and B"),
        bind(MIXER, &[("a", Mix(Mixing::Tune { layers: false }))], "auto-tune", "auto-tune the adapters' sliders"),
        bind(MIXER, &[("A", Mix(Mixing::Tune { layers: true }))], "", "auto-tune groups of layers too"),
        bind(MIXER, &[("e", Mix(Mixing::Export))], "export", "export the mix"),
        bind(Only(View::Graph), &[("/", Filter)], "filter", "filter the graph"),
        bind(Only(View::Targets), &[("/", Filter)], "filter", "filter the targets"),
        bind(Only(View::Data), &[("s", OtherSplit)], "train/val", "show the other split"),
        bind(RUNS, &[("enter", Runs(Listing::Attach))], "attach", "attach to the run, or show its curves"),
        bind(RUNS, &[("space", Runs(Listing::Mark))], "mark", "mark the run, to compare"),
        bind(RUNS, &[("s", Runs(Listing::Sort))], "sort", "sort by the next column"),
        bind(RUNS, &[("m", Runs(Listing::Load))], "to mixer", "put one of its checkpoints in the mixer"),
        bind(RUNS, &[("r", Runs(Listing::Resume))], "resume", "resume the run"),
        bind(RUNS, &[("n", Runs(Listing::Branch))], "new from it", "start a new run from one of its checkpoints"),
        bind(Only(View::Config), &[("e", Edit)], "edit", "open the file in $EDITOR"),
        bind(Only(View::Config), &[("a", Apply)], "apply", "give the run its pending live edits"),
        bind(Moving, &[("↑", Move(-1)), ("↓", Move(1)), ("k", Move(-1)), ("j", Move(1))], "move", "move up or down"),
        bind(Moving, &[("pgup", Move(-10)), ("pgdn", Move(10))], "", "move by ten"),
        bind(Moving, &[("g", Move(isize::MIN)), ("G", Move(isize::MAX)), ("home", Move(isize::MIN)), ("end", Move(isize::MAX))], "", "go to the top or the bottom"),
        bind(Moving, &[("enter", Fold)], "fold", "fold or unfold"),
        bind(Moving, &[("←", Open(false)), ("→", Open(true)), ("h", Open(false)), ("l", Open(true))], "", "the same, where there is no slider"),
        bind(Everywhere, &[
            ("1", Show(View::Train)), ("2", Show(View::Mixer)), ("3", Show(View::Graph)), ("4", Show(View::Targets)),
            ("5", Show(View::Data)), ("6", Show(View::Runs)), ("7", Show(View::Config)),
        ], "", "go to a view"),
        bind(Everywhere, &[("tab", Cycle(1)), ("shift-tab", Cycle(-1))], "views", "the next or previous view"),
        bind(Everywhere, &[("t", Train)], "train", "train"),
        bind(Everywhere, &[("p", Pause)], "pause", "pause the run, or go on"),
        bind(Everywhere, &[("x", Stop)], "stop", "save the run and stop it"),
        bind(Everywhere, &[("R", ResumeShown)], "resume", "resume the run that is shown"),
        bind(Everywhere, &[("N", Restart)], "", "start a new run with the pending config"),
        bind(Everywhere, &[("", TrainAnyway)], "", "train anyway, whatever the memory estimate"),
        bind(Everywhere, &[("esc", Cancel)], "", "cancel tuning or an export; clear a filter or prompt"),
        bind(Everywhere, &[(":", Palette)], "commands", "the command palette"),
        bind(Everywhere, &[("!", Messages)], "", "recent messages"),
        bind(Everywhere, &[("", Themes)], "", "choose a theme"),
        bind(Everywhere, &[("?", Help)], "help", "help"),
        bind(Everywhere, &[("q", Quit), ("ctrl-c", Quit)], "quit", "quit, or detach from a run"),
        bind(Everywhere, &[("ctrl-z", Suspend)], "", "suspend"),
        bind(Everywhere, &[("ctrl-l", Redraw)], "", "redraw the screen"),
    ]
};

impl Binding {
    pub fn action(&self) -> Action {
        self.keys[0].1
    }

    /// All its keys, as the help and the manual list them.
    pub fn label(&self) -> String {
        match self.keys {
            [(first, Action::Show(_)), .., (last, _)] => format!("{first}–{last}"),
            keys => keys.iter().map(|(key, _)| *key).collect::<Vec<_>>().join(" "),
        }
    }

    /// Its key, or its first pair of keys.
    pub fn short_label(&self) -> String {
        match self.keys {
            [(first, a), (second, b), ..] if a != b && first.chars().count() == 1 => format!("{first}{second}"),
            keys => keys[0].0.into(),
        }
    }
}

/// A key as the table spells it.
pub fn spell(key: KeyEvent) -> Option<String> {
    let name = match key.code {
        _ if key.modifiers.contains(KeyModifiers::ALT) => return None,
        KeyCode::Char(letter) if key.modifiers.contains(KeyModifiers::CONTROL) => {
            return Some(format!("ctrl-{letter}"));
        }
        KeyCode::Char(' ') => "space",
        KeyCode::Char(letter) => return Some(letter.into()),
        KeyCode::Left => "←",
        KeyCode::Right => "→",
        KeyCode::Up => "↑",
        KeyCode::Down => "↓",
        KeyCode::Enter => "enter",
        KeyCode::Esc => "esc",
        KeyCode::Tab => "tab",
        KeyCode::BackTab => "shift-tab",
        KeyCode::PageUp => "pgup",
        KeyCode::PageDown => "pgdn",
        KeyCode::Home => "home",
        KeyCode::End => "end",
        _ => return None,
    };
    Some(name.into())
}

pub fn lookup(key: &str, view: View) -> Option<Action> {
    let holding = BINDINGS.iter().filter(|binding| binding.scope.holds_in(view));
    holding.flat_map(|binding| binding.keys).find(|(bound, _)| *bound == key).map(|(_, action)| *action)
}
