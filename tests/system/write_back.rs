//! Mounts that write back, and what becomes of their files when they die.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use crate::mounts::{Mount, files_in};
use crate::rig::{MIB, Rig, assert_same, mounted, pattern, wait_for};

/// Nothing that these tests write drains at this rate before they have had their way.
const CRAWL: &str = "--drain-rate=100kB";
const RANKS: u64 = 4;

fn mount(rig: &Rig, name: &str, flags: &[&str]) -> Mount {
    let cache = format!("--cache-dir={name}.cache");
    rig.mount(name, &[&["--write-back", "--drain-grace=5s", &cache], flags].concat())
}

fn undrained_bytes(rig: &Rig) -> u64 {
    rig.status()["filesystems"][0]["undrained_bytes"].as_u64().unwrap()
}

#[test]
fn a_mount_that_is_killed_mid_drain_and_started_again_loses_nothing() {
    let Some(rig) = mounted() else { return };
    let (data, slow) = (pattern(1, 30 * MIB + 3), mount(&rig, "w", &[CRAWL]));
    fs::write(rig.path("a/old"), "old").unwrap();
    fs::write(rig.path("w/draft"), &data).unwrap();
    fs::rename(rig.path("w/draft"), rig.path("w/new")).unwrap();
    slow.kill_server();
    fs::remove_file(rig.path("w/old")).unwrap();
    assert_same(&fs::read(rig.path("w/new")).unwrap(), &data);
    rig.assert_refused(&["drain", "w", "--timeout", "1s"], &["has not drained"]);
    drop(slow);
    assert_eq!(undrained_bytes(&rig), data.len() as u64);
    assert!(rig.say(&["cache", "status", "w.cache"]).contains("no mount is draining"));

    let plain = rig.mount("p", &["--cache-dir=w.cache"]);
    rig.assert_refused(&["drain", "p"], &["no mount is draining"]);
    drop(plain);

    // Now it is killed while it moves.
    for rate in ["--drain-rate=20MB", "--drain-rate=40MB"] {
        let _again = mount(&rig, "w", &[rate]);
        std::thread::sleep(std::time::Duration::from_millis(300));
    }
    let _last = mount(&rig, "w", &[]);
    rig.run(&["drain", "w"]);
    assert_eq!(undrained_bytes(&rig), 0);
    assert_eq!(files_in(rig.path("b")), [rig.path("b/new")]);
    assert_same(&fs::read(rig.path("b/new")).unwrap(), &data);
    assert_eq!(rig.json(&["cache", "status", "w"])["drives"][0]["original_bytes"], 0);
}

#[test]
fn writers_wait_at_the_limit_others_wait_for_the_bytes_and_so_does_an_unmount() {
    let Some(rig) = mounted() else { return };
    let writer = mount(&rig, "w", &["--write-back-limit=16MiB", "--drain-rate=20MB"]);
    let data = pattern(1, 40 * MIB);
    fs::write(rig.path("w/one"), &data).unwrap();
    assert!(undrained_bytes(&rig) <= 16 << 20);
    assert_same(&fs::read(rig.path("b/one")).unwrap(), &data);
    fs::write(rig.path("w/two"), &data[..15 * MIB]).unwrap();
    writer.stop();
    assert_eq!(undrained_bytes(&rig), 0);
    assert_same(&fs::read(rig.path("b/two")).unwrap(), &data[..15 * MIB]);
}

#[test]
fn a_damaged_original_is_reported_by_name_and_replaces_nothing() {
    let Some(rig) = mounted() else { return };
    fs::create_dir(rig.path("a/run")).unwrap();
    fs::write(rig.path("a/run/model.pt"), "old").unwrap();
    let slow = mount(&rig, "w", &[CRAWL]);
    fs::write(rig.path("w/run/model.pt"), pattern(1, 9 * MIB)).unwrap();
    drop(slow);
    let originals = files_in(rig.path("w.cache")).into_iter();
    let original = originals.max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    File::options().write(true).open(original).unwrap().write_all_at(b"rot", 5000).unwrap();

    let _again = mount(&rig, "w", &[]);
    rig.assert_refused(&["drain", "w"], &["run/model.pt", "damaged"]);
    assert!(rig.text("w.log").contains("run/model.pt"));
    assert_eq!(fs::read(rig.path("b/run/model.pt")).unwrap(), b"old");
}

#[test]
fn a_drive_that_is_late_to_mount_loses_nothing() {
    let Some(rig) = mounted() else { return };
    let flags = ["--cache-dir=drive/cache", "--drain-grace=60s"];
    let start = |more: &[&str]| {
        rig.mount("w", &[&["--write-back", "--cache-dir=one"], &flags[..], more].concat())
    };
    fs::create_dir(rig.path("drive")).unwrap();
    let (slow, names) = (start(&[CRAWL]), ["x", "y"]);
    names.iter().for_each(|name| fs::write(rig.path("w").join(name), pattern(1, 4 * MIB)).unwrap());
    drop(slow);
    fs::rename(rig.path("drive"), rig.path("away")).unwrap();
    let _again = start(&[]);
    wait_for("the miss", || rig.text("w.log").contains("is missing").then_some(()));
    fs::rename(rig.path("away"), rig.path("drive")).unwrap();
    rig.run(&["drain", "w"]);
    names.iter().for_each(|name| assert_same(&rig.get(name), &pattern(1, 4 * MIB)));
    // Otherwise what is written there from now on would pass for idle.
    let lock = files_in(rig.path("drive")).into_iter().find(|path| path.ends_with("lock"));
    File::open(lock.unwrap()).unwrap().try_lock_shared().unwrap_err();
}

