//! Tests of which grids are refused, and why.

use serde_json::json;

use super::{Grid, GridUse, split_axes};
use crate::{
    error::Result,
    report::Silent,
    testing::{case, experiment},
};

const DPO: &str = "objective=dpo";
const GRPO: &str = "objective=grpo rewards=[chrf,json]";

/// The labels of a grid's runs on one file of rows. In `settings` and `axes`, `@` stands for the reference cases.
fn labels(settings: &str, axes: &str) -> Result<Vec<String>> {
    let has_pairs = settings.contains("objective=dpo");
    let mut rows = String::new();
    for number in 0..20 {
        let prompt = format!("row {number}");
        let row = if has_pairs {
            json!({"prompt": prompt, "chosen": "a green garden", "rejected": "a river"})
        } else {
            json!({"prompt": prompt, "completion": "a green garden"})
        };
        rows += &format!("{row}\n");
    }
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("rows.jsonl");
    std::fs::write(&file, rows).unwrap();

    let settings = format!("data_dir={} val_share=0.4 {}", file.display(), settings.replace('@', &case("")));
    let experiment = experiment("llama", &settings.split_whitespace().collect::<Vec<_>>());
    let axes = split_axes(&axes.replace('@', &case("")));
    let grid = Grid::new(&experiment, &axes, GridUse::Ranked { halve_at: &[] }, &Silent)?;
    Ok(grid.points.into_iter().map(|point| point.label).collect())
}

#[track_caller]
fn assert_refused(settings: &str, axes: &str, cause: &str) {
    let error = labels(settings, axes).expect_err(axes).to_string();
    assert!(error.contains(cause), "{axes} with {settings}: {error}");
}

#[test]
fn a_grid_whose_figures_are_unlike_is_refused() {
    for (settings, axes, cause) in [
        ("", "train_on_inputs=false,true", "tokens of the prompts"),
        ("train_on_inputs=true", "system_prompt=a,b", "tokens of the prompts"),
        (DPO, "objective=orpo,dpo", "different objectives"),
        (DPO, "objective=dpo,simpo", "different objectives"),
        ("", "random_seed=1,2", "different rows"),
        ("", "val_rows=1,2", "different rows"),
        ("", "added_tokens=[],[garden]", "different tokens"),
        ("", "metric_for_best_model=loss,chrf", "different metrics"),
        ("val_rows=0", "lora.dropout=0,0.5", "no validation rows"),
        ("val_rows=0", "train_rows=4,8", "no validation rows"),
        ("val_rows=0", "seed=1,2", "other batches"),
        ("val_rows=0", "train_batch_size=2,4", "other batches"),
        ("val_rows=0", "gradient_accumulation_steps=1,2", "other batches"),
        ("val_rows=0", "max_steps=2,3", "other batches"),
        ("objective=dpo val_rows=0", "beta=0.1,1", "different scales"),
        (DPO, "init_adapter=null,@adapters/llama-lora", "another reference model"),
        (GRPO, "reward_weights=[1,1],[1,2]", "different rewards"),
        ("objective=grpo rewards=[length]", "max_completion_length=8,16", "different rewards"),
        ("objective=grpo rewards=[chrf] val_rows=0", "learning_rate=0.1,0.2", "GRPO's loss"),
    ] {
        assert_refused(settings, axes, cause);
    }
}

#[test]
fn a_grid_with_a_common_measure_is_accepted() {
    for (settings, axes) in [
        ("", "system_prompt=a,b"),
        ("", "train_rows=4,8"),
        ("", "train_batch_size=2,4"),
        ("val_rows=0", "learning_rate=0.1,0.2"),
        ("", "init_adapter=null,@adapters/llama-lora"),
        ("metric_for_best_model=chrf", "train_on_inputs=false,true"),
        (r#"eval_sets={"a":"@data/pairs/train.jsonl"} metric_for_best_model=a_loss"#, "random_seed=1,2"),
        (DPO, "loss_type=sigmoid,ipo"),
        ("objective=dpo reference_model=base", "init_adapter=null,@adapters/llama-lora"),
        (DPO, "objective=orpo,simpo"),
        (GRPO, "beta=0,0.1"),
        (GRPO, "max_completion_length=8,16"),
    ] {
        assert_eq!(labels(settings, axes).unwrap().len(), 2, "{axes} with {settings}");
    }
}

#[test]
fn a_key_with_no_effect_is_refused_and_a_repeated_run_is_left_out() {
    for (settings, axes, cause) in [
        ("", "seed=1,2 temperature=0.5,1", "only for `objective: grpo`"),
        ("", "save_steps=1,2", "does not change what a run learns"),
        ("max_steps=3", "num_epochs=1,2", "`max_steps` overrides it"),
        ("warmup_steps=3", "warmup_ratio=0,0.1", "no `warmup_steps`"),
        ("init_adapter=@adapters/llama-lora", "lora.r=4,8", "a config of its own"),
        (DPO, "lora.dropout=0,0.1", "dropout is off"),
        (DPO, "beta=null,0.1", "mean the same"),
        (GRPO, "epsilon=0.1,0.2", "`num_iterations` above 1"),
        ("", "max_seq_length=200,400", "the same rows"),
        ("", "template_args.unused=1,2", "the same rows"),
    ] {
        assert_refused(settings, axes, cause);
    }

    let kept = labels("", "lr_scheduler_type=constant,linear warmup_steps=0,2").unwrap();
    assert_eq!(kept.len(), 3);
    assert!(!kept.contains(&"lr_scheduler_type=constant,warmup_steps=2".into()));
}
