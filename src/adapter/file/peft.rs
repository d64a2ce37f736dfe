//! PEFT's LoRA, LoHa, LoKr and IA³. A LoRA's parameters are named as its file names them.

use std::{path::Path, sync::Arc};

use candle_core::{DType, Device, Tensor};

use super::{CONFIG, PeftConfig, Unplaced, WEIGHTS, peft_config::Sized};
use crate::{
    adapter::{
        Adapter, Host, HostModule, Kind, Native, Part,
        delta::{Bias, Dora, Hadamard, Ia3, Kronecker},
    },
    config,
    error::{Result, bail},
    files::{write_json, write_tensors},
    graph::Parameter,
    nn::{Delta, Factors},
    text::quote,
};

/// Gives the parameter of a name and shape.
type Supply<'a> = &'a mut dyn FnMut(&str, &[usize]) -> Result<Parameter>;

pub fn save(folder: &Path, config: &PeftConfig, tensors: &[(String, Tensor)]) -> Result<()> {
    write_tensors(&folder.join(WEIGHTS), tensors)?;
    write_json(&folder.join(CONFIG), config)
}

pub(super) fn read(settings: serde_json::Value, host: &Host, file: &mut Unplaced) -> Result<Adapter> {
    let config = PeftConfig::parse(settings)?;
    drop_copies(host, file)?;
    let table = &[Kind::ScaleLayer, Kind::ScalingDict];
    let feedforward = config.feedforward_modules.as_ref().map_or(Ok(Vec::new()), |names| host.matching(names))?;
    let method = match config.peft_type.as_str() {
        "LOHA" => "LoHa",
        "LOKR" => "LoKr",
        "IA3" => "IA³",
        _ => return config.lora(host, &mut |name, shape| file.parameter(name, shape)),
    };
    let part = |Sized { module, rank, alpha }: Sized| {
        let native = Native { offers: table, scale: (alpha / rank as f64) as f32 };
        let (delta, rank, native): (Arc<dyn Delta>, _, _) = match method {
            "LoHa" => (Arc::new(hadamard(module, rank, file)?), Some(rank), native),
            "LoKr" => (Arc::new(kronecker(module, rank, file)?), Some(rank), native),
            _ => {
                let on_input = feedforward.iter().any(|other| other.id == module.id);
                let (input, output) = module.widths();
                let vector = file.parameter(
                    &PeftConfig::tensor(module, "ia3_l"),
                    &if on_input { [1, input] } else { [output, 1] },
                )?;
                (Arc::new(Ia3 { vector, on_input }), None, Native { offers: &[Kind::ScaleLayer], scale: 1.0 })
            }
        };
        Ok(Part { module: module.clone(), delta, is_bias: false, rank, native })
    };
    Ok(Adapter {
        parts: config.targets(host)?.into_iter().map(part).collect::<Result<_>>()?,
        method,
        ..Adapter::default()
    })
}

/// What to do with an adapter that changes more of its model than is implemented.
pub(super) const MERGE_IT: &str = "merge it into its model with PEFT, and use that as the base";

/// With an adapter on the head, PEFT also saves the head's own weight, in case the vocabulary has grown.
fn drop_copies(host: &Host, file: &mut Unplaced) -> Result<()> {
    for (path, weight) in &host.ends {
        let name = |end: &str| format!("base_model.model.{path}.{end}");
        if file.shape(&name("lora_embedding_A")).is_some() {
            bail!("it adapts the embedding {}, which is not implemented; {MERGE_IT}", quote(path));
        }
        for copy in ["weight", "base_layer.weight"].into_iter().filter_map(|end| file.tensors.swap_remove(&name(end))) {
            // Without the weights only the registry is shown, and the adapter is loaded again with them.
            if copy.dims() != weight.shape() || weight.is_bound() && !is_copy(&copy, &weight.tensor()?)? {
                bail!("it has a {} of its own, which is not implemented; {MERGE_IT}", quote(path));
            }
        }
    }
    Ok(())
}

/// Whether two matrices are the same but for rounding to 16 bits.
fn is_copy(a: &Tensor, b: &Tensor) -> Result<bool> {
    const ROWS: usize = 1024;
    let rows = a.dim(0)?;
    for start in (0..rows).step_by(ROWS) {
        let values = |x: &Tensor| {
            x.narrow(0, start, ROWS.min(rows - start))?
                .to_dtype(DType::F32)?
                .flatten_all()?
                .to_device(&Device::Cpu)?
                .to_vec1::<f32>()
        };
        if values(a)?.iter().zip(values(b)?).any(|(a, b)| (a - b).abs() > b.abs() / 128.0 + 1e-7) {
            return Ok(false);
        }
    }
    Ok(true)
}

