//! Nodes that are killed.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use rustix::process::Signal;

use crate::machine;
use crate::rig::{MIB, Rig, Running, assert_same, descendants, pattern, signal, wait_for};

fn checkpoint(step: u64) -> Vec<u8> {
    pattern(step, [100, 70_000, 5 * MIB][usize::try_from(step % 3).unwrap()])
}

/// Saves checkpoints through `a`, and reads each back through `b`, for as long as `disturb` runs.
/// That is given a way to wait for more of them. Returns how many were saved.
fn under_load(rig: &mut Rig, disturb: impl FnOnce(&mut Rig, &dyn Fn())) -> u64 {
    let (a, b) = (rig.path("a"), rig.path("b"));
    let (saved, done) = (AtomicU64::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let job = scope.spawn(|| {
            while !done.load(Ordering::SeqCst) {
                let step = saved.load(Ordering::SeqCst);
                let mut file = File::create(a.join("draft")).unwrap();
                file.write_all(&checkpoint(step)).unwrap();
                file.sync_all().unwrap();
                fs::rename(a.join("draft"), a.join(step.to_string())).unwrap();
                assert_same(&fs::read(b.join(step.to_string())).unwrap(), &checkpoint(step));
                saved.fetch_add(1, Ordering::SeqCst);
            }
        });
        let progress = || {
            let wanted = saved.load(Ordering::SeqCst) + 4;
            wait_for("more checkpoints", || {
                assert!(!job.is_finished(), "the job has failed");
                (saved.load(Ordering::SeqCst) >= wanted).then_some(())
            });
        };
        let disturbed = std::panic::AssertUnwindSafe(|| disturb(rig, &progress));
        let outcome = std::panic::catch_unwind(disturbed);
        done.store(true, Ordering::SeqCst);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
    saved.into_inner()
}

#[test]
fn synced_data_is_whole_after_every_process_is_killed() {
    if !machine::can_mount() {
        return;
    }
    let mut rig = Rig::started(&[]);
    for step in 0..9 {
        fs::write(rig.path(format!("a/{step}")), checkpoint(step)).unwrap();
    }
    let mut open = File::create(rig.path("a/open")).unwrap();
    open.write_all(&pattern(100, 7 * MIB)).unwrap();
    open.sync_all().unwrap();
    open.write_all(&pattern(101, 3 * MIB)).unwrap();
    descendants(rig.dev_pid()).into_iter().for_each(|pid| signal(pid, Signal::KILL));
    drop(open);
    rig.stop_with(Signal::KILL);

    rig.start(&[]);
    for step in 0..9 {
        assert_same(&fs::read(rig.path(format!("b/{step}"))).unwrap(), &checkpoint(step));
    }
    let found = fs::read(rig.path("b/open")).unwrap();
    let written = [pattern(100, 7 * MIB), pattern(101, 3 * MIB)].concat();
    assert_same(&found, &written[..found.len().max(7 * MIB)]);
}

#[test]
fn a_job_sees_no_error_while_each_node_is_killed_in_turn_leader_first() {
    if !machine::can_mount() {
        return;
    }
    let mut rig = Rig::started(&[]);
    let leader = rig.status()["filesystems"][0]["leader"].as_u64().unwrap();
    let saved = under_load(&mut rig, |rig, progress| {
        for node in (0..3).map(|turn| (leader - 1 + turn) % 3 + 1) {
            progress();
            rig.kill_nodes(&[node]);
            progress();
            let status = wait_for("the loss to show", || {
                Some(rig.status()).filter(|status| status["healthy"] == false)
            });
            assert!(status["degraded_chunks"].as_u64().unwrap() > 0);
            rig.restart_nodes(&[node]);
        }
    });
    for step in 0..saved {
        assert_same(&fs::read(rig.path(format!("b/{step}"))).unwrap(), &checkpoint(step));
    }
}

#[test]
fn mounts_wait_out_the_death_of_all_nodes_and_then_go_on() {
    if !machine::can_mount() {
        return;
    }
    let mut rig = Rig::started(&[]);
    let reader = rig.path("b/file");
    fs::write(rig.path("a/file"), checkpoint(2)).unwrap();
    rig.kill_nodes(&[1, 2, 3]);
    let mut waiting = Running(rig.program("cp", &["b/file", "a/copy"]).spawn().unwrap());
    rig.restart_nodes(&[1, 2, 3]);
    assert!(waiting.wait().success());
    assert_same(&fs::read(reader.with_file_name("copy")).unwrap(), &checkpoint(2));
}

#[test]
fn without_a_quorum_a_call_can_be_interrupted_and_fails_after_its_timeout() {
    if !machine::can_mount() {
        return;
    }
    let mut rig = Rig::started(&[]);
    fs::write(rig.path("brief.toml"), rig.text("d/client.toml") + "timeout = \"3s\"\n").unwrap();
    fs::create_dir(rig.path("c")).unwrap();
    rig.run(&["mount", "default", "c", "--daemon", "--config", "brief.toml"]);
    rig.kill_nodes(&[1, 2]);

    let mut stuck = Running(rig.program("mkdir", &["a/folder"]).spawn().unwrap());
    let wait_channel = format!("/proc/{}/wchan", stuck.0.id());
    wait_for("the call to wait", || {
        let place = fs::read_to_string(&wait_channel).unwrap();
        (place.contains("request_wait") || place.contains("fuse")).then_some(())
    });
    signal(stuck.0.id(), Signal::INT);
    assert_eq!(stuck.wait().signal(), Some(libc::SIGINT));
    assert_eq!(fs::create_dir(rig.path("c/late")).unwrap_err().raw_os_error(), Some(libc::EIO));

    rig.restart_nodes(&[1, 2]);
    fs::create_dir(rig.path("c/healed")).unwrap();
    sluicefs_mount::detach(&rig.path("c")).unwrap();
}
