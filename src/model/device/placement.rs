//! Chooses the device, the precision and the backend for a job, and opens that device.
//!
//! Choosing is separate from opening and loads nothing onto a GPU, so `check` can report the choice cheaply.
//!
//! The *composed* backend is made of plain candle calls, and runs on any device. The *fused* one is our CUDA kernels.

use std::sync::OnceLock;

use candle_core::{DType, Device};

use super::{
    gpu::{self, Gpu},
    kernel_check::{Cached, checked_compute, is_first_use},
};
use crate::{
    config::{DeviceChoice, TrainConfig},
    error::{Error, Result, bail, input_error},
    ops::{
        BackendKind, Compute,
        cuda::{self, AMPERE, Card},
    },
    report::Reporter,
    text,
};

/// If this is set to `portable`, every device uses the composed backend, in the precision that the config asks for. For
/// `force-bf16` and `no-bf16`, see [`pretended_bf16`].
const KERNELS_VARIABLE: &str = "LORADECK_KERNELS";

/// Says why the first start is slow. The composed forms are candle's kernels, which come as PTX, so the driver compiles
/// them once and caches the result.
const FIRST_USE: &str = "the kernels are checked at the first use of this GPU; DoRA, DPO, GRPO and `doctor` also wait \
                         once for its driver to compile some more";

const HOW_TO_GET_CUDA: &str = "install the GPU wheel, or build with `cargo install --features cuda`";

static LOCAL_RANK: OnceLock<usize> = OnceLock::new();

/// Makes `auto` and `cuda` choose the GPU that matches this process's MPI rank on its host.
pub fn prefer_gpu(local_rank: usize) {
    LOCAL_RANK.get_or_init(|| local_rank);
}

/// How a processor multiplies in bf16, compared with f32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bf16Support {
    Missing,
    Slow,
    Fast,
}

/// What the environment says to assume of this processor, so that results do not depend on the machine. One that is to
/// be fast and lacks the instruction imitates it.
pub fn pretended_bf16() -> Option<Bf16Support> {
    match std::env::var(KERNELS_VARIABLE).as_deref() {
        Ok("force-bf16") => Some(Bf16Support::Fast),
        Ok("no-bf16") => Some(Bf16Support::Missing),
        _ => None,
    }
}

/// Which kernels a job may use.
#[derive(Clone, Copy, PartialEq)]
enum Kernels {
    /// The fastest that its device has.
    Native,
    /// Only the composed forms, on any device.
    Portable,
}

impl Kernels {
    fn from_environment() -> Self {
        match std::env::var(KERNELS_VARIABLE).as_deref() {
            Ok("portable") => Self::Portable,
            _ => Self::Native,
        }
    }
}

/// What this build can use of the machine's GPUs.
enum Gpus {
    /// The build has no CUDA. This holds the name of a GPU that it could otherwise use.
    NotBuiltIn(Option<String>),
    /// The CUDA build is installed, and it or CUDA cannot start for this reason.
    Unusable(String),
    Visible(Vec<Gpu>),
}

impl Gpus {
    /// Looks for GPUs, unless the CPU is `wanted`.
    fn find(wanted: DeviceChoice) -> Self {
        if wanted == DeviceChoice::Cpu {
            return Self::Visible(Vec::new());
        }
        if let Some(why) = super::cuda_build::why_not_started() {
            return Self::Unusable(why.into());
        }
        if !cfg!(feature = "cuda") {
            return Self::NotBuiltIn(gpu::unused_card());
        }

        match cuda::cards() {
            Ok(cards) => Self::Visible(cards.iter().map(Gpu::of).collect()),
            Err(error) => Self::Unusable(format!("CUDA does not start: {}", Error::from(error).headline())),
        }
    }

    fn visible(&self) -> &[Gpu] {
        match self {
            Self::Visible(gpus) => gpus,
            Self::NotBuiltIn(_) | Self::Unusable(_) => &[],
        }
    }