impl PeftConfig {
    /// The name in a file of one of a module's tensors.
    pub fn tensor(module: &HostModule, name: &str) -> String {
        format!("base_model.model.{}.{name}", module.path)
    }

    /// The name of a trained bias, which depends on whether PEFT has wrapped its module.
    pub fn bias_tensor(module: &HostModule, wrapped: bool) -> String {
        Self::tensor(module, if wrapped { "base_layer.bias" } else { "bias" })
    }

    pub(in crate::adapter) fn lora(self, host: &Host, supply: Supply) -> Result<Adapter> {
        let targets = self.targets(host)?;
        let mut parts = Vec::new();
        for &Sized { module, rank, alpha } in &targets {
            let (input, output) = module.widths();
            let scale = (alpha / if self.use_rslora { (rank as f64).sqrt() } else { rank as f64 }) as f32;
            let mut own = |name, shape: &[usize]| supply(&Self::tensor(module, name), shape);
            let factors =
                Factors { a: own("lora_A.weight", &[rank, input])?, b: own("lora_B.weight", &[output, rank])? };
            let delta: Arc<dyn Delta> = match self.use_dora {
                true => Arc::new(Dora::new(factors, own("lora_magnitude_vector", &[output])?, scale)),
                false => Arc::new(factors),
            };
            parts.push(Part {
                module: module.clone(),
                delta,
                is_bias: false,
                rank: Some(rank),
                native: Native::lora(scale),
            });
        }
        for (module, base) in host.modules.iter().filter_map(|module| Some((module, module.bias.as_ref()?))) {
            let wrapped = targets.iter().any(|target| target.module.id == module.id);
            if self.bias == config::Bias::All || self.bias == config::Bias::LoraOnly && wrapped {
                let delta = Arc::new(Bias(supply(&Self::bias_tensor(module, wrapped), base.shape())?));
                parts.push(Part {
                    module: module.clone(),
                    delta,
                    is_bias: true,
                    rank: None,
                    native: Native::lora(1.0),
                });
            }
        }
        let method = if self.use_dora {
            "DoRA"
        } else if self.use_rslora {
            "rsLoRA"
        } else {
            "LoRA"
        };
        Ok(Adapter { parts, method, lora: Some(self), ..Adapter::default() }.sorted())
    }
}

fn hadamard(module: &HostModule, rank: usize, file: &mut Unplaced) -> Result<Hadamard> {
    let tall = [module.widths().1, rank];
    let wide = [rank, module.widths().0];
    let mut take = |name, shape: [usize; 2]| file.take(&PeftConfig::tensor(module, name), &shape);
    Hadamard::new([
        take("hada_w1_a", tall)?,
        take("hada_w1_b", wide)?,
        take("hada_w2_a", tall)?,
        take("hada_w2_b", wide)?,
    ])
}

fn kronecker(module: &HostModule, rank: usize, file: &mut Unplaced) -> Result<Kronecker> {
    // Each factor is stored whole, or as a low-rank pair.
    let mut factor = |name: &str| {
        let [whole, tall, wide] = ["", "_a", "_b"].map(|end| PeftConfig::tensor(module, &format!("{name}{end}")));
        let values = match (file.shape(&whole), file.shape(&tall), file.shape(&wide)) {
            (None, Some(&[rows, _]), Some(&[_, columns])) => {
                file.take(&tall, &[rows, rank])?.matmul(&file.take(&wide, &[rank, columns])?)?
            }
            (Some(&[rows, columns]), ..) => file.take(&whole, &[rows, columns])?,
            _ => bail!("it has no matrix {}: it is incomplete, or was made for another model", quote(&whole)),
        };
        Parameter::holding(whole, &values, false)
    };
    let outer = factor("lokr_w1")?;
    let inner = factor("lokr_w2")?;
    let widths = (outer.shape()[1] * inner.shape()[1], outer.shape()[0] * inner.shape()[0]);
    if widths != module.widths() {
        bail!(
            "its factors for {} make a layer of {widths:?}, not {:?}: it was made for another model",
            module.path,
            module.widths()
        );
    }
    Ok(Kronecker { outer, inner })
}
