//! Benchmarks that need the library and cannot be run through the program: the CPU matmul, the overhead of a training
//! step, and the cost of setting scales. Run `cargo bench` on an idle machine.

use std::{collections::HashMap, error::Error, fs, hint::black_box, path::Path, time::Instant};

use loradeck::{
    Deck, Experiment, Model,
    candle_core::{Device, Tensor, safetensors},
    graph::{Context, FlowBuilder, Module},
    nn::Linear,
};
use serde_json::json;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/cases");

/// Keeps the compiler from optimising a result away.
fn consume<T, E: Error + 'static>(result: std::result::Result<T, E>) -> Result<()> {
    black_box(result?);
    Ok(())
}

/// The median milliseconds of each closure. They run in turn, so that a busy moment affects all alike.
fn medians<const N: usize>(rounds: usize, mut work: [&mut dyn FnMut() -> Result<()>; N]) -> Result<[f64; N]> {
    let mut times = [const { Vec::new() }; N];
    for _ in 0..rounds {
        for (work, times) in work.iter_mut().zip(&mut times) {
            let start = Instant::now();
            work()?;
            times.push(start.elapsed().as_secs_f64() * 1e3);
        }
    }
    Ok(times.map(median))
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// Times our matmul against candle's, which is the `gemm` crate's, on the shapes of a SmolLM2 step.
fn bench_matmul() -> Result<()> {
    let shapes = [(341, 576, 1536), (341, 1536, 576), (341, 576, 16), (341, 16, 1536), (1, 576, 1536)];
    for (tokens, input, output) in shapes {
        let graph = FlowBuilder::from(Linear::new("w", input, output).bias(false)).build()?;
        let weight = graph.initialize(0, &Device::Cpu)?[0].detach().t()?;
        let x = Tensor::rand(0f32, 1.0, (tokens, input), &Device::Cpu)?;
        let mut cx = Context::inference(&Device::Cpu);

        let [ours] = medians(200, [&mut || consume(graph.forward(&x, &mut cx))])?;
        // They are timed separately, because each has its own threads, which spin for a while after their work.
        let [theirs] = medians(200, [&mut || consume(x.matmul(&weight))])?;
        println!("[{tokens}, {input}] by [{input}, {output}]: {:.2} times as fast as candle's", theirs / ours);
    }
    Ok(())
}

/// The width of a Llama so narrow that a step is nearly all overhead.
const WIDTH: usize = 4;

/// Random weights for the narrow Llama.
fn narrow_weights(layers: usize) -> Result<HashMap<String, Tensor>> {
    let mut shapes = vec![("embed_tokens".to_owned(), vec![512, WIDTH]), ("norm".to_owned(), vec![WIDTH])];
    for layer in 0..layers {
        for name in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"] {
            shapes.push((format!("layers.{layer}.{name}_proj"), vec![WIDTH, WIDTH]));
        }
        for name in ["input", "post_attention"] {
            shapes.push((format!("layers.{layer}.{name}_layernorm"), vec![WIDTH]));
        }
    }

    let mut weights = HashMap::new();
    for (name, shape) in shapes {
        weights.insert(format!("model.{name}.weight"), Tensor::rand(-1f32, 1.0, shape, &Device::Cpu)?);
    }
    Ok(weights)
}

/// Writes an experiment on the narrow Llama.
fn narrow_experiment(folder: &Path, layers: usize) -> Result<Experiment> {
    let config = json!({
        "model_type": "llama", "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 1,
        "num_hidden_layers": layers, "vocab_size": 512, "tie_word_embeddings": true,
    });
    safetensors::save(&narrow_weights(layers)?, folder.join("model.safetensors"))?;
    fs::write(folder.join("config.json"), config.to_string())?;
    fs::copy(format!("{CASES}/models/llama/tokenizer.json"), folder.join("tokenizer.json"))?;
    fs::write(folder.join("tokenizer_config.json"), r#"{"eos_token": "<|im_end|>"}"#)?;

    fs::write(folder.join("rows.txt"), "a")?;
    fs::write(
        folder.join("train.yaml"),
        "{base_model: ., data_dir: rows.txt, lora: {r: 1}, save_steps: null, max_steps: 1}",
    )?;
    Ok(Experiment::load(folder)?)
}

/// Times a training step on 30 layers with almost no arithmetic, which bounds the overhead of SmolLM2's graph.
fn bench_step_overhead() -> Result<()> {
    const STEPS: usize = 200;
    let folder = tempfile::tempdir()?;
    let short = narrow_experiment(folder.path(), 30)?;
    let long = short.with("max_steps", &(1 + STEPS).to_string())?;

    let train = |experiment| consume(loradeck::train(experiment, None));
    let [short, long] = medians(3, [&mut || train(&short), &mut || train(&long)])?;
    println!("a step on 30 layers of width 4: {:.1} ms", (long - short) / STEPS as f64);
    Ok(())
}

/// Times generation with an adapter at scale 0, and setting an adapter's scale on 80 layers.
fn bench_scales() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let run = loradeck::train(&narrow_experiment(folder.path(), 80)?, None)?;
    let load = || Model::load(&folder.path().to_string_lossy(), &Device::Cpu).map(Deck::new);
    let bare = load()?;
    let mut deck = load()?;
    deck.load("a", &run)?;
    let targets = deck.set_scale("a", None, 0.0)?.modified_total;

    let generate = |deck: &Deck| consume(deck.generate("a", 20));
    let [without, with] = medians(51, [&mut || generate(&bare), &mut || generate(&deck)])?;
    println!("generating with an adapter at 0: {:.2} times as long as with none", with / without);

    let [plain] = medians(1001, [&mut || consume(deck.set_scale("a", None, 0.5))])?;
    for layer in 0..80 {
        deck.set_scale("a", Some(&format!("model.layers.{layer}.*")), 0.5)?;
    }
    let [by_layer] = medians(1001, [&mut || consume(deck.set_scale("a", None, 0.5))])?;
    println!(
        "setting the {targets} targets of 80 layers: {plain:.3} ms, and {by_layer:.3} ms with a factor for each layer"
    );
    Ok(())
}

fn main() -> Result<()> {
    bench_matmul()?;
    bench_step_overhead()?;
    bench_scales()
}