/// Four ranks with a group and a folder of their own.
struct Job {
    name: String,
    has_marker: bool,
    /// The rank that is destroyed.
    lost: Option<u64>,
    mounts: Vec<Mount>,
}

impl Job {
    fn shard(step: u64, rank: u64) -> Vec<u8> {
        pattern(step * RANKS + rank, MIB)
    }

    fn start(rig: &Rig, has_marker: bool, lost: Option<u64>) -> Self {
        let name = format!("{has_marker}-{}", lost.unwrap_or(RANKS));
        let group = format!("--drain-group={name}");
        let start = |rank| {
            let rate = if lost == Some(rank) { CRAWL } else { "--drain-rate=10MB" };
            mount(rig, &format!("{name}-{rank}"), &[&group, rate])
        };
        let job = Self { mounts: (0..RANKS).map(start).collect(), name, has_marker, lost };
        job.save(1, |_| rig.path(format!("a/{}", job.name)));
        job
    }

    fn save(&self, step: u64, top: impl Fn(u64) -> std::path::PathBuf) {
        let folder = if self.has_marker { step.to_string() } else { "draft".into() };
        for rank in (0..RANKS).rev() {
            fs::create_dir_all(top(rank).join(&folder)).unwrap();
            fs::write(top(rank).join(format!("{folder}/{rank}")), Self::shard(step, rank)).unwrap();
        }
        if self.has_marker {
            fs::write(top(0).join("latest"), &folder).unwrap();
        } else {
            fs::rename(top(0).join(folder), top(0).join(step.to_string())).unwrap();
        }
    }

    /// The step that another host would resume from, once it has checked it.
    fn published(&self, rig: &Rig) -> u64 {
        let top = rig.path(format!("b/{}", self.name));
        let steps = fs::read_dir(&top)
            .unwrap()
            .filter_map(|it| it.unwrap().file_name().to_str()?.parse().ok());
        let step = if self.has_marker {
            fs::read_to_string(top.join("latest")).unwrap().parse().unwrap()
        } else {
            steps.max().unwrap()
        };
        for rank in 0..RANKS {
            assert_same(
                &fs::read(top.join(format!("{step}/{rank}"))).unwrap(),
                &Self::shard(step, rank),
            );
        }
        step
    }
}

#[test]
fn whichever_of_four_hosts_is_destroyed_mid_drain_what_is_published_is_whole() {
    let Some(rig) = mounted() else { return };
    let mut jobs = Vec::new();
    for has_marker in [false, true] {
        for lost in (0..RANKS).map(Some).chain([None]) {
            let mut job = Job::start(&rig, has_marker, lost);
            let top = |rank| rig.path(format!("{0}-{rank}/{0}", job.name));
            job.save(2, top);
            fs::remove_dir_all(top(0).join("1")).unwrap();
            if let Some(rank) = lost {
                drop(job.mounts.remove(rank.try_into().unwrap()));
                fs::remove_dir_all(rig.path(format!("{}-{rank}.cache", job.name))).unwrap();
            }
            jobs.push(job);
        }
    }
    for job in &jobs {
        assert_eq!(job.published(&rig), if job.lost.is_some() { 1 } else { 2 }, "{}", job.name);
        assert_eq!(rig.path(format!("b/{}/1", job.name)).exists(), job.lost.is_some());
    }
    // A survivor is told, and what it had written is kept.
    wait_for("the news", || rig.text("true-1-0.log").contains("not drained").then_some(()));
    assert_eq!(
        fs::remove_file(rig.path("true-1-0/true-1/1/0")).unwrap_err().raw_os_error(),
        Some(libc::EIO)
    );
    let kept = files_in(rig.path("b/true-1/2"));
    assert!(kept[0].to_str().unwrap().contains("/.0.recovered-"), "{kept:?}");
    assert_same(&fs::read(&kept[0]).unwrap(), &Job::shard(2, 0));

    // Even through a new mount, nothing is published until the loss has been accepted.
    let _new = mount(&rig, "new", &["--drain-group=true-1"]);
    for _ in 0..2 {
        fs::write(rig.path("new/true-1/latest"), "2").unwrap_err();
        rig.assert_refused(&["drain", "new"], &["undone", "--accept-loss"]);
    }
    rig.run(&["drain", "true-1-0", "--accept-loss"]);
    fs::write(rig.path("true-1-0/true-1/latest"), "1").unwrap();
    rig.run(&["drain", "true-1-0"]);
}
