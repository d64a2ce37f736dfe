//! Tests of training that need private items: the schedule, the cost of a step, and graph.yaml's new modules.

use std::{fs, sync::Arc};

use candle_core::{DType, Device, Tensor};

use super::step::{Diagnostics, Schedule, TrainState};
use crate::{
    config::{Experiment, Quantize},
    infer::{AdaptedModel, SharedDecoder},
    model::Model,
    ops::{Compute, transfers_to_host},
    report::Silent,
    testing::{case, experiment, is_alone},
};

/// The learning rates of the first and the third step, in a run of 1.1 epochs over eight rows.
fn rates(settings: &[&str]) -> [f32; 2] {
    let mut all_settings = vec!["learning_rate=1", "warmup_ratio=0", "train_batch_size=3", "num_epochs=1.1"];
    all_settings.extend(settings);
    let config = experiment("llama", &all_settings).train;
    let schedule = Schedule::new(&config, 8);

    let steps = (0..schedule.total).map(|done| schedule.rows_of_step(done));
    let epochs_and_places: Vec<_> = steps.map(|rows| (rows.epoch, rows.places)).collect();
    assert_eq!(epochs_and_places, [(0, 0..3), (0, 3..6), (0, 6..8), (1, 0..3)]);

    [schedule.learning_rate(&config, 0) as f32, schedule.learning_rate(&config, 2) as f32]
}

/// The reference cases have a warm-up in every schedule, and whole epochs.
#[test]
fn schedules_hold_without_a_warm_up_and_over_part_of_an_epoch() {
    assert_eq!(rates(&["lr_scheduler_type=cosine_with_restarts"]), [1.0, 0.5]);
    assert_eq!(rates(&["lr_scheduler_type=inverse_sqrt"]), [1.0, (10_000f64 / 10_002.0).sqrt() as f32]);
    assert_eq!(rates(&["warmup_ratio=1"]), [0.0, 0.5]);
}

/// The number of a new tensor. Every candle call makes a tensor, and candle numbers the tensors of a process in order.
fn next_tensor_number() -> usize {
    let id = format!("{:?}", Tensor::new(0u8, &Device::Cpu).unwrap().id());
    id.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap()
}

/// The candle calls in a step of this many rows on the composed backend. It must make one transfer to the host.
fn calls_in_a_step(rows: usize) -> usize {
    let plan = crate::testing::plan(&experiment("llama", &[&format!("train_batch_size={rows}")]));
    plan.model.bind(&Compute::composed(&Device::Cpu, DType::BF16), Quantize::None, 0, &Silent).unwrap();
    let config = plan.experiment.train.clone();
    let mut train_state = TrainState::new(plan).unwrap();

    let number_before = next_tensor_number();
    let transfers_before = transfers_to_host();
    assert!(train_state.step(&config, 0, Diagnostics::Skip, &mut || Ok(())).unwrap().is_finite());
    assert_eq!(transfers_to_host() - transfers_before, 1);
    next_tensor_number() - number_before
}

#[test]
fn the_calls_and_transfers_of_a_portable_step_do_not_grow_with_its_rows() {
    if !is_alone("the_calls_and_transfers_of_a_portable_step") {
        return;
    }

    let calls = calls_in_a_step(4);
    assert_eq!(calls, calls_in_a_step(16));
    assert!(calls < 2000, "{calls}");
}

/// A read from the device cannot be observed on a CPU, so the source of a step is searched for uncounted reads.
#[test]
fn nothing_else_in_a_step_reads_from_the_device() {
    macro_rules! sources {
        ($($path:literal),*) => { [$(($path, include_str!(concat!("../", $path, ".rs")))),*] };
    }
    let step = sources![
        "ops/src/composed/mod",
        "ops/src/composed/attention",
        "ops/src/composed/primitives",
        "ops/src/composed/lora",
        "ops/src/backend",
        "ops/src/cached_rows",
        "ops/src/autograd/tape",
        "ops/src/autograd/gradients",
        "ops/src/autograd/linear",
        "ops/src/norm",
        "ops/src/autograd/norm",
        "ops/src/attention",
        "ops/src/autograd/attention",
        "ops/src/rope",
        "ops/src/autograd/rope",
        "ops/src/autograd/rows",
        "ops/src/activation",
        "ops/src/autograd/activation",
        "ops/src/dropout",
        "ops/src/autograd/dropout",
        "ops/src/indices",
        "ops/src/matrix",
        "ops/src/cuda/fused/state",
        "ops/src/cuda/fused/dispatch",
        "ops/src/cuda/fused/attention",
        "ops/src/cuda/fused/elementwise",
        "ops/src/cuda/fused/lora",
        "ops/src/cuda/fused/matmul",
        "ops/src/cuda/fused/norm",
        "ops/src/cuda/fused/rope",
        "ops/src/cuda/fused/rows",
        "ops/src/cuda/fused/convolution",
        "ops/src/cuda/fused/experts",
        "ops/src/cuda/fused/gating",
        "ops/src/cuda/fused/scan",
        "ops/src/autograd/experts",
        "ops/src/autograd/gating",
        "ops/src/autograd/recurrent",
        "nn/convolution",
        "nn/experts",
        "nn/recurrent",
        "nn/linear",
        "nn/norm",
        "nn/attention",
        "nn/mlp",
        "nn/embedding",
        "adapter/delta/dora",
        "train/step/optimizer"
    ];
    for (path, source) in step {
        for read in ["to_vec0", "to_vec1", "to_vec2", "to_scalar", "Device::Cpu"] {
            assert!(!source.contains(read), "{path} has {read}");
        }
    }
}

