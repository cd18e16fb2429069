//! `sluicefs._native`: the client library's calls for Python. The package in `sluicefs/` is the
//! public API, and `sluicefs/_native.pyi` has these calls' types.
//!
//! A call takes hold of its buffers with the GIL, releases it while it waits, and lets go of them
//! only once the library has. No thread of the library's ever takes the GIL.

mod buffer;
mod call;
mod connection;
mod dlpack;
mod handle;

#[pyo3::pymodule]
mod _native {
    use std::collections::BTreeMap;
    use std::ffi::OsString;
    use std::path::PathBuf;

    use pyo3::prelude::*;
    use sluicefs_client::Mounted;
    use sluicefs_client::library::{Counters, Use};

    use crate::buffer::Held;
    #[pymodule_export]
    use crate::call::Countdown;
    use crate::call::call;
    #[pymodule_export]
    use crate::connection::Connection;
    #[pymodule_export]
    use crate::handle::Handle;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const HAS_RDMA: bool = cfg!(feature = "rdma");

    #[pyfunction]
    fn counters() -> BTreeMap<&'static str, u64> {
        Counters::read().named().into_iter().collect()
    }

    #[pyfunction]
    fn save_writes(py: Python<'_>) {
        py.detach(sluicefs_client::library::save_writes);
    }

    /// Raises what a write from the buffer would, before a file is cut to nothing for it.
    #[pyfunction]
    fn check_source(buffer: &Bound<'_, PyAny>) -> PyResult<()> {
        let held = Held::new(buffer, Use::Source)?;
        // SAFETY: `held` outlives the call.
        call(buffer.py(), None, None, || unsafe { held.bytes.memory(Use::Source) }.map(drop))
    }

    /// The filesystem, a config for it and the path within it, if `path` leads into a mount.
    #[pyfunction]
    fn find_mount(
        py: Python<'_>,
        path: PathBuf,
        writing: bool,
    ) -> PyResult<Option<(String, OsString, OsString)>> {
        call(py, Some(&path), None, || {
            let Some(mounted) = Mounted::find(&path, true) else { return Ok(None) };
            if writing {
                mounted.check_writable()?;
            }
            let Mounted { identity, path, .. } = mounted;
            let config = identity.find_config()?;
            Ok(Some((identity.filesystem, config.into(), path.into())))
        })
    }
}
