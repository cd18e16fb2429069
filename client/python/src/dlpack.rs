//! Reading a DLPack capsule. It is never consumed, so its own destructor releases the tensor.

use std::ffi::c_void;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use crate::buffer::{Bytes, Place, dense_bytes};

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;
/// The producer makes this stream wait for its own work, and then we wait for this one.
const LEGACY_STREAM: usize = 1;
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    _kind: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    _manager: [*mut c_void; 2],
    flags: u64,
    tensor: Tensor,
}

/// The object's bytes, and the capsule that keeps them.
pub fn export<'py>(object: &Bound<'py, PyAny>) -> PyResult<(Bytes, Bound<'py, PyAny>)> {
    let (device, _): (i32, i32) = object.call_method0("__dlpack_device__")?.extract()?;
    let stream = match device {
        CPU | CUDA_HOST => None,
        CUDA | CUDA_MANAGED => Some(LEGACY_STREAM),
        _ => {
            return Err(PyTypeError::new_err(
                "the buffer is on neither the host nor a CUDA device",
            ));
        }
    };
    let options = PyDict::new(object.py());
    options.set_item("stream", stream)?;
    let newer = options.copy()?;
    newer.set_item("max_version", (1, 0))?;
    let capsule = match object.call_method("__dlpack__", (), Some(&newer)) {
        Err(error) if error.is_instance_of::<PyTypeError>(object.py()) => {
            object.call_method("__dlpack__", (), Some(&options))?
        }
        exported => exported?,
    };
    let named = capsule.cast::<PyCapsule>()?;
    // SAFETY: a capsule of each name holds that structure, with arrays of its dimensions, for as
    // long as it lives. An unversioned one starts with its tensor.
    let (tensor, flags, shape, strides) = unsafe {
        let (tensor, flags) = match named.pointer_checked(Some(c"dltensor_versioned")) {
            Ok(found) if found.cast::<u32>().read() == 1 => {
                let Versioned { flags, tensor, .. } = found.cast().as_ref();
                (tensor, *flags)
            }
            _ => (named.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref(), 0),
        };
        let count = tensor.dimensions.try_into().unwrap_or(0);
        let array = |first: *const i64| {
            (!first.is_null()).then(|| std::slice::from_raw_parts(first, count))
        };
        (tensor, flags, array(tensor.shape).unwrap_or_default(), array(tensor.strides))
    };
    let item_bits = i64::from(tensor.bits) * i64::from(tensor.lanes);
    if item_bits % 8 != 0 {
        return Err(PyTypeError::new_err(
            "the buffer's items are not whole bytes; view it as uint8",
        ));
    }
    let offset = if tensor.data.is_null() { 0 } else { tensor.byte_offset.try_into()? };
    let bytes = Bytes {
        address: tensor.data.expose_provenance().wrapping_add(offset),
        len: dense_bytes(shape, strides, 1, item_bits / 8)?,
        // Filling a copy would leave the object as it was.
        is_read_only: flags & (READ_ONLY | IS_COPIED) != 0,
        // Even on the host: a tensor's storage can have been freed beneath it.
        place: Place::Foreign { stream },
    };
    check_storage(object, bytes)?;
    Ok((bytes, capsule))
}

/// PyTorch lets a storage shrink beneath its tensors, as FSDP has it do, and still exports them.
fn check_storage(object: &Bound<'_, PyAny>, bytes: Bytes) -> PyResult<()> {
    let Some(storage) = object.getattr_opt("untyped_storage")? else { return Ok(()) };
    let storage = storage.call0()?;
    let [start, len] =
        ["data_ptr", "nbytes"].map(|name| storage.call_method0(name)?.extract::<usize>());
    let room = (start? + len?).saturating_sub(bytes.address);
    if room < bytes.len {
        let why = format!(
            "the tensor's storage has {room} of its {} bytes; it was freed or cut",
            bytes.len
        );
        return Err(PyValueError::new_err(why));
    }
    Ok(())
}
