//! `sluicefs quota`.

use anyhow::{Result, ensure};
use sluicefs_admin::usage::{self, QuotaChange};
use sluicefs_admin::values::{Count, Id};

use super::usage::print_accounts;
use crate::config::{self, Size};
use crate::text::{JsonFlag, print_json, printable, say};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Limit a folder's tree or a user, at once. A limit that is left out stays
    #[command(group = clap::ArgGroup::new("limits").args(["size", "files"]).required(true).multiple(true))]
    Set {
        /// FILESYSTEM:/path, or with --uid the filesystem's name
        place: String,
        /// Limit this user's files, wherever they are
        #[arg(long, value_name = "N")]
        uid: Option<u32>,
        /// The most file data; 0 for no limit
        #[arg(long)]
        size: Option<Size>,
        /// The most files, folders and links; 0 for no limit
        #[arg(long, value_name = "N")]
        files: Option<u64>,
        #[command(flatten)]
        json: JsonFlag,
    },
    /// List a filesystem's quotas, and how much of each is used
    List {
        /// The filesystem's name
        filesystem: String,
        #[command(flatten)]
        json: JsonFlag,
    },
}

pub fn run(command: Command, config: &config::Flag) -> Result<()> {
    let cluster = config.client()?.connect_briefly()?;
    match command {
        Command::Set { place, uid, size, files, json } => {
            let (filesystem, path) = place
                .split_once(':')
                .map_or((&*place, None), |(name, path)| (name, Some(path.into())));
            ensure!(
                path.is_some() != uid.is_some(),
                "give FILESYSTEM:/path for a folder, or FILESYSTEM --uid N for a user"
            );
            let (quota_bytes, quota_files) = (size.map(|it| Count(it.0)), files.map(Count));
            usage::set_quota(
                &cluster,
                filesystem,
                QuotaChange { path, uid: uid.map(Id), quota_bytes, quota_files },
            )?;
            if json.json {
                return print_json(&usage::quotas(&cluster, filesystem)?);
            }
            let user = uid.map_or(String::new(), |uid| format!("user {uid} in "));
            say(format_args!("set the quota of {user}{}", printable(place.as_bytes())))
        }
        Command::List { filesystem, json } => json
            .print(&usage::quotas(&cluster, &filesystem)?, |all| print_accounts("QUOTA OF", all)),
    }
}
