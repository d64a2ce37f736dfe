//! Finds the tensors of a checkpoint that hold a parameter, under any of the names that they may have, and checks their
//! shapes.

use std::collections::BTreeSet;

use super::checkpoint::Checkpoint;
use crate::{
    adapter::{BaseModule, spellings},
    error::{Result, bail},
    graph::Parameter,
    model::Base,
    text::{display_path, quote},
};

/// The tensors that hold one parameter.
pub struct Source {
    /// Their names. There is one, unless each expert is stored separately. Their rows are concatenated in this order.
    pub tensors: Vec<String>,
    /// Whether the last two dimensions are swapped.
    pub is_transposed: bool,
    /// Whether it is an embedding or a head that is stored with another number of tokens than the parameter has.
    pub is_resized: bool,
}

/// Finds a parameter among the `unused` tensors, checks their shapes, and takes them out. `module` is the inner module
/// whose weight it is, if any.
pub fn take_source(
    base: &Base,
    checkpoint: &Checkpoint,
    parameter: &Parameter,
    module: Option<&BaseModule>,
    unused: &mut BTreeSet<String>,
) -> Result<Source> {
    let model_name = display_path(base.name.as_ref());
    let Some(tensors) = candidates(base, parameter).into_iter().find(|names| unused.contains(&names[0])) else {
        bail!("the weights of {model_name} lack {}, which its config calls for", quote(parameter.name()));
    };

    let has_experts = module.is_some_and(|module| module.experts().is_some());
    // If there is only one expert, its own tensor is recognised by lacking the dimension of the experts.
    let is_per_expert = tensors.len() > 1 || (has_experts && checkpoint.entry(&tensors[0])?.shape.len() == 2);
    let is_transposed = if has_experts {
        base.layout.transposes_experts && !is_per_expert
    } else {
        base.layout.fan_in_fan_out && module.is_some()
    };

    let mut expected_shape = parameter.shape().to_vec();
    if is_per_expert {
        // `[experts, rows, ..]` is dealt out evenly, and an expert may have several of the tensors.
        let experts = expected_shape.remove(0);
        let all_rows = experts * expected_shape[0];
        expected_shape[0] = all_rows / tensors.len();
    } else if is_transposed && let [.., rows, columns] = &mut expected_shape[..] {
        std::mem::swap(rows, columns);
    }

    let mut is_resized = false;
    for tensor in &tensors {
        let shape = checkpoint.entry(tensor).map_err(|error| error.within(&model_name))?.shape;

        // After a resize, the files still have the old number of rows in an embedding or a head.
        if let Some(stored_rows) = base.stored_vocabulary
            && module.is_none()
            && expected_shape[0] == base.vocabulary()
            && shape.first() == Some(&stored_rows)
        {
            expected_shape[0] = stored_rows;
            is_resized = true;
        }

        if shape != expected_shape {
            bail!(
                "in the weights of {model_name}, {} is {shape:?}, and its config says {expected_shape:?}",
                quote(tensor)
            );
        }
        unused.remove(tensor);
    }

    Ok(Source { tensors, is_transposed, is_resized })
}

/// The ways in which a checkpoint may store a parameter, each as the names of its tensors in the order of their rows.
fn candidates(base: &Base, parameter: &Parameter) -> Vec<Vec<String>> {
    let name = parameter.name();
    let mut all: Vec<_> = single_names(base, name).into_iter().map(|name| vec![name]).collect();

    // A parameter of experts may also be stored expert by expert. For any other, the first spelling ends the loop.
    for spelling in spellings(name) {
        let Some((module, leaf)) = spelling.rsplit_once('.') else { break };
        if !module.ends_with(".experts") {
            break;
        }
        all.extend(per_expert_names(module, leaf, parameter.shape()[0]));
    }
    all
}

/// The names that a parameter may have if it is stored as one tensor.
fn single_names(base: &Base, name: &str) -> Vec<String> {
    let mut names = Vec::new();
    names.extend(spellings(name));

    for rename in base.layout.renames {
        if let Some(start) = name.strip_suffix(rename.in_graph) {
            names.extend(spellings(&format!("{start}{}", rename.in_files)));
        }
    }

    // A model that was saved without its head lacks the first part of each name.
    if let Some((_, short)) = name.split_once('.') {
        names.push(short.into());
    }
    names
}

/// The ways in which the parameter `leaf` of a module of experts may be stored, if each expert has tensors of its own.
fn per_expert_names(module: &str, leaf: &str, experts: usize) -> [Vec<String>; 2] {
    let projection = leaf.strip_suffix("_bias").unwrap_or(leaf);
    let ending = if leaf.ends_with("_bias") { "bias" } else { "weight" };
    let parts: &[&str] = if projection == "gate_up_proj" { &["gate_proj", "up_proj"] } else { &[projection] };

    let mut by_expert = Vec::new();
    for expert in 0..experts {
        for part in parts {
            by_expert.push(format!("{module}.{expert}.{part}.{ending}"));
        }
    }

    // Unsloth's gpt-oss has a list for each projection.
    let by_projection = (0..experts).map(|expert| format!("{module}.{projection}s.{expert}.{ending}")).collect();
    [by_expert, by_projection]
}