    /// The index of this rank's GPU, or else of the first of those with most free memory.
    fn preferred(&self) -> Option<usize> {
        let gpus = self.visible();
        // With more ranks than GPUs, several ranks share one.
        if let Some(rank) = LOCAL_RANK.get()
            && !gpus.is_empty()
        {
            return Some(gpus[rank % gpus.len()].ordinal);
        }
        // Of equal ones, `max_by_key` takes the last, so the list is reversed.
        gpus.iter().rev().max_by_key(|gpu| gpu.free).map(|gpu| gpu.ordinal)
    }

    /// The GPU for `device: auto`. If there is none, `reporter` is told why.
    fn choose_if_any(&self, reporter: &dyn Reporter) -> Option<usize> {
        match self {
            Self::Unusable(why) => reporter.warn(&format!("the CPU is used, since {why}")),
            Self::NotBuiltIn(Some(name)) => {
                reporter.warn(&format!("TRAINING ON THE CPU: this build cannot use your {name}; {HOW_TO_GET_CUDA}"));
            }
            Self::Visible(gpus) if gpus.is_empty() => reporter.note("no GPU is visible, so the CPU is used"),
            Self::NotBuiltIn(None) | Self::Visible(_) => {}
        }
        self.preferred()
    }

    /// The GPU for `device: cuda`, which may name one by its index.
    fn require(&self, named: Option<usize>) -> Result<usize> {
        let gpus = match self {
            Self::Unusable(why) => bail!("no GPU can be used: {why}"),
            Self::NotBuiltIn(_) => bail!("this build cannot use a GPU: {HOW_TO_GET_CUDA}"),
            Self::Visible(gpus) => gpus,
        };

        // If no GPU is visible, the error comes later, when the device is opened.
        let Some(ordinal) = named else { return Ok(self.preferred().unwrap_or(0)) };
        if !gpus.is_empty() && ordinal >= gpus.len() {
            bail!("there is no cuda:{ordinal}: the visible GPUs are 0 to {}", gpus.len() - 1);
        }
        Ok(ordinal)
    }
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
        let gpus = Gpus::find(config.device);
        let placement = Self::choose_among(config, &gpus, Kernels::from_environment(), reporter)?;

        let is_fused = placement.backend == BackendKind::Fused;
        if is_fused && placement.card().is_ok_and(|card| is_first_use(&card, placement.dtype)) {
            reporter.note(FIRST_USE);
        }
        Ok(placement)
    }

    /// Chooses among the given GPUs. Unless the config names one, it prefers this rank's, then that with most free
    /// memory.
    fn choose_among(config: &TrainConfig, gpus: &Gpus, kernels: Kernels, reporter: &dyn Reporter) -> Result<Self> {
        let ordinal = match config.device {
            DeviceChoice::Cpu => None,
            DeviceChoice::Auto => gpus.choose_if_any(reporter),
            DeviceChoice::Cuda(named) => Some(gpus.require(named).map_err(|error| error.at_key("device"))?),
        };

        match ordinal {
            Some(ordinal) => Self::on_gpu(config, ordinal, gpus, kernels, reporter),
            None => Ok(Self::on_cpu(config, kernels, reporter)),
        }
    }

    fn on_cpu(config: &TrainConfig, kernels: Kernels, reporter: &dyn Reporter) -> Self {
        if kernels == Kernels::Portable {
            let dtype = requested_dtype(config).unwrap_or(DType::F32);
            return Self { ordinal: None, dtype, backend: BackendKind::Composed, tf32: false };
        }

        if config.fp16 || config.tf32 {
            reporter.note("fp16 and tf32 have no effect on a CPU");
        }
        // This is f32 even with `bf16: true`. That concerns only the products in training, and the run decides on it.
        Self { ordinal: None, dtype: DType::F32, backend: BackendKind::Cpu, tf32: false }
    }

    fn on_gpu(
        config: &TrainConfig,
        ordinal: usize,
        gpus: &Gpus,
        kernels: Kernels,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        // This is `None` if no GPU is visible. Nothing is then ruled out here, and opening the device gives the error.
        let gpu = gpus.visible().get(ordinal);
        if let Some(gpu) = gpu {
            reporter.note(&format!("using cuda:{}, {}, with {} free", gpu.ordinal, gpu.name, text::bytes(gpu.free)));
        }

        let has_bf16 = gpu.is_none_or(|gpu| gpu.has_bf16);
        let default_dtype = if has_bf16 { DType::BF16 } else { DType::F32 };
        let dtype = requested_dtype(config).unwrap_or(default_dtype);
        if dtype == DType::BF16 && !has_bf16 {
            return Err(input_error!("this GPU has no bf16; `fp16: true` would work").at_key("bf16"));
        }

        let backend = if kernels == Kernels::Portable {
            BackendKind::Composed
        } else if gpu.is_some_and(|gpu| gpu.capability < AMPERE) {
            reporter.note("the fused kernels need compute capability 8.0, so this GPU uses the slower composed ones");
            BackendKind::Composed
        } else {
            BackendKind::Fused
        };

        Ok(Self { ordinal: Some(ordinal), dtype, backend, tf32: config.tf32 })
    }

    /// Opens the device and its backend. The first time that a GPU is used, this checks the fused kernels on it.
    pub fn open(&self) -> Result<Compute> {
        let device = self.open_device()?;
        let compute = self.compute_on(&device, self.dtype, Cached::Trust)?;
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
        self.open_card().map_err(|error| error.within(format_args!("cannot use {}", self.device())))
    }

    fn open_card(&self) -> Result<Device> {
        let card = self.card()?;
        Ok(cuda::open(&card)?)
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
        let precision = if self.tf32 && self.dtype == DType::F32 { "tf32" } else { self.dtype.as_str() };
        write!(f, "{} {precision}", self.device())
    }
}

