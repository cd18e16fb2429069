//! A filesystem, by path.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use sluicefs_client::config::{ClientConfig, Interval};
use sluicefs_client::library::{self, Use, read_many};
use sluicefs_client::{Inode, NewTime, OpenOptions, Result, SetAttributes};

use crate::buffer::{Held, Unfilled};
use crate::call::{Countdown, call, duration, raise, timed_out};
use crate::handle::Handle;

/// Mode, inode, links, uid, gid, size, three times in nanoseconds, and a link's target.
pub type Attributes = (u32, u64, u32, u32, u32, u64, i64, i64, i64, Vec<u8>);

pub fn attributes(inode: Inode) -> Attributes {
    let Inode { mode, id, links, uid, gid, size, atime_ns, mtime_ns, ctime_ns, target, .. } = inode;
    (mode, id, links, uid, gid, size, atime_ns, mtime_ns, ctime_ns, target)
}

#[pyclass(frozen)]
pub struct Connection(library::Connection);

impl Connection {
    fn at<T: Send>(
        &self,
        py: Python<'_>,
        path: &Path,
        work: impl FnOnce(&library::Connection, &Path) -> Result<T> + Send,
    ) -> PyResult<T> {
        call(py, Some(path), None, || work(&self.0, path))
    }

    /// Each file, and its size.
    fn open_all(
        &self,
        py: Python<'_>,
        paths: &[PathBuf],
        timeout: Option<f64>,
    ) -> PyResult<Vec<(library::Handle, u64)>> {
        let sized = |file: Result<library::Handle>| {
            file.and_then(|file| file.attributes().map(|it| (file, it.size)))
        };
        all(
            paths,
            call(py, None, timeout, || {
                Ok(self.0.open_many(paths)?.into_iter().map(sized).collect())
            })?,
        )
    }
}

/// Raises the first failure, with its path.
fn all<T>(paths: &[PathBuf], results: Vec<Result<T>>) -> PyResult<Vec<T>> {
    let named = |(result, path): (Result<T>, &PathBuf)| {
        result.map_err(|error| raise(&timed_out(error), Some(path)))
    };
    results.into_iter().zip(paths).map(named).collect()
}

#[pymethods]
impl Connection {
    #[new]
    fn new(py: Python<'_>, name: &str, config: PathBuf, timeout: Option<f64>) -> PyResult<Self> {
        let timeout = timeout.map(duration).transpose()?.map(Interval);
        call(py, None, None, || {
            let config = ClientConfig::load(&config)?;
            let config = ClientConfig { timeout: timeout.or(config.timeout), ..config };
            library::Connection::with_config(name, config).map(Self)
        })
    }

    fn disconnect(&self, py: Python<'_>) {
        py.detach(|| self.0.disconnect());
    }

    #[pyo3(signature = (path, flags, timeout=None))]
    fn open(
        &self,
        py: Python<'_>,
        path: PathBuf,
        flags: i32,
        timeout: Option<f64>,
    ) -> PyResult<Handle> {
        let create = (flags & libc::O_CREAT != 0).then_some(0o666);
        let file = call(py, Some(&path), timeout, || {
            self.0.open_with(&path, OpenOptions::from_flags(flags)?, create)
        })?;
        Ok(Handle { file, path })
    }

    /// Each whole file, as `bytes` that the network fills in place.
    fn read_files<'py>(
        &self,
        py: Python<'py>,
        paths: Vec<PathBuf>,
        timeout: Option<f64>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (mut objects, mut reads, countdown) = (Vec::new(), Vec::new(), Countdown::new(timeout));
        for (file, size) in self.open_all(py, &paths, timeout)? {
            // SAFETY: the objects outlive the reads, which the call takes.
            let (object, memory) = unsafe { Unfilled::new(py, size) }?;
            objects.push(object);
            reads.push((file, 0, memory));
        }
        let timeout = countdown.left();
        let counts = all(&paths, call(py, None, timeout, move || Ok(read_many(&mut reads)))?)?;
        objects.into_iter().zip(counts).map(|(object, count)| object.finish(count)).collect()
    }

    /// Each whole file into its buffer. Nothing is read if any buffer is too short.
    fn read_files_into(
        &self,
        py: Python<'_>,
        paths: Vec<PathBuf>,
        buffers: Vec<Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> PyResult<Vec<usize>> {
        let held = buffers
            .iter()
            .map(|buffer| Held::new(buffer, Use::Destination))
            .collect::<PyResult<Vec<_>>>()?;
        let countdown = Countdown::new(timeout);
        let files = self.open_all(py, &paths, timeout)?;
        let timeout = countdown.left();
        for ((path, (_, size)), Held { bytes, .. }) in paths.iter().zip(&files).zip(&held) {
            if *size > bytes.len as u64 {
                let why = format!("{path:?} has {size} bytes, but its buffer has {}", bytes.len);
                return Err(PyValueError::new_err(why));
            }
        }
        let places: Vec<_> = held.iter().map(|held| held.bytes).collect();
        let read = || {
            // SAFETY: `held` outlives the call.
            let memories = places.iter().map(|bytes| unsafe { bytes.memory(Use::Destination) });
            let reads =
                files.into_iter().zip(memories).map(|((file, _), memory)| Ok((file, 0, memory?)));
            Ok(read_many(&mut reads.collect::<Result<Vec<_>>>()?))
        };
        all(&paths, call(py, None, timeout, read)?)
    }

    fn stat(&self, py: Python<'_>, path: PathBuf, follow: bool) -> PyResult<Attributes> {
        self.at(py, &path, |fs, path| fs.stat(path, follow)).map(attributes)
    }

    fn list(&self, py: Python<'_>, path: PathBuf) -> PyResult<Vec<(OsString, Attributes)>> {
        let entries = self.at(py, &path, |fs, path| fs.list(path))?;
        Ok(entries.into_iter().map(|(name, inode)| (name, attributes(inode))).collect())
    }

    fn mkdir(&self, py: Python<'_>, path: PathBuf, mode: u32) -> PyResult<()> {
        self.at(py, &path, |fs, path| fs.make_directory(path, mode))
    }

    fn symlink(&self, py: Python<'_>, target: PathBuf, path: PathBuf) -> PyResult<()> {
        self.at(py, &path, |fs, path| fs.make_symlink(target, path))
    }

    fn unlink(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.at(py, &path, |fs, path| fs.remove_file(path))
    }

    fn rmdir(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.at(py, &path, |fs, path| fs.remove_directory(path))
    }

    fn rename(&self, py: Python<'_>, path: PathBuf, new_path: PathBuf) -> PyResult<()> {
        self.at(py, &path, |fs, path| fs.rename(path, new_path))
    }

    fn chmod(&self, py: Python<'_>, path: PathBuf, mode: u32) -> PyResult<()> {
        let changes = SetAttributes { mode: Some(mode), ..SetAttributes::default() };
        self.at(py, &path, |fs, path| fs.set_attributes(path, changes)).map(drop)
    }

    fn touch(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        let now = Some(NewTime::default());
        let changes = SetAttributes { atime: now, mtime: now, ..SetAttributes::default() };
        self.at(py, &path, |fs, path| fs.set_attributes(path, changes)).map(drop)
    }
}
