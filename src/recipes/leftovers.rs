//! Sorts the keys that no reader translates into those that are not needed and those that are not supported.

use serde_json::{Value, json};

use super::section::Given;

/// Keys that do not change the numbers, separated by spaces, with the reason. A final `*` stands for any ending.
const HARMLESS: &[(&str, &str)] = &[
    (
        "flash_attention flash_attn* attn_implementation sdp_attention xformers_attention eager_attention flex_attention \
         liger_* use_liger* enable_liger_kernel cut_cross_entropy chunked_cross_entropy* lora_mlp_kernel lora_qkv_kernel \
         lora_o_kernel use_unsloth* unsloth_* torch_compile* use_kernels use_v1_kernels tiled_mlp* \
         experts_implementation use_scattermoe use_sonicmoe fused_attn_kernel gemma4_hybrid_attn_impl flex_attn_*",
        "loradeck has its own kernels",
    ),
    (
        "pad_to_sequence_len pad_to_multiple_of padding_free batch_flattening pad_token eval_sample_packing eval_packing",
        "rows are never padded",
    ),
    (
        "wandb_* mlflow_* comet_* swanlab_* trackio_* use_wandb use_mlflow use_comet use_swanlab use_tensorboard report_to \
         run_name project plot_loss logging_* log_level* disable_tqdm include_* debug print_param_status otel_* use_otel_metrics",
        "a run writes metrics.jsonl and TensorBoard's events",
    ),
    (
        "output_dir overwrite_output_dir save_only_model save_safetensors save_first_step auto_resume_from_checkpoints",
        "each run gets a new folder in runs/, and can be resumed",
    ),
    ("push_to_hub hub_* push_dataset_to_hub", "nothing is uploaded"),
    ("hf_use_auth_token hf_hub_token cache_dir", "HF_TOKEN and HF_HOME apply"),
    (
        "dataset_prepared_path dataset_processes dataset_num_proc preprocessing_* overwrite_cache dataloader_num_workers \
         dataloader_pin_memory dataloader_prefetch_factor dataloader_persistent_workers remove_unused_columns ds_type \
         dataset_keep_in_memory",
        "the data is read when a run starts",
    ),
    (
        "model_type tokenizer_type is_llama_derived_model is_mistral_derived_model is_qwen_derived_model trust_remote_code \
         use_fast_tokenizer tokenizer_use_fast low_cpu_mem_usage lora_fan_in_fan_out lora_task_type",
        "the model's own files say how it is read",
    ),
    (
        "gradient_checkpointing_kwargs use_reentrant_gc activation_offloading torch_empty_cache_steps gc_steps use_cache \
         precompute_ref_* eval_accumulation_steps experimental_skip_move_to_device ple_cpu_offload",
        "it only saves memory or time",
    ),
    ("data_seed shuffle_dataset shuffle_merged_datasets", "`seed` draws the order of the rows"),
    (
        "local_rank ddp_* fsdp_version tensor_parallel_size context_parallel_size env device_map",
        "one process trains, unless mpirun starts several",
    ),
    (
        "strict do_train do_eval loss_watchdog_* eval_table_size eval_max_new_tokens compute_accuracy predict_with_generate",
        "a run trains and evaluates",
    ),
    (
        "bnb_4bit_* bnb_config_kwargs use_bnb_nested_quant quantization_method quantization_type double_quantization",
        "see `quantize`",
    ),
];

/// Keys for features that are off by default, and what happens here if they are on.
const FEATURES: &[(&str, &str)] = &[
    ("sample_packing packing neat_packing", "a batch counts rows and not packs, so an epoch has more steps"),
    ("group_by_length", "rows are shuffled, and not sorted by length"),
    ("dataloader_drop_last", "the last, smaller batch of an epoch is trained too"),
    ("neftune_noise_alpha", "no noise is added to the embeddings"),
    ("label_smoothing* dpo_label_smoothing", "labels are not smoothed"),
    ("pref_ftx rpo_alpha", "no supervised term is added to the loss"),
    (
        "deepspeed fsdp fsdp_config ddp use_ray ray_num_workers dp_shard_size dp_replicate_size",
        "the step count is for one device, so multiply `train_batch_size` by the number that you used",
    ),
    ("streaming dataset_streaming", "all the data is read before training"),
    ("router_aux_loss_coef moe_aux_loss_coef", "no load-balancing loss of routers is added"),
    ("dataset_exact_deduplication", "a row that repeats another is trained too"),
    ("drop_system_message", "a row's system message is kept"),
    (
        "processor_type skip_prepare_dataset image_max_pixels video_max_pixels",
        "no image is read, and rows are tokenised and masked as for a text model",
    ),
    ("mask_history", "every reply of a conversation is trained"),
    ("resume_from_checkpoint", "training starts at step 0; `init_adapter` can start from that checkpoint's weights"),
    (
        "pissa_init use_galore use_apollo use_badam use_llama_pro relora shift_attn create_new_adapter gptq \
         cosine_constant_lr_ratio lr_quadratic_warmup fp8 quantize_moe_experts",
        "it is not implemented",
    ),
];

/// The list of the report that a key belongs in, with the note for its line.
pub enum Verdict {
    NotNeeded(&'static str),
    NotSupported(&'static str),
}

/// Decides on a key whose own name, without those of the mappings around it, is `name`.
pub fn judge(name: &str, given: &Given) -> Verdict {
    if let Some(why) = look_up(HARMLESS, name) {
        return Verdict::NotNeeded(why);
    }
    let Some(what_happens) = look_up(FEATURES, name) else {
        return Verdict::NotSupported("it has no equivalent here, and is left out");
    };

    if given.value.as_ref().is_none_or(is_off) {
        return Verdict::NotNeeded("it is off");
    }
    Verdict::NotSupported(what_happens)
}

/// The text of the first entry of `table` that has a pattern for `name`.
fn look_up(table: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    for (patterns, text) in table {
        if patterns.split(' ').any(|pattern| matches_pattern(name, pattern)) {
            return Some(text);
        }
    }
    None
}

fn matches_pattern(name: &str, pattern: &str) -> bool {
    match pattern.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => name == pattern,
    }
}

fn is_off(value: &Value) -> bool {
    [json!(false), json!(0), json!(0.0), json!(""), json!([])].contains(value)
}
