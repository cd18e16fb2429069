//! Waiting without the GIL, answering signals meanwhile, and raising Python's own errors.

use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use sluicefs_client::library::interruptible;
use sluicefs_client::{Error, Result};

/// `OSError` picks the subclass by the errno.
pub fn raise(error: &Error, path: Option<&Path>) -> PyErr {
    let text = error.to_string();
    let text = text.split(" (os error ").next().unwrap_or_default().to_owned();
    match (error, path) {
        (Error::Closed, _) => PyValueError::new_err("I/O operation on closed file"),
        (Error::Setup(_), _) | (Error::Local { errno: libc::EFAULT, .. }, _) => {
            PyValueError::new_err(text)
        }
        (_, Some(path)) => {
            PyOSError::new_err((error.library_errno(), text, path.as_os_str().to_owned()))
        }
        (_, None) => PyOSError::new_err((error.library_errno(), text)),
    }
}

pub fn duration(seconds: f64) -> PyResult<Duration> {
    let time = Duration::try_from_secs_f64(seconds.min(1e9)).ok().filter(|_| seconds > 0.0);
    time.ok_or_else(|| PyValueError::new_err("a timeout must be a positive number of seconds"))
}

/// A timeout that several calls share.
#[pyclass(frozen)]
pub struct Countdown {
    timeout: Option<f64>,
    began: Instant,
}

#[pymethods]
impl Countdown {
    #[new]
    pub fn new(timeout: Option<f64>) -> Self {
        Self { timeout, began: Instant::now() }
    }

    /// In seconds. A valid timeout stays positive, and any other is left for the call to refuse.
    pub fn left(&self) -> Option<f64> {
        let spent = self.began.elapsed().as_secs_f64();
        self.timeout.map(|all| if all > 0.0 { (all - spent).max(1e-3) } else { all })
    }
}

/// Runs `work` with the GIL released. A signal handler's exception, or `timeout`, stops it.
pub fn call<T: Send>(
    py: Python<'_>,
    path: Option<&Path>,
    timeout: Option<f64>,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    let deadline = timeout.map(duration).transpose()?.map(|limit| Instant::now() + limit);
    let (result, raised) = py.detach(|| {
        let raised = Rc::new(Cell::new(None));
        let noted = Rc::clone(&raised);
        let should_stop = move || {
            let signalled = Python::try_attach(|py| py.check_signals().err()).flatten();
            signalled.map(|error| noted.set(Some(error))).is_some()
                || deadline.is_some_and(|deadline| deadline <= Instant::now())
        };
        (interruptible(should_stop, work), raised.take())
    });
    match raised {
        Some(error) => Err(error),
        None => result.map_err(|error| raise(&timed_out(error), path)),
    }
}

/// Only a timeout cancels a call without an exception of its own.
pub fn timed_out(error: Error) -> Error {
    match error {
        Error::Cancelled => Error::local(libc::ETIMEDOUT, "the call's timeout has passed"),
        other => other,
    }
}