/// The precision that a config asks for, unless it leaves that to the device.
fn requested_dtype(config: &TrainConfig) -> Option<DType> {
    if config.fp16 {
        return Some(DType::F16);
    }
    let wants_bf16 = config.bf16?;
    Some(if wants_bf16 { DType::BF16 } else { DType::F32 })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        report::{Recorder, Silent},
        testing::experiment,
    };

    fn card(ordinal: usize, free: u64, capability: (u32, u32)) -> Gpu {
        Gpu { ordinal, name: "Card".into(), free, total: 9, load: 0, has_bf16: capability >= AMPERE, capability }
    }

    #[test]
    fn the_device_and_precision_follow_the_config_and_the_cards() {
        let two_cards = Gpus::Visible(vec![card(0, 1, (7, 5)), card(1, 5, (8, 6))]);
        let without_cuda = Gpus::NotBuiltIn(Some("Card".into()));

        for (sets, gpus, expected) in [
            (&[][..], &two_cards, "cuda:1 bf16: using cuda:1"),
            (&["bf16=false", "tf32=true"], &two_cards, "cuda:1 tf32"),
            (&["fp16=true", "device=cuda"], &two_cards, "cuda:1 f16"),
            (&["device=cuda:0"], &two_cards, "cuda:0 f32: using cuda:0, Card, with 0 kB free; the fused kernels need"),
            (&["device=cuda:0", "bf16=true"], &two_cards, "this GPU has no bf16"),
            (&["device=cuda:2"], &two_cards, "there is no cuda:2"),
            (&["device=cpu", "fp16=true"], &two_cards, "cpu f32: fp16 and tf32 have no effect"),
            (&[], &without_cuda, "cpu f32: TRAINING ON THE CPU"),
            (&["device=cuda"], &without_cuda, "this build cannot use a GPU"),
        ] {
            let config = experiment("llama", &[&["bf16=null"], sets].concat()).train;
            let notes = Recorder::new(&Silent);
            let told = match Placement::choose_among(&config, gpus, Kernels::Native, &notes) {
                Ok(placement) => format!("{placement}: {}", notes.texts().join("; ")),
                Err(error) => error.to_string(),
            };
            assert!(told.starts_with(expected), "{told}");
        }
    }
}
