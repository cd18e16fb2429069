//! Caches that are never stale, and small files that are made in bulk.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::rig::{Rig, assert_same, mounted, pattern, signal};

/// A directory is leased again once it has been left alone for less than this.
const QUIET: Duration = Duration::from_millis(800);

/// Keeps a process stopped for as long as it is kept.
struct Stopped(u32);

impl Stopped {
    fn new(pid: u32) -> Self {
        signal(pid, Signal::STOP);
        Self(pid)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        signal(self.0, Signal::CONT);
    }
}

fn fill(folder: &Path, count: u64) {
    fs::create_dir(folder).unwrap();
    (0..count).for_each(|n| fs::write(folder.join(n.to_string()), pattern(n, 2000)).unwrap());
}

fn check_filled(folder: &Path, count: u64) {
    assert_eq!(fs::read_dir(folder).unwrap().count() as u64, count);
    (0..count).for_each(|n| {
        assert_same(&fs::read(folder.join(n.to_string())).unwrap(), &pattern(n, 2000))
    });
}

fn stripe_of(rig: &Rig, path: &str) -> String {
    rig.say(&["layout", path]).lines().nth(2).unwrap().split_whitespace().nth(2).unwrap().into()
}

#[test]
fn files_made_in_bulk_share_stripes_and_the_other_mount_sees_them_at_once() {
    let Some(mut rig) = mounted() else { return };
    fill(&rig.path("a/set"), 3000);
    check_filled(&rig.path("b/set"), 3000);
    let stripes: BTreeSet<_> =
        (2000..2010).map(|n| stripe_of(&rig, &format!("b/set/{n}"))).collect();
    assert!(stripes.len() < 5, "{stripes:?}");

    // A mount that is stopped first lands what it has.
    fill(&rig.path("a/last"), 500);
    rig.stop_with(Signal::TERM);
    rig.start(&[]);
    fs::rename(rig.path("b/last"), rig.path("b/whole")).unwrap();
    check_filled(&rig.path("b/whole"), 500);
}

#[test]
fn a_dataset_that_has_been_read_is_read_again_with_no_node_running() {
    let Some(rig) = mounted() else { return };
    fill(&rig.path("a/set"), 20);
    std::thread::sleep(QUIET);
    (0..2).for_each(|_| check_filled(&rig.path("b/set"), 20));
    let _nodes = [1, 2, 3].map(|node| Stopped::new(rig.node_pid(node)));
    check_filled(&rig.path("b/set"), 20);
    assert!(!rig.path("b/set/missing").exists());
}

#[test]
fn readers_that_never_pause_see_each_change_as_soon_as_it_has_returned() {
    let Some(rig) = mounted() else { return };
    fs::create_dir(rig.path("a/d")).unwrap();
    fs::write(rig.path("a/d/0"), "").unwrap();
    let (folder, done) = (rig.path("b/d"), AtomicBool::new(false));
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    let entries = fs::read_dir(&folder).unwrap().flatten();
                    entries.for_each(|entry| drop(fs::metadata(entry.path())));
                }
            });
        }
        let changes = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for turn in 1..8_u32 {
                let [old, new] = [turn - 1, turn].map(|name| name.to_string());
                std::thread::sleep(QUIET);
                fs::set_permissions(
                    rig.path("a/d").join(&old),
                    fs::Permissions::from_mode(0o600 + turn),
                )
                .unwrap();
                assert_eq!(fs::metadata(folder.join(&old)).unwrap().mode() & 0o777, 0o600 + turn);
                fs::rename(rig.path("a/d").join(&old), rig.path("a/d").join(&new)).unwrap();
                assert!(!folder.join(old).exists() && folder.join(new).exists());
            }
        }));
        done.store(true, Ordering::Relaxed);
        changes.unwrap();
    });
}

#[test]
fn a_change_through_another_hard_link_is_seen() {
    let Some(rig) = mounted() else { return };
    ["a/one", "a/two"].iter().for_each(|folder| fs::create_dir(rig.path(folder)).unwrap());
    fs::write(rig.path("a/one/file"), "first").unwrap();
    let seen = || fs::metadata(rig.path("b/one/file")).map(|it| (it.nlink(), it.len())).unwrap();
    let after_rest = || (std::thread::sleep(QUIET), seen()).1;
    assert_eq!(after_rest(), (1, 5));
    fs::hard_link(rig.path("a/one/file"), rig.path("a/two/link")).unwrap();
    assert_eq!([seen(), after_rest()], [(2, 5); 2]);
    fs::write(rig.path("a/two/link"), "the second").unwrap();
    assert_eq!([seen(), after_rest()], [(2, 10); 2]);
    fs::remove_file(rig.path("a/two/link")).unwrap();
    assert_eq!((seen(), rig.text("b/one/file")), ((1, 10), "the second".into()));
}

