//! All the code that only the CUDA build has.

use candle_core::{Device, Result};

/// A card with one stream, on which everything happens in order whichever thread asks for it.
pub fn open(ordinal: usize) -> Result<Device> {
    let device = Device::new_cuda_with_stream(ordinal)?;
    // SAFETY: the two events that would be made for every tensor only order several streams, and there is one.
    #[cfg(feature = "cuda")]
    unsafe {
        device.as_cuda_device()?.disable_event_tracking();
    }
    Ok(device)
}

/// Sets how many freed bytes the driver keeps for this process. By default it gives them all back at each transfer to
/// the host, and every step would map its memory anew.
#[cfg(feature = "cuda")]
pub fn keep_freed(device: &Device, mut bytes: u64) -> Result<()> {
    use candle_core::cuda::cudarc::driver::{result, sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD};
    let card = device.as_cuda_device()?.cuda_stream().context().cu_device();
    // SAFETY: the card is open, and this attribute is a u64. A card that has no pool fails, and loses only speed.
    let _ = unsafe {
        result::device::get_mem_pool(card).and_then(|pool| {
            result::mem_pool::set_attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, (&raw mut bytes).cast())
        })
    };
    device.synchronize()
}

#[cfg(not(feature = "cuda"))]
pub fn keep_freed(_: &Device, _: u64) -> Result<()> {
    Ok(())
}
