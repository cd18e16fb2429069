//! A mount's server is killed or upgraded under running programs.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::process::Signal;

use crate::rig::{
    BINARY, MIB, Rig, Running, assert_same, children, has_ended, mounted, pattern, signal, wait_for,
};

/// Returns once another server has taken `a` over.
///
/// It starts no process, since that would flush the files that the test has open.
pub fn replace_server(rig: &Rig, how: Signal) {
    let takeovers = || rig.text("d/mount1.log").matches("serves the mount").count();
    let before = takeovers();
    signal(if how == Signal::USR2 { rig.supervisor_pid("a") } else { rig.mount_pid("a") }, how);
    wait_for("the next server", || (takeovers() > before).then_some(()));
}

fn is_eio<T>(result: io::Result<T>) -> bool {
    result.is_err_and(|error| error.raw_os_error() == Some(libc::EIO))
}

/// Runs each job over and over, while the server is replaced in each of these ways.
fn under_takeovers(rig: &Rig, ways: &[Signal], jobs: &[&(dyn Fn(u64) + Sync)]) {
    let (done, rounds) = (AtomicBool::new(false), AtomicU64::new(0));
    std::thread::scope(|scope| {
        for job in jobs {
            scope.spawn(|| {
                (0..).take_while(|_| !done.load(Ordering::SeqCst)).for_each(|round| {
                    job(round);
                    rounds.fetch_add(1, Ordering::SeqCst);
                })
            });
        }
        let replacing = scope.spawn(|| {
            for &how in ways {
                let wanted = rounds.load(Ordering::SeqCst) + 20;
                wait_for("the jobs to go on", || {
                    (rounds.load(Ordering::SeqCst) > wanted).then_some(())
                });
                replace_server(rig, how);
            }
        });
        let replaced = replacing.join();
        done.store(true, Ordering::SeqCst);
        replaced.unwrap();
    });
}