#[test]
fn two_mounts_that_change_one_directory_for_a_minute_never_deadlock() {
    let Some(rig) = mounted() else { return };
    let began = Instant::now();
    let churn = |mount: &Path, seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        while began.elapsed() < Duration::from_secs(60) {
            // All rest together now and then, so that both kernels fill their caches again.
            let is_resting = began.elapsed().as_secs() % 4 == 3;
            let [one, other] = [0, 1].map(|_| mount.join(rng.u8(..40).to_string()));
            let result = match rng.u8(if is_resting { 3..5 } else { 0..5 }) {
                0 => fs::write(one, "bytes"),
                1 => fs::rename(one, other),
                2 => fs::remove_file(one),
                3 => fs::metadata(one).map(drop),
                _ => fs::read_dir(mount).map(|entries| _ = entries.count()),
            };
            assert!(
                result.as_ref().err().is_none_or(|it| it.kind() == ErrorKind::NotFound),
                "{result:?}"
            );
        }
    };
    let mounts = ["a", "b", "a", "b"].map(|mount| rig.path(mount));
    std::thread::scope(|scope| {
        for (mount, seed) in mounts.iter().zip(0..) {
            scope.spawn(move || churn(mount, seed));
        }
    });
    let names =
        |mount| fs::read_dir(mount).unwrap().map(|it| it.unwrap().file_name()).collect::<Vec<_>>();
    assert_eq!(names(&mounts[0]), names(&mounts[1]));
}

#[test]
fn a_stopped_mount_holds_nobody_up_for_good_and_serves_nothing_stale() {
    let Some(rig) = mounted() else { return };
    fill(&rig.path("a/set"), 3);
    std::thread::sleep(QUIET);
    check_filled(&rig.path("b/set"), 3);

    let stopped = Stopped::new(rig.mount_pid("b"));
    fs::write(rig.path("a/set/0"), "new").unwrap();
    fs::remove_file(rig.path("a/set/1")).unwrap();
    // Its kernel is still running, and must not answer by itself.
    let gone = rig.path("b/set/1");
    let asking = std::thread::spawn(move || gone.exists());
    std::thread::sleep(Duration::from_millis(200));
    drop(stopped);
    assert!(!asking.join().unwrap());
    assert_eq!(rig.text("b/set/0"), "new");
}

#[test]
fn a_folder_whose_writer_is_cut_off_in_bulk_is_not_published_without_a_word() {
    let Some(rig) = mounted() else { return };
    fill(&rig.path("b/draft"), 300);
    let lock = File::create(rig.path("b/draft/lock")).unwrap();
    lock.lock().unwrap();
    (300..320).for_each(|n| fs::write(rig.path(format!("b/draft/{n}")), "late").unwrap());

    let stopped = Stopped::new(rig.mount_pid("b"));
    let publish = || fs::rename(rig.path("a/draft"), rig.path("a/final"));
    assert_eq!(publish().unwrap_err().raw_os_error(), Some(libc::EIO));
    File::open(rig.path("a/draft/lock")).unwrap().try_lock().unwrap();
    let count = |mount: &str| fs::read_dir(rig.path(mount).join("draft")).unwrap().count();
    let kept = count("a");
    drop(stopped);

    assert_eq!(lock.set_len(1).unwrap_err().raw_os_error(), Some(libc::EIO));
    assert_eq!(count("b"), kept);
    publish().unwrap();
}

#[test]
fn files_that_are_removed_in_bulk_are_gone_everywhere_at_once() {
    let Some(rig) = mounted() else { return };
    fill(&rig.path("a/set"), 600);
    fs::hard_link(rig.path("a/set/100"), rig.path("a/kept")).unwrap();
    let remove = |names: std::ops::Range<u32>| {
        names.for_each(|n| fs::remove_file(rig.path(format!("a/set/{n}"))).unwrap())
    };
    let held = ["a", "b"].map(|mount| File::open(rig.path(format!("{mount}/set/299"))).unwrap());
    // No write lease is granted so soon after a recall.
    std::thread::sleep(Duration::from_secs(7));
    remove(0..300);
    assert_eq!(held[1].metadata().unwrap().nlink(), 0);
    assert!(!rig.path("a/set/298").exists() && !rig.path("b/set/298").exists());
    assert_eq!(held[0].metadata().unwrap().nlink(), 0);
    assert_eq!(fs::metadata(rig.path("b/kept")).unwrap().nlink(), 1);
    fs::write(rig.path("a/set/297"), "again").unwrap();
    remove(300..600);
    assert_eq!(fs::read_dir(rig.path("b/set")).unwrap().count(), 1);
    assert_eq!(rig.text("b/set/297"), "again");
}
