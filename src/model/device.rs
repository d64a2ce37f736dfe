//! Choosing the device and the precision, and asking a device about its memory.

use std::sync::{LazyLock, OnceLock};

use candle_core::{DType, Device};
use nvml_wrapper::Nvml;
use serde::{Deserialize, Serialize};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::{
    config::{DeviceChoice, TrainConfig},
    error::{Error, Result, bad},
    ops::Compute,
    text,
};

/// Set to `portable`, a CPU runs the kernels that a GPU runs, in the precision that is asked for.
const KERNELS: &str = "LORADECK_KERNELS";

pub const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());

static LOCAL_RANK: OnceLock<usize> = OnceLock::new();

/// Makes `auto` and `cuda` mean the card of this rank among those on its host.
pub fn prefer_gpu(local_rank: usize) {
    LOCAL_RANK.get_or_init(|| local_rank);
}

/// A card that this process may use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    /// Among the visible ones.
    pub ordinal: usize,
    pub name: String,
    pub free: u64,
    pub total: u64,
    /// Percent of the time that it was busy, lately.
    pub load: u32,
    pub has_bf16: bool,
}

pub fn driver() -> Option<String> {
    NVML.as_ref()?.sys_driver_version().ok()
}

/// The cards in `CUDA_VISIBLE_DEVICES`, or all of them. NVML counts in bus order, which `main` asks of CUDA too.
pub fn gpus() -> Vec<Gpu> {
    let Some(nvml) = NVML.as_ref() else { return Vec::new() };
    let all = || (0..nvml.device_count().unwrap_or(0)).map(|index| index.to_string()).collect();
    let visible: Vec<String> =
        std::env::var(VISIBLE).map_or_else(|_| all(), |list| list.split(',').map(|name| name.trim().into()).collect());
    let describe = |(ordinal, name): (usize, &String)| {
        let card = name
            .parse()
            .map_or_else(|_| nvml.device_by_uuid(name.as_str()), |index| nvml.device_by_index(index))
            .ok()?;
        let memory = card.memory_info().ok()?;
        let load = card.utilization_rates().map_or(0, |rates| rates.gpu);
        let has_bf16 = card.cuda_compute_capability().ok().is_none_or(|capability| capability.major >= 8);
        Some(Gpu { ordinal, name: card.name().ok()?, free: memory.free, total: memory.total, load, has_bf16 })
    };
    visible.iter().enumerate().map_while(describe).collect()
}

/// Where a job will run. Choosing touches no card, so `check` can do it too.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// `None` is the CPU.
    pub ordinal: Option<usize>,
    pub dtype: DType,
    tf32: bool,
    portable: bool,
}

impl Placement {
    /// The choice, and what a user should be told of it.
    pub fn choose(config: &TrainConfig) -> Result<(Self, Vec<String>)> {
        let gpus = if config.device == DeviceChoice::Cpu { Vec::new() } else { gpus() };
        let portable = std::env::var(KERNELS).is_ok_and(|form| form == "portable");
        Self::among(config, &gpus, cfg!(feature = "cuda"), portable)
    }

    fn among(config: &TrainConfig, gpus: &[Gpu], built_for_cuda: bool, portable: bool) -> Result<(Self, Vec<String>)> {
        const REMEDY: &str = "install with `cargo install --features cuda`";
        let local = LOCAL_RANK.get().and_then(|rank| gpus.get(rank % gpus.len().max(1)));
        let roomiest = local.or(gpus.iter().rev().max_by_key(|gpu| gpu.free));
        let mut notices = Vec::new();
        let ordinal = match (config.device, built_for_cuda) {
            (DeviceChoice::Cpu, _) => None,
            (DeviceChoice::Cuda(_), false) => {
                return Err(bad!("this build cannot use a GPU: {REMEDY}").at_key("device"));
            }
            (DeviceChoice::Auto, false) => {
                notices.extend(
                    roomiest
                        .map(|gpu| format!("TRAINING ON THE CPU: this build cannot use your {}; {REMEDY}", gpu.name)),
                );
                None
            }
            (DeviceChoice::Cuda(Some(ordinal)), true) if !gpus.is_empty() && ordinal >= gpus.len() => {
                return Err(
                    bad!("there is no cuda:{ordinal}: the visible GPUs are 0 to {}", gpus.len() - 1).at_key("device")
                );
            }
            (DeviceChoice::Cuda(ordinal), true) => Some(ordinal.or(roomiest.map(|gpu| gpu.ordinal)).unwrap_or(0)),
            (DeviceChoice::Auto, true) => {
                if roomiest.is_none() {
                    notices.push("no GPU is visible, so the CPU is used".into());
                }
                roomiest.map(|gpu| gpu.ordinal)
            }
        };
        let gpu = ordinal.and_then(|ordinal| gpus.get(ordinal));
        notices.extend(
            gpu.map(|gpu| format!("using cuda:{}, {}, with {} free", gpu.ordinal, gpu.name, text::bytes(gpu.free))),
        );
        let has_bf16 = gpu.is_none_or(|gpu| gpu.has_bf16);
        let dtype = match (config.bf16, config.fp16) {
            _ if ordinal.is_none() && !portable => {
                let asked = config.bf16 == Some(true) || config.fp16 || config.tf32;
                if asked {
                    notices.push("on a CPU the maths is f32: bf16, fp16 and tf32 have no effect".into());
                }
                DType::F32
            }
            (_, true) => DType::F16,
            (Some(true), _) if !has_bf16 => {
                return Err(bad!("this GPU has no bf16; `fp16: true` would work").at_key("bf16"));
            }
            (Some(true), _) => DType::BF16,
            (None, _) if ordinal.is_some() && has_bf16 => DType::BF16,
            _ => DType::F32,
        };
        Ok((
            Self { ordinal, dtype, tf32: config.tf32 && ordinal.is_some(), portable: portable || ordinal.is_some() },
            notices,
        ))
    }

