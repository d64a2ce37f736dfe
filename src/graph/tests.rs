//! Tests each kind of step against the same computation in plain candle, then the errors of `build`, the hashes and the
//! printed tree.

use std::sync::Arc;

use candle_core::{D, DType, Device, Tensor, Var};

use super::*;
use crate::{
    error::Result,
    modules,
    nn::*,
    ops::{Compute, Noise, agreement::difference},
    random::Key,
    sequence,
    testing::random,
};

type Plain = candle_core::Result<Tensor>;

fn linear(name: &str) -> Linear {
    Linear::new(name, 4, 4).bias(false)
}

/// A graph's linear layers, as plain candle code.
struct PlainLayers(Vec<Parameter>);

impl PlainLayers {
    fn get(&self, name: &str) -> Option<Tensor> {
        let parameter = self.0.iter().find(|parameter| parameter.name() == name)?;
        Some(parameter.tensor().unwrap())
    }

    fn apply(&self, name: &str, x: &Tensor) -> Plain {
        let weight = self.get(&format!("{name}.weight")).unwrap();
        let y = x.contiguous()?.matmul(&weight.t()?)?;
        match self.get(&format!("{name}.bias")) {
            Some(bias) => y.broadcast_add(&bias),
            None => Ok(y),
        }
    }
}

/// Asserts that `ours`, which calls the graph, and `plain` give the same values and gradients.
fn assert_calls_match(
    flow: FlowBuilder,
    ours: impl Fn(&Graph, &Tensor, &mut Context) -> Result<Tensor>,
    plain: impl Fn(&PlainLayers, &Tensor) -> Plain,
) {
    let graph = flow.build().unwrap();
    let x = Var::from_tensor(&random(1, &[3, 4])).unwrap();
    let mut variables = graph.initialize(2, &Device::Cpu).unwrap();
    variables.push(x.clone());

    let mut cx = Context::training(&Device::Cpu, 0);
    let y = ours(&graph, &x, &mut cx).unwrap();
    let expected = plain(&PlainLayers(graph.parameters()), &x).unwrap();
    assert!(difference(&expected, &y).unwrap() < 1e-5, "values of\n{graph:?}");

    let found = cx.backward(&y.sqr().unwrap()).unwrap();
    let autograd = expected.sqr().unwrap().backward().unwrap();
    for variable in &variables {
        match (autograd.get(variable), found.get(variable)) {
            (Some(expected), Some(found)) => {
                assert!(difference(expected, found).unwrap() < 1e-5, "gradients of\n{graph:?}");
            }
            (expected, found) => assert_eq!(expected.is_some(), found.is_some(), "gradients of\n{graph:?}"),
        }
    }
}

fn assert_matches_plain(flow: FlowBuilder, plain: impl Fn(&PlainLayers, &Tensor) -> Plain) {
    assert_calls_match(flow, |graph, x, cx| graph.forward(x, cx), plain);
}

#[test]
fn through_also_and_nesting() {
    assert_matches_plain(FlowBuilder::from(linear("a")).also(sequence![linear("b"), Activation::Tanh]), |w, x| {
        let h = w.apply("a", x)?;
        &h + w.apply("b", &h)?.tanh()?
    });
}

#[test]
fn a_fork_leaves_the_stream_and_its_tag_names_the_side() {
    assert_matches_plain(
        FlowBuilder::new().fork(linear("a")).tag("side").through(linear("b")).through(StateAdd).using(["side"]),
        |w, x| w.apply("b", x)? + w.apply("a", x)?,
    );
}

#[test]
fn branches_merge_and_a_group_stands_for_all_of_them() {
    let open = || FlowBuilder::new().split([linear("a"), linear("b")]).tag_group("g");
    assert_matches_plain(open().merge(Merge::Mean), |w, x| (w.apply("a", x)? + w.apply("b", x)?)? / 2.0);
    assert_matches_plain(open().merge(Merge::Add).through(StateAdd).using(["g", "g_1"]), |w, x| {
        (w.apply("a", x)? * 2.0)? + (w.apply("b", x)? * 3.0)?
    });
}

