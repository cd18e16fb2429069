//! `sluicefs ls`.

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use futures::executor::block_on;
use futures::{StreamExt, stream};
use sluicefs_client::{Inode, InodeId};

use crate::config;
use crate::location::{Location, Remote, Remotes};
use crate::text::{notice, printable};

const PARALLEL_LISTINGS: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// A folder or a file, as FILESYSTEM:/path
    path: OsString,
    /// Show each entry's mode, owner, group, size and time of change (UTC)
    #[arg(short, long)]
    long: bool,
    /// List everything beneath the folder
    #[arg(short = 'R', short_alias = 'r', long)]
    recursive: bool,
}

/// Something beneath a folder, with its path from there.
pub struct Found {
    pub path: Vec<u8>,
    pub inode: Inode,
}

pub fn run(args: &Args, config: &config::Flag) -> Result<()> {
    let location = Location::from(args.path.clone());
    let (remote, inode) = Remotes::new(config).find(&location, !args.long)?;
    let mut unlisted = 0;
    let mut found = if inode.is_directory() {
        let skip = |path: &[u8], error| {
            notice(format_args!("can't list {}: {error}", printable(path)));
            unlisted += 1;
        };
        walk(&remote, &inode, args.recursive, skip).with_context(|| location.to_string())?
    } else {
        vec![Found { path: location.to_string().into_bytes(), inode }]
    };
    found.sort_by(|one, other| {
        one.path.split(|&byte| byte == b'/').cmp(other.path.split(|&byte| byte == b'/'))
    });

    let mut out = BufWriter::new(io::stdout().lock());
    for Found { path, inode } in found {
        if args.long {
            write!(out, "{}  ", details(&inode))?;
        }
        write!(out, "{}{}", printable(&path), if inode.is_directory() { "/" } else { "" })?;
        if args.long && inode.is_symlink() {
            write!(out, " -> {}", printable(&inode.target))?;
        }
        writeln!(out)?;
    }
    out.flush()?;
    ensure!(unlisted == 0, "{unlisted} folders could not be listed");
    Ok(())
}

/// Lists a level of folders at a time, so each comes before what it holds. `skip` is told of those
/// beneath `top` that can't be listed.
pub fn walk(
    remote: &Remote,
    top: &Inode,
    recursive: bool,
    mut skip: impl FnMut(&[u8], sluicefs_client::Error),
) -> sluicefs_client::Result<Vec<Found>> {
    let list = |id| remote.filesystem.list_all(&remote.caller, InodeId(id));
    let beneath = |prefix: &[u8], entries: Vec<(Vec<u8>, Inode)>| {
        let found =
            |(name, inode): (Vec<u8>, Inode)| Found { path: [prefix, &name].concat(), inode };
        entries.into_iter().map(found).collect::<Vec<_>>()
    };
    let (mut found, mut listed) = (beneath(b"", block_on(list(top.id))?), 0);
    while recursive && listed < found.len() {
        let folders = found[listed..].iter().filter(|found| found.inode.is_directory());
        let listings =
            stream::iter(folders).map(async |folder| (&folder.path, list(folder.inode.id).await));
        let mut level = Vec::new();
        for (path, entries) in block_on(listings.buffered(PARALLEL_LISTINGS).collect::<Vec<_>>()) {
            match entries {
                Ok(entries) => level.extend(beneath(&[path, &b"/"[..]].concat(), entries)),
                Err(error) => skip(path, error),
            }
        }
        listed = found.len();
        found.append(&mut level);
    }
    Ok(found)
}

fn details(inode: &Inode) -> String {
    let kind = match (inode.is_directory(), inode.is_symlink()) {
        (true, _) => 'd',
        (_, true) => 'l',
        _ => '-',
    };
    let flag = |(bit, letter)| if inode.mode & (0o400_u32 >> bit) == 0 { '-' } else { letter };
    let permissions: String = "rwxrwxrwx".chars().enumerate().map(flag).collect();
    let changed = UNIX_EPOCH + Duration::from_nanos(inode.mtime_ns.try_into().unwrap_or(0));
    let (uid, gid, size) = (inode.uid, inode.gid, inode.size);
    format!(
        "{kind}{permissions} {uid:>5} {gid:>5} {size:>13}  {}",
        humantime::format_rfc3339_seconds(changed)
    )
}
