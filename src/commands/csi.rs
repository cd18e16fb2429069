//! `sluicefs csi`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use signal_hook::iterator::Signals;

use crate::config;
use crate::process::{self, STOP_SIGNALS};

#[derive(clap::Args)]
pub struct Args {
    /// The socket to serve, as a path or unix://PATH
    #[arg(long, env = "CSI_ENDPOINT", value_name = "SOCKET")]
    endpoint: String,
    /// This machine's name in Kubernetes [default: its host name]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
}

pub fn run(args: Args, config: &config::Flag) -> Result<()> {
    let mut signals = Signals::new(STOP_SIGNALS)?;
    process::start_logging()?;
    let socket = PathBuf::from(args.endpoint.strip_prefix("unix://").unwrap_or(&args.endpoint));
    let driver = sluicefs_csi::Driver {
        cluster: config.client()?.connect_briefly()?,
        config: std::path::absolute(config.client_path()?)?,
        program: std::env::current_exe()?,
        node_name: args
            .node_name
            .unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into()),
    };
    driver
        .serve(&socket, move || _ = signals.forever().next())
        .with_context(|| format!("can't serve {}", socket.display()))
}
