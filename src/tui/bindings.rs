//! The table that binds keys to actions.
//!
//! `BINDINGS` is the only list of keys. Key lookup, the footer, the help dialog, the command palette and the table in
//! docs/keys.md are all made from it.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::action::{Action, ChatAction, MixAction, QueueAction, ResultsAction, RunAction, SliderAction, View};
use crate::eval::Side;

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
            Self::Only(only) => only == view,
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
        bind(RESULTS, &[("f", Results(ResultsAction::Filter))], "wrong", "list all rows, the wrong ones, or the worse ones"),
        bind(RESULTS, &[("/", Filter)], "search", "search the rows"),
        bind(RESULTS, &[("[", Results(ResultsAction::Set(-1))), ("]", Results(ResultsAction::Set(1)))], "split", "the previous or next split or evaluation set"),
        bind(RESULTS, &[("c", Results(ResultsAction::ToggleMetrics))], "metrics", "show all metrics and the confusion table"),
        bind(RESULTS, &[("o", Results(ResultsAction::Choose(Side::Judged)))], "model", "choose the mix or checkpoint to judge"),
        bind(RESULTS, &[("b", Results(ResultsAction::Choose(Side::Baseline)))], "baseline", "choose the baseline to compare it with"),
        bind(RESULTS, &[("m", Results(ResultsAction::Probe))], "to mixer", "show the row in the Mixer"),
        bind(RESULTS, &[("e", Results(ResultsAction::Edit))], "edit", "open the row's line in $EDITOR"),
        bind(CHAT, &[("i", Chat(ChatAction::Write)), ("enter", Chat(ChatAction::Write))], "write", "write a message"),
        bind(CHAT, &[("c", Chat(ChatAction::Correct))], "correct", "correct the last reply"),
        bind(CHAT, &[("a", Chat(ChatAction::Append))], "add to data", "append the conversation to chat.jsonl"),
        bind(CHAT, &[("A", Chat(ChatAction::AppendPair))], "add as pair", "append a preference pair to chat-pairs.jsonl"),
        bind(CHAT, &[("b", Chat(ChatAction::ToggleBase))], "base", "show or hide the base model's reply"),
        bind(CHAT, &[("f", Chat(ChatAction::Again))], "", "generate the last reply again"),
        bind(CHAT, &[("d", Chat(ChatAction::RemoveTurn))], "take back", "take back the last message"),
        bind(CHAT, &[("n", Chat(ChatAction::Clear))], "new", "begin a new conversation"),
        // Unlike `Move`, `Scroll` counts lines back from the end, so up is positive.
        bind(CHAT, &[("pgup", Chat(ChatAction::Scroll(10))), ("pgdn", Chat(ChatAction::Scroll(-10)))], "", "scroll the conversation"),
        bind(Sliders, &[("←", Slider(By(-0.05))), ("→", Slider(By(0.05))), ("h", Slider(By(-0.05))), ("l", Slider(By(0.05)))], "adjust", "move the slider by 0.05"),
        bind(Sliders, &[("H", Slider(By(-0.25))), ("L", Slider(By(0.25)))], "", "move the slider by 0.25"),
        bind(Sliders, &[(",", Slider(By(-0.01))), (".", Slider(By(0.01)))], "", "move the slider by 0.01"),
        bind(Sliders, &[("0", Slider(To(0.0)))], "", "set the slider to 0"),
        bind(Sliders, &[("r", Slider(To(1.0)))], "", "set the slider back to 1"),
        bind(Sliders, &[("=", Slider(SliderAction::Type))], "", "type a value"),
        bind(Sliders, &[("m", Slider(SliderAction::Mute))], "mute", "turn the adapter off, or on again"),
        bind(Sliders, &[("s", Slider(SliderAction::Solo))], "", "apply only this adapter, or all again"),
        bind(Sliders, &[("w", Mix(MixAction::Save))], "save", "write the mix to mix.yaml"),
        bind(Sliders, &[("u", Mix(MixAction::Undo))], "", "undo"),
        bind(Sliders, &[("U", Mix(MixAction::Redo))], "", "redo"),
        bind(MIXER, &[("i", Mix(MixAction::Prompt))], "", "type a prompt"),
        bind(MIXER, &[("[", Mix(MixAction::Probe(-1))), ("]", Mix(MixAction::Probe(1)))], "", "the previous or next example"),
        bind(MIXER, &[("y", Mix(MixAction::TrainSlider))], "train this slider", "train the new slider whose sentences are shown"),
        bind(MIXER, &[("n", Mix(MixAction::DescribeSlider))], "new slider", "make a slider from a sentence or two"),
        bind(MIXER, &[("v", Mix(MixAction::ToggleGrid))], "grid", "the grid: several prompts at five scales"),
        bind(MIXER, &[("F", Mix(MixAction::Fuse))], "", "fuse the adapters into one, at their scales"),
        bind(MIXER, &[("o", Mix(MixAction::Add))], "add", "add an adapter or checkpoint"),
        bind(MIXER, &[("d", Slider(SliderAction::Remove))], "", "remove the adapter from the mix"),
        bind(MIXER, &[("f", Mix(MixAction::Swap))], "", "switch between two mixes, 1 and 2, to compare them"),
        bind(MIXER, &[("a", Mix(MixAction::Tune { layers: false }))], "auto-tune", "auto-tune: search for the scales with the lowest loss"),
        bind(MIXER, &[("A", Mix(MixAction::Tune { layers: true }))], "", "auto-tune a scale for each group of layers too"),
        bind(MIXER, &[("c", Mix(MixAction::NextCurve))], "", "chart the next figure: loss, metric, length or others"),
        bind(MIXER, &[("P", Mix(MixAction::TogglePrograms))], "", "run the reward programs, or stop running them"),
        bind(MIXER, &[("T", Mix(MixAction::TuneToGoal))], "", "auto-tune to a goal, within limits"),
        bind(MIXER, &[("O", Mix(MixAction::AddSet))], "add set", "add an evaluation set, to score and tune on"),
        bind(MIXER, &[("W", Mix(MixAction::EditSets))], "", "change a set's weight in tuning, or remove it"),
        bind(MIXER, &[("M", Mix(MixAction::SaveAs))], "", "save the mix under a name"),
        bind(MIXER, &[("b", Mix(MixAction::LoadNamed))], "", "bring back a named mix"),
        bind(MIXER, &[("e", Mix(MixAction::Export))], "export", "export the mix"),
        bind(Only(View::Graph), &[("/", Filter)], "search", "search the graph"),
        bind(Only(View::Targets), &[("/", Filter)], "search", "search the targets"),
        bind(Only(View::Data), &[("[", Split(-1)), ("]", Split(1)), ("s", Split(1))], "split", "the previous or next split"),
        bind(RUNS, &[("enter", Runs(RunAction::Attach))], "open", "open the run in the Train view"),
        bind(RUNS, &[("space", Runs(RunAction::Mark))], "mark", "mark the run, to compare"),
        bind(RUNS, &[("s", Runs(RunAction::Sort))], "sort", "sort by the next column"),
        bind(RUNS, &[("m", Runs(RunAction::Load))], "to mixer", "put one of its checkpoints in the Mixer"),
        bind(RUNS, &[("v", Runs(RunAction::Results))], "results", "see the results of one of its checkpoints"),
        bind(RUNS, &[("r", Runs(RunAction::Resume))], "resume", "resume the run"),
        bind(RUNS, &[("n", Runs(RunAction::Branch))], "new run", "start a new run from one of its checkpoints"),
        bind(RUNS, &[("K", Queue(QueueAction::Move(-1))), ("J", Queue(QueueAction::Move(1)))], "reorder", "move a queued run up or down"),
        bind(RUNS, &[("d", Queue(QueueAction::Cancel))], "cancel", "take a run out of the queue"),
        bind(Only(View::Config), &[("e", Edit)], "edit", "open the file in $EDITOR"),
        bind(Only(View::Config), &[("/", Filter)], "search", "search the keys and their descriptions"),
        bind(Only(View::Config), &[("a", Apply)], "apply", "apply the pending edits that the run can take"),
        bind(Navigation, &[("↑", Move(-1)), ("↓", Move(1)), ("k", Move(-1)), ("j", Move(1))], "move", "move up or down"),
        bind(Navigation, &[("pgup", Move(-10)), ("pgdn", Move(10))], "", "move by ten"),
        bind(Navigation, &[("g", Move(isize::MIN)), ("G", Move(isize::MAX)), ("home", Move(isize::MIN)), ("end", Move(isize::MAX))], "", "go to the top or the bottom"),
        bind(Navigation, &[("enter", ToggleExpanded)], "fold", "fold or unfold"),
        bind(Navigation, &[("←", Collapse), ("→", Expand), ("h", Collapse), ("l", Expand)], "", "fold or unfold a row that has no slider"),
        bind(Everywhere, &[
            ("1", ShowView(View::Train)), ("2", ShowView(View::Mixer)), ("3", ShowView(View::Graph)), ("4", ShowView(View::Targets)),
            ("5", ShowView(View::Data)), ("6", ShowView(View::Runs)), ("7", ShowView(View::Config)), ("8", ShowView(View::Chat)),
            ("9", ShowView(View::Results)),
        ], "", "go to a view"),
        bind(Everywhere, &[("tab", CycleView(1)), ("shift-tab", CycleView(-1))], "views", "the next or previous view"),
        bind(Everywhere, &[("t", Train)], "train", "start a training run"),
        bind(Everywhere, &[("p", Pause)], "pause", "pause the run, or go on"),
        bind(Everywhere, &[("x", Stop)], "stop", "save the run and stop it"),
        bind(Everywhere, &[("R", ResumeShown)], "resume", "resume the run that is shown"),
        bind(Everywhere, &[("N", Restart)], "", "stop the run, and start one with the edited config"),
        bind(Everywhere, &[("Q", Queue(QueueAction::Add))], "queue", "queue the config, or a grid of values"),
        bind(Everywhere, &[("z", ToggleReasoning)], "", "unfold or fold the reasoning of replies"),
        bind(Everywhere, &[("S", Serve)], "", "serve the mix over OpenAI's API, or stop serving"),
        bind(Everywhere, &[("", TrainAnyway)], "", "train anyway, whatever the memory estimate"),
        bind(Everywhere, &[("esc", Cancel)], "", "cancel a task or a reply; clear a search or prompt"),
        bind(Everywhere, &[(":", Palette)], "commands", "the command palette"),
        bind(Everywhere, &[("!", Messages)], "", "recent messages"),
        bind(Everywhere, &[("", Themes)], "", "choose a theme"),
        bind(Everywhere, &[("?", Help)], "help", "help"),
        bind(Everywhere, &[("q", Quit), ("ctrl-c", Quit)], "quit", "quit; a run can go on training"),
        bind(Everywhere, &[("ctrl-z", Suspend)], "", "suspend"),
        bind(Everywhere, &[("ctrl-l", Redraw)], "", "redraw the screen"),
    ]
};

