//! Reads the tensors of PEFT's adapter types other than LoRA, which can be loaded but not trained.

use std::sync::Arc;

use super::pending::PendingTensors;
use crate::{
    adapter::{
        Adapter, BaseModule, BaseModules, NativeScale, Part,
        delta::{Ia3, LoHa, LoHaFactors, LoKr},
        peft_config::{PeftConfig, RankedTarget},
    },
    error::{Result, bail},
    graph::Parameter,
    nn::{Delta, Widths},
    text::quote,
};

#[derive(Clone, Copy)]
pub(super) enum LoadOnlyType {
    LoHa,
    LoKr,
    Ia3,
}

impl LoadOnlyType {
    /// The type that a config's `peft_type` means, if it is one of these.
    pub fn named(peft_type: &str) -> Option<Self> {
        match peft_type {
            "LOHA" => Some(Self::LoHa),
            "LOKR" => Some(Self::LoKr),
            "IA3" => Some(Self::Ia3),
            _ => None,
        }
    }

    fn method(self) -> &'static str {
        match self {
            Self::LoHa => "LoHa",
            Self::LoKr => "LoKr",
            Self::Ia3 => "IA³",
        }
    }

    /// Builds an adapter of this type. `feedforward` has the modules that `feedforward_modules` picks, if that is set.
    pub fn read(
        self,
        config: &PeftConfig,
        base_modules: &BaseModules,
        feedforward: Option<&[&BaseModule]>,
        file: &mut PendingTensors,
    ) -> Result<Adapter> {
        let saved_parts = config.saved_parts(base_modules, &mut |name, shape| file.parameter(name, shape))?;

        let mut parts = Vec::new();
        for target in config.targets(base_modules)? {
            let part = match self {
                Self::LoHa => lycoris_part(&target, read_loha(target.module, target.rank, file)?),
                Self::LoKr => lycoris_part(&target, read_lokr(target.module, target.rank, file)?),
                Self::Ia3 => read_ia3_part(target.module, feedforward, file)?,
            };
            parts.push(part);
        }
        parts.extend(saved_parts);
        Ok(Adapter { parts, method: self.method(), ..Adapter::default() })
    }
}

/// The part for a LoHa or a LoKr, the two types that come from the LyCORIS project. Its scale is α/r.
fn lycoris_part(target: &RankedTarget, delta: impl Delta + 'static) -> Part {
    let scale = (target.alpha / target.rank as f64) as f32;
    Part::ranked(target.module, Arc::new(delta), target.rank, NativeScale::lycoris(scale))
}

/// Takes a module's IA³ vector from the file. It multiplies the input of a `feedforward` module, and the output of any
/// other. Without that list, the vector's shape says which.
fn read_ia3_part(module: &BaseModule, feedforward: Option<&[&BaseModule]>, file: &mut PendingTensors) -> Result<Part> {
    let Widths { input, output } = module.widths();
    let name = PeftConfig::tensor(module, "ia3_l");
    let on_input = match feedforward {
        Some(feedforward) => module.is_among(feedforward),
        None => file.shape(&name) == Some(&[1, input]),
    };

    let shape = if on_input { [1, input] } else { [output, 1] };
    let vector = file.parameter(&name, &shape)?;
    Ok(Part { native_scale: NativeScale::ia3(), ..Part::unscaled(module, Ia3 { vector, on_input }) })
}

/// Takes a module's four LoHa factors from the file.
fn read_loha(module: &BaseModule, rank: usize, file: &mut PendingTensors) -> Result<LoHa> {
    let first = read_loha_factors(module, "hada_w1", rank, file)?;
    let second = read_loha_factors(module, "hada_w2", rank, file)?;
    LoHa::new(&first, &second)
}

/// Takes one pair of a LoHa's factors. The file's `_a` is the left one, which a LoRA calls B.
fn read_loha_factors(module: &BaseModule, name: &str, rank: usize, file: &mut PendingTensors) -> Result<LoHaFactors> {
    let Widths { input, output } = module.widths();
    let stem = PeftConfig::tensor(module, name);
    let b = file.take(&format!("{stem}_a"), &[output, rank])?;
    let a = file.take(&format!("{stem}_b"), &[rank, input])?;
    Ok(LoHaFactors { b, a })
}

/// Takes a module's two LoKr factors from the file, and checks that their Kronecker product has the module's shape.
fn read_lokr(module: &BaseModule, rank: usize, file: &mut PendingTensors) -> Result<LoKr> {
    let outer = read_lokr_factor(module, "lokr_w1", rank, file)?;
    let inner = read_lokr_factor(module, "lokr_w2", rank, file)?;

    let input = outer.shape()[1] * inner.shape()[1];
    let output = outer.shape()[0] * inner.shape()[0];
    let wanted = module.widths();
    if input != wanted.input || output != wanted.output {
        bail!(
            "its factors for {} give the input and output sizes ({input}, {output}), not ({}, {}): it was made for another model",
            module.path,
            wanted.input,
            wanted.output
        );
    }
    Ok(LoKr { outer, inner })
}

/// Takes one factor of a LoKr, which is stored whole, or as a low-rank pair.
fn read_lokr_factor(module: &BaseModule, name: &str, rank: usize, file: &mut PendingTensors) -> Result<Parameter> {
    let whole_name = PeftConfig::tensor(module, name);
    let left_name = format!("{whole_name}_a");
    let right_name = format!("{whole_name}_b");
    // A whole factor that is not a matrix is refused, even if the file has a pair too.
    let is_stored_as_pair = !file.has(&whole_name);

    let values = if let Some(&[rows, columns]) = file.shape(&whole_name) {
        file.take(&whole_name, &[rows, columns])?
    } else if is_stored_as_pair
        && let Some(&[rows, _]) = file.shape(&left_name)
        && let Some(&[_, columns]) = file.shape(&right_name)
    {
        let left = file.take(&left_name, &[rows, rank])?;
        let right = file.take(&right_name, &[rank, columns])?;
        left.matmul(&right)?
    } else {
        bail!("it has no matrix {}: it is incomplete, or was made for another model", quote(&whole_name));
    };
    Parameter::frozen_holding(whole_name, &values)
}
