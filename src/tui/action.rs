//! The views, and the actions that a user can take in them. `bindings` gives each action its keys.

use crate::eval::Side;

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
        match self {
            Self::Train => "Train",
            Self::Mixer => "Mixer",
            Self::Graph => "Graph",
            Self::Targets => "Targets",
            Self::Data => "Data",
            Self::Runs => "Runs",
            Self::Config => "Config",
            Self::Chat => "Chat",
            Self::Results => "Results",
        }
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
    Expand,
    /// Collapse the selected row, or select its parent if it is not expanded.
    Collapse,
    Filter,
    /// Unfold the reasoning of every reply, or fold it again.
    ToggleReasoning,
    Slider(SliderAction),
    Mix(MixAction),
    Chat(ChatAction),
    /// Start the HTTP server, or stop it.
    Serve,
    /// Move this far through the splits in the Data view.
    Split(isize),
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
    /// Save the mix under a name.
    SaveAs,
    /// Choose a named mix to put in the Mixer.
    LoadNamed,
    Undo,
    Redo,
    /// Swap the mix with a second one that is kept for comparison.
    Swap,
    Add,
    /// Move this far through the probes, which are the prompts on which the mix is previewed.
    Probe(isize),
    Prompt,
    /// Search for the scales with the lowest loss. With `layers`, groups of layers get scales of their own.
    Tune {
        layers: bool,
    },
    /// Ask for a goal and its limits, and search for the scales that meet it.
    TuneToGoal,
    Export,
    /// Chart the next quantity that any set has.
    NextCurve,
    /// Let reward programs judge each mix, or stop them.
    TogglePrograms,
    /// Add a set of rows on which the mix is scored and tuned.
    AddSet,
    /// Choose a set to weigh or to remove.
    EditSets,
    /// Show the grid of prompts and scales in place of the rest of the Mixer, or go back.
    ToggleGrid,
    /// Ask for the sentences of a slider, and show what the base model does with them.
    DescribeSlider,
    /// Train the slider whose sentences are shown.
    TrainSlider,
    /// Write the experiment that distils the adapters into one.
    Fuse,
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
    /// Choose one of the two models.
    Choose(Side),
    /// Show all the metrics in place of the rows, or the rows again.
    ToggleMetrics,
    Probe,
    Edit,
}
