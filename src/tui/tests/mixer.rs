//! Tests of the Mixer view: its sliders, its preview, and saving the mix.

use crossterm::event::{Event as Input, KeyModifiers, MouseButton, MouseEvent, MouseEventKind};

use super::fixtures::{click_targets, frame, press, screen, send, training};
use crate::{
    config::{MixEntry, Selector},
    engine::protocol::{Command, SetFigures},
    eval::Quantity,
    tui::{
        click::ClickTarget,
        message::{Effect, Message},
        state::State,
        widget::chart::CurveLabel,
    },
};

fn saves(effects: Vec<Effect>) -> bool {
    effects.iter().any(|effect| matches!(effect, Effect::SaveMix(_)))
}

fn use_mouse(state: &mut State, kind: MouseEventKind, column: u16, row: u16) {
    let mouse = MouseEvent { kind, column, row, modifiers: KeyModifiers::NONE };
    send(state, Message::Input(Input::Mouse(mouse)));
}

#[test]
fn saving_asks_before_it_drops_an_adapter_that_the_user_did_not_remove() {
    let mut state = training();
    state.history.saved = Some(state.mixer_state.mix.clone());
    press(&mut state, "2");

    state.history.undo.push(state.mixer_state.mix.clone());
    state.mixer_state.mix.adapters.shift_remove("formal");
    assert!(saves(press(&mut state, "w")));

    state.history.undo.clear();
    assert!(!saves(press(&mut state, "w")));
    assert!(screen(&state, (80, 24)).contains("The saved mix has formal"));
    assert!(saves(press(&mut state, "y")));
}

#[test]
fn muting_an_adapter_outdates_its_curve_and_moving_it_does_not() {
    let mut state = training();
    press(&mut state, "2");
    let state_hash = state.mixer_state.curve_hash();

    press(&mut state, "H");
    assert_eq!(state.mixer_state.curve_hash(), state_hash);

    press(&mut state, "m");
    assert_ne!(state.mixer_state.curve_hash(), state_hash);
}

#[test]
fn slider_keys_move_the_handle_at_once_and_tell_the_worker() {
    let mut state = training();
    let slider = Selector::adapter("tidy");
    let steps = [
        ("2l", 0.85),
        ("hh", 0.75),
        ("L", 1.0),
        ("HH,", 0.49),
        (".", 0.5),
        ("0", 0.0),
        ("r", 1.0),
        ("=-7.5\n", -7.5),
        ("u", 1.0),
        ("U", -7.5),
    ];
    for (keys, expected) in steps {
        let effects = press(&mut state, keys);
        assert_eq!(state.mixer_state.mix.value(&slider), expected, "{keys}");
        let sent = Effect::Send(Command::MixerState(state.mixer_state.clone().into()));
        assert_eq!(effects.last(), Some(&sent), "{keys}");
    }

    press(&mut state, "=nan\n");
    assert!(screen(&state, (80, 24)).contains("must be a finite number"));

    press(&mut state, "\x1bf0f");
    assert_eq!(state.mixer_state.mix.settings(), ["tidy=-7.5", "tidy:*.v_proj=0.5", "formal=0"]);

    press(&mut state, "Gs");
    assert_eq!(state.mixer_state.mix.settings(), ["tidy=0", "tidy:*.v_proj=0.5", "formal=1"]);

    press(&mut state, "sg\nj\nj\njH");
    assert_eq!(state.mixer_state.mix.adapters[0].scales["model.layers.0.self_attn.q_proj"], 0.75);
}

#[test]
fn a_move_can_be_undone_after_one_that_changed_nothing() {
    let mut state = training();
    press(&mut state, "2rrlu");
    assert_eq!(state.mixer_state.mix.value(&Selector::adapter("tidy")), 1.0);
}

#[test]
fn a_result_for_an_older_position_is_not_shown_as_current() {
    let mut state = training();
    press(&mut state, "2");
    assert!(screen(&state, (80, 24)).contains("loss 0.24 · base 2.08"));

    press(&mut state, "l");
    let shown = screen(&state, (80, 24));
    assert!(shown.contains("computing…"));
    assert!(!shown.contains("0.24") && !shown.contains("0.875"));
}

#[test]
fn the_mouse_drags_a_slider() {
    let mut state = training();
    press(&mut state, "2");
    let target = ClickTarget::SliderTrack(Selector::adapter("tidy"));
    let track = click_targets(&state).iter().find(|clickable| clickable.target == target).unwrap().area;

    use_mouse(&mut state, MouseEventKind::Down(MouseButton::Left), track.x, track.y);
    assert_eq!(state.mixer_state.mix.adapters[0].scale, -1.0);

    use_mouse(&mut state, MouseEventKind::Drag(MouseButton::Left), 79, track.y);
    assert_eq!(state.mixer_state.mix.adapters[0].scale, 2.0);
}

#[test]
fn each_figure_can_be_charted_and_a_cut_length_says_so() {
    let mut state = training();
    press(&mut state, "2");
    let shown = screen(&state, (80, 24));
    for expected in ["2.080 → 0.240", "accuracy 0.125 → 0.875", "≥92 → 44.0", "0.410", "≥ some replies were cut"]
    {
        assert!(shown.contains(expected), "{expected}\n{shown}");
    }

    let mut charts = String::new();
    for quantity in [Quantity::Metric, Quantity::Length, Quantity::Drift, Quantity::Loss] {
        let effects = press(&mut state, "c");
        assert_eq!(state.mixer_state.charted, quantity);
        assert_eq!(effects.last(), Some(&Effect::Send(Command::MixerState(state.mixer_state.clone().into()))));
        if quantity == Quantity::Length {
            charts += &screen(&state, (80, 24));
        }
    }

    // The general prompts alone have no loss.
    state.worker.sets.remove(0);
    charts += &screen(&state, (80, 24));
    insta::assert_snapshot!("mixer_lengths_80x24", charts);
}

#[test]
fn every_adapters_slider_and_the_drift_are_in_view_at_80_by_24() {
    let mut state = training();
    state.worker.sets = [vec![state.worker.sets[0].clone(); 9], vec![state.worker.sets[1].clone()]].concat();
    press(&mut state, "2");
    assert!(screen(&state, (80, 24)).contains("0.410"));

    for count in 3..=10 {
        state.mixer_state.mix.adapters.insert(format!("extra{count}"), MixEntry::new("owner/extra"));
        let targets = click_targets(&state);
        let sliders = targets.iter().filter(|clickable| matches!(clickable.target, ClickTarget::SliderTrack(_)));
        assert_eq!(sliders.count(), count);
    }
}

#[test]
fn equal_curves_both_show_their_colour_and_their_letter() {
    let mut state = training();
    let twin = SetFigures { name: "twin".into(), ..state.worker.sets[0].clone() };
    state.worker.sets.insert(1, twin);
    press(&mut state, "2");

    let shown = frame(&state, (80, 24));
    for index in 0..2 {
        let colour = state.theme[CurveLabel::nth(index).role].fg;
        let mut cells = shown.content.iter().filter(|cell| Some(cell.fg) == colour);
        assert!(cells.any(|cell| cell.symbol().starts_with(|sign| ('⠁'..='⣿').contains(&sign))));
    }
    assert!(screen(&state, (80, 24)).contains("AB"));
}
