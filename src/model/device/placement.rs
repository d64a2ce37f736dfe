//! Chooses the device, the precision and the backend for a job, and opens that device.
//!
//! Choosing is separate from opening and loads nothing onto a GPU, so `check` can report the choice cheaply.

use std::sync::OnceLock;

use candle_core::{DType, Device};

use super::{
    gpu::{self, Gpu},
    kernel_check::{Cached, checked_compute, is_first_use},
};
use crate::{
    config::{DeviceChoice, TrainConfig},
    error::{Error, Result, input_error},
    ops::{
        BackendKind, Compute,
        cuda::{self, AMPERE, Card},
    },
    report::Reporter,
    text,
};

/// If this is set to `portable`, every device uses the composed backend, in the precision that the config asks for. For
/// `force-bf16`, see [`forces_bf16_products`].
const KERNELS_VARIABLE: &str = "LORADECK_KERNELS";

/// The composed forms are candle's kernels, which are PTX. The driver keeps what it makes of them.
const FIRST_USE: &str = "the kernels are checked at the first use of this GPU; DoRA, DPO, GRPO and `doctor` also wait \
                         once for its driver to compile some more";

static LOCAL_RANK: OnceLock<usize> = OnceLock::new();

/// Makes `auto` and `cuda` choose the GPU that matches this process's MPI rank on its host.
pub fn prefer_gpu(local_rank: usize) {
    LOCAL_RANK.get_or_init(|| local_rank);
}

/// Whether a CPU is to heed `bf16: true` even if it gains nothing, or must imitate the instruction.
pub fn forces_bf16_products() -> bool {
    std::env::var(KERNELS_VARIABLE).is_ok_and(|value| value == "force-bf16")
}

/// What this build can use of the machine's GPUs.
enum Gpus {
    /// The build has no CUDA. This holds the name of a GPU that it could otherwise use.
    NotBuiltIn(Option<String>),
    /// The CUDA build is installed, and it or CUDA cannot start for this reason.
    Unusable(String),
    Visible(Vec<Gpu>),
}

/// The device, precision and backend with which a job will run.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// The CUDA device's index, or `None` for the CPU.
    pub ordinal: Option<usize>,
    pub dtype: DType,
    pub backend: BackendKind,
    tf32: bool,
}

impl Placement {
    /// Chooses a placement for a config on this machine. The choice is explained to `reporter`.
    pub fn choose(config: &TrainConfig, reporter: &dyn Reporter) -> Result<Self> {
        let gpus = match config.device {
            DeviceChoice::Cpu => Gpus::Visible(Vec::new()),
            _ if let Some(why) = super::cuda_build::why_not_started() => Gpus::Unusable(why.into()),
            _ if !cfg!(feature = "cuda") => Gpus::NotBuiltIn(gpu::unused_card()),
            _ => match cuda::cards() {
                Ok(cards) => Gpus::Visible(cards.iter().map(Gpu::of).collect()),
                Err(error) => Gpus::Unusable(format!("CUDA does not start: {}", Error::from(error).headline())),
            },
        };
        let portable = std::env::var(KERNELS_VARIABLE).is_ok_and(|value| value == "portable");
        let placement = Self::choose_among(config, &gpus, portable, reporter)?;
        let is_fused = placement.backend == BackendKind::Fused;
        if is_fused && placement.card().is_ok_and(|card| is_first_use(&card, placement.dtype)) {
            reporter.note(FIRST_USE);
        }
        Ok(placement)
    }

    /// Chooses among the given GPUs. Unless the config names one, it prefers this rank's, then that with most free
    /// memory.
    fn choose_among(config: &TrainConfig, found: &Gpus, portable: bool, reporter: &dyn Reporter) -> Result<Self> {
        const REMEDY: &str = "install the GPU wheel, or build with `cargo install --features cuda`";
        let gpus = if let Gpus::Visible(gpus) = found { &gpus[..] } else { &[] };
        let local = LOCAL_RANK.get().and_then(|rank| gpus.get(rank % gpus.len().max(1)));
        let preferred = local.or(gpus.iter().rev().max_by_key(|gpu| gpu.free));
        let ordinal = match (config.device, found) {
            (DeviceChoice::Cpu, _) => None,
            (DeviceChoice::Cuda(_), Gpus::Unusable(why)) => {
                return Err(input_error!("no GPU can be used: {why}").at_key("device"));
            }
            (DeviceChoice::Auto, Gpus::Unusable(why)) => {
                reporter.note(&format!("the CPU is used, since {why}"));
                None
            }
            (DeviceChoice::Cuda(_), Gpus::NotBuiltIn(_)) => {
                return Err(input_error!("this build cannot use a GPU: {REMEDY}").at_key("device"));
            }
            (DeviceChoice::Auto, Gpus::NotBuiltIn(unused)) => {
                if let Some(name) = unused {
                    reporter.note(&format!("TRAINING ON THE CPU: this build cannot use your {name}; {REMEDY}"));
                }
                None
            }
            (DeviceChoice::Cuda(Some(ordinal)), _) if !gpus.is_empty() && ordinal >= gpus.len() => {
                return Err(input_error!("there is no cuda:{ordinal}: the visible GPUs are 0 to {}", gpus.len() - 1)
                    .at_key("device"));
            }
            (DeviceChoice::Cuda(ordinal), _) => Some(ordinal.or(preferred.map(|gpu| gpu.ordinal)).unwrap_or(0)),
            (DeviceChoice::Auto, _) => {
                if preferred.is_none() {
                    reporter.note("no GPU is visible, so the CPU is used");
                }
                preferred.map(|gpu| gpu.ordinal)
            }
        };
        let gpu = ordinal.and_then(|ordinal| gpus.get(ordinal));
        if let Some(gpu) = gpu {
            reporter.note(&format!("using cuda:{}, {}, with {} free", gpu.ordinal, gpu.name, text::bytes(gpu.free)));
        }
        let has_bf16 = gpu.is_none_or(|gpu| gpu.has_bf16);
        let dtype = match (config.bf16, config.fp16) {
            _ if ordinal.is_none() && !portable => {
                if config.fp16 || config.tf32 {
                    reporter.note("fp16 and tf32 have no effect on a CPU");
                }
                DType::F32
            }
            (_, true) => DType::F16,
            (Some(true), _) if !has_bf16 => {
                return Err(input_error!("this GPU has no bf16; `fp16: true` would work").at_key("bf16"));
            }
            (Some(true), _) => DType::BF16,
            (None, _) if ordinal.is_some() && has_bf16 => DType::BF16,
            _ => DType::F32,
        };
        let is_old = gpu.is_some_and(|gpu| gpu.capability < AMPERE);
        if is_old && !portable {
            reporter.note("the fused kernels need compute capability 8.0, so this GPU uses the slower composed ones");
        }
        let backend = match ordinal {
            _ if portable || is_old => BackendKind::Composed,
            Some(_) => BackendKind::Fused,
            None => BackendKind::Cpu,
        };
        Ok(Self { ordinal, dtype, backend, tf32: config.tf32 && ordinal.is_some() })
    }

