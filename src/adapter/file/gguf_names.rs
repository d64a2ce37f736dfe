//! How llama.cpp names a model's linear layers, and how it rearranges their rows and columns.

use crate::{
    adapter::{BaseModule, BaseModules},
    error::{Result, input_error},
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
    pub fn factor_names(&self) -> [String; 2] {
        ["a", "b"].map(|factor| format!("{}.weight.lora_{factor}", self.stem))
    }
}

/// llama.cpp's name for the model's architecture.
pub fn architecture(base_modules: &BaseModules) -> Result<&'static str> {
    let gguf = base_modules
        .gguf
        .ok_or_else(|| input_error!("llama.cpp has no architecture for a model built from graph.yaml"))?;
    // A Granite 4 with no Mamba2 layer is converted as an earlier Granite.
    Ok(match (gguf.name, base_modules.scan_heads, base_modules.experts().next()) {
        ("granitehybrid", None, None) => "granite",
        ("granitehybrid", None, Some(_)) => "granitemoe",
        (name, ..) => name,
    })
}

/// Reads indices that are laid out as `[.., first, second, size]` in the order `[.., second, first, size]`.
fn swap_axes(indices: &mut [u32], first: usize, second: usize, size: usize) {
    for run in indices.chunks_exact_mut(first * second * size) {
        let source = |at: usize| run[(at / size % first * second + at / size / first) * size + at % size];
        let swapped: Vec<_> = (0..run.len()).map(source).collect();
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
    let (input, output) = module.widths();
    let (mut rows, mut columns): (Vec<_>, Vec<_>) = ((0..output as u32).collect(), (0..input as u32).collect());
    // Interleaved RoPE rotates adjacent elements of a head together, where transformers pairs the head's two halves.
    if base_modules.gguf.is_some_and(|gguf| gguf.permutes_heads) && ["q_proj", "k_proj"].contains(&module.leaf()) {
        swap_axes(&mut rows, 2, (base_modules.head_size / 2).max(1), 1);
    }
    if let Some(heads) = base_modules.scan_heads.filter(|heads| heads.is_delta_rule) {
        let (indices, size) = match module.leaf() {
            "in_proj_qkv" => (&mut rows[2 * heads.key * heads.key_size..], heads.value_size),
            "in_proj_z" => (&mut rows[..], heads.value_size),
            "in_proj_a" | "in_proj_b" => (&mut rows[..], 1),
            "out_proj" => (&mut columns[..], heads.value_size),
            _ => (&mut [][..], 1),
        };
        value_head_order(indices, heads, size);
    }
    let shared = if base_modules.experts().next().is_some() { "_shexp" } else { "" };
    let names = match module.leaf() {
        _ if module.is_head => vec!["output".into()],
        "per_layer_model_projection" => vec!["per_layer_model_proj".into()],
        "input_linear" => vec![format!("ffn_gate{shared}"), format!("ffn_up{shared}")],
        "output_linear" => vec![format!("ffn_down{shared}")],
        _ => PROJECTION_NAMES
            .iter()
            .find(|(end, _)| module.matches_name(end))
            .map(|(_, name)| name.to_string())
            .into_iter()
            .collect(),
    };
    let block = module.layer().map(|layer| format!("blk.{layer}.")).unwrap_or_default();
    let parts = rows.chunks(output / names.len().max(1)).zip(&names);
    parts
        .map(|(rows, name)| GgufTensor { stem: format!("{block}{name}"), rows: rows.into(), columns: columns.clone() })
        .collect()
}
