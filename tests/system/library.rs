//! The Rust library, against real nodes. `tests/library/` has the tests through C and Python.

#[path = "../../client/examples/batch.rs"]
mod batch_example;
#[path = "../../client/examples/files.rs"]
mod files_example;

use std::time::{Duration, Instant};

use rustix::process::Signal;
use sluicefs_client::Error;
use sluicefs_client::config::ClientConfig;
use sluicefs_client::library::{Batch, Connection, Direction, Memory, Request, interruptible};

use crate::rig::{MIB, Rig, assert_same, pattern, signal};

fn connect(rig: &Rig) -> Connection {
    let config = ClientConfig::load(&rig.path("d/client.toml")).unwrap();
    Connection::with_config("default", config).unwrap()
}

#[test]
#[ignore = "the next test runs it, with a cluster in its environment"]
fn examples() {
    files_example::main().unwrap();
    batch_example::main().unwrap();
}

#[test]
fn the_documented_examples_run() {
    let rig = Rig::started(&[]);
    let arguments = ["--ignored", "--exact", "library::examples"];
    let output = rig.output(rig.program(std::env::current_exe().unwrap(), &arguments));
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains(" 1 passed"), "{said}");
}

#[test]
fn reads_at_any_offset_match_a_model_of_overwrites_and_holes() {
    let rig = Rig::started(&[]);
    let file = connect(&rig).open_with("f", sluicefs_client::OpenOptions::UPDATE, Some(0o600));
    let (file, mut model, mut random) = (file.unwrap(), Vec::new(), fastrand::Rng::with_seed(4));
    for seed in 0..60 {
        let length = [1, 5000, 3 * MIB][random.usize(..3)];
        let (at, bytes) = (random.usize(..20 * MIB), pattern(seed, random.usize(1..=length)));
        file.write_at(at as u64, &bytes).unwrap();
        model.resize(model.len().max(at + bytes.len()), 0);
        model[at..at + bytes.len()].copy_from_slice(&bytes);

        let (at, mut found) = (random.usize(..22 * MIB), vec![0xee; random.usize(..8 * MIB)]);
        let count = file.read_at(at as u64, &mut found).unwrap();
        let rest = model.get(at..).unwrap_or_default();
        assert_same(&found[..count], &rest[..rest.len().min(found.len())]);
        assert!(found[count..].iter().all(|&byte| byte == 0xee));
    }
    assert_eq!(file.read_at(u64::MAX, &mut [0; 9]), Ok(0));
    file.close().unwrap();
    assert_eq!((file.read_at(0, &mut [0]), file.close()), (Err(Error::Closed), Err(Error::Closed)));
}

#[test]
fn a_read_of_copies_goes_on_past_a_killed_node() {
    read_past_a_killed_node("3x");
}

#[test]
fn a_read_of_slices_goes_on_past_a_killed_node() {
    read_past_a_killed_node("2+1");
}

fn read_past_a_killed_node(protection: &str) {
    let mut rig = Rig::started(&["--protection", protection]);
    let (bytes, mut found) = (pattern(1, 24 * MIB), vec![0; 24 * MIB]);
    rig.put("f", &bytes);
    let file = connect(&rig).open("f").unwrap();
    file.read_at(0, &mut vec![0; 24 * MIB]).unwrap();
    rig.kill_nodes(&[2]);
    assert_eq!(file.read_at(0, &mut found), Ok(bytes.len()));
    assert_same(&found, &bytes);
}

#[test]
fn nodes_that_wake_after_a_cancellation_write_nothing_and_other_reads_go_on() {
    let rig = Rig::started(&[]);
    let bytes = pattern(2, 12 * MIB);
    rig.put("f", &bytes);
    let handle = connect(&rig).open("f").unwrap();
    let (cancelled, kept) = (Batch::new(1).unwrap(), Batch::new(1).unwrap());
    let read = || {
        let (handle, memory) = (handle.clone(), Memory::zeroed(bytes.len()));
        vec![Request { handle, direction: Direction::Read, offset: 0, memory, tag: () }]
    };
    let mut interrupted = vec![0; bytes.len()];
    handle.read_at(0, &mut interrupted).unwrap();
    let all_nodes = |what| [1, 2, 3].map(|node| signal(rig.node_pid(node), what));

    // Fresh attributes let the reads send their gets with no question to the stopped nodes.
    let handle_again = connect(&rig).open("f").unwrap();
    handle_again.read_at(0, &mut interrupted).unwrap();
    handle.read_at(bytes.len() as u64, &mut [0]).unwrap();
    all_nodes(Signal::STOP);
    cancelled.submit(&mut read()).unwrap();
    kept.submit(&mut read()).unwrap();
    assert_eq!(kept.submit(&mut read()).unwrap_err().errno(), libc::EAGAIN);
    assert!(cancelled.wait(1, 1, Some(Duration::from_millis(100))).is_empty());
    cancelled.cancel();
    let mut stopped = cancelled.wait(0, 1, Some(Duration::ZERO)).pop().unwrap();
    let deadline = Instant::now() + Duration::from_millis(100);
    let result = interruptible(
        move || Instant::now() > deadline,
        || handle_again.read_at(0, &mut interrupted),
    );
    interrupted.fill(1);
    stopped.memory.as_mut_slice().unwrap().fill(1);
    all_nodes(Signal::CONT);

    assert_eq!((stopped.result, result), (Err(Error::Cancelled), Err(Error::Cancelled)));
    assert_same(kept.wait(1, 1, None)[0].memory.as_slice().unwrap(), &bytes);
    handle_again.read_at(0, &mut vec![0; bytes.len()]).unwrap();
    assert!(interrupted.iter().chain(stopped.memory.as_slice().unwrap()).all(|&byte| byte == 1));
}

#[test]
fn gpu_check_says_why_reads_would_bounce_and_what_to_change() {
    let rig = Rig::started(&["--transport", "tcp"]);
    let said = rig.say(&["gpu-check"]);
    assert!(said.contains("bounce") && said.contains("remove that"), "{said}");
    rig.assert_refused(&["gpu-check", "nowhere:/"], &["no filesystem named"]);
}