    /// Opens the device and its backend. The first time that a GPU is used, this checks the fused kernels on it.
    pub fn open(&self) -> Result<Compute> {
        let compute = self.compute_on(&self.open_device()?, self.dtype, Cached::Trust)?;
        cuda::set_tf32(self.tf32);
        Ok(compute)
    }

    /// Opens only the candle device, without a backend.
    pub fn open_device(&self) -> Result<Device> {
        if self.ordinal.is_none() {
            return Ok(Device::Cpu);
        }
        // TF32 stays off for now, because the fused kernels are checked against exact f32 matmuls.
        cuda::set_tf32(false);
        let opened = self.card().and_then(|card| Ok(cuda::open(&card)?));
        opened.map_err(|error| error.within(format_args!("cannot use {}", self.device())))
    }

    /// The backend for `dtype` on a device that [`Self::open_device`] returned.
    pub fn compute_on(&self, device: &Device, dtype: DType, cached: Cached) -> Result<Compute> {
        match self.backend {
            BackendKind::Cpu => Ok(Compute::cpu()),
            BackendKind::Composed => Ok(Compute::composed(device, dtype)),
            BackendKind::Fused => checked_compute(device, &self.card()?, dtype, cached),
        }
    }

    pub(super) fn card(&self) -> Result<Card> {
        let card = cuda::cards()?.into_iter().find(|card| Some(card.ordinal) == self.ordinal);
        card.ok_or_else(|| Error::failure("CUDA sees no such GPU"))
    }

    /// The chosen device, as the config's `device` key would name it.
    pub fn device(&self) -> DeviceChoice {
        self.ordinal.map_or(DeviceChoice::Cpu, |ordinal| DeviceChoice::Cuda(Some(ordinal)))
    }
}

impl std::fmt::Display for Placement {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} {}",
            self.device(),
            if self.tf32 && self.dtype == DType::F32 { "tf32" } else { self.dtype.as_str() }
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::experiment;

    #[test]
    fn the_device_and_precision_follow_the_config_and_the_cards() {
        let card = |ordinal, free, has_bf16| {
            let capability = if has_bf16 { (8, 6) } else { (7, 5) };
            Gpu { ordinal, name: "Card".into(), free, total: 9, load: 0, has_bf16, capability }
        };
        let cards = [card(0, 1, false), card(1, 5, true)];
        for (sets, built, expected) in [
            (&[][..], true, "cuda:1 bf16: using cuda:1"),
            (&["bf16=false", "tf32=true"], true, "cuda:1 tf32"),
            (&["fp16=true", "device=cuda"], true, "cuda:1 f16"),
            (&["device=cuda:0"], true, "cuda:0 f32: using cuda:0, Card, with 0 kB free; the fused kernels need"),
            (&["device=cuda:0", "bf16=true"], true, "this GPU has no bf16"),
            (&["device=cuda:2"], true, "there is no cuda:2"),
            (&["device=cpu", "fp16=true"], true, "cpu f32: fp16 and tf32 have no effect"),
            (&[], false, "cpu f32: TRAINING ON THE CPU"),
            (&["device=cuda"], false, "this build cannot use a GPU"),
        ] {
            let gpus = if built { Gpus::Visible(cards.to_vec()) } else { Gpus::NotBuiltIn(Some("Card".into())) };
            let notes = crate::report::Recorder::new(&crate::report::Silent);
            let chosen = Placement::choose_among(&experiment("llama", sets).train, &gpus, false, &notes);
            let told = chosen.map_or_else(
                |error| error.to_string(),
                |placement| format!("{placement}: {}", notes.texts().join("; ")),
            );
            assert!(told.starts_with(expected), "{told}");
        }
    }
}
