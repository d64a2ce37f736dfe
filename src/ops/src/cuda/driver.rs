//! Every call of the CUDA driver and of cuBLAS that does not go through candle.

use std::{
    collections::{BTreeMap, HashMap, btree_map::Entry},
    ffi::{CString, c_void},
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use candle_core::{
    DType, Device, Error, Result, bail,
    cuda::{
        WrapErr,
        cudarc::{
            cublas,
            driver::{
                CudaContext, CudaEvent, CudaStream, DriverError, result,
                sys::{self, CUdevice_attribute, CUfunction_attribute, CUmemPool_attribute, CUresult},
            },
        },
    },
};

use super::{
    card::Card,
    launch::{Argument, Gemm, Operand, TooLittleSharedMemory},
};

/// The cards that are open, by their ordinals.
static OPEN: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());

/// The cards that CUDA lets this process use, in its order. This opens none of them, and fails if the driver is too old.
pub fn cards() -> Result<Vec<Card>> {
    match result::init() {
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => return Ok(Vec::new()),
        started => started.w()?,
    }
    ensure_driver_is_new_enough()?;
    let describe = |ordinal| {
        let device = result::device::get(ordinal)?;
        // SAFETY: `device` is one that the driver has just given.
        let (major, minor, total) = unsafe {
            (
                result::device::get_attribute(
                    device,
                    CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                )?,
                result::device::get_attribute(
                    device,
                    CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                )?,
                result::device::total_mem(device)?,
            )
        };
        Ok::<_, DriverError>(Card {
            ordinal: ordinal as usize,
            name: result::device::get_name(device)?,
            uuid: bytemuck::cast(result::device::get_uuid(device)?.bytes),
            capability: (major as u32, minor as u32),
            total_bytes: total as u64,
        })
    };
    (0..result::device::get_count().w()?).map(|ordinal| describe(ordinal).w()).collect()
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
    Ok(result::mem_get_info().w()?.0 as u64)
}

/// Opens a card with one stream, on which everything happens in order whichever thread asks for it.
///
/// A card stays open until the process ends. Closing one that has faulted would panic inside cudarc, and hide the error.
pub fn open(card: &Card) -> Result<Device> {
    match OPEN.lock().unwrap_or_else(PoisonError::into_inner).entry(card.ordinal) {
        Entry::Occupied(known) => Ok(known.get().clone()),
        Entry::Vacant(new) => Ok(new.insert(open_anew(card)?).clone()),
    }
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
    keep_memory(&device, false)?;
    Ok(device)
}