#[test]
fn using_reaches_each_branch_a_loops_body_and_a_router() {
    let start = || FlowBuilder::new().tag("x").through(linear("a"));
    assert_matches_plain(start().split([StateAdd, StateAdd]).using(["x"]).merge(Merge::Add), |w, x| {
        (w.apply("a", x)? + x)? * 2.0
    });
    assert_matches_plain(start().loop_body(StateAdd).for_n(3).using(["x"]), |w, x| w.apply("a", x)? + (x * 3.0)?);
    assert_matches_plain(start().gate(SigmoidRouter::new("r", 4, 2), [Identity, Identity]).using(["x"]), |w, x| {
        let h = w.apply("a", x)?;
        let scores = w.apply("r", &(&h + x)?)?;
        let weights = (scores.neg()?.exp()? + 1.0)?.recip()?;
        h.broadcast_mul(&weights.sum_keepdim(1)?)
    });
}

#[test]
fn more_inputs_come_in_order_or_from_using() {
    let inner = || FlowBuilder::new().input(["p", "q"]).through(linear("a")).through(StateAdd).using(["q"]);
    assert_calls_match(
        inner(),
        |graph, x, cx| graph.forward_with(x, &[x.cos()?, x.sin()?], cx),
        |w, x| w.apply("a", x)? + x.sin()?,
    );

    let outer = |before, after| {
        FlowBuilder::new().tag(before).through(linear("b")).tag(after).through(inner()).using([before, after])
    };
    assert_matches_plain(outer("q", "p"), |w, x| w.apply("a", &w.apply("b", x)?)? + x);
    assert_matches_plain(outer("first", "second"), |w, x| w.apply("a", &w.apply("b", x)?)? + w.apply("b", x)?);
}

/// Calls a graph, then `between`, then the graph again.
fn twice(between: fn(&Graph)) -> impl Fn(&Graph, &Tensor, &mut Context) -> Result<Tensor> {
    move |graph, x, cx| {
        graph.forward(x, cx)?;
        between(graph);
        graph.forward(x, cx)
    }
}

#[test]
fn a_forward_reference_reads_the_previous_call_until_detached_or_reset() {
    let cell = || FlowBuilder::from(FlowBuilder::from(StateAdd).using(["h"]).through(linear("a")).tag("h"));
    assert_calls_match(cell(), twice(|_| {}), |w, x| w.apply("a", &(x + w.apply("a", x)?)?));
    assert_calls_match(cell(), twice(Graph::detach_state), |w, x| w.apply("a", &(x + w.apply("a", x)?.detach())?));
    assert_calls_match(cell(), twice(Graph::reset_state), |w, x| w.apply("a", x));
}

/// Applies the layer `a` this many times, in plain candle.
fn passes(count: usize) -> impl Fn(&PlainLayers, &Tensor) -> Plain {
    move |w, x| {
        let mut stream = x.clone();
        for _ in 0..count {
            stream = w.apply("a", &stream)?;
        }
        Ok(stream)
    }
}

#[test]
fn loops_share_weights_and_halt_before_or_after_a_pass() {
    let body = || FlowBuilder::new().loop_body(linear("a"));
    assert_matches_plain(body().for_n(3), passes(3));
    assert_matches_plain(body().while_cond(ThresholdHalt::new(-9.0), 4), passes(0));
    assert_matches_plain(body().until_cond(ThresholdHalt::new(-9.0), 4), passes(1));
    assert_matches_plain(body().while_cond(ThresholdHalt::new(9.0), 4), passes(4));
    assert_matches_plain(body().until_cond(LearnedHalt::new("h", 4), 4), |w, x| {
        let mut stream = w.apply("a", x)?;
        for _ in 1..4 {
            let score: f32 = w.apply("h", &stream)?.mean_all()?.to_scalar()?;
            if score > 0.0 {
                break;
            }
            stream = w.apply("a", &stream)?;
        }
        Ok(stream)
    });
}

#[test]
fn a_switch_runs_one_branch() {
    assert_matches_plain(FlowBuilder::new().switch(FixedRouter::new(1), [linear("a"), linear("b")]), |w, x| {
        w.apply("b", x)
    });

    let learned = FlowBuilder::new().switch(ArgmaxRouter::new("r", 4, 2), [linear("0"), linear("1")]);
    assert_matches_plain(learned, |w, x| {
        let branch: u32 = w.apply("r", x)?.mean(0)?.argmax(0)?.to_scalar()?;
        w.apply(&branch.to_string(), x)
    });

    let graph = FlowBuilder::new().switch(Identity, [Identity, Identity]).build().unwrap();
    let two = Tensor::new(&[2f32], &Device::Cpu).unwrap();
    let error = graph.forward(&two, &mut Context::inference(&Device::Cpu)).unwrap_err();
    assert_eq!(error.to_string(), "a switch's router chose branch 2, and the branches are 0 to 1");
}

