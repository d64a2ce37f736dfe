//! NCCL, which sums a tensor over several cards without the host. It is loaded at run time, so a machine with one card
//! does not need it.

use std::ffi::{CStr, c_char, c_int, c_void};

use candle_core::{DType, Device, Error, Result, Tensor};
use libloading::Library;

use super::{
    driver,
    launch::{Span, int},
};

const LIBRARY: &str = "libnccl.so.2";
/// `ncclFloat32` and `ncclSum` in nccl.h.
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

/// `ncclUniqueId`, by which the processes of one group find each other.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclResult_t`, which is 0 for success.
type Status = c_int;

/// The library's functions, with the types that nccl.h gives them.
pub struct Nccl {
    get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> Status,
    init_rank: unsafe extern "C" fn(*mut *mut c_void, c_int, UniqueId, c_int) -> Status,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, *mut c_void, *mut c_void) -> Status,
    abort: unsafe extern "C" fn(*mut c_void) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Nccl {
    /// Loads the library, which then stays until the process ends, as its threads do.
    pub fn load() -> Result<Self> {
        Self::find_functions().map_err(Error::msg)
    }

    fn find_functions() -> std::result::Result<Self, libloading::Error> {
        // SAFETY: the library is NVIDIA's, whose start-up code asks nothing of its caller, and each function's type is
        // the one in its header. The library is never unloaded, so the pointers stay valid.
        unsafe {
            let library = Box::leak(Box::new(Library::new(LIBRARY)?));
            Ok(Self {
                get_unique_id: *library.get(b"ncclGetUniqueId")?,
                init_rank: *library.get(b"ncclCommInitRank")?,
                all_reduce: *library.get(b"ncclAllReduce")?,
                abort: *library.get(b"ncclCommAbort")?,
                error_string: *library.get(b"ncclGetErrorString")?,
            })
        }
    }

    /// The id of a new group. One process makes it, and gives it to the others.
    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: it writes one id.
        self.check(unsafe { (self.get_unique_id)(&raw mut id) })?;
        Ok(id)
    }

    /// Joins a group of `count` processes with an open card. It returns once all of them have called it.
    pub fn join(self, id: UniqueId, rank: usize, count: usize, device: &Device) -> Result<Communicator> {
        // NCCL takes the card that is current, and asking for a card's stream makes it so.
        driver::raw_stream(device)?;
        let mut handle = std::ptr::null_mut();
        // SAFETY: it writes one handle.
        self.check(unsafe { (self.init_rank)(&raw mut handle, int(count)?, id, int(rank)?) })?;
        Ok(Communicator { nccl: self, handle })
    }

    fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: for any status, it gives a constant string.
        let reason = unsafe { CStr::from_ptr((self.error_string)(status)) };
        Err(Error::msg(format!("NCCL reports: {}", reason.to_string_lossy())))
    }
}

/// One process's place in a group. Dropping it aborts any sum that is under way.
pub struct Communicator {
    nccl: Nccl,
    handle: *mut c_void,
}

// SAFETY: NCCL lets any thread use a communicator, as long as no two do at once.
unsafe impl Send for Communicator {}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        unsafe { (self.nccl.abort)(self.handle) };
    }
}

impl Communicator {
    /// Queues the sum of an f32 tensor over the group, in place. Every process must call it, with one of the same size.
    pub fn all_reduce(&self, values: &Tensor) -> Result<()> {
        let address = Span::whole(values, DType::F32)?.address();
        let stream = driver::raw_stream(values.device())?;
        // SAFETY: the tensor has that many floats, and is freed only on the same stream, and so after the sum.
        let status =
            unsafe { (self.nccl.all_reduce)(address, address, values.elem_count(), FLOAT32, SUM, self.handle, stream) };
        self.nccl.check(status)
    }
}
