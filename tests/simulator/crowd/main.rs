//! A model of a large cluster: the real metadata groups, clients and keepers, under virtual time.
//!
//! A group's thread and its log's thread take as long as their work really takes here, as if each
//! had a core. Links and drives are queues of a fixed speed, and hold no data. All else is free.
//! `docs/scale.md` says how to run it, and what it shows.

#[path = "../world/conventions.rs"]
mod conventions;
#[path = "../../../raft/tests/doubles/mod.rs"]
mod doubles;
#[allow(dead_code, reason = "nothing is paused or replayed here")]
#[path = "../world/executor.rs"]
mod executor;
mod link;
mod member;
mod model;
mod stages;

use std::process::ExitCode;

use self::model::{Model, Shape};

const USAGE: &str = "usage: crowd [links | NODES DRIVES_EACH CLIENTS]";
const LARGE: Shape = Shape {
    nodes: 200,
    drives_each: 12,
    clients: 2000,
    copies: 3,
    node_link_rate: 25e9,
    client_link_rate: 12.5e9,
    drive_rate: 3e9,
};

fn main() -> ExitCode {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let numbers: Result<Vec<usize>, _> = words.iter().map(|word| word.parse()).collect();
    match numbers.as_deref() {
        Ok([]) => Model::run(LARGE, stages::all),
        Ok(&[nodes @ 6..=1000, drives_each @ 1..=64, clients @ 1..=20_000]) => {
            Model::run(Shape { nodes, drives_each, clients, ..LARGE }, stages::all);
        }
        _ if words == ["links"] => {
            for nodes in [1, 2, 4, 8] {
                let capped = Shape { nodes, node_link_rate: 30e6, copies: 1, ..LARGE };
                Model::run(Shape { drives_each: 1, clients: 1, ..capped }, stages::one_file);
            }
        }
        _ => {
            eprintln!("{USAGE}, with 6 to 1,000 nodes, 64 drives each and 20,000 clients at most");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
