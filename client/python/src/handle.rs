//! An open file.

use std::path::PathBuf;

use pyo3::prelude::*;
use sluicefs_client::library::{self, Use, read_many};
use sluicefs_client::{Position, Result};

use crate::buffer::{Held, Unfilled};
use crate::call::call;
use crate::connection::{Attributes, attributes};

#[pyclass(frozen)]
pub struct Handle {
    pub file: library::Handle,
    pub path: PathBuf,
}

impl Handle {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
        work: impl FnOnce(&library::Handle) -> Result<T> + Send,
    ) -> PyResult<T> {
        call(py, Some(&self.path), timeout, || work(&self.file))
    }
}

#[pymethods]
impl Handle {
    #[pyo3(signature = (buffer, offset, timeout=None, streaming=false))]
    fn read_into(
        &self,
        buffer: &Bound<'_, PyAny>,
        offset: u64,
        timeout: Option<f64>,
        streaming: bool,
    ) -> PyResult<usize> {
        let held = Held::new(buffer, Use::Destination)?;
        let read =
            if streaming { library::Handle::read_streaming } else { library::Handle::read_into };
        self.call(buffer.py(), timeout, |file| {
            // SAFETY: `held` outlives the call.
            read(file, offset, &mut unsafe { held.bytes.memory(Use::Destination) }?)
        })
    }

    /// Up to `length` bytes, or all to the end that the file has now.
    fn read<'py>(
        &self,
        py: Python<'py>,
        offset: u64,
        length: Option<u64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let length = match length {
            Some(length) => length,
            None => self.call(py, None, library::Handle::stat)?.size.saturating_sub(offset),
        };
        // SAFETY: the object outlives the call, which takes the memory.
        let (object, mut memory) = unsafe { Unfilled::new(py, length) }?;
        object.finish(self.call(py, None, move |file| file.read_into(offset, &mut memory))?)
    }

    /// Fills each buffer with runs of one length, one from each of its offsets. Returns the total.
    fn gather(
        &self,
        py: Python<'_>,
        parts: Vec<(Bound<'_, PyAny>, Vec<u64>, usize)>,
    ) -> PyResult<usize> {
        let (mut held, mut runs) = (Vec::new(), Vec::new());
        for (buffer, offsets, length) in parts {
            let buffer = Held::new(&buffer, Use::Destination)?;
            buffer.check_length(offsets.len().saturating_mul(length))?;
            runs.push((buffer.bytes, offsets, length));
            held.push(buffer);
        }
        self.call(py, None, |file| {
            let mut reads = Vec::new();
            for (bytes, offsets, length) in runs {
                // SAFETY: `held` outlives the call.
                let mut rest = unsafe { bytes.memory(Use::Destination) }?;
                for offset in offsets {
                    let later = rest.split_off(length);
                    reads.push((file.clone(), offset, std::mem::replace(&mut rest, later)));
                }
            }
            read_many(&mut reads).into_iter().sum()
        })
    }

    /// At the end of the file, if `offset` is `None`.
    fn write_from(&self, buffer: &Bound<'_, PyAny>, offset: Option<u64>) -> PyResult<usize> {
        let (held, position) =
            (Held::new(buffer, Use::Source)?, offset.map_or(Position::End, Position::At));
        self.call(buffer.py(), None, |file| {
            // SAFETY: `held` outlives the call.
            file.write_from(position, &unsafe { held.bytes.memory(Use::Source) }?)
        })?;
        Ok(held.bytes.len)
    }

    fn stat(&self, py: Python<'_>) -> PyResult<Attributes> {
        self.call(py, None, library::Handle::stat).map(attributes)
    }

    /// As this process last knew it.
    fn size(&self, py: Python<'_>) -> PyResult<u64> {
        Ok(self.call(py, None, library::Handle::attributes)?.size)
    }

    fn truncate(&self, py: Python<'_>, size: u64) -> PyResult<()> {
        self.call(py, None, |file| file.set_len(size))
    }

    fn sync(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, None, library::Handle::sync)
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, None, library::Handle::close)
    }
}