#[test]
fn a_gate_weighs_its_branches() {
    let flow = FlowBuilder::new().gate(SoftmaxRouter::new("r", 4, 2), modules![linear("a"), Identity]);
    assert_matches_plain(flow, |w, x| {
        let weights = candle_nn::ops::softmax(&w.apply("r", x)?, D::Minus1)?;
        let first = w.apply("a", x)?.broadcast_mul(&weights.narrow(1, 0, 1)?)?;
        let second = x.broadcast_mul(&weights.narrow(1, 1, 1)?)?;
        first + second
    });
}

/// Subtracts the mean of all that it is given, which shows what one call sees.
struct SubtractMean;

impl Module for SubtractMean {
    fn forward(&self, x: &Tensor, _: &mut Context) -> Result<Tensor> {
        Ok(x.broadcast_sub(&x.mean_all()?)?)
    }
}

/// Applies the layer `s` to each half of the width, in plain candle.
fn halves(w: &PlainLayers, x: &Tensor) -> Plain {
    let left = w.apply("s", &x.narrow(1, 0, 2)?)?;
    let right = w.apply("s", &x.narrow(1, 2, 2)?)?;
    Tensor::cat(&[left, right], 1)
}

#[test]
fn maps_see_one_part_at_a_time_unless_batched() {
    let by_row = |x: &Tensor| x.broadcast_sub(&x.mean_keepdim(1)?);
    let start = || FlowBuilder::new().tag("x").through(linear("a"));
    assert_matches_plain(start().map(SubtractMean).each(), |w, x| by_row(&w.apply("a", x)?));
    assert_matches_plain(start().map(SubtractMean).over("x"), |_, x| by_row(x));
    assert_matches_plain(start().map(SubtractMean).batched().over("x"), |_, x| x.broadcast_sub(&x.mean_all()?));

    assert_matches_plain(FlowBuilder::new().map(Linear::new("s", 2, 3)).slices(2), halves);
    assert_matches_plain(FlowBuilder::new().map(Linear::new("s", 2, 3)).batched().slices(2), halves);
}

/// A user's module with a ready one inside it, between plain candle operations.
struct WrappedLinear(Arc<Linear>);

impl Module for WrappedLinear {
    fn forward(&self, x: &Tensor, cx: &mut Context) -> Result<Tensor> {
        Ok((self.0.forward(&x.sin()?, cx)? * x)?)
    }

    fn children(&self) -> Vec<Arc<dyn Module>> {
        vec![self.0.clone()]
    }
}

#[test]
fn a_users_module_mixes_plain_candle_with_ready_modules() {
    assert_matches_plain(FlowBuilder::from(linear("a")).also(WrappedLinear(Arc::new(linear("b")))), |w, x| {
        let h = w.apply("a", x)?;
        &h + (w.apply("b", &h.sin()?)? * &h)?
    });
}

/// The gradients of `variables` from one pass of the graph in `cx`.
fn gradients(graph: &Graph, variables: &[Var], mut cx: Context) -> Vec<Vec<Vec<f32>>> {
    let y = graph.forward(&random(1, &[5, 4]), &mut cx).unwrap();
    let found = cx.backward(&y.sqr().unwrap()).unwrap();
    variables.iter().map(|variable| found.get(variable).unwrap().to_vec2().unwrap()).collect()
}

#[test]
fn checkpointing_repeats_dropout_and_changes_no_bit() {
    let layer =
        || FlowBuilder::new().layer().also(sequence![Dropout::new(0.5), Attention::new("a", 4, 2), SubtractMean]);
    let graph = FlowBuilder::new().loop_body(layer()).for_n(2).through(layer()).build().unwrap();
    let variables = graph.initialize(0, &Device::Cpu).unwrap();
    let training = || Context::new(&Compute::cpu(), Some(Arc::new(Noise::new(Key(5)))));

    let recomputed = gradients(&graph, &variables, training().with_checkpointing());
    let stored = gradients(&graph, &variables, training());
    assert_eq!(recomputed, stored);
}

/// The share of an input of ones that the graph does not set to zero.
fn share_kept(graph: &Graph, mut cx: Context) -> f32 {
    let ones = Tensor::ones((40, 100), DType::F32, &Device::Cpu).unwrap();
    let y = graph.forward(&ones, &mut cx).unwrap();
    y.sign().unwrap().mean_all().unwrap().to_scalar().unwrap()
}