    pub fn open(&self) -> Result<Compute> {
        let Some(ordinal) = self.ordinal else { return Ok(self.kernels()) };
        Compute::cuda(ordinal, self.dtype, self.tf32)
            .map_err(|error| Error::from(error).within(format_args!("cannot use {}", self.device())))
    }

    /// The form and type that it computes in, without opening it.
    pub fn kernels(&self) -> Compute {
        if self.portable { Compute::portable(&Device::Cpu, self.dtype) } else { Compute::cpu() }
    }

    pub fn device(&self) -> DeviceChoice {
        self.ordinal.map_or(DeviceChoice::Cpu, |ordinal| DeviceChoice::Cuda(Some(ordinal)))
    }

    pub fn gpu(&self) -> Option<Gpu> {
        self.ordinal.and_then(|ordinal| gpus().into_iter().nth(ordinal))
    }

    /// The bytes that are free for this process, within any cgroup's limit.
    pub fn free_memory(&self) -> Option<u64> {
        if self.ordinal.is_some() {
            return self.gpu().map(|gpu| gpu.free);
        }
        let mut system = System::new().ok()?;
        system.refresh_memory();
        let own =
            this_process(&mut system).and_then(sysinfo::Process::cgroup_limits).or_else(|| system.cgroup_limits());
        let allowed = own.map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
        Some(system.available_memory().min(allowed)).filter(|&free| free > 0)
    }

    /// The bytes in use: the card's, or this process's.
    pub fn used_memory(&self) -> u64 {
        self.gpu().map_or_else(
            || System::new().ok().and_then(|mut system| Some(this_process(&mut system)?.memory())).unwrap_or(0),
            |gpu| gpu.total - gpu.free,
        )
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

fn this_process(system: &mut System) -> Option<&sysinfo::Process> {
    let pid = sysinfo::get_current_pid().ok()?;
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        false,
        ProcessRefreshKind::nothing().with_memory(),
    );
    system.process(pid)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::experiment;

    #[test]
    fn the_device_and_precision_follow_the_config_and_the_cards() {
        let card = |ordinal, free, has_bf16| Gpu { ordinal, name: "Card".into(), free, total: 9, load: 0, has_bf16 };
        let cards = [card(0, 1, false), card(1, 5, true)];
        for (sets, built, expected) in [
            (&[][..], true, "cuda:1 bf16: using cuda:1"),
            (&["bf16=false", "tf32=true"], true, "cuda:1 tf32"),
            (&["fp16=true", "device=cuda"], true, "cuda:1 f16"),
            (&["device=cuda:0"], true, "cuda:0 f32"),
            (&["device=cuda:0", "bf16=true"], true, "this GPU has no bf16"),
            (&["device=cuda:2"], true, "there is no cuda:2"),
            (&["device=cpu", "bf16=true"], true, "cpu f32: on a CPU the maths is f32"),
            (&[], false, "cpu f32: TRAINING ON THE CPU"),
            (&["device=cuda"], false, "this build cannot use a GPU"),
        ] {
            let chosen = Placement::among(&experiment("llama", sets).train, &cards, built, false);
            let told = chosen.map_or_else(
                |error| error.to_string(),
                |(placement, notices)| format!("{placement}: {}", notices.join("; ")),
            );
            assert!(told.starts_with(expected), "{told}");
        }
    }
}
