//! Tunes when glibc's allocator returns freed memory to the operating system. On other platforms this does nothing.

/// Tells the allocator to keep what is freed. A step frees and takes again hundreds of megabytes, which glibc would
/// otherwise hand back to the kernel and fault in page by page.
///
/// That holds for the main thread, which trains. The others keep arenas of their own: sharing one makes tokenising
/// three times as slow.
pub fn keep_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` only sets the allocator's thresholds, under its own lock.
    unsafe {
        // Blocks below 32 MiB, the most that glibc allows, come from the heap, and the heap is not shrunk.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
    }
}

/// Returns the memory that is free now to the operating system, even after [`keep_heap`].
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` touches only free memory, under the allocator's own lock.
    unsafe {
        libc::malloc_trim(0);
    }
}
