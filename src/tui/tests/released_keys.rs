//! The keys of the first release, each of which must keep its meaning in the views that that release had.

use crate::tui::{
    action::{Action::*, MixAction, RunAction, SliderAction, View},
    bindings::lookup,
};

#[test]
fn every_released_key_keeps_its_action() {
    let views = &View::ALL[..7];
    let by = |amount| Slider(SliderAction::By(amount));
    let without_sliders = [View::Train, View::Graph, View::Data, View::Runs, View::Config];
    #[rustfmt::skip]
    let released: [(&[View], &[(&str, _)]); 9] = [
        (&[View::Mixer, View::Targets], &[
            ("← h", by(-0.05)), ("→ l", by(0.05)), ("H", by(-0.25)), ("L", by(0.25)), (",", by(-0.01)), (".", by(0.01)),
            ("0", Slider(SliderAction::To(0.0))), ("r", Slider(SliderAction::To(1.0))), ("=", Slider(SliderAction::Type)),
            ("m", Slider(SliderAction::Mute)), ("s", Slider(SliderAction::Solo)), ("w", Mix(MixAction::Save)),
            ("u", Mix(MixAction::Undo)), ("U", Mix(MixAction::Redo)), ("enter", ToggleExpanded),
        ]),
        (&[View::Mixer], &[
            ("i", Mix(MixAction::Prompt)), ("[", Mix(MixAction::Probe(-1))), ("]", Mix(MixAction::Probe(1))),
            ("o", Mix(MixAction::Add)), ("d", Slider(SliderAction::Remove)), ("f", Mix(MixAction::Swap)),
            ("a", Mix(MixAction::Tune { layers: false })), ("A", Mix(MixAction::Tune { layers: true })), ("e", Mix(MixAction::Export)),
        ]),
        (&[View::Graph, View::Targets], &[("/", Filter), ("enter", ToggleExpanded)]),
        (&[View::Data], &[("s", Split(1))]),
        (&[View::Runs], &[
            ("enter", Runs(RunAction::Attach)), ("space", Runs(RunAction::Mark)), ("s", Runs(RunAction::Sort)),
            ("m", Runs(RunAction::Load)), ("r", Runs(RunAction::Resume)), ("n", Runs(RunAction::Branch)),
        ]),
        (&[View::Config], &[("e", Edit), ("a", Apply)]),
        (&without_sliders, &[("← h", Collapse), ("→ l", Expand)]),
        (views, &[
            ("↑ k", Move(-1)), ("↓ j", Move(1)), ("pgup", Move(-10)), ("pgdn", Move(10)), ("g home", Move(isize::MIN)),
            ("G end", Move(isize::MAX)), ("tab", CycleView(1)), ("shift-tab", CycleView(-1)), ("t", Train), ("p", Pause),
            ("x", Stop), ("R", ResumeShown), ("N", Restart), ("esc", Cancel), (":", Palette), ("!", Messages), ("?", Help),
            ("q ctrl-c", Quit), ("ctrl-z", Suspend), ("ctrl-l", Redraw),
        ]),
        (views, &[
            ("1", ShowView(View::Train)), ("2", ShowView(View::Mixer)), ("3", ShowView(View::Graph)), ("4", ShowView(View::Targets)),
            ("5", ShowView(View::Data)), ("6", ShowView(View::Runs)), ("7", ShowView(View::Config)),
        ]),
    ];

    for (views, bindings) in released {
        for (keys, action) in bindings {
            for key in keys.split(' ') {
                for &view in views {
                    assert_eq!(lookup(key, view), Some(*action), "{key} in {view:?}");
                }
            }
        }
    }
}