impl Binding {
    /// The action of its first key, which a click on its hint runs.
    pub fn action(&self) -> Action {
        let (_, action) = self.keys[0];
        action
    }

    /// All its keys, as the help and the manual list them.
    pub fn label(&self) -> String {
        // The keys of the views are written as a range, such as `1–9`.
        if let [(first, Action::ShowView(_)), .., (last, _)] = self.keys {
            return format!("{first}–{last}");
        }
        let names: Vec<_> = self.keys.iter().map(|(name, _)| *name).collect();
        names.join(" ")
    }

    /// Its first key, or its first two if they are opposites such as `←→`, as the footer shows it.
    pub fn short_label(&self) -> String {
        let (first, first_action) = self.keys[0];
        let is_one_character = first.chars().count() == 1;
        if let Some(&(second, second_action)) = self.keys.get(1)
            && second_action != first_action
            && is_one_character
        {
            return format!("{first}{second}");
        }
        first.into()
    }
}

/// The name of a key in `BINDINGS`, such as `ctrl-c` or `pgup`. It is `None` for a key that cannot be bound.
pub fn key_name(key: KeyEvent) -> Option<String> {
    if key.modifiers.contains(KeyModifiers::ALT) {
        return None;
    }
    if let KeyCode::Char(letter) = key.code
        && key.modifiers.contains(KeyModifiers::CONTROL)
    {
        return Some(format!("ctrl-{letter}"));
    }

    let name = match key.code {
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
    for binding in BINDINGS {
        if !binding.scope.applies_in(view) {
            continue;
        }
        for &(name, action) in binding.keys {
            if name == key {
                return Some(action);
            }
        }
    }
    None
}
