//! `sluicefs bench`.

mod fabric;
pub mod lender;
mod report;

use anyhow::Result;

use crate::config;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Measure NVMe-oF links and drives, and name those that are slow
    Fabric(fabric::Args),
}

pub fn run(Command::Fabric(args): &Command, config: &config::Flag) -> Result<()> {
    fabric::run(args, config)
}
