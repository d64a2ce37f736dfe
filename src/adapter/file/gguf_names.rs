//! How llama.cpp names a model's linear layers, and how it rearranges their rows and columns.

use crate::{
    adapter::{BaseModule, BaseModules, FactorNames},
    error::{Result, bail},
    nn::Widths,
    ops::ScanHeads,
};

/// llama.cpp's name for each projection, by the end of its path. The first that fits is taken.
const PROJECTION_NAMES: [(&str, &str); 36] = [
    ("q_proj", "attn_q"),
    ("k_proj", "attn_k"),
    ("v_proj", "attn_v"),
    ("qkv_proj", "attn_qkv"),
    ("c_attn", "attn_qkv"),
    ("o_proj", "attn_output"),
    ("attn.c_proj", "attn_output"),
    ("self_attn.out_proj", "attn_output"),
    ("shared_expert.gate_proj", "ffn_gate_shexp"),
    ("shared_expert.up_proj", "ffn_up_shexp"),
    ("shared_expert.down_proj", "ffn_down_shexp"),
    ("shared_expert_gate", "ffn_gate_inp_shexp"),
    ("gate_proj", "ffn_gate"),
    ("up_proj", "ffn_up"),
    ("gate_up_proj", "ffn_up"),
    ("c_fc", "ffn_up"),
    ("down_proj", "ffn_down"),
    ("mlp.c_proj", "ffn_down"),
    ("w1", "ffn_gate"),
    ("w3", "ffn_up"),
    ("w2", "ffn_down"),
    ("in_proj_qkv", "attn_qkv"),
    ("in_proj_z", "attn_gate"),
    ("in_proj_b", "ssm_beta"),
    ("in_proj_a", "ssm_alpha"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mamba.in_proj", "ssm_in"),
    ("mamba.out_proj", "ssm_out"),
    ("conv.in_proj", "shortconv.in_proj"),
    ("conv.out_proj", "shortconv.out_proj"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.router", "ffn_gate_inp"),
    ("block_sparse_moe.router", "ffn_gate_inp"),
    ("router.proj", "ffn_gate_inp"),
];

/// One of llama.cpp's tensors, as a choice of a module's rows and columns.
pub struct GgufTensor {
    /// Its name without `.weight`.
    pub stem: String,
    /// For each of its rows, the index of the module's row.
    pub rows: Vec<u32>,
    /// For each of its columns, the index of the module's column. Every column is there.
    pub columns: Vec<u32>,
}

impl GgufTensor {
    /// The names of its A and its B.
    pub fn factor_names(&self) -> FactorNames {
        FactorNames { a_name: format!("{}.weight.lora_a", self.stem), b_name: format!("{}.weight.lora_b", self.stem) }
    }
}

/// llama.cpp's name for the model's architecture.
pub fn architecture(base_modules: &BaseModules) -> Result<&'static str> {
    let Some(gguf) = base_modules.gguf else {
        bail!("llama.cpp has no architecture for a model built from graph.yaml");
    };

    // A Granite 4 with no Mamba2 layer is converted as an earlier Granite.
    if gguf.name == "granitehybrid" && base_modules.scan_heads.is_none() {
        return Ok(if base_modules.has_experts() { "granitemoe" } else { "granite" });
    }
    Ok(gguf.name)
}

/// Reads indices that are laid out as `[.., first, second, size]` in the order `[.., second, first, size]`.
fn swap_axes(indices: &mut [u32], first: usize, second: usize, size: usize) {
    for run in indices.chunks_exact_mut(first * second * size) {
        let mut swapped = Vec::with_capacity(run.len());
        for in_second in 0..second {
            for in_first in 0..first {
                let start = (in_first * second + in_second) * size;
                swapped.extend_from_slice(&run[start..start + size]);
            }
        }
        run.copy_from_slice(&swapped);
    }
}

/// Puts the value heads of a gated delta net, each of which is `size` indices, into llama.cpp's order. The heads that share
/// a key head are adjacent in transformers, and interleaved in llama.cpp.
pub fn value_head_order(indices: &mut [u32], heads: ScanHeads, size: usize) {
    swap_axes(indices, heads.key, heads.value / heads.key, size);
}

/// The tensors that llama.cpp makes of a linear layer, which are none if it has no name for it.
pub fn tensors_of(module: &BaseModule, base_modules: &BaseModules) -> Vec<GgufTensor> {
    let Widths { input, output } = module.widths();
    let mut rows: Vec<u32> = (0..output as u32).collect();
    let mut columns: Vec<u32> = (0..input as u32).collect();

    // Interleaved RoPE rotates adjacent elements of a head together, where transformers pairs the head's two halves.
    let permutes_heads = base_modules.gguf.is_some_and(|gguf| gguf.permutes_heads);
    if permutes_heads && ["q_proj", "k_proj"].contains(&module.leaf()) {
        // The head size is 0 in a model with no attention layer, and `swap_axes` would panic on that.
        let half_head = (base_modules.head_size / 2).max(1);
        let halves = 2;
        swap_axes(&mut rows, halves, half_head, 1);
    }

    if let Some(heads) = base_modules.scan_heads
        && heads.is_delta_rule
    {
        match module.leaf() {
            "in_proj_qkv" => {
                // The rows of q and of k come first.
                let first_value_row = 2 * heads.key * heads.key_size;
                value_head_order(&mut rows[first_value_row..], heads, heads.value_size);
            }
            "in_proj_z" => value_head_order(&mut rows, heads, heads.value_size),
            "in_proj_a" | "in_proj_b" => value_head_order(&mut rows, heads, 1),
            "out_proj" => value_head_order(&mut columns, heads, heads.value_size),
            _ => {}
        }
    }

    let names = names_in_block(module, base_modules);
    let block = match module.layer() {
        Some(layer) => format!("blk.{layer}."),
        None => String::new(),
    };
    // With no names there are no tensors, and `max` only avoids dividing by 0.
    let rows_per_tensor = output / names.len().max(1);

    let mut tensors = Vec::new();
    for (name, tensor_rows) in names.iter().zip(rows.chunks(rows_per_tensor)) {
        tensors.push(GgufTensor { stem: format!("{block}{name}"), rows: tensor_rows.into(), columns: columns.clone() });
    }
    tensors
}

/// llama.cpp's names for a linear layer, without its block. Where there are two, each has half of its rows.
fn names_in_block(module: &BaseModule, base_modules: &BaseModules) -> Vec<String> {
    if module.is_head {
        return vec!["output".into()];
    }

    // `input_linear` and `output_linear` are Granite's dense MLP. Beside experts, llama.cpp calls it the shared expert.
    let suffix = if base_modules.has_experts() { "_shexp" } else { "" };
    match module.leaf() {
        "per_layer_model_projection" => vec!["per_layer_model_proj".into()],
        "input_linear" => vec![format!("ffn_gate{suffix}"), format!("ffn_up{suffix}")],
        "output_linear" => vec![format!("ffn_down{suffix}")],
        _ => match PROJECTION_NAMES.iter().find(|(end, _)| module.matches_name(end)) {
            Some((_, name)) => vec![name.to_string()],
            None => Vec::new(),
        },
    }
}
