//! Loads our kernels onto a card, and launches them.

use std::{
    collections::HashMap,
    ffi::{CString, c_void},
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
};

use candle_core::{
    DType, Device, Error, Result, bail,
    cuda::{
        WrapErr,
        cudarc::driver::{
            CudaStream, DriverError, result,
            sys::{self, CUfunction_attribute, CUresult},
        },
    },
};

use crate::cuda::launch::{Argument, TooLittleSharedMemory};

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
    /// Loads the kernels in `file` if that is given, and otherwise those that were built in.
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
        let function = self.load_function(name)?;
        functions.insert(name, function);
        Ok(function)
    }

    /// Looks a kernel up in the module, and allows it the shared memory that its geometry asks for.
    fn load_function(&self, name: &str) -> Result<Function> {
        let geometry = self.read_geometry(name)?;
        // SAFETY: the module is loaded.
        let handle = unsafe { result::module::get_function(self.handle, self.symbol(name, "")?) }.w()?;
        if geometry.tile.contains(&0) {
            bail!("the kernel {name} has an empty tile");
        }

        let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let shared_bytes = geometry.shared_bytes.try_into()?;
        // SAFETY: the function has just been found.
        let status = unsafe { result::function::set_function_attribute(handle, limit, shared_bytes) };
        if status == Err(DriverError(CUresult::CUDA_ERROR_INVALID_VALUE)) {
            return Err(Error::Cuda(TooLittleSharedMemory.into()));
        }
        status.w()?;
        Ok(Function { handle, geometry })
    }

    /// Reads the constant that each kernel has beside it on the card.
    fn read_geometry(&self, name: &str) -> Result<Geometry> {
        // SAFETY: the module is loaded.
        let (address, bytes) =
            unsafe { result::module::get_global(self.handle, self.symbol(name, "_geometry")?) }.w()?;
        if bytes != size_of::<Geometry>() {
            bail!("the kernel {name} was compiled from another version's source: compile it again");
        }

        let mut geometry = Geometry::default();
        // SAFETY: the constant has the size of what it is copied to.
        unsafe { result::memcpy_dtoh_sync(std::slice::from_mut(&mut geometry), address) }.w()?;
        Ok(geometry)
    }

    fn symbol(&self, name: &str, suffix: &str) -> Result<CString> {
        CString::new(format!("loradeck_{name}{suffix}_{}", self.dtype.as_str())).map_err(Error::wrap)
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
        let blocks_along = |axis: usize| u32::try_from(work[axis].div_ceil(tile[axis] as usize));
        let grid = (blocks_along(0)?, blocks_along(1)?, blocks_along(2)?);
        let block = (threads, 1, 1);

        let mut pointers: Vec<*mut c_void> =
            arguments.iter().map(|argument| std::ptr::from_ref(*argument).cast_mut().cast()).collect();
        let stream = self.stream.cu_stream();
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
