//! The cache and staging. What the nodes have served is taken from their own counters.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, PermissionsExt, chown};
use std::process::Stdio;

use rustix::fs::Advice;
use rustix::mount::MountFlags;
use serde_json::{Value, json};

use crate::counts::nodes;
use crate::machine;
use crate::mounts::files_in;
use crate::rig::{BINARY, MIB, Rig, Running, assert_same, mounted, pattern, wait_for};

const CACHED: &[&str] = &["--cache-dir", "one", "--cache-dir", "two"];

fn served_bytes(rig: &Rig) -> u64 {
    let status = rig.fresh_status();
    let devices = nodes(&status).flat_map(|node| node["devices"].as_array().unwrap());
    devices.map(|device| device["read_bytes"].as_u64().unwrap()).sum()
}

/// `before` is their count at the last call.
fn served_during(rig: &Rig, before: &mut u64, work: impl FnOnce()) -> u64 {
    work();
    let now = served_bytes(rig);
    now - std::mem::replace(before, now)
}

/// Files of these sizes in `set`, each named for its place.
fn dataset(rig: &Rig, sizes: Vec<usize>) -> Vec<usize> {
    fs::create_dir(rig.path("a/set")).unwrap();
    for (number, &size) in sizes.iter().enumerate() {
        fs::write(rig.path(format!("a/set/{number:03}")), pattern(number as u64, size)).unwrap();
    }
    File::open(rig.path("a/set")).unwrap().sync_all().unwrap();
    sizes
}

fn mixed(rig: &Rig) -> Vec<usize> {
    dataset(rig, [vec![21 * MIB + 5, 3 * MIB, 0], (1..200).map(|it| it * 77).collect()].concat())
}

/// Reads and checks them all, shuffled, with none in the kernel's cache.
fn epoch(rig: &Rig, mount: &str, sizes: &[usize], seed: u64) {
    let mut numbers = Vec::from_iter(0..sizes.len());
    fastrand::Rng::with_seed(seed).shuffle(&mut numbers);
    for number in numbers {
        let (mut file, mut bytes) =
            (File::open(rig.path(format!("{mount}/set/{number:03}"))).unwrap(), Vec::new());
        rustix::fs::fadvise(&file, 0, None, Advice::DontNeed).unwrap();
        file.read_to_end(&mut bytes).unwrap();
        assert_same(&bytes, &pattern(number as u64, sizes[number]));
    }
}

fn total(status: &Value, key: &str) -> u64 {
    status["drives"].as_array().unwrap().iter().map(|drive| drive[key].as_u64().unwrap()).sum()
}

#[test]
fn direct_reads_keep_large_files_out_of_the_page_cache_and_see_changes() {
    let Some(rig) = mounted() else { return };
    let sizes = dataset(&rig, vec![5 * MIB + 3, MIB]);
    let _mount = rig.mount("c", &["--direct-reads", "2MiB"]);
    epoch(&rig, "c", &sizes, 1);
    let again = || drop(fs::read(rig.path("c/set/000")).unwrap());
    let served = served_during(&rig, &mut served_bytes(&rig), again);
    assert!(served >= sizes[0] as u64, "{served}");
    fs::write(rig.path("a/set/000"), pattern(9, 3 * MIB)).unwrap();
    assert_same(&fs::read(rig.path("c/set/000")).unwrap(), &pattern(9, 3 * MIB));
}

#[test]
fn a_thread_that_reads_in_large_calls_streams_the_folders_next_file() {
    let Some(rig) = mounted().filter(|_| machine::is_root()) else { return };
    let sizes = dataset(&rig, vec![17 * MIB, 17 * MIB + 3]);
    let read = |name| fs::read(rig.path("b/set").join(name)).unwrap();
    let (_, streamed) = (read("000"), read("001"));
    assert_same(&streamed, &rig.get("set/001"));
    let served = served_during(&rig, &mut served_bytes(&rig), || drop(read("001")));
    assert!(served >= sizes[1] as u64, "{served}");
}