/// candle's kernels are PTX for the one compute capability that was chosen when they were built, and for later ones.
fn ensure_card_is_new_enough(card: &Card) -> Result<()> {
    let ptx = candle_core::cuda::kernels::FILL.ptx();
    let target = ptx.lines().find_map(|line| line.strip_prefix(".target sm_")).unwrap_or_default().trim();
    let (major, minor) = card.capability;
    let capability = 10 * major + minor;
    // A target with a letter, such as 90a, is for that capability alone.
    let runs = match target.parse::<u32>() {
        Ok(least) => capability >= least,
        Err(_) => target.trim_end_matches(char::is_alphabetic) == capability.to_string(),
    };
    if runs {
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

/// Sets how many freed bytes the driver keeps for this process. By default it gives them all back at each transfer to
/// the host, and every step would map its memory anew.
pub fn keep_memory(device: &Device, is_training: bool) -> Result<()> {
    /// Enough for previews.
    const IDLE: u64 = 256 << 20;
    let mut bytes = if is_training { u64::MAX } else { IDLE };
    let card = device.as_cuda_device()?.cuda_stream().context().cu_device();
    let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the card is open, and this attribute is a u64. A card that has no pool fails, and loses only speed.
    let _ = unsafe {
        result::device::get_mem_pool(card)
            .and_then(|pool| result::mem_pool::set_attribute(pool, threshold, (&raw mut bytes).cast()))
    };
    device.synchronize()
}

/// The bytes that this process has freed on a card, and that the driver keeps for it. The card counts them as used.
pub fn kept_memory(ordinal: usize) -> Result<u64> {
    let Some(device) = OPEN.lock().unwrap_or_else(PoisonError::into_inner).get(&ordinal).cloned() else { return Ok(0) };
    let card = device.as_cuda_device()?.cuda_stream().context().cu_device();
    let read = |attribute| {
        let mut bytes = 0u64;
        // SAFETY: the card is open, and both attributes are a u64.
        unsafe {
            result::mem_pool::get_attribute(result::device::get_mem_pool(card)?, attribute, (&raw mut bytes).cast())
        }?;
        Ok::<_, DriverError>(bytes)
    };
    let reserved = read(CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT).w()?;
    let used = read(CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT).w()?;
    Ok(reserved.saturating_sub(used))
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
        // cudarc calls a newer form, without which an old driver could not even start the program, to be told so.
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

/// A matrix product by cuBLAS, with all its sums in f32.
///
/// # Safety
/// The spans must hold matrices of the given sizes and type.
pub unsafe fn gemm(device: &Device, gemm: &Gemm) -> Result<()> {
    use cublas::sys::{cublasComputeType_t as Precision, cublasGemmAlgo_t, cublasOperation_t, cudaDataType};
    let device = device.as_cuda_device()?;
    let dtype = match gemm.dtype {
        DType::BF16 => cudaDataType::CUDA_R_16BF,
        DType::F16 => cudaDataType::CUDA_R_16F,
        DType::F32 => cudaDataType::CUDA_R_32F,
        other => bail!("there is no matrix product in {other:?}"),
    };
    let uses_tf32 = gemm.dtype == DType::F32 && candle_core::cuda::gemm_reduced_precision_f32();
    let precision = if uses_tf32 { Precision::CUBLAS_COMPUTE_32F_FAST_TF32 } else { Precision::CUBLAS_COMPUTE_32F };
    // cuBLAS stores by columns, so it sees each of our matrices transposed, and computes cᵀ = bᵀ·aᵀ.
    let [m, k, n] = gemm.size;
    let operation = |matrix: &Operand| {
        if matrix.is_by_columns { cublasOperation_t::CUBLAS_OP_T } else { cublasOperation_t::CUBLAS_OP_N }
    };
    device.cuda_stream().context().bind_to_thread().w()?;
    // SAFETY: the caller vouches for the matrices, and the two factors are f32, as the precision asks.
    unsafe {
        cublas::result::gemm_ex(
            *device.cublas_handle().handle(),
            operation(&gemm.b),
            operation(&gemm.a),
            n,
            m,
            k,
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

/// The fat binary that build.rs made for an element type.
fn built_in_image(dtype: DType) -> Result<&'static [u8]> {
    /// The driver reads an image's header as 64-bit words.
    #[repr(C, align(16))]
    struct Aligned<Bytes: ?Sized>(Bytes);
    macro_rules! image {
        ($file:literal) => {{
            static IMAGE: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/", $file)));
            Ok(&IMAGE.0)
        }};
    }
    match dtype {
        DType::BF16 => image!("bf16.fatbin"),
        DType::F16 => image!("f16.fatbin"),
        DType::F32 => image!("f32.fatbin"),
        other => bail!("there are no fused kernels for {other:?}"),
    }
}

/// `Geometry` in common.cuh: how a kernel is launched.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Geometry {
    threads: u32,
    shared_bytes: u32,
    /// How much of the work a block takes in x, y and z.
    tile: [u32; 3],
    /// Only the compiler uses it.
    _blocks: u32,
}

#[derive(Clone, Copy)]
struct Function {
    handle: sys::CUfunction,
    geometry: Geometry,
}

/// Our kernels for one element type, loaded on a card.
pub struct Module {
    stream: Arc<CudaStream>,
    handle: sys::CUmodule,
    dtype: DType,
    /// Those that have been used, by name.
    functions: Mutex<HashMap<&'static str, Function>>,
}

// SAFETY: the driver's handles may be used from any thread that has made their context current, as every method does.
unsafe impl Send for Module {}
// SAFETY: as for `Send`; the driver serialises calls itself.
unsafe impl Sync for Module {}

impl Module {
    /// Loads the kernels that were built in, or else those in `file`.
    pub fn load(device: &Device, dtype: DType, file: Option<&Path>) -> Result<Self> {
        let stream = device.as_cuda_device()?.cuda_stream();
        stream.context().bind_to_thread().w()?;
        let handle = match file {
            Some(file) => result::module::load(CString::new(file.as_os_str().as_bytes()).map_err(Error::wrap)?),
            // SAFETY: the image is a whole fat binary, which is never freed.
            None => unsafe { result::module::load_data(built_in_image(dtype)?.as_ptr().cast()) },
        };
        Ok(Self { handle: handle.w()?, stream, dtype, functions: Mutex::default() })
    }

    /// Finds a kernel, and makes the card's context current on this thread.
    fn function(&self, name: &'static str) -> Result<Function> {
        self.stream.context().bind_to_thread().w()?;
        let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(function) = functions.get(name) {
            return Ok(*function);
        }
        let symbol =
            |suffix| CString::new(format!("loradeck_{name}{suffix}_{}", self.dtype.as_str())).map_err(Error::wrap);
        let mut geometry = Geometry::default();
        // SAFETY: the module is loaded, and the constant's size is checked before it is copied.
        let handle = unsafe {
            let (address, bytes) = result::module::get_global(self.handle, symbol("_geometry")?).w()?;
            if bytes != size_of::<Geometry>() {
                bail!("the kernel {name} was compiled from another version's source: compile it again");
            }
            result::memcpy_dtoh_sync(std::slice::from_mut(&mut geometry), address).w()?;
            result::module::get_function(self.handle, symbol("")?).w()?
        };
        if geometry.tile.contains(&0) {
            bail!("the kernel {name} has an empty tile");
        }
        let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function has just been found.
        match unsafe { result::function::set_function_attribute(handle, limit, geometry.shared_bytes.try_into()?) } {
            Err(DriverError(CUresult::CUDA_ERROR_INVALID_VALUE)) => Err(Error::Cuda(TooLittleSharedMemory.into())),
            set => set.w().map(|()| *functions.entry(name).or_insert(Function { handle, geometry })),
        }
    }

    /// How much of the work one of a kernel's blocks takes, in x, y and z.
    pub fn tile(&self, name: &'static str) -> Result<[usize; 3]> {
        Ok(self.function(name)?.geometry.tile.map(|size| size as usize))
    }

    /// Queues a kernel. `work` is the problem's size along x, y and z, such as tokens and columns, and each kernel's
    /// comment says what it counts. The grid is that divided by the kernel's tile, rounded up.
    ///
    /// # Safety
    /// The arguments must have the types of the kernel's parameters, and the sizes among them must be those of the
    /// tensors.
    pub unsafe fn launch(&self, name: &'static str, work: [usize; 3], arguments: &[&dyn Argument]) -> Result<()> {
        if work.contains(&0) {
            return Ok(());
        }
        let function = self.function(name)?;
        let Geometry { threads, shared_bytes, tile, .. } = function.geometry;
        let [x, y, z] = [0, 1, 2].map(|axis| u32::try_from(work[axis].div_ceil(tile[axis] as usize)));
        let mut pointers: Vec<*mut c_void> =
            arguments.iter().map(|argument| std::ptr::from_ref(*argument).cast_mut().cast()).collect();
        let (grid, block, stream) = ((x?, y?, z?), (threads, 1, 1), self.stream.cu_stream());
        // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
        unsafe { result::launch_kernel(function.handle, grid, block, shared_bytes, stream, &mut pointers) }.w()
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // A card that has failed cannot do this, and then has nothing left to free.
        if self.stream.synchronize().is_ok() {
            // SAFETY: nothing else has the handle, and its last kernel has ended.
            let _ = unsafe { result::module::unload(self.handle) };
        }
    }
}
