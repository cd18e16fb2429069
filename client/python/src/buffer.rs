//! The bytes of a Python object: by the buffer protocol, DLPack or the CUDA array interface.

use std::ptr;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMemoryView, PySlice};
use pyo3::{ffi, intern};
use sluicefs_client::Result;
use sluicefs_client::library::{Memory, Use};

use crate::dlpack;

/// Where some bytes are.
#[derive(Clone, Copy)]
pub struct Bytes {
    pub address: usize,
    pub len: usize,
    pub is_read_only: bool,
    pub place: Place,
}

#[derive(Clone, Copy)]
pub enum Place {
    /// The object vouches for them.
    Host,
    /// The object gave a bare address. Work on this stream may still be using them.
    Foreign { stream: Option<usize> },
}

/// An object's bytes, which stay where they are for as long as this lives.
pub struct Held {
    pub bytes: Bytes,
    _view: Option<PyUntypedBuffer>,
    _owner: Py<PyAny>,
}

pub fn scattered() -> PyErr {
    PyValueError::new_err("the buffer is not contiguous in C order")
}

/// The bytes of an array, if its `strides`, in units of which an item has `step`, leave no gap.
pub fn dense_bytes(
    shape: &[i64],
    strides: Option<&[i64]>,
    step: i64,
    item_bytes: i64,
) -> PyResult<usize> {
    if shape.contains(&0) {
        return Ok(0);
    }
    let mut items = 1i64;
    for (axis, &extent) in shape.iter().enumerate().rev() {
        let stride = strides.map(|strides| strides.get(axis).copied());
        if extent > 1 && stride.is_some_and(|stride| stride != items.checked_mul(step)) {
            return Err(scattered());
        }
        items = items.checked_mul(extent).filter(|_| extent > 0).ok_or_else(scattered)?;
    }
    items.checked_mul(item_bytes).and_then(|bytes| bytes.try_into().ok()).ok_or_else(scattered)
}

impl Held {
    pub fn new(object: &Bound<'_, PyAny>, purpose: Use) -> PyResult<Self> {
        let py = object.py();
        // SAFETY: it only looks at the object's type.
        let held = if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0 {
            Self::of_view(object)?
        } else if object.hasattr(intern!(py, "__dlpack__"))? {
            let (bytes, capsule) = dlpack::export(object)?;
            Self { bytes, _view: None, _owner: capsule.unbind() }
        } else if let Some(interface) =
            object.getattr_opt(intern!(py, "__cuda_array_interface__"))?
        {
            Self {
                bytes: cuda_array(interface.cast()?)?,
                _view: None,
                _owner: object.clone().unbind(),
            }
        } else {
            let kind = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "a buffer, DLPack or CUDA array is needed, not {kind}"
            )));
        };
        if purpose == Use::Destination && held.bytes.is_read_only {
            return Err(PyTypeError::new_err("the buffer is read-only"));
        }
        if held.bytes.address == 0 && held.bytes.len > 0 {
            return Err(PyValueError::new_err("the buffer has no memory; it may have been freed"));
        }
        Ok(held)
    }

    pub fn check_length(&self, wanted: usize) -> PyResult<()> {
        let why = || format!("the buffer has {} bytes, not {wanted}", self.bytes.len);
        if self.bytes.len == wanted { Ok(()) } else { Err(PyValueError::new_err(why())) }
    }

    fn of_view(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let whole = PyMemoryView::from(object)?;
        if !whole.getattr(intern!(object.py(), "c_contiguous"))?.is_truthy()? {
            return Err(scattered());
        }
        // Outside the names of fields, which lie between colons.
        let format: String = whole.getattr(intern!(object.py(), "format"))?.extract()?;
        if format.split(':').step_by(2).any(|types| types.contains('O')) {
            return Err(PyTypeError::new_err("the buffer holds Python objects, not bytes"));
        }
        // A view of no dimensions has no shape, which pyo3 refuses.
        let is_scalar = whole.getattr(intern!(object.py(), "ndim"))?.extract::<usize>()? == 0;
        let flat = if is_scalar { whole.call_method1("cast", ("B",))? } else { whole.into_any() };
        let view = PyUntypedBuffer::get(&flat)?;
        let (address, len) = (view.buf_ptr().expose_provenance(), view.len_bytes());
        let bytes = Bytes { address, len, is_read_only: view.readonly(), place: Place::Host };
        Ok(Self { bytes, _view: Some(view), _owner: flat.unbind() })
    }
}

fn cuda_array(interface: &Bound<'_, PyDict>) -> PyResult<Bytes> {
    let optional = |key| Ok::<_, PyErr>(interface.get_item(key)?.filter(|value| !value.is_none()));
    let required = |key| interface.as_any().get_item(key);
    let kind: String = required("typestr")?.extract()?;
    let item_bytes = kind.get(2..).and_then(|digits| digits.parse().ok());
    let (Some(item_bytes), None) = (item_bytes, optional("mask")?) else {
        return Err(PyTypeError::new_err(format!(
            "can't use a CUDA array of {kind:?}, or with a mask"
        )));
    };
    let shape: Vec<i64> = required("shape")?.extract()?;
    let strides: Option<Vec<i64>> = optional("strides")?.map(|it| it.extract()).transpose()?;
    let (address, is_read_only) = required("data")?.extract()?;
    let stream = optional("stream")?.map(|it| it.extract()).transpose()?;
    let len = dense_bytes(&shape, strides.as_deref(), item_bytes, item_bytes)?;
    Ok(Bytes { address, len, is_read_only, place: Place::Foreign { stream } })
}

impl Bytes {
    /// It may wait for the GPU, so call it without the GIL.
    ///
    /// # Safety
    /// The object's [`Held`] outlives the result.
    pub unsafe fn memory(self, purpose: Use) -> Result<Memory> {
        let start = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: the caller's promise. As with any `readinto`, Python code must keep off the bytes.
        unsafe {
            let Place::Foreign { stream } = self.place else {
                return Ok(Memory::on_host(start, self.len));
            };
            let memory = Memory::at(start, self.len, purpose)?;
            stream.map(|stream| memory.wait_for_stream(stream)).transpose()?;
            Ok(memory)
        }
    }
}

/// A `bytes` object for a read to fill in place.
pub struct Unfilled<'py>(Bound<'py, PyAny>);

impl<'py> Unfilled<'py> {
    /// # Safety
    /// It outlives the memory, which is only filled.
    pub unsafe fn new(py: Python<'py>, len: u64) -> PyResult<(Self, Memory)> {
        let len = isize::try_from(len)?;
        // SAFETY: the caller's promise, and nothing sees the object before `finish`.
        unsafe {
            let object =
                Bound::from_owned_ptr_or_err(py, ffi::PyBytes_FromStringAndSize(ptr::null(), len))?;
            let start = ffi::PyBytes_AsString(object.as_ptr()).cast();
            Ok((Self(object), Memory::on_host(start, len.cast_unsigned())))
        }
    }

    /// Only its first `count` bytes have been filled.
    pub fn finish(self, count: usize) -> PyResult<Bound<'py, PyAny>> {
        self.0.get_item(PySlice::new(self.0.py(), 0, count.cast_signed(), 1))
    }
}
