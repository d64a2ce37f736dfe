//! Tests of goals and of the search, on figures that are formulas of two scales.

use super::{
    goal::{Aim, Bound, Goal, Limit, Term},
    job::PASSES_PER_ROW_AND_KNOB,
    ledger::{Ledger, Need, Point, Reading},
    plan::{Limited, Plan, Weighted},
    search::{Search, SearchState},
};
use crate::{
    config::{Mix, MixEntry, Selector},
    eval::{Observations, Quantity},
};

/// About the passes of training two adapters for 48 steps of 8 rows, if a step costs three forward passes.
const TRAINING_PASSES: usize = 2 * 48 * 8 * 3;

fn of_rows(sample: usize, quantity: Quantity, passes_per_row: usize) -> Reading {
    let name = quantity.to_string();
    Reading { sample, quantity, set: "val".into(), name, is_general: false, sizes: [4, 4, 24, 64], passes_per_row }
}

fn of_general(quantity: Quantity, passes_per_row: usize) -> Reading {
    Reading { is_general: true, sizes: [4, 0, 4, 12], ..of_rows(2, quantity, passes_per_row) }
}

fn scales(mix: &Mix) -> [f64; 2] {
    ["a", "b"].map(|name| mix.adapters[name].scale)
}

/// Searches from `a` and `b` at 1 to the end. `formula` gives what is needed at two scales.
fn search(plan: &Plan, formula: impl Fn(&Need, [f64; 2]) -> f64) -> SearchState {
    let mut mix = Mix::default();
    mix.adapters.extend(["a", "b"].map(|name| (name.to_owned(), MixEntry::new(name))));
    let search = Search {
        start: Point::new(mix),
        adapters: vec![vec![Selector::adapter("a")], vec![Selector::adapter("b")]],
        layer_groups: Vec::new(),
        passes_per_knob: if plan.limits.is_empty() { None } else { Some(PASSES_PER_ROW_AND_KNOB * 32) },
    };

    let mut ledger = Ledger::default();
    loop {
        let state = search.state(plan, &ledger).unwrap();
        if state.needs.is_empty() {
            return state;
        }
        for need in &state.needs {
            assert!(need.place.part < 3, "the search has looked at the held-out rows");
            let mut observations = Observations::default();
            observations.insert_value(need.quantity, Some(formula(need, scales(&need.mix))));
            ledger.record(need.place.clone(), &[need.quantity], &observations);
        }
    }
}

#[test]
fn a_goal_is_an_aim_and_limits_and_what_could_mean_two_things_is_refused() {
    let term = |set: Option<&str>, name: &str| Term { set: set.map(String::from), name: name.into() };
    let expected = Goal {
        aim: Some(Aim { term: term(None, "length"), is_maximised: false }),
        limits: vec![
            Limit { term: term(Some("v1.2"), "accuracy"), bound: Bound::Keep(95.0) },
            Limit { term: term(None, "drift"), bound: Bound::AtMost(0.1) },
        ],
    };
    assert_eq!("min length, keep 95% of v1.2.accuracy,drift<=0.1".parse::<Goal>().unwrap(), expected);

    let refused = [
        "",
        "min",
        "shortest",
        "min length, max metric",
        "min length drift <= 1",
        "accuracy >= 95%",
        "drift <= nan",
        "keep 0.95% of metric",
        "keep metric",
    ];
    for text in refused {
        assert!(text.parse::<Goal>().is_err(), "{text}");
    }
}

#[test]
fn the_lowest_loss_of_two_sets_is_found_in_half_the_passes_of_training() {
    let aim = (0..2).map(|sample| Weighted { reading: of_rows(sample, Quantity::Loss, 1), factor: 1.0 }).collect();
    let state = search(&Plan { aim, ..Plan::default() }, |need, [a, b]| {
        // The start is near a worse local minimum, and far from 0 the loss is not finite.
        let near_start = 0.6 + (a - 1.1).powi(2) + (b - 1.1).powi(2);
        let lowest = 0.2 + 2.0 * (a - 0.7).powi(2) + 2.0 * (b + 0.2).powi(2);
        let offset_of_rows = 0.1 * (need.place.part + need.place.sample) as f64;
        if a + b > 2.9 { f64::NAN } else { near_start.min(lowest) + offset_of_rows }
    });

    let [a, b] = scales(&state.best.mix);
    assert!((a - 0.7).abs() < 0.04 && (b + 0.2).abs() < 0.04, "{a} {b}");
    assert!(state.passes < TRAINING_PASSES / 2, "{}", state.passes);
}

#[test]
fn the_shortest_replies_keep_a_share_of_the_score_that_the_tasks_adapter_has_alone() {
    let plan = Plan {
        aim: vec![Weighted { reading: of_general(Quantity::Length, 12), factor: 1.0 }],
        limits: vec![Limited { reading: of_rows(0, Quantity::Metric, 2), bound: Bound::Keep(95.0) }],
        ..Plan::default()
    };
    let state = search(&plan, |need, [a, b]| match need.quantity {
        Quantity::Length => 80.0 - 35.0 * b,
        // The first rows are harder than the others.
        _ => 0.8 - 0.5 * (a - 1.0).powi(2) - 0.06 * b * b - if need.place.part < 2 { 0.2 } else { 0.0 },
    });

    assert_eq!(scales(&state.references[0].mix), [1.0, 0.0]);
    assert!(state.meets_limits && scales(&state.best.mix) == [1.0, 0.75], "{}", state.best.key);
    assert!(state.passes < TRAINING_PASSES * 2 / 3, "{}", state.passes);
}

#[test]
fn a_search_finds_its_way_into_a_limit_and_over_a_flat_accuracy_or_says_that_it_has_not() {
    let within = |drift: f64| {
        let plan = Plan {
            aim: vec![Weighted { reading: of_rows(0, Quantity::Metric, 2), factor: -1.0 }],
            tie_breaker: vec![Weighted { reading: of_rows(0, Quantity::Loss, 1), factor: 1.0 }],
            limits: vec![Limited { reading: of_general(Quantity::Drift, 3), bound: Bound::AtMost(drift) }],
        };
        search(&plan, |need, [a, b]| match need.quantity {
            Quantity::Drift => 0.4 * a * a + 0.9 * b * b,
            Quantity::Loss => 2.0 - a,
            _ => (a - 0.4).max(0.0),
        })
    };

    let state = within(0.1);
    assert!(state.meets_limits && scales(&state.best.mix) == [0.5, 0.0], "{}", state.best.key);
    assert!(state.passes < TRAINING_PASSES * 2 / 3, "{}", state.passes);

    let state = within(-1.0);
    assert!(!state.meets_limits && scales(&state.best.mix) == [0.0, 0.0], "{}", state.best.key);
}
