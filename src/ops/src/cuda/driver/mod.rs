//! Every call of the CUDA driver and of cuBLAS that does not go through candle. `module` has those for our kernels.

mod module;

use std::{
    collections::BTreeMap,
    ffi::c_void,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use candle_core::{
    DType, Device, Error, Result, bail,
    cuda::{
        WrapErr,
        cudarc::{
            cublas::{self, sys::cublasOperation_t},
            driver::{
                CudaContext, CudaEvent, DriverError, result,
                sys::{self, CUdevice_attribute, CUmemPool_attribute, CUresult},
            },
        },
    },
};

pub use self::module::Module;
use super::{
    card::Card,
    launch::{Gemm, Operand},
};

type DriverResult<T> = std::result::Result<T, DriverError>;

/// How many freed bytes the driver keeps while no run lasts. It is enough for previews.
const IDLE_BYTES: u64 = 256 << 20;

/// The cards that are open, by their ordinals.
static OPEN: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());

/// The cards that CUDA lets this process use, in its order. This opens none of them, and fails if the driver is too old.
pub fn cards() -> Result<Vec<Card>> {
    match result::init() {
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => return Ok(Vec::new()),
        started => started.w()?,
    }
    ensure_driver_is_new_enough()?;

    let count = result::device::get_count().w()?;
    (0..count).map(|ordinal| describe_card(ordinal).w()).collect()
}

fn describe_card(ordinal: i32) -> DriverResult<Card> {
    let device = result::device::get(ordinal)?;
    // SAFETY: `device` is one that the driver has just given.
    let attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) };
    let major = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    // SAFETY: as above.
    let total_bytes = unsafe { result::device::total_mem(device) }?;

    Ok(Card {
        ordinal: ordinal as usize,
        name: result::device::get_name(device)?,
        uuid: bytemuck::cast(result::device::get_uuid(device)?.bytes),
        capability: (major as u32, minor as u32),
        total_bytes: total_bytes as u64,
    })
}

/// The newest CUDA version that the driver supports, as 1000·major + 10·minor.
pub fn driver_version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the driver writes one `int`.
    unsafe { sys::cuDriverGetVersion(&raw mut version) }.result().w()?;
    Ok(version)
}

/// An older driver can neither start this toolkit's cuBLAS nor compile its PTX, and says neither clearly.
fn ensure_driver_is_new_enough() -> Result<()> {
    let supported = driver_version()?;
    let needed = i32::try_from(sys::CUDA_VERSION)?;
    if supported >= needed {
        return Ok(());
    }
    let name = |version: i32| format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
    Err(Error::msg(format!(
        "the NVIDIA driver supports {}, and this build needs {}: update the driver, or build with an older toolkit",
        name(supported),
        name(needed)
    )))
}

/// What differs between two builds whose kernels may behave differently.
pub fn build_id() -> &'static str {
    concat!(env!("CARGO_PKG_VERSION"), "-", env!("KERNELS_HASH"))
}

/// A card's free bytes. CUDA tells that only to a process that has the card open, so this opens it for a moment.
pub fn free_memory(ordinal: usize) -> Result<u64> {
    let _context = CudaContext::new(ordinal).w()?;
    let (free, _) = result::mem_get_info().w()?;
    Ok(free as u64)
}

/// Opens a card with one stream, on which everything happens in order whichever thread asks for it.
///
/// A card stays open until the process ends. Closing one that has faulted would panic inside cudarc, and hide the error.
pub fn open(card: &Card) -> Result<Device> {
    let mut open_cards = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) = open_cards.get(&card.ordinal) {
        return Ok(device.clone());
    }
    let device = open_anew(card)?;
    open_cards.insert(card.ordinal, device.clone());
    Ok(device)
}

fn open_anew(card: &Card) -> Result<Device> {
    ensure_card_is_new_enough(card)?;
    let device = Device::new_cuda_with_stream(card.ordinal)?;
    let cuda = device.as_cuda_device()?;
    // SAFETY: the two events that would be made for every tensor only order several streams, and there is one.
    unsafe { cuda.disable_event_tracking() };

    // Otherwise cuBLAS may split a long sum, and round each part to 16 bits.
    let mode = cublas::sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    // SAFETY: the handle is that of the open device.
    unsafe { cublas::sys::cublasSetMathMode(*cuda.cublas_handle().handle(), mode) }.result().w()?;

    set_kept_bytes(&device, IDLE_BYTES)?;
    Ok(device)
}

/// candle's kernels are PTX for the one compute capability that was chosen when they were built, and for later ones.
fn ensure_card_is_new_enough(card: &Card) -> Result<()> {
    // All of them have the same target, so it is read from any one.
    let ptx = candle_core::cuda::kernels::FILL.ptx();
    let target = ptx.lines().find_map(|line| line.strip_prefix(".target sm_")).unwrap_or_default().trim();
    let (major, minor) = card.capability;
    let capability = 10 * major + minor;
    // A target with a letter, such as 90a, is for that capability alone.
    let can_run = match target.parse::<u32>() {
        Ok(least) => capability >= least,
        Err(_) => target.trim_end_matches(char::is_alphabetic) == capability.to_string(),
    };
    if can_run {
        return Ok(());
    }
    Err(Error::msg(format!(
        "this build's code is for sm_{target}, and the GPU has compute capability {major}.{minor}\n\
         Build again with CUDA_COMPUTE_CAP={capability}."
    )))
}

/// Lets f32 matrix products round their inputs to TensorFloat-32, in the whole process.
pub fn set_tf32(allowed: bool) {
    candle_core::cuda::set_gemm_reduced_precision_f32(allowed);
}

