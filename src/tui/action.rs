//! The actions that a user can take, and the table that binds keys to them.
//!
//! `BINDINGS` is the only list of keys. Key lookup, the footer, the help dialog, the command palette and the table in
//! docs/workbench.md are all made from it.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

/// One of the workbench's tabs.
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
    Chat,
    Results,
}

impl View {
    /// Every view, in the order of the tabs.
    pub const ALL: [Self; 9] = [
        Self::Train,
        Self::Mixer,
        Self::Graph,
        Self::Targets,
        Self::Data,
        Self::Runs,
        Self::Config,
        Self::Chat,
        Self::Results,
    ];

    pub fn name(self) -> &'static str {
        ["Train", "Mixer", "Graph", "Targets", "Data", "Runs", "Config", "Chat", "Results"][self as usize]
    }
}

/// What a key, a click or an entry of the command palette does. `BINDINGS` has the help text of each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    ShowView(View),
    /// Move this many tabs to the right, wrapping around.
    CycleView(isize),
    Train,
    /// Train even if the memory estimate says that the run will not fit.
    TrainAnyway,
    /// Stop the present run, and start a new one with the edited config.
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
    /// Move the selection down by this many rows, or up if it is negative.
    Move(isize),
    ToggleExpanded,
    SetExpanded(bool),
    Filter,
    Slider(SliderAction),
    Mix(MixAction),
    Chat(ChatAction),
    /// Start the HTTP server, or stop it.
    Serve,
    NextSplit,
    Runs(RunAction),
    Results(ResultsAction),
    Queue(QueueAction),
    Edit,
    /// Give the run the pending edits that it can take while it trains.
    Apply,
}

/// An action on the selected slider, or on the adapter that it belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SliderAction {
    /// Add this to the slider's value.
    By(f64),
    /// Set the slider to this value.
    To(f64),
    /// Open a dialog in which to type a value.
    Type,
    Mute,
    Solo,
    Remove,
}

/// An action on the mix as a whole, or on its preview.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MixAction {
    Save,
    Undo,
    Redo,
    /// Swap the mix with a second one that is kept for comparison.
    SwapAB,
    Add,
    /// Move this far through the probes, which are the prompts on which the mix is previewed.
    Probe(isize),
    Prompt,
    /// Search for the scales with the lowest loss. With `layers`, groups of layers get scales of their own.
    Tune {
        layers: bool,
    },
    Export,
    /// Add a set of rows on which the mix is scored and tuned.
    AddSet,
    /// Choose a set to weigh or to remove.
    EditSets,
}

/// An action on the Chat view's conversation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChatAction {
    Write,
    Correct,
    /// Generate the last reply again, with the adapter in training as it is now.
    Again,
    ToggleBase,
    Append,
    AppendPair,
    RemoveTurn,
    Clear,
    /// Scroll back by this many lines, or forward if it is negative.
    Scroll(isize),
}

/// An action on the run that is selected in the Runs view.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunAction {
    Attach,
    Mark,
    Sort,
    Resume,
    /// Start a new run from one of its checkpoints.
    Branch,
    /// Add one of its checkpoints to the mix.
    Load,
    /// Show one of its checkpoints in the Results view.
    Results,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QueueAction {
    Add,
    /// Move the selected entry this many places later.
    Move(isize),
    Cancel,
}

/// An action in the Results view.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ResultsAction {
    Sort,
    Filter,
    /// Move this far through the splits and sets.
    Set(isize),
    /// Choose the model that is judged (0), or the one that it is compared with (1).
    Choose(usize),
    /// Show all the metrics in place of the rows, or the rows again.
    ToggleMetrics,
    Probe,
    Edit,
}

/// The views in which a binding applies. It is also the heading under which the help lists the binding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Everywhere,
    /// Every view. These keys move through lists, and are left out of the command palette.
    Navigation,
    /// The views that have sliders, which are Mixer, Targets and Chat.
    Sliders,
    Only(View),
}

impl Scope {
    pub fn applies_in(self, view: View) -> bool {
        match self {
            Self::Everywhere | Self::Navigation => true,
            Self::Sliders => matches!(view, View::Mixer | View::Targets | View::Chat),
            Self::Only(own) => own == view,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Everywhere => "Everywhere",
            Self::Navigation => "Moving",
            Self::Sliders => "Sliders",
            Self::Only(view) => view.name(),
        }
    }
}

/// One line of the help: related keys and what they do.
pub struct Binding {
    pub scope: Scope,
    /// Each key, as [`key_name`] spells it, with its action. An empty name puts the action in the palette only.
    pub keys: &'static [(&'static str, Action)],
    /// The word that the footer shows for it. If it is empty, the footer leaves the binding out.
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

