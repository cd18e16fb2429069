//! The calls that concern no file.

use std::ffi::{c_char, c_int, c_long, c_uint, c_void};

use sluicefs_client::library::foreign;

use crate::abi::{Opaque, Status};
use crate::nvidia::{is_caller, nvidia};

/// `$judge` turns NVIDIA's answer, if its library is there, into ours.
macro_rules! forward {
    ($judge:path: $($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            // SAFETY: the types are the header's, and the arguments the caller's.
            $judge(unsafe { nvidia!($name($($argument => $type),*) -> Status) })
        }
    )*};
}

fn unchanged(theirs: Option<Status>) -> Status {
    theirs.unwrap_or(Status::DRIVER_NOT_INITIALIZED)
}

/// Our files work without NVIDIA's driver, so its failure must not stop the program here. Any other
/// file meets that failure when it is registered.
fn never_failing(theirs: Option<Status>) -> Status {
    if is_caller() { unchanged(theirs) } else { Status::SUCCESS }
}

forward! { never_failing:
    cuFileDriverOpen();
    cuFileDriverClose();
    cuFileDriverClose_v2();
    cuFileStreamRegister(stream: Opaque, flags: c_uint);
    cuFileStreamDeregister(stream: Opaque);
}

forward! { unchanged:
    cuFileDriverGetProperties(properties: Opaque);
    cuFileDriverGetP2PFlags(target: c_int, flags: Opaque);
    cuFileDriverSetP2PFlags(target: c_int, flags: c_int);
    cuFileDriverSetPollMode(poll: bool, threshold: usize);
    cuFileDriverSetMaxDirectIOSize(size: usize);
    cuFileDriverSetMaxCacheSize(size: usize);
    cuFileDriverSetMaxPinnedMemSize(size: usize);
    cuFileExportPCIeTopology(file: *const c_char);
    cuFileGetBARSizeInKB(gpu: c_int, size: *mut usize);
    cuFileGetVersion(version: *mut c_int);
    cuFileGetParameterBool(which: c_int, value: *mut bool);
    cuFileGetParameterSizeT(which: c_int, value: *mut usize);
    cuFileGetParameterString(which: c_int, value: *mut c_char, length: c_int);
    cuFileGetParameterMinMaxValue(which: c_int, least: *mut usize, most: *mut usize);
    cuFileGetParameterPosixPoolSlabArray(sizes: *mut usize, counts: *mut usize, length: c_int);
    cuFileGetParameterGpuBounceBufferSlabArray(sizes: *mut usize, counts: *mut usize, length: c_int);
    cuFileSetParameterBool(which: c_int, value: bool);
    cuFileSetParameterSizeT(which: c_int, value: usize);
    cuFileSetParameterString(which: c_int, value: *const c_char);
    cuFileSetParameterPosixPoolSlabArray(sizes: *const usize, counts: *const usize, length: c_int);
    cuFileSetParameterGpuBounceBufferSlabArray(sizes: *const usize, counts: *const usize, length: c_int);
    cuFileGetStatsLevel(level: *mut c_int);
    cuFileSetStatsLevel(level: c_int);
    cuFileGetStatsL1(statistics: Opaque);
    cuFileGetStatsL2(statistics: Opaque);
    cuFileGetStatsL3(statistics: Opaque);
    cuFileStatsStart();
    cuFileStatsStop();
    cuFileStatsReset();
}

#[unsafe(no_mangle)]
pub extern "C" fn cuFileUseCount() -> c_long {
    // SAFETY: the type is the header's.
    unsafe { nvidia!(cuFileUseCount() -> c_long) }.unwrap_or(0)
}

/// Both libraries register it, since it may be used with any file. Either's success is enough.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuFileBufRegister(
    base: *mut c_void,
    length: usize,
    flags: c_int,
) -> Status {
    // SAFETY: the types are the header's, and the caller keeps the buffer until it deregisters it.
    unsafe {
        let ours = Status::of(|| foreign::register(base, length).map(|()| Status::SUCCESS));
        let theirs =
            nvidia!(cuFileBufRegister(base => Opaque, length => usize, flags => c_int) -> Status);
        theirs.filter(|&theirs| theirs == Status::SUCCESS).unwrap_or(ours)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuFileBufDeregister(base: *mut c_void) -> Status {
    let ours = Status::of(|| foreign::deregister(base).map(|()| Status::SUCCESS));
    // SAFETY: the types are the header's.
    let theirs = unsafe { nvidia!(cuFileBufDeregister(base => Opaque) -> Status) };
    theirs.filter(|&theirs| theirs == Status::SUCCESS).unwrap_or(ours)
}