#[test]
fn dropout_differs_by_node_and_pass_and_is_off_outside_training() {
    let two_nodes = sequence![Dropout::new(0.5), Dropout::new(0.5)].unwrap();
    let two_passes = FlowBuilder::new().loop_body(Dropout::new(0.5)).for_n(2).build().unwrap();
    for graph in [two_nodes, two_passes] {
        assert!((share_kept(&graph, Context::training(&Device::Cpu, 1)) - 0.25).abs() < 0.04);
        assert_eq!(share_kept(&graph, Context::inference(&Device::Cpu)), 1.0);
    }
}

#[test]
fn build_names_the_first_mistake_and_its_step() {
    let new = FlowBuilder::new;
    let open = || FlowBuilder::new().split([Identity, Identity]);

    let mut nested = new();
    for _ in 0..64 {
        nested = FlowBuilder::from(nested);
    }
    let mut doubled = Identity.into_module();
    for _ in 0..17 {
        doubled = sequence![doubled.clone(), doubled].into_module();
    }

    for (flow, expected) in [
        (open().through(Identity).merge(Merge::Add), "step 2 (`through`): 2 branches are open"),
        (open().tag("t"), "step 2 (`tag`): 2 branches are open"),
        (open(), "step 2 (`build`): 2 branches are open"),
        (new().merge(Merge::Add), "step 1 (`merge`): there are no open branches"),
        (new().tag_group("g"), "step 1 (`tag_group`): there are no open branches"),
        (new().split([Identity]), "two or more branches"),
        (new().gate(Identity, [Identity]), "two or more branches"),
        (new().tag("t").through(Identity).tag("t"), "step 3 (`tag`): the name `t` is used twice"),
        (new().input(["g_1"]).split([Identity, Identity]).tag_group("g"), "the name `g_1` is used twice"),
        (new().using(["t"]), "step 1 (`using`): there is no module just before it"),
        (new().tag("t").through(linear("a")).using(["t"]), "`a` takes no named inputs"),
        (new().tag("state").through(StateAdd).using(["stat"]), "nothing is tagged `stat`; did you mean `state`?"),
        (new().map(Identity).over("t").tag("t"), "nothing before it is tagged `t`"),
        (new().through(new().input(["a"])), "declares 1 extra input, but `using` hands it 0"),
        (new().loop_body(Identity).for_n(0), "at least one pass"),
        (new().loop_body(new().loop_body(Identity).for_n(101)).for_n(100), "10100 passes"),
        (new().also(Linear::new("a", 4, 5)), "differ in width: 4 and 5"),
        (
            new().gate(SoftmaxRouter::new("r", 4, 3), [Identity, Identity]),
            "has 2 branches, but its router gives 3 weights",
        ),
        (new().through(linear("a")).map(Identity).slices(3), "a width of 4 cannot be cut into 3 equal slices"),
        (new().through(Dropout::new(1.0)), "step 1 (`through`): a dropout rate"),
        (new().switch(FixedRouter::new(2), [Identity, Identity]), "chooses branch 2, and the branches are 0 to 1"),
        (
            new().fork(Linear::new("a", 4, 3)).tag("t").through(StateAdd).using(["t"]),
            "step 4 (`using`): the step's input and `t` differ in width: 4 and 3",
        ),
        (
            new().through(linear("a")).through(sequence![Embedding::new("e", 9, 4)]),
            "takes token ids, but gets a width of 4",
        ),
        (nested, "nest more than 64 deep"),
        (new().through(doubled), "more than 100000 nodes"),
    ] {
        let message = flow.build().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

fn hash_of_loop_and_split(label: &str, passes: usize, merge: Merge) -> u64 {
    let flow = FlowBuilder::new().label(label).loop_body(linear("a")).for_n(passes).split([Identity, Identity]);
    flow.merge(merge).build().unwrap().structural_hash()
}

#[test]
fn the_hash_covers_structure_and_not_labels() {
    let hash = hash_of_loop_and_split;
    assert_eq!(hash("one", 2, Merge::Add), hash("other", 2, Merge::Add));
    assert_ne!(hash("one", 2, Merge::Add), hash("one", 3, Merge::Add));
    assert_ne!(hash("one", 2, Merge::Add), hash("one", 2, Merge::Mean));
}

#[test]
fn the_hash_covers_tags_and_a_side_branch_that_nothing_uses() {
    let hash = |rate, tag| FlowBuilder::new().fork(Dropout::new(rate)).tag(tag).build().unwrap().structural_hash();
    assert_eq!(hash(0.1, "side"), hash(0.1, "side"));
    assert_ne!(hash(0.1, "side"), hash(0.2, "side"));
    assert_ne!(hash(0.1, "side"), hash(0.1, "other"));
}

/// A layer, a norm, a residual layer and a skip connection, with no nested graph.
fn flat(epsilon: f32, tag: &str) -> FlowBuilder {
    let start = FlowBuilder::from(linear("a")).tag(tag).through(Norm::rms("n", 4, epsilon));
    start.also(linear("b")).through(StateAdd).using([tag])
}

#[test]
fn the_fingerprint_covers_what_is_computed_and_not_how_it_is_grouped_or_named() {
    let of = |flow: FlowBuilder| super::Fingerprint::of(&flow.build().unwrap());
    let norm = |epsilon| Norm::rms("n", 4, epsilon);

    let block = FlowBuilder::from(norm(1e-5)).label("block").path("block").through(Identity).tag("unused");
    let nested = FlowBuilder::from(linear("a")).tag("x").through(block.also(FlowBuilder::from(linear("b"))));
    assert_eq!(of(flat(1e-5, "x")), of(nested.through(StateAdd).using(["x"])));
    assert_eq!(of(flat(1e-5, "x")), of(flat(1e-5, "renamed")));

    let start = || FlowBuilder::from(linear("a")).tag("x").through(norm(1e-5));
    for other in [
        flat(1e-6, "x"),
        start().through(linear("b")).through(StateAdd).using(["x"]),
        start().also(linear("c")).through(StateAdd).using(["x"]),
        start().tag("y").also(linear("b")).through(StateAdd).using(["y"]),
    ] {
        assert_ne!(of(flat(1e-5, "x")), of(other));
    }
}

#[test]
fn the_tree_prints_every_construct_and_folds_identical_layers() {
    let layer = |index| FlowBuilder::new().path(format!("layers.{index}")).also(linear(&format!("layers.{index}.w")));
    let mut flow = FlowBuilder::new().label("a \"net\"").tag("x");
    for index in 0..3 {
        flow = flow.through(layer(index));
    }
    flow = flow.gate(SoftmaxRouter::new("r", 4, 2), modules![Identity, Activation::Relu]).using(["x"]).tag("y");
    flow = flow.loop_body(Identity).until_cond(ThresholdHalt::new(1.0), 5);
    let tree = flow.build().unwrap().tree();

    let expected = "\
a \"net\"  width 4  (58 parameters)  input #x
├─ layers.0–2  × 3  width 4  (16 parameters each)
│  └─ also  residual connection  (16 parameters)
│     └─ w  Linear  width 4  (16 parameters)  trained
├─ gate  weighted sum of 2 branches  (10 parameters)  #y
│  ├─ router: SoftmaxRouter  width 4 → 2  (10 parameters)  uses #x
│  │  └─ r  Linear, bias  width 4 → 2  (10 parameters)  trained
│  ├─ 0: Identity
│  └─ 1: Activation  relu
└─ loop  1 to 5 passes
   ├─ Identity
   └─ halt: ThresholdHalt  when any value is above 1  output width 1
";
    assert_eq!(tree.to_string(), expected);
    assert!(tree.to_dot().contains(r#"label="a \"net\"";"#));
    assert!(tree.to_dot().contains(r#"[label="x", style=dashed]"#));
}

#[test]
fn time_is_charged_to_the_node_that_spent_it() {
    struct Sleep;
    impl Module for Sleep {
        fn forward(&self, x: &Tensor, _: &mut Context) -> Result<Tensor> {
            std::thread::sleep(std::time::Duration::from_millis(2));
            Ok(x.clone())
        }
    }

    let graph = FlowBuilder::from(Identity).loop_body(Sleep).for_n(3).build().unwrap();
    let tree = graph.tree();
    let mut cx = Context::inference(&Device::Cpu);
    graph.forward(&random(0, &[1]), &mut cx).unwrap();

    let whole_time = tree.time(&[], &cx).unwrap();
    let identity_time = tree.time(&[0], &cx).unwrap();
    let sleep_time = tree.time(&[1, 0], &cx).unwrap();
    assert!(sleep_time.as_millis() >= 6);
    assert!(whole_time >= sleep_time + identity_time);
    assert_eq!(tree.time(&[2], &cx), None);
}
