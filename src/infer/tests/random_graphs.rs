//! Tests that a random graph.yaml is refused, or gives a model that decodes correctly.

use std::cell::Cell;

use proptest::{prelude::*, test_runner::TestRunner};
use serde_json::{Value, json};

use super::{IDS, cached_decoding_matches_full_pass, logits};
use crate::{
    config::{Experiment, Quantize, Step},
    error::Result,
    infer::AdaptedModel,
    model::Model,
    ops::{Compute, agreement::difference},
    report::Silent,
    testing::{experiment, seeded},
};

fn linear(width: usize) -> Value {
    json!({"linear": {"input": width, "output": width}})
}

fn router(name: &str) -> Value {
    json!({name: {"width": 8, "branches": 2}})
}

/// A few steps around the parts `a` and `b`. `flag` chooses between two forms of one `kind`.
fn steps_around(kind: usize, a: Value, b: Value, flag: bool) -> Vec<Value> {
    let tag = if flag { "p" } else { "q" };
    let steps = match kind {
        0 => json!([{"through": a}, {"tag": tag}]),
        1 | 2 => json!([{"also": a}]),
        3 => json!([{"fork": a}, {"tag": tag}, {"through": "state_add"}, {"using": [tag]}]),
        4 => json!([{"split": [a, b]}, {"merge": "mean"}]),
        5 => json!([{"through": "state_add"}, {"using": [tag]}]),
        6 | 7 => json!([{"loop": {"body": a, "for_n": 2}}]),
        8 => json!([{"loop": {"body": a, "until_cond": {"threshold_halt": 1.0}, "max": 2}}]),
        9 => json!([{"gate": {"router": router("softmax_router"), "branches": [a, b]}}]),
        10 if flag => json!([{"switch": {"router": {"fixed_router": 1}, "branches": [a, b]}}]),
        10 => json!([{"switch": {"router": router("argmax_router"), "branches": [a, b]}}]),
        11 => json!([{"map": {"body": a, "batched": flag}}]),
        12 => json!([{"map": {"body": a, "slices": 2, "batched": flag}}]),
        _ => json!([{"split": [a, b]}, {"tag_group": tag}]),
    };
    serde_json::from_value(steps).unwrap()
}

fn through(part: Value) -> Step {
    Step::Through(serde_json::from_value(part).unwrap())
}

/// Random graph.yaml steps over hidden states of width 8. Some have mismatched shapes, and some would let a token see
/// later ones.
fn random_steps() -> impl Strategy<Value = Vec<Step>> {
    let leaves = vec![
        linear(8),
        linear(8),
        linear(4),
        json!({"attention": {"width": 8, "heads": 2}}),
        json!({"attention": {"width": 4, "heads": 1}}),
        json!("tanh"),
        json!({"rms_norm": {"width": 8}}),
    ];
    let parts = prop::sample::select(leaves).prop_recursive(3, 12, 3, |part| {
        let choices = (0..14usize, part.clone(), part, any::<bool>());
        let steps = choices.prop_map(|(kind, a, b, flag)| steps_around(kind, a, b, flag));
        prop::collection::vec(steps, 1..3).prop_map(|lists| Value::Array(lists.concat()))
    });

    parts.prop_map(|middle| {
        let embedding = json!({"embedding": {"count": 257, "width": 8}});
        let head = json!({"linear": {"input": 8, "output": 257}});
        vec![through(embedding), through(middle), through(head)]
    })
}

fn model_on_cpu(experiment: &Experiment) -> Result<AdaptedModel> {
    let model = Model::over(None, experiment)?;
    model.bind(&Compute::cpu(), Quantize::None, 1, &Silent)?;
    Ok(AdaptedModel::new(model))
}

/// Whether the logits of the first tokens stay the same when the later tokens are changed.
fn is_causal(adapted: &AdaptedModel) -> bool {
    let changed_ids = [&IDS[..9], &[1; 11]].concat();
    let original = logits(adapted, &IDS).narrow(0, 0, 9).unwrap();
    let changed = logits(adapted, &changed_ids).narrow(0, 0, 9).unwrap();
    difference(&original, &changed).unwrap() < 1e-5
}

#[test]
fn any_flow_is_refused_or_is_a_causal_model_that_decodes_as_its_full_pass() {
    let accepted = Cell::new(0);
    let template = experiment("llama", &[]);
    let outcome = TestRunner::new(seeded(400)).run(&random_steps(), |steps| {
        let mut experiment = template.clone();
        experiment.graph = Some(steps);
        let Ok(adapted) = model_on_cpu(&experiment) else {
            return Ok(());
        };

        accepted.update(|count| count + 1);
        prop_assert!(is_causal(&adapted));
        prop_assert!(cached_decoding_matches_full_pass(&adapted));
        Ok(())
    });

    let accepted = accepted.get();
    assert!(outcome.is_ok() && (80..380).contains(&accepted), "{outcome:?}, with {accepted} accepted");
}
