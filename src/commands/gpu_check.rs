//! `sluicefs gpu-check`.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use sluicefs_client::OpenOptions;
use sluicefs_client::library::{Connection, GpuReport, Handle};

use crate::config;
use crate::location::Location;
use crate::text::size;

const SAMPLE_BYTES: usize = 4 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// A file to read, or a folder to write a nameless one in
    #[arg(default_value = "default:/", value_name = "FILESYSTEM:/PATH")]
    place: Location,
}

pub fn run(Args { place }: &Args, config: &config::Flag) -> Result<()> {
    let Location::Remote { filesystem, path } = place else {
        bail!("{place} names no filesystem; write FILESYSTEM:/path, such as default:/");
    };
    let connection = Connection::with_config(filesystem, config.client()?)?;
    let mut out = io::stdout();
    match connection.why_no_rdma()? {
        None => writeln!(out, "network: RDMA, so a NIC could write straight into a GPU")?,
        Some(why) => writeln!(out, "network: TCP, so GPU reads bounce through the host: {why}")?,
    }
    let count = match GpuReport::count_gpus() {
        Ok(count @ 1..) => count,
        Ok(0) => return Ok(writeln!(out, "GPUs: none; check CUDA_VISIBLE_DEVICES")?),
        Err(why) => return Ok(writeln!(out, "GPUs: none: {why}")?),
    };
    let file =
        sample(&connection, OsStr::from_bytes(path).as_ref()).with_context(|| place.to_string())?;
    for ordinal in 0..count {
        let report = GpuReport::verify(ordinal, &file).with_context(|| format!("GPU {ordinal}"))?;
        writeln!(out, "GPU {ordinal}: {} at {}", report.name, report.pci_address)?;
        match &report.direct {
            Ok(how) => writeln!(out, "  path: direct: {how}")?,
            Err(why) => writeln!(out, "  path: bounced: {why}")?,
        }
        let (direct, bounced) = (size(report.direct_bytes), size(report.bounced_bytes));
        writeln!(out, "  verified: {direct} direct, {bounced} bounced")?;
    }
    Ok(())
}

fn sample(connection: &Connection, path: &Path) -> Result<Handle> {
    if !connection.stat(path, true)?.is_directory() {
        return Ok(connection.open(path)?);
    }
    let path = path.join(format!(".gpu-check-{:x}", getrandom::u64()?));
    let options = OpenOptions { exclusive: true, ..OpenOptions::UPDATE };
    let created = connection.open_with(&path, options, Some(0o600));
    let file = created.context("can't write a sample there; name a file to read instead")?;
    connection.remove_file(&path)?;
    let mut bytes = vec![0; SAMPLE_BYTES];
    getrandom::fill(&mut bytes)?;
    file.write_at(0, &bytes)?;
    file.sync()?;
    Ok(file)
}
