//! Compiles the CUDA kernels, when the `cuda` feature is on.
//!
//! There is one fat binary for each element type. It holds machine code for each generation of card from compute
//! capability 8.0 on that this nvcc knows, so that no first start waits for the driver's compiler, and PTX for the rest.

use std::{
    env,
    error::Error,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::{Child, Command},
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Machine code for one of these also runs on the cards with a higher minor version, such as 8.6 and 8.9.
const GENERATIONS: [&str; 4] = ["sm_80", "sm_90", "sm_100", "sm_120"];

/// The CUDA compiler.
struct Nvcc {
    path: PathBuf,
    /// Those of [`GENERATIONS`] that it can make machine code for.
    generations: Vec<&'static str>,
}

/// A compiler that has been started, and the file that it writes.
struct Compilation {
    process: Child,
    image: PathBuf,
}

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return Ok(());
    }
    println!("cargo::rerun-if-changed=kernels");

    let out = PathBuf::from(env::var("OUT_DIR")?);
    let nvcc = Nvcc::find()?;
    let mut compilations = Vec::new();
    for element in ["bf16", "f16", "f32"] {
        compilations.push(nvcc.start(element, &out)?);
    }

    let mut hasher = DefaultHasher::new();
    for Compilation { mut process, image } in compilations {
        if !process.wait()?.success() {
            return Err(format!("nvcc could not make {}", image.display()).into());
        }
        fs::read(image)?.hash(&mut hasher);
    }
    println!("cargo::rustc-env=KERNELS_HASH={:016x}", hasher.finish());
    Ok(())
}

impl Nvcc {
    fn find() -> Result<Self> {
        for path in places_to_look() {
            let Ok(output) = Command::new(&path).arg("--list-gpu-code").output() else { continue };
            let known = String::from_utf8(output.stdout)?;
            let mut generations = GENERATIONS.to_vec();
            generations.retain(|code| known.lines().any(|line| line == *code));
            return Ok(Self { path, generations });
        }
        Err("the `cuda` feature needs nvcc: install the CUDA toolkit, and put its bin folder on PATH".into())
    }

    /// Starts to compile the fat binary for one element type, into the folder `out`.
    fn start(&self, element: &str, out: &Path) -> Result<Compilation> {
        let image = out.join(format!("{element}.fatbin"));
        let process = Command::new(&self.path)
            .args(["--fatbin", "-std=c++17", "-O3", "-Ikernels/card", "kernels/module.cu", "-arch=compute_80"])
            .arg(format!("-code=compute_80,{}", self.generations.join(",")))
            .arg(format!("-DELEMENT={element}"))
            .args(["-Xfatbin=-compress-all", "-o"])
            .arg(&image)
            .spawn()?;
        Ok(Compilation { process, image })
    }
}

/// Where nvcc may be, in the order of preference.
fn places_to_look() -> Vec<PathBuf> {
    let mut paths = Vec::new();
    if let Some(nvcc) = env::var_os("NVCC") {
        paths.push(PathBuf::from(nvcc));
    }
    paths.push(PathBuf::from("nvcc"));
    for variable in ["CUDA_HOME", "CUDA_PATH"] {
        if let Some(toolkit) = env::var_os(variable) {
            paths.push(Path::new(&toolkit).join("bin/nvcc"));
        }
    }
    paths.push(PathBuf::from("/usr/local/cuda/bin/nvcc"));
    paths
}