/// Trains the experiment with this seed, and returns the run's path.
fn train_with_seed(experiment: &Experiment, seed: &str) -> String {
    let run = crate::train(&experiment.with("seed", seed).unwrap(), None).unwrap();
    run.display().to_string()
}

/// The logits of a fixed row.
fn logits(adapted: &AdaptedModel) -> Vec<Vec<f32>> {
    let logits = SharedDecoder::default().logits(&adapted.runner(), &[1, 2], 0, &mut || Ok(())).unwrap();
    logits.to_vec2().unwrap()
}

#[test]
fn new_modules_depend_only_on_the_current_mix() {
    let folder = tempfile::tempdir().unwrap();
    let graph = "[through: {embedding: {count: 257, width: 8}}, through: {linear: {input: 8, output: 257}}]";
    let config = format!("{{data_dir: {}, max_steps: 2}}", serde_json::json!(case("data/text")));
    fs::write(folder.path().join("graph.yaml"), graph).unwrap();
    fs::write(folder.path().join("train.yaml"), config).unwrap();

    let experiment = Experiment::load(folder.path()).unwrap();
    let a = train_with_seed(&experiment, "1");
    let b = train_with_seed(&experiment, "2");

    // The workbench loads the mix before the weights.
    let model = Arc::new(Model::over(None, &experiment).unwrap());
    AdaptedModel::new(Arc::clone(&model)).load("a", &a, &Silent).unwrap();
    model.bind_on_demand(7, &Silent).unwrap();
    let mut adapted = AdaptedModel::new(model);
    let untrained = logits(&adapted);

    adapted.load("a", &a, &Silent).unwrap();
    let of_a = logits(&adapted);
    adapted.load("b", &b, &Silent).unwrap();
    assert!(of_a != untrained && logits(&adapted) == of_a);

    adapted.set_scale("a", None, 0.0).unwrap();
    assert!(logits(&adapted) != of_a);
    adapted.unload("b").unwrap();
    assert!(logits(&adapted) == of_a);
    adapted.unload("a").unwrap();
    assert!(logits(&adapted) == untrained);
}

/// These need the stand-in for a card.
#[cfg(feature = "cuda")]
mod gpu {
    use std::time::Duration;

    use super::*;
    use crate::{model::device::Placement, ops::cuda::Event, testing::largest_on_the_stand_in};

    #[test]
    fn a_watched_step_is_timed_and_summarised_on_the_card() {
        let plan = crate::testing::plan(&experiment("llama", &["device=cuda", "lora.r=64"]));
        plan.bind(&Silent).unwrap();
        let device = plan.model.compute().unwrap().device.clone();
        let config = plan.experiment.train.clone();
        let mut train_state = TrainState::new(plan).unwrap();
        largest_on_the_stand_in("download");
        let start = Event::record(&device).unwrap();
        let step = train_state.step(&config, 0, Diagnostics::Collect, &mut || Ok(())).unwrap();
        let on_the_card = start.until(&Event::record(&device).unwrap()).unwrap();

        let diagnostics = step.diagnostics.unwrap();
        // The stand-in's clock is that of a fast card, while the host takes thousands of times as long to play it.
        let in_nodes: Duration = diagnostics.times.iter().map(|(_, time)| *time).sum();
        assert!(in_nodes > on_the_card / 4 && in_nodes <= on_the_card, "{in_nodes:?} of {on_the_card:?}");
        let norm = diagnostics.grad_norms.iter().map(|norm| norm * norm).sum::<f32>().sqrt();
        assert!((f64::from(norm) / step.grad_norm - 1.0).abs() < 1e-4);
        assert_eq!(largest_on_the_stand_in("download"), size_of::<f32>() * train_state.optimizer.parameters.len());
    }

    #[test]
    fn what_the_pool_keeps_is_free_for_this_process() {
        if !is_alone("what_the_pool_keeps") {
            return;
        }
        const BYTES: u64 = 100_000_000;
        let placement = Placement::choose(&experiment("llama", &["device=cuda"]).train, &Silent).unwrap();
        let device = placement.open_device().unwrap();
        let before = placement.free_memory().unwrap();
        drop(Tensor::zeros(BYTES as usize, DType::U8, &device).unwrap());
        assert_eq!(placement.gpu().unwrap().free, before - BYTES);
        assert_eq!(placement.free_memory(), Some(before));
    }
}
