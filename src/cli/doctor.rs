use candle_core::{DType, Device};
use serde_json::json;

use super::{Exit, Output, output::table, subject::Settings};
use crate::{
    config::{Experiment, Setting},
    error::Result,
    model::device::{self, Placement},
    ops::{self, Compute, agreement},
    text::bytes,
};

/// Check the device: every kernel on it, forward and backward, against the CPU's
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
}

pub fn run(args: Args, output: &Output) -> Result<Exit> {
    // No model is opened, but a config must name one.
    let settings = [vec![Setting::new("base_model", "none")], args.settings.all()?].concat();
    let (placement, notices) = Placement::choose(&Experiment::bare(".".as_ref(), settings)?.train)?;
    let device: Device = placement.open()?.device;
    let gpu = placement.gpu();
    let dtypes = [DType::F32, DType::BF16, DType::F16]
        .into_iter()
        .filter(|dtype| *dtype != DType::BF16 || gpu.as_ref().is_none_or(|gpu| gpu.has_bf16));
    let features: Vec<_> = [("cuda", cfg!(feature = "cuda")), ("mpi", cfg!(feature = "mpi"))]
        .into_iter()
        .filter(|(_, on)| *on)
        .map(|(name, _)| name)
        .collect();
    let threads = ops::threads();
    let vectors = ops::vector_instructions();
    let free = placement.free_memory();
    let mut facts = vec![
        vec!["version".into(), format!("{}; features: {}", env!("CARGO_PKG_VERSION"), crate::text::list(&features))],
        vec![
            "device".into(),
            format!(
                "{placement}{}",
                gpu.as_ref().map(|gpu| format!(", {} with {}", gpu.name, bytes(gpu.total))).unwrap_or_default()
            ),
        ],
        vec![
            "driver".into(),
            device::driver().map_or("no NVIDIA driver".into(), |version| format!("NVIDIA {version}")),
        ],
        vec!["memory".into(), free.map_or("unknown".into(), |free| format!("{} free", bytes(free)))],
        vec!["cpu".into(), format!("{threads} threads, {vectors}")],
    ];
    facts.extend(notices.iter().map(|notice| vec!["note".into(), notice.clone()]));

    let mut rows = indexmap::IndexMap::from([("kernel", vec!["kernel".to_owned()])]);
    let mut checks = Vec::new();
    let mut is_well = true;
    for dtype in dtypes {
        rows[0].push(dtype.as_str().into());
        for (kernel, gap) in agreement::compare(&Compute::cpu(), &Compute::portable(&device, dtype), 0..3)? {
            let agrees = gap < agreement::tolerance(dtype);
            is_well &= agrees;
            rows.entry(kernel)
                .or_insert(vec![kernel.into()])
                .push(format!("{} {gap:.0e}", if agrees { "ok" } else { "WRONG" }));
            checks.push(json!({"kernel": kernel, "dtype": dtype.as_str(), "difference": gap, "ok": agrees}));
        }
    }
    let verdict = if is_well {
        "Every kernel agrees with the CPU's tuned one."
    } else {
        "SOME KERNELS DISAGREE with the CPU's tuned ones."
    };
    let value = json!({"ok": is_well, "device": placement.to_string(), "gpu": gpu, "driver": device::driver(), "free_memory": free, "features": features, "checks": checks});
    output.result(&value, format_args!("{}\n{}\n{verdict}", table(facts), table(rows.into_values())))?;
    Ok(if is_well { Exit::Done } else { Exit::Unwell })
}