/// Every key binding. The first match wins, so a view's own bindings come before those that apply everywhere.
#[rustfmt::skip]
pub const BINDINGS: &[Binding] = {
    use Action::*;
    use Scope::*;
    use SliderAction::{By, To};
    const MIXER: Scope = Only(View::Mixer);
    const RUNS: Scope = Only(View::Runs);
    const CHAT: Scope = Only(View::Chat);
    const RESULTS: Scope = Only(View::Results);
    &[
        bind(RESULTS, &[("s", Results(ResultsAction::Sort))], "sort", "sort by line, by loss, or by the rise in loss"),
        bind(RESULTS, &[("f", Results(ResultsAction::Filter))], "filter", "list all rows, the wrong ones, or the worse ones"),
        bind(RESULTS, &[("/", Filter)], "search", "search the rows"),
        bind(RESULTS, &[("[", Results(ResultsAction::Set(-1))), ("]", Results(ResultsAction::Set(1)))], "set", "the previous or next split or set"),
        bind(RESULTS, &[("c", Results(ResultsAction::ToggleMetrics))], "metrics", "show all metrics and the confusion table"),
        bind(RESULTS, &[("o", Results(ResultsAction::Choose(0)))], "model", "choose the mix or checkpoint to judge"),
        bind(RESULTS, &[("b", Results(ResultsAction::Choose(1)))], "versus", "choose what to compare it with"),
        bind(RESULTS, &[("m", Results(ResultsAction::Probe))], "to mixer", "show the row in the Mixer"),
        bind(RESULTS, &[("e", Results(ResultsAction::Edit))], "edit", "open the row's line in $EDITOR"),
        bind(CHAT, &[("i", Chat(ChatAction::Write)), ("enter", Chat(ChatAction::Write))], "write", "write a message"),
        bind(CHAT, &[("c", Chat(ChatAction::Correct))], "correct", "correct the last reply"),
        bind(CHAT, &[("a", Chat(ChatAction::Append))], "add to data", "append the conversation to chat.jsonl"),
        bind(CHAT, &[("A", Chat(ChatAction::AppendPair))], "add as pair", "append the corrected and the old reply to chat-pairs.jsonl"),
        bind(CHAT, &[("b", Chat(ChatAction::ToggleBase))], "base", "show or hide the base model's reply"),
        bind(CHAT, &[("f", Chat(ChatAction::Again))], "", "generate the last reply again"),
        bind(CHAT, &[("d", Chat(ChatAction::RemoveTurn))], "", "take back the last message"),
        bind(CHAT, &[("n", Chat(ChatAction::Clear))], "new", "begin a new conversation"),
        bind(CHAT, &[("pgup", Chat(ChatAction::Scroll(10))), ("pgdn", Chat(ChatAction::Scroll(-10)))], "", "scroll the conversation"),
        bind(Sliders, &[("←", Slider(By(-0.05))), ("→", Slider(By(0.05))), ("h", Slider(By(-0.05))), ("l", Slider(By(0.05)))], "adjust", "move the slider by 0.05"),
        bind(Sliders, &[("H", Slider(By(-0.25))), ("L", Slider(By(0.25)))], "", "move the slider by 0.25"),
        bind(Sliders, &[(",", Slider(By(-0.01))), (".", Slider(By(0.01)))], "", "move the slider by 0.01"),
        bind(Sliders, &[("0", Slider(To(0.0)))], "", "set the slider to 0"),
        bind(Sliders, &[("r", Slider(To(1.0)))], "", "set the slider back to 1"),
        bind(Sliders, &[("=", Slider(SliderAction::Type))], "type", "type a value"),
        bind(Sliders, &[("m", Slider(SliderAction::Mute))], "mute", "turn the adapter off, or on again"),
        bind(Sliders, &[("s", Slider(SliderAction::Solo))], "solo", "apply only this adapter, or all again"),
        bind(Sliders, &[("w", Mix(MixAction::Save))], "save", "write the mix to mix.yaml"),
        bind(Sliders, &[("u", Mix(MixAction::Undo))], "", "undo"),
        bind(Sliders, &[("U", Mix(MixAction::Redo))], "", "redo"),
        bind(MIXER, &[("i", Mix(MixAction::Prompt))], "", "type a prompt"),
        bind(MIXER, &[("[", Mix(MixAction::Probe(-1))), ("]", Mix(MixAction::Probe(1)))], "", "the previous or next example"),
        bind(MIXER, &[("o", Mix(MixAction::Add))], "add", "add an adapter or checkpoint"),
        bind(MIXER, &[("d", Slider(SliderAction::Remove))], "", "remove the adapter from the mix"),
        bind(MIXER, &[("f", Mix(MixAction::SwapAB))], "compare", "switch between two mixes, A and B, to compare them"),
        bind(MIXER, &[("a", Mix(MixAction::Tune { layers: false }))], "auto-tune", "auto-tune the adapters' sliders"),
        bind(MIXER, &[("A", Mix(MixAction::Tune { layers: true }))], "", "auto-tune groups of layers too"),
        bind(MIXER, &[("O", Mix(MixAction::AddSet))], "add set", "add a set of rows to score and tune on"),
        bind(MIXER, &[("W", Mix(MixAction::EditSets))], "", "weigh or remove a set"),
        bind(MIXER, &[("e", Mix(MixAction::Export))], "export", "export the mix"),
        bind(Only(View::Graph), &[("/", Filter)], "filter", "filter the graph"),
        bind(Only(View::Targets), &[("/", Filter)], "filter", "filter the targets"),
        bind(Only(View::Data), &[("s", NextSplit)], "train/val", "show the other split"),
        bind(RUNS, &[("enter", Runs(RunAction::Attach))], "attach", "attach to the run, or show its curves"),
        bind(RUNS, &[("space", Runs(RunAction::Mark))], "mark", "mark the run, to compare"),
        bind(RUNS, &[("s", Runs(RunAction::Sort))], "sort", "sort by the next column"),
        bind(RUNS, &[("m", Runs(RunAction::Load))], "to mixer", "put one of its checkpoints in the mixer"),
        bind(RUNS, &[("v", Runs(RunAction::Results))], "results", "see the results of one of its checkpoints"),
        bind(RUNS, &[("r", Runs(RunAction::Resume))], "resume", "resume the run"),
        bind(RUNS, &[("n", Runs(RunAction::Branch))], "new from it", "start a new run from one of its checkpoints"),
        bind(RUNS, &[("K", Queue(QueueAction::Move(-1))), ("J", Queue(QueueAction::Move(1)))], "reorder", "move a queued run up or down"),
        bind(RUNS, &[("d", Queue(QueueAction::Cancel))], "cancel", "take a run out of the queue"),
        bind(Only(View::Config), &[("e", Edit)], "edit", "open the file in $EDITOR"),
        bind(Only(View::Config), &[("a", Apply)], "apply", "give the run its pending live edits"),
        bind(Navigation, &[("↑", Move(-1)), ("↓", Move(1)), ("k", Move(-1)), ("j", Move(1))], "move", "move up or down"),
        bind(Navigation, &[("pgup", Move(-10)), ("pgdn", Move(10))], "", "move by ten"),
        bind(Navigation, &[("g", Move(isize::MIN)), ("G", Move(isize::MAX)), ("home", Move(isize::MIN)), ("end", Move(isize::MAX))], "", "go to the top or the bottom"),
        bind(Navigation, &[("enter", ToggleExpanded)], "fold", "fold or unfold"),
        bind(Navigation, &[("←", SetExpanded(false)), ("→", SetExpanded(true)), ("h", SetExpanded(false)), ("l", SetExpanded(true))], "", "fold or unfold a row that has no slider"),
        bind(Everywhere, &[
            ("1", ShowView(View::Train)), ("2", ShowView(View::Mixer)), ("3", ShowView(View::Graph)), ("4", ShowView(View::Targets)),
            ("5", ShowView(View::Data)), ("6", ShowView(View::Runs)), ("7", ShowView(View::Config)), ("8", ShowView(View::Chat)),
            ("9", ShowView(View::Results)),
        ], "", "go to a view"),
        bind(Everywhere, &[("tab", CycleView(1)), ("shift-tab", CycleView(-1))], "views", "the next or previous view"),
        bind(Everywhere, &[("t", Train)], "train", "train"),
        bind(Everywhere, &[("p", Pause)], "pause", "pause the run, or go on"),
        bind(Everywhere, &[("x", Stop)], "stop", "save the run and stop it"),
        bind(Everywhere, &[("R", ResumeShown)], "resume", "resume the run that is shown"),
        bind(Everywhere, &[("N", Restart)], "", "start a new run with the pending config"),
        bind(Everywhere, &[("Q", Queue(QueueAction::Add))], "queue", "queue the config, or a grid of values"),
        bind(Everywhere, &[("S", Serve)], "", "serve the mix over OpenAI's API, or stop serving"),
        bind(Everywhere, &[("", TrainAnyway)], "", "train anyway, whatever the memory estimate"),
        bind(Everywhere, &[("esc", Cancel)], "", "cancel tuning, an export or a reply; clear a filter or prompt"),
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
    /// The action of its first key, which a click on its hint runs.
    pub fn action(&self) -> Action {
        self.keys[0].1
    }

    /// All its keys, as the help and the manual list them.
    pub fn label(&self) -> String {
        match self.keys {
            [(first, Action::ShowView(_)), .., (last, _)] => format!("{first}–{last}"),
            keys => keys.iter().map(|(key, _)| *key).collect::<Vec<_>>().join(" "),
        }
    }

    /// Its first key, or its first two if they are opposites such as `←→`, as the footer shows it.
    pub fn short_label(&self) -> String {
        match self.keys {
            [(first, a), (second, b), ..] if a != b && first.chars().count() == 1 => format!("{first}{second}"),
            keys => keys[0].0.into(),
        }
    }
}

/// The name of a key in `BINDINGS`, such as `ctrl-c` or `pgup`. It is `None` for a key that cannot be bound.
pub fn key_name(key: KeyEvent) -> Option<String> {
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

/// The action that the key with this name has in this view.
pub fn lookup(key: &str, view: View) -> Option<Action> {
    let holding = BINDINGS.iter().filter(|binding| binding.scope.applies_in(view));
    holding.flat_map(|binding| binding.keys).find(|(bound, _)| *bound == key).map(|(_, action)| *action)
}