/// Sets how many freed bytes the driver keeps for this process: all of them in training, and otherwise [`IDLE_BYTES`].
/// By default it gives them all back at each transfer to the host, and every step would map its memory anew.
pub fn keep_memory(device: &Device, is_training: bool) -> Result<()> {
    set_kept_bytes(device, if is_training { u64::MAX } else { IDLE_BYTES })
}

fn set_kept_bytes(device: &Device, mut bytes: u64) -> Result<()> {
    let card = device.as_cuda_device()?.cuda_stream().context().cu_device();
    let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the card is open, and this attribute is a u64. A card that has no pool fails, and loses only speed.
    unsafe {
        if let Ok(pool) = result::device::get_mem_pool(card) {
            let _ = result::mem_pool::set_attribute(pool, threshold, (&raw mut bytes).cast());
        }
    }
    // The pool gives back what is over the threshold only when the stream is synchronised.
    device.synchronize()
}

/// The bytes that this process has freed on a card, and that the driver keeps for it. The card counts them as used.
pub fn kept_memory(ordinal: usize) -> Result<u64> {
    let device = OPEN.lock().unwrap_or_else(PoisonError::into_inner).get(&ordinal).cloned();
    let Some(device) = device else { return Ok(0) };

    let reserved = pool_bytes(&device, CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
    let used = pool_bytes(&device, CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
    Ok(reserved.saturating_sub(used))
}

/// Reads an attribute of a card's memory pool.
fn pool_bytes(device: &Device, attribute: CUmemPool_attribute) -> Result<u64> {
    let card = device.as_cuda_device()?.cuda_stream().context().cu_device();
    let mut bytes = 0u64;
    // SAFETY: the card is open, and no attribute of a pool is larger than a u64.
    unsafe {
        let pool = result::device::get_mem_pool(card).w()?;
        result::mem_pool::get_attribute(pool, attribute, (&raw mut bytes).cast()).w()?;
    }
    Ok(bytes)
}

/// The card's stream, for another library to queue work on. This makes the card's context current on this thread.
pub fn raw_stream(device: &Device) -> Result<*mut c_void> {
    let stream = device.as_cuda_device()?.cuda_stream();
    stream.context().bind_to_thread().w()?;
    Ok(stream.cu_stream().cast())
}

/// A point in a card's stream, at which the card notes the time.
pub struct Event(CudaEvent);

impl Event {
    /// Queues one after all the work so far.
    pub fn record(device: &Device) -> Result<Self> {
        let timed = Some(sys::CUevent_flags::CU_EVENT_DEFAULT);
        Ok(Self(device.as_cuda_device()?.cuda_stream().record_event(timed).w()?))
    }

    /// The card's time from this event to a later one. It waits until the card has come that far.
    pub fn until(&self, later: &Self) -> Result<Duration> {
        // cudarc calls a newer form of this function. With an old driver, which lacks that, the program could not even
        // start and say that the driver is too old.
        unsafe extern "C" {
            fn cuEventElapsedTime(milliseconds: *mut f32, start: sys::CUevent, end: sys::CUevent) -> CUresult;
        }
        later.0.synchronize().w()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events exist, and the driver writes one `float`.
        unsafe { cuEventElapsedTime(&raw mut milliseconds, self.0.cu_event(), later.0.cu_event()) }.result().w()?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

/// cuBLAS stores by columns, so a matrix of ours that lies by rows already looks transposed, as [`gemm`] wants it.
fn transposition(matrix: &Operand) -> cublasOperation_t {
    if matrix.is_by_columns { cublasOperation_t::CUBLAS_OP_T } else { cublasOperation_t::CUBLAS_OP_N }
}

/// Computes `c = scale·a·b + keep·c` by cuBLAS, with all its sums in f32.
///
/// # Safety
/// The spans must hold matrices of the given sizes and type.
pub unsafe fn gemm(device: &Device, gemm: &Gemm) -> Result<()> {
    use cublas::sys::{cublasComputeType_t as Precision, cublasGemmAlgo_t, cudaDataType};
    let device = device.as_cuda_device()?;
    let dtype = match gemm.dtype {
        DType::BF16 => cudaDataType::CUDA_R_16BF,
        DType::F16 => cudaDataType::CUDA_R_16F,
        DType::F32 => cudaDataType::CUDA_R_32F,
        other => bail!("there is no matrix product in {other:?}"),
    };
    let uses_tf32 = gemm.dtype == DType::F32 && candle_core::cuda::gemm_reduced_precision_f32();
    let precision = if uses_tf32 { Precision::CUBLAS_COMPUTE_32F_FAST_TF32 } else { Precision::CUBLAS_COMPUTE_32F };

    device.cuda_stream().context().bind_to_thread().w()?;
    // cuBLAS stores by columns, so it sees each of our matrices transposed, and computes cᵀ = bᵀ·aᵀ.
    // SAFETY: the caller vouches for the matrices, and `scale` and `keep` are f32, as the precision asks.
    unsafe {
        cublas::result::gemm_ex(
            *device.cublas_handle().handle(),
            transposition(&gemm.b),
            transposition(&gemm.a),
            gemm.n,
            gemm.m,
            gemm.k,
            (&raw const gemm.scale).cast(),
            gemm.b.values.address() as *const c_void,
            dtype,
            gemm.b.stride,
            gemm.a.values.address() as *const c_void,
            dtype,
            gemm.a.stride,
            (&raw const gemm.keep).cast(),
            gemm.c.values.address() as *mut c_void,
            dtype,
            gemm.c.stride,
            precision,
            cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        )
    }
    .w()
}
