//! A cluster's busiest clients and users.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use serde::Serialize;
use sluicefs_admin::clients::{self, Client, Load, UserLoad};

use super::Args;
use crate::commands::usage::user;
use crate::config;
use crate::text::{cell, columns, say};

const SHOWN: usize = 15;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Serialize)]
struct Ranking {
    clients: Vec<Client>,
    users: Vec<UserLoad>,
}

pub fn run(args: &Args, config: &config::Flag) -> Result<()> {
    let cluster = config.client()?.connect_briefly()?;
    for number in 0..args.count.unwrap_or(u64::MAX) {
        if number > 0 {
            std::thread::sleep(args.interval.0);
        }
        let clients = clients::list(&cluster)?;
        let ranking = Ranking { users: clients::users(&clients), clients };
        if args.json {
            say(serde_json::to_string(&ranking)?)?
        } else {
            print(&ranking, args.count != Some(1))?
        }
    }
    Ok(())
}

fn print(Ranking { clients, users }: &Ranking, repeats: bool) -> io::Result<()> {
    let row = |names: Vec<String>, load: Load| {
        let megabytes = |bytes: u64| format!("{:.1}", bytes as f64 / 1e6);
        [
            names,
            vec![
                megabytes(load.read_bytes),
                megabytes(load.written_bytes),
                load.operations.to_string(),
            ],
        ]
        .concat()
    };
    let heading = |names: &[&str]| {
        Vec::from_iter(
            names.iter().chain(&["READ MB/s", "WRITTEN MB/s", "OPS/s"]).map(|it| it.to_string()),
        )
    };
    let names = |it: &Client| {
        [&it.host, &it.address, &it.program, &it.token, &it.filesystem].map(|it| cell(Some(it)))
    };
    let mut out = io::stdout().lock();
    if repeats && out.is_terminal() {
        write!(out, "{CLEAR_SCREEN}")?;
    }
    let rows = clients.iter().take(SHOWN).map(|it| row(names(it).into(), it.load));
    columns(
        &mut out,
        &Vec::from_iter(
            [heading(&["CLIENT", "ADDRESS", "PROGRAM", "TOKEN", "FILESYSTEM"])]
                .into_iter()
                .chain(rows),
        ),
    )?;
    if clients.len() > SHOWN {
        writeln!(out, "and {} more", clients.len() - SHOWN)?;
    }
    writeln!(out)?;
    let rows = users.iter().take(SHOWN).map(|it| row(vec![cell(Some(user(it.uid)))], it.load));
    columns(&mut out, &Vec::from_iter([heading(&["USER"])].into_iter().chain(rows)))?;
    writeln!(out)
}