#[test]
fn what_is_staged_is_read_from_no_node_by_any_mount_or_program_even_after_a_crash() {
    let Some(rig) = mounted() else { return };
    let (sizes, first) = (mixed(&rig), rig.mount("c", CACHED));
    let count = &mut 0;
    let staged = served_during(&rig, count, || drop(rig.run(&["stage", "c/set", "--job", "7"])));
    assert!(staged >= sizes.iter().sum::<usize>() as u64);
    assert_eq!(served_during(&rig, count, || epoch(&rig, "c", &sizes, 1)), 0);
    drop(first);
    let _second = rig.mount("e", CACHED);
    assert_eq!(served_during(&rig, count, || epoch(&rig, "e", &sizes, 2)), 0);
    assert!(rig.say(&["stage", "e/set", "--job", "7"]).contains("of which 0 B was fetched"));

    rig.configure(
        "d/client.toml",
        &format!("cache_dir = {}", json!([rig.path("one"), rig.path("two")])),
    );
    let config = sluicefs_client::config::ClientConfig::load(&rig.path("d/client.toml")).unwrap();
    let library = sluicefs_client::library::Connection::with_config("default", config).unwrap();
    let mut bytes = vec![0; sizes[0]];
    assert_eq!(
        served_during(&rig, count, || _ =
            library.open("set/000").unwrap().read_at(0, &mut bytes).unwrap()),
        0
    );
    assert_same(&bytes, &pattern(0, sizes[0]));

    let status = rig.json(&["cache", "status", "e"]);
    assert_eq!(
        (&status["pins"][0]["job"], &status["pins"][0]["files"]),
        (&json!("7"), &json!(202))
    );
    assert_eq!(rig.say(&["unstage", "e/set", "--evict"]), "released 1 pin\n");
    assert_eq!(total(&rig.json(&["cache", "status", "e"]), "copy_bytes"), 0);
    rig.assert_refused(&["unstage", "e/set"], &["no pin"]);
    rig.assert_refused(&["stage", "a/set"], &["--cache-dir"]);
}

#[test]
fn a_stage_shows_its_progress_and_after_a_crash_fetches_only_the_rest() {
    if !(machine::can_mount() && machine::can_run(&["script", "--version"])) {
        return;
    }
    let mut rig = Rig::started(&["--protection", "1x"]);
    let (sizes, first) = (dataset(&rig, vec![MIB; 48]), rig.mount("c", CACHED));
    // What only this node has can't be fetched, so the stage stops part of the way.
    rig.kill_nodes(&[3]);
    let line = format!("stty cols 100 rows 24; exec '{BINARY}' stage c/set");
    let mut terminal = rig.program("script", &["--quiet", "--flush", "-c", &line, "screen"]);
    let stage = Running(terminal.env("TERM", "xterm").stdout(Stdio::null()).spawn().unwrap());
    wait_for("progress", || {
        fs::read_to_string(rig.path("screen")).ok()?.contains(" MiB/48.00 MiB").then_some(())
    });
    drop((first, stage));

    rig.restart_nodes(&[3]);
    let (_second, count) = (rig.mount("e", CACHED), &mut served_bytes(&rig));
    let rest = served_during(&rig, count, || drop(rig.run(&["stage", "e/set"])));
    assert!((1 << 20..48 << 20).contains(&rest), "{rest}");
    assert_eq!(served_during(&rig, count, || epoch(&rig, "e", &sizes, 1)), 0);
}

#[test]
fn a_pin_keeps_its_room_until_its_time_is_up() {
    let Some(rig) = mounted() else { return };
    dataset(&rig, vec![MIB; 96]);
    let _mount = rig.mount("c", &["--cache-dir", "one", "--cache-size", "64MiB"]);
    let [first, second] = ["0/2", "1/2"].map(|shard| ["stage", "c/set", "--shard", shard]);
    rig.run(&first);
    rig.assert_refused(&second, &["room"]);
    rig.run(&[&first[..], &["--ttl", "1s"]].concat());
    wait_for("the pin to end", || {
        (rig.json(&["cache", "status", "c"])["pins"] == json!([])).then_some(())
    });
    assert!(rig.say(&second).contains("48.0 MiB was fetched"));
}