#[test]
fn readers_see_no_error_even_of_a_file_that_has_lost_its_name() {
    let Some(rig) = mounted() else { return };
    let data = pattern(1, 6 * MIB);
    fs::create_dir(rig.path("b/set")).unwrap();
    (0..20).for_each(|number| {
        fs::write(rig.path(format!("b/set/{number}")), &data[number..][..30_000]).unwrap()
    });
    fs::write(rig.path("b/orphan"), &data).unwrap();
    let (orphan, set) = (File::open(rig.path("a/orphan")).unwrap(), rig.path("a/set"));
    fs::remove_file(rig.path("b/orphan")).unwrap();
    let stream = |_| {
        rustix::fs::fadvise(&orphan, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        let mut found = vec![0; data.len()];
        orphan.read_exact_at(&mut found, 0).unwrap();
        assert_same(&found, &data);
    };
    let epoch = |_| {
        let names: Vec<_> =
            fs::read_dir(&set).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(names.len(), 20);
        for name in names {
            let number: usize = name.to_str().unwrap().parse().unwrap();
            assert_same(&fs::read(set.join(name)).unwrap(), &data[number..][..30_000]);
        }
    };
    under_takeovers(&rig, &[Signal::KILL; 5], &[&stream, &epoch, &epoch]);
}

#[test]
fn a_change_that_was_under_way_happens_once() {
    let Some(rig) = mounted() else { return };
    ["a/x", "a/y", "a/z"].into_iter().for_each(|folder| fs::create_dir(rig.path(folder)).unwrap());
    let [one, other, folder, link] =
        ["a/x/one", "a/x/other", "a/y/folder", "a/z/link"].map(|name| rig.path(name));
    fs::write(&one, "0").and_then(|()| fs::write(&other, "1")).unwrap();
    let exchange = |round: u64| {
        assert_eq!(fs::read_to_string(&one).unwrap(), (round % 2).to_string());
        renameat_with(CWD, &one, CWD, &other, RenameFlags::EXCHANGE).unwrap();
    };
    let folders = |_| fs::create_dir(&folder).and_then(|()| fs::remove_dir(&folder)).unwrap();
    let links = |_| {
        symlink("target", &link).unwrap();
        fs::rename(&link, link.with_extension("last")).unwrap();
    };
    under_takeovers(&rig, &[Signal::KILL; 6], &[&exchange, &folders, &links]);
}

#[test]
fn after_a_crash_only_handles_with_locks_or_unsaved_writes_fail() {
    let Some(rig) = mounted() else { return };
    let [mut saved, mut unsaved, mut locked, mut unlocked] =
        ["saved", "unsaved", "locked", "unlocked"]
            .map(|name| File::create(rig.path("a").join(name)).unwrap());
    saved.write_all(b"first").and_then(|()| saved.sync_all()).unwrap();
    locked.lock().and_then(|()| unlocked.lock()).and_then(|()| unlocked.unlock()).unwrap();
    // With the nodes stopped the write can't be saved, however slow the test is.
    let nodes = [1, 2, 3].map(|node| rig.node_pid(node));
    nodes.into_iter().for_each(|pid| signal(pid, Signal::STOP));
    let written = unsaved.write_all(b"lost");
    let server = rig.mount_pid("a");
    signal(server, Signal::KILL);
    wait_for("its end", || has_ended(server).then_some(()));
    nodes.into_iter().for_each(|pid| signal(pid, Signal::CONT));
    written.unwrap();

    saved.write_all(b", second").and_then(|()| saved.sync_all()).unwrap();
    assert_eq!(fs::read(rig.path("b/saved")).unwrap(), b"first, second");
    unlocked.write_all(b"fine").and_then(|()| unlocked.sync_all()).unwrap();
    assert!(
        is_eio(unsaved.write_all(b"more"))
            && is_eio(unsaved.sync_all())
            && is_eio(locked.write_all(b"more"))
    );
    File::open(rig.path("b/locked")).unwrap().try_lock().unwrap();
    // The next server must remember it too.
    replace_server(&rig, Signal::USR2);
    assert!(is_eio(locked.write_all(b"more")) && is_eio(unsaved.sync_all()));
    drop(unsaved);
    replace_server(&rig, Signal::TERM);
    assert!(is_eio(fs::rename(rig.path("a/unsaved"), rig.path("a/published"))));
}

#[test]
fn an_upgrade_keeps_locks_and_every_write() {
    let Some(rig) = mounted() else { return };
    let locked = File::create(rig.path("a/locked")).unwrap();
    locked.lock().unwrap();
    let log = File::options().append(true).create(true).open(rig.path("a/log")).unwrap();
    fs::create_dir(rig.path("a/many")).unwrap();
    let (lines, files, many) = (AtomicU64::new(0), AtomicU64::new(0), rig.path("a/many"));
    let append = |round: u64| {
        (&log).write_all(&round.to_le_bytes()).unwrap();
        lines.store(round + 1, Ordering::SeqCst);
    };
    let create = |round: u64| {
        fs::write(many.join(round.to_string()), round.to_le_bytes()).unwrap();
        files.store(round + 1, Ordering::SeqCst);
    };
    under_takeovers(&rig, &[Signal::USR2; 3], &[&append, &create]);
    log.sync_all().unwrap();

    let expected: Vec<u8> = (0..lines.into_inner()).flat_map(u64::to_le_bytes).collect();
    assert_same(&fs::read(rig.path("b/log")).unwrap(), &expected);
    for round in 0..files.into_inner() {
        assert_eq!(fs::read(rig.path(format!("b/many/{round}"))).unwrap(), round.to_le_bytes());
    }
    let rival = File::open(rig.path("b/locked")).unwrap();
    assert!(matches!(rival.try_lock(), Err(TryLockError::WouldBlock)));
    locked.unlock().unwrap();
    rival.try_lock().unwrap();
}

#[test]
fn a_server_goes_on_without_its_supervisor_until_it_is_unmounted() {
    let Some(mut rig) = mounted() else { return };
    let (supervisor, server) = (rig.supervisor_pid("a"), rig.mount_pid("a"));
    signal(supervisor, Signal::KILL);
    wait_for("its end", || has_ended(supervisor).then_some(()));
    fs::write(rig.path("a/file"), b"bytes").unwrap();
    assert_eq!(fs::read(rig.path("b/file")).unwrap(), b"bytes");
    rig.stop_with(Signal::TERM);
    wait_for("the server's end", || has_ended(server).then_some(()));
}

#[test]
fn a_program_that_has_been_replaced_by_a_broken_one_does_not_end_the_mount() {
    let Some(rig) = mounted() else { return };
    fs::write(rig.path("a/file"), b"bytes").unwrap();
    let program = rig.path("program");
    fs::create_dir(rig.path("c")).and_then(|()| symlink(BINARY, &program)).unwrap();
    let mut command = rig.program(&program, &["mount", "default", "c"]);
    let mut mount = Running(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    let file = wait_for("the mount", || File::open(rig.path("c/file")).ok());

    fs::remove_file(&program).and_then(|()| symlink("/bin/false", &program)).unwrap();
    signal(children(mount.0.id())[0], Signal::KILL);
    assert_eq!(io::read_to_string(file).unwrap(), "bytes");
    signal(mount.0.id(), Signal::TERM);
    assert!(mount.wait().success());
}

#[test]
fn a_handle_that_was_opened_by_way_of_a_further_group_still_writes() {
    if !crate::machine::is_root() {
        return;
    }
    let Some(rig) = mounted() else { return };
    fs::write(rig.path("a/shared"), "").unwrap();
    std::os::unix::fs::chown(rig.path("a/shared"), Some(1000), Some(2007)).unwrap();
    fs::set_permissions(rig.path("a/shared"), PermissionsExt::from_mode(0o660)).unwrap();
    fs::set_permissions(rig.path(""), PermissionsExt::from_mode(0o755)).unwrap();
    let script = "exec 3>>a/shared && echo open && read -r _ && echo later >&3";
    let groups = "--groups=2001,2002,2003,2004,2005,2006,2007";
    let mut command =
        rig.program("setpriv", &["--reuid=1001", "--regid=1001", groups, "bash", "-c", script]);
    let mut job = Running(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    job.0.stdout.take().unwrap().read_exact(&mut [0; 5]).unwrap();
    replace_server(&rig, Signal::KILL);
    job.0.stdin.take().unwrap().write_all(b"\n").unwrap();
    assert!(job.wait().success());
    assert_eq!(rig.text("b/shared"), "later\n");
}
