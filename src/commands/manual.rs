//! `sluicefs completions` and `sluicefs man`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

#[derive(clap::Args)]
pub struct Completions {
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub struct Man {
    /// Write a page for every command into this folder, and print none
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
}

pub fn completions(args: &Completions, mut cli: clap::Command) -> Result<()> {
    // The generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut cli, "sluicefs", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

pub fn man(args: &Man, cli: clap::Command) -> Result<()> {
    match &args.dir {
        Some(dir) => std::fs::create_dir_all(dir)
            .and_then(|()| clap_mangen::generate_to(cli, dir))
            .with_context(|| format!("can't write to {}", dir.display())),
        None => Ok(clap_mangen::Man::new(cli).render(&mut io::stdout())?),
    }
}