#[test]
fn a_groups_members_share_a_cache_but_not_their_pins_and_others_get_nothing_from_it() {
    const TEAM: u32 = 4242;
    if !(machine::is_root() && machine::can_mount() && machine::can_run(&["setpriv", "--version"]))
    {
        return;
    }
    let rig = Rig::started(&[]);
    dataset(&rig, vec![MIB; 4]);
    fs::create_dir(rig.path("shared")).unwrap();
    chown(rig.path("shared"), None, Some(TEAM)).unwrap();
    rig.configure("d/client.toml", &format!("cache_dir = {}", json!(rig.path("shared"))));
    // The build folder may be closed to other users.
    fs::copy(BINARY, rig.path("sluicefs")).unwrap();
    for (path, mode) in [("", 0o755), ("d", 0o755), ("d/client.toml", 0o644), ("shared", 0o2770)] {
        fs::set_permissions(rig.path(path), fs::Permissions::from_mode(mode)).unwrap();
    }
    let said_to = |user: u32, group: u32, arguments: &str| {
        let line = format!("--reuid {user} --regid {user} --groups {group} ./sluicefs {arguments}");
        let output = rig.output(rig.program("setpriv", &Vec::from_iter(line.split(' '))));
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    for (user, group, arguments, expected) in [
        (7, TEAM, "stage default:/set", "4.0 MiB was fetched"),
        (8, TEAM, "unstage default:/set", "no pin"),
        (8, TEAM, "stage default:/set", "0 B was fetched"),
        (9, 9, "stage default:/set", "Permission denied"),
        (7, TEAM, "unstage default:/set", "released 1 pin"),
        (8, TEAM, "unstage default:/set --evict", "released 1 pin"),
    ] {
        let said = said_to(user, group, arguments);
        assert!(said.contains(expected), "{user}, {arguments}: {said}");
    }
    assert_eq!(total(&rig.json(&["cache", "status", "shared"]), "copy_bytes"), 0);
}

#[test]
fn a_file_that_another_mount_changes_is_never_stale() {
    let Some(rig) = mounted() else { return };
    let (mut model, mut random) = (pattern(0, 5 * MIB), fastrand::Rng::with_seed(1));
    fs::write(rig.path("a/file"), &model).unwrap();
    let _mount = rig.mount("c", CACHED);
    for round in 1..30 {
        rig.run(&["stage", "c/file"]);
        let (at, file) = (
            random.usize(..model.len()),
            File::options().write(true).open(rig.path("a/file")).unwrap(),
        );
        let bytes = pattern(round, random.usize(1..100_000));
        match round % 3 {
            0 => {
                model = pattern(round, model.len());
                fs::write(rig.path("a/new"), &model).unwrap();
                fs::rename(rig.path("a/new"), rig.path("a/file")).unwrap();
            }
            1 => {
                model.splice(at..model.len().min(at + bytes.len()), bytes.iter().copied());
                file.write_all_at(&bytes, at as u64).unwrap();
            }
            _ => {
                model[at..].fill(0);
                [at, model.len()].into_iter().for_each(|size| file.set_len(size as u64).unwrap());
            }
        }
        drop(file);
        assert_same(&fs::read(rig.path("c/file")).unwrap(), &model);
    }
}

#[test]
fn a_dataset_twice_the_size_of_the_cache_gets_two_fifths_of_later_epochs_from_it() {
    // A slow get would be sent to a second copy too, and counted twice.
    let Some(rig) = machine::can_mount().then(|| Rig::started(&["--protection", "1x"])) else {
        return;
    };
    let sizes = dataset(&rig, vec![MIB; 128]);
    let _mount = rig.mount("c", &["--cache-dir", "one", "--cache-size", "64MiB"]);
    rig.assert_refused(&["stage", "c/set"], &["room", "in reserve", "--shard"]);
    let count = &mut 0;
    // The same order twice is what defeats LRU.
    let served = [1, 1, 2, 3]
        .map(|seed| served_during(&rig, count, || epoch(&rig, "c", &sizes, seed)) >> 20);
    println!("MiB from the nodes, of 128: {served:?}");
    assert!(served[0] >= 128 && served[1..].iter().all(|&mib| mib * 10 <= 128 * 6), "{served:?}");
    assert!(total(&rig.json(&["cache", "status", "c"]), "copy_bytes") <= 64 << 20);

    // Pinned copies push the others out, and stay.
    rig.run(&["stage", "c/set", "--shard", "1/4"]);
    epoch(&rig, "c", &sizes, 4);
    assert!(
        rig.say(&["stage", "c/set", "--shard", "1/4"])
            .contains("32 files of 32.0 MiB, of which 0 B")
    );
}

#[test]
fn a_drive_that_is_corrupt_full_read_only_or_missing_fails_no_read() {
    let Some(rig) = mounted().filter(|_| machine::is_root()) else { return };
    let (sizes, drive) = (mixed(&rig), rig.path("drive"));
    fs::create_dir(&drive).unwrap();
    rustix::mount::mount("tmpfs", &drive, "tmpfs", MountFlags::empty(), c"size=64m").unwrap();
    let flags = ["--cache-dir", "drive/cache"];
    let mount = rig.mount("c", &flags);
    rig.run(&["stage", "c/set"]);
    for path in files_in(drive.clone()) {
        let file = File::options().write(true).open(path).unwrap();
        for at in (0..file.metadata().unwrap().len()).step_by(100_003) {
            file.write_all_at(b"rot", at).unwrap();
        }
    }
    epoch(&rig, "c", &sizes, 1);

    fs::remove_dir_all(drive.join("cache")).unwrap();
    fs::write(drive.join("filler"), vec![1; 65 * MIB]).unwrap_err();
    epoch(&rig, "c", &sizes, 2);
    fs::remove_file(drive.join("filler")).unwrap();
    drop(mount);

    rustix::mount::mount_remount(&drive, MountFlags::RDONLY, c"").unwrap();
    let mount = rig.mount("c", &flags);
    epoch(&rig, "c", &sizes, 3);
    rig.assert_refused(&["stage", "c/set"], &["Read-only"]);
    drop(mount);

    let _mount = rig.mount("c", &["--cache-dir", "absent/cache"]);
    epoch(&rig, "c", &sizes, 4);
    assert!(rig.json(&["cache", "status", "c"])["drives"][0]["fault"].is_string());
}

#[test]
fn plain_files_are_staged_in_shards_and_only_once() {
    let Some(rig) = mounted() else { return };
    let sizes = mixed(&rig);
    rig.run(&["stage", "b/set", "--to", "local/set", "--shard", "0/2"]);
    assert_eq!(files_in(rig.path("local")).len(), 101);
    rig.run(&["stage", "default:/set", "--to", "local/set", "--shard", "1/2"]);
    epoch(&rig, "local", &sizes, 1);
    assert!(rig.say(&["stage", "b/set", "--to", "local/set"]).contains("of which 0 B"));
}

#[test]
fn top_shows_what_is_read_and_where_from() {
    let Some(rig) = mounted() else { return };
    let (sizes, _mount) = (dataset(&rig, vec![MIB; 4]), rig.mount("c", CACHED));
    rig.run(&["stage", "c/set"]);
    let mut top = rig.command(&["top", "c", "--interval", "200ms", "--json"]);
    let _top = Running(top.stdout(File::create(rig.path("top")).unwrap()).spawn().unwrap());
    let line = wait_for("a line with reads", || {
        epoch(&rig, "c", &sizes, 1);
        let text = rig.text("top");
        text.lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .find(|line| line["reads"].as_f64() > Some(0.0))
    });
    assert_eq!((&line["cache_hit_ratio"], &line["node_read_bytes"]), (&json!(1.0), &json!(0.0)));
    assert!(line["read_bytes"].as_f64() > Some(0.0) && line["read_p99_us"].is_f64(), "{line}");
}
