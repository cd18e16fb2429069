//! NVIDIA's driver library, loaded when a program first shows us GPU memory.

use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{self, CUresult};

use crate::error::{Error, Result};

/// CUDA 12.1 has every function that we call. `cudarc` would panic at a missing one.
const LEAST_VERSION: i32 = 12_010;

static LOADED: AtomicBool = AtomicBool::new(false);

pub fn is_loaded() -> bool {
    LOADED.load(Ordering::Acquire)
}

/// It does not initialise CUDA, which would keep forked children from doing so.
pub fn load() -> Result<()> {
    if is_loaded() {
        return Ok(());
    }
    let lack = |why: &str| Err(Error::local(libc::ENODEV, why));
    // SAFETY: the library's initialisers have no precondition.
    if !unsafe { sys::is_culib_present() } {
        return lack(
            "libcuda.so.1 is missing; install NVIDIA's driver, or give the container its GPUs",
        );
    }
    let mut version = 0;
    // SAFETY: it writes only the version.
    check("ask its version", unsafe { sys::cuDriverGetVersion(&raw mut version) })?;
    if version < LEAST_VERSION {
        return lack("NVIDIA's driver is older than CUDA 12.1; upgrade it");
    }
    LOADED.store(true, Ordering::Release);
    Ok(())
}

pub fn check(action: &str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Error::local(libc::EIO, format_args!("CUDA can't {action}: {result:?}"))),
    }
}

/// # Safety
/// `stream` is a live `CUstream`, or the number of a default one of the current context.
pub unsafe fn wait_for_stream(stream: usize) -> Result<()> {
    if load().is_err() {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    check("wait for the stream", unsafe { sys::cuStreamSynchronize(stream as sys::CUstream) })
}
