//! Tests of running a model outside training, and the helpers that they share.

mod adapters;
mod cached_decoding;
mod random_graphs;

use candle_core::{Device, Tensor};

use super::{AdaptedModel, SharedDecoder};
use crate::{model::Model, ops::agreement::difference, testing::case};

const IDS: [u32; 20] = [0, 9, 200, 31, 7, 7, 150, 66, 12, 250, 3, 88, 41, 5, 199, 23, 101, 77, 8, 30];

/// A model of tests/reference/cases, with no adapter yet.
fn case_model(family: &str) -> AdaptedModel {
    AdaptedModel::new(Model::load(&case(&format!("models/{family}")), &Device::Cpu).unwrap())
}

/// A model of tests/reference/families, with no adapter yet.
fn family_model(family: &str) -> AdaptedModel {
    AdaptedModel::new(Model::load(&case(&format!("../families/models/{family}")), &Device::Cpu).unwrap())
}

fn logits_from(decoder: &mut SharedDecoder, adapted: &AdaptedModel, ids: &[u32], from: usize) -> Tensor {
    decoder.logits(&adapted.runner(), ids, from, &mut || Ok(())).unwrap()
}

/// The logits of one full forward pass.
fn logits(adapted: &AdaptedModel, ids: &[u32]) -> Tensor {
    logits_from(&mut SharedDecoder::default(), adapted, ids, 0)
}

/// Whether decoding a token at a time with the KV cache gives the logits of one full forward pass.
fn cached_decoding_matches_full_pass(adapted: &AdaptedModel) -> bool {
    let mut decoder = SharedDecoder::default();
    let mut steps = Vec::new();
    for end in 1..=IDS.len() {
        steps.push(logits_from(&mut decoder, adapted, &IDS[..end], end - 1));
    }

    let decoded = Tensor::cat(&steps, 0).unwrap();
    difference(&logits(adapted, &IDS), &decoded).unwrap() < 1e-4
}
