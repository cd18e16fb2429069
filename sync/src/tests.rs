//! Syncs between local folders. The system tests have a filesystem at one end.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use parking_lot::Mutex;
use tempfile::TempDir;

use crate::{Action, End, Error, Filter, Observer, Options, Shard, Summary};

const MIB: u64 = 1 << 20;

#[derive(Default)]
struct Watcher<'a> {
    lines: Mutex<Vec<String>>,
    read_bytes: AtomicU64,
    /// Called with all that has been read so far.
    on_read: Option<&'a (dyn Fn(u64) + Sync)>,
    interrupt: Option<&'a Arc<AtomicBool>>,
}

impl Observer for Watcher<'_> {
    fn will_read(&self, _: u64) {}

    fn has_read(&self, bytes: u64) {
        let total = self.read_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
        self.on_read.inspect(|call| call(total));
    }

    fn acted(&self, action: Action, path: &[u8]) {
        self.lines.lock().push(format!("{} {}", action.verb(), path.escape_ascii()));
    }

    fn failed(&self, verb: &str, path: &[u8], cause: &io::Error) {
        self.lines.lock().push(format!("can't {verb} {}: {cause}", path.escape_ascii()));
    }
}

fn plain() -> Options {
    Options { threads: 4.try_into().unwrap(), ..Options::default() }
}

fn mirror() -> Options {
    Options { deletes: true, ..plain() }
}

fn filter(includes: &[&str], excludes: &[&str]) -> Filter {
    let parse = |all: &[&str]| all.iter().map(|text| text.parse().unwrap()).collect();
    Filter::new(parse(includes), parse(excludes))
}

/// Holds the folders `from` and `to`.
struct Pair(TempDir);

impl Pair {
    /// Each file holds its own path. A final slash makes a folder.
    fn with(paths: &[&str]) -> Self {
        let pair = Self(TempDir::new().unwrap());
        for path in paths {
            let folder = path.rsplit_once('/').unwrap().0;
            fs::create_dir_all(pair.at(folder)).unwrap();
            if !path.ends_with('/') {
                fs::write(pair.at(path), path).unwrap();
            }
        }
        pair
    }

    fn at(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn run(&self, options: &Options, watcher: &Watcher) -> Result<Summary, Error> {
        let (ends, never) =
            ([End::Local(self.at("from")), End::Local(self.at("to"))], Arc::default());
        crate::run((&ends[0], &ends[1]), options, watcher, watcher.interrupt.unwrap_or(&never))
    }

    /// Returns its actions and failures, sorted.
    fn sync(&self, options: &Options) -> Vec<String> {
        let watcher = Watcher::default();
        self.run(options, &watcher).unwrap();
        let mut lines = watcher.lines.into_inner();
        lines.sort();
        lines
    }

    fn names(&self, side: &str) -> Vec<String> {
        picture(&self.at(side)).into_keys().collect()
    }

    #[track_caller]
    fn assert_same(&self) {
        assert_eq!(picture(&self.at("to")), picture(&self.at("from")));
    }
}

/// All that a sync must keep, found without its code. A file with several names gives the first.
fn picture(top: &Path) -> BTreeMap<String, String> {
    let (mut paths, mut folders) = (Vec::new(), vec![top.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
            folders.extend(entry.file_type().unwrap().is_dir().then(|| entry.path()));
            paths.push(entry.path());
        }
    }
    paths.sort();
    let mut firsts = BTreeMap::new();
    let describe = |path: PathBuf| {
        let (found, name) = (
            path.symlink_metadata().unwrap(),
            path.strip_prefix(top).unwrap().display().to_string(),
        );
        let bytes = found.is_file().then(|| crate::path::hash(&fs::read(&path).unwrap()));
        let mut value = [0; 64];
        let xattr = rustix::fs::lgetxattr(&path, "user.tag", &mut value)
            .map(|length| value[..length].to_vec())
            .ok();
        let first = firsts.entry(found.ino()).or_insert(name.clone());
        let (mode, time, target) = (found.mode(), found.modified().unwrap(), path.read_link().ok());
        (
            name,
            format!(
                "{mode:o} {}:{} {time:?} {bytes:?} {target:?} {xattr:?} {first}",
                found.uid(),
                found.gid()
            ),
        )
    };
    paths.into_iter().map(describe).collect()
}

/// Makes one random change among a few names. Those that can't be made are passed over.
fn disturb(top: &Path, random: &mut fastrand::Rng) -> io::Result<()> {
    let mut pick = || {
        let names = (0..random.usize(1..4)).map(|_| ["a", "a.b", "c d", "é"][random.usize(..4)]);
        top.join(names.collect::<Vec<_>>().join("/"))
    };
    let (path, other) = (pick(), pick());
    let time = UNIX_EPOCH + Duration::from_nanos(random.u64(..1 << 60));
    let is_plain = path.symlink_metadata().is_ok_and(|it| it.is_file() || it.is_dir());
    match random.u8(..12) {
        0..3 => fs::create_dir_all(path),
        3..6 if is_plain || !path.is_symlink() && !path.exists() => {
            let file = File::options().write(true).create(true).truncate(false).open(path)?;
            let offset = if random.u8(..8) == 0 { random.u64(..3 * MIB) } else { 0 };
            file.write_all_at(&random.u64(..).to_le_bytes()[..random.usize(..8)], offset)?;
            file.set_modified(time)
        }
        6 => symlink(format!("/nowhere/{}", random.u8(..3)), path),
        7 => fs::hard_link(other, path),
        8 => fs::rename(other, path),
        9 if is_plain => {
            fs::set_permissions(path, fs::Permissions::from_mode(0o700 | random.u32(..0o100)))
        }
        10 => Ok(rustix::fs::lsetxattr(
            path,
            "user.tag",
            &[random.u8(..)],
            rustix::fs::XattrFlags::empty(),
        )?),
        _ if random.bool() => fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path)),
        _ => Ok(rustix::fs::mkfifoat(rustix::fs::CWD, path, 0o640.into())?),
    }
}

#[test]
fn whatever_either_end_has_become_shards_make_them_the_same_as_a_dry_run_foretells() {
    for seed in 0..30 {
        let (pair, mut random) =
            (Pair::with(&["from/kept", "to/"]), fastrand::Rng::with_seed(seed));
        for round in 0..4 {
            for _ in 0..40 {
                _ = disturb(&pair.at(["from", "from", "to"][random.usize(..3)]), &mut random);
            }
            let before = picture(&pair.at("to"));
            let foretold = pair.sync(&Options { is_dry: true, ..mirror() });
            assert_eq!(picture(&pair.at("to")), before, "seed {seed}");
            let count = round % 3 + 1;
            for index in 0..count {
                let done = pair.sync(&Options { shard: Shard { index, count }, ..mirror() });
                assert!(count > 1 || done == foretold, "seed {seed}: {done:?} for {foretold:?}");
                assert!(
                    !done.iter().any(|line| line.starts_with("can't")),
                    "seed {seed}: {done:?}"
                );
            }
            assert_eq!(
                picture(&pair.at("to")),
                picture(&pair.at("from")),
                "seed {seed}, round {round}"
            );
            assert_eq!(
                pair.sync(&Options { compares_bytes: true, ..mirror() }),
                [""; 0],
                "seed {seed}"
            );
        }
    }
}

#[test]
fn nothing_is_deleted_or_replaced_by_another_kind_unless_that_is_asked_for() {
    let pair = Pair::with(&["from/x", "from/y/inside", "to/x/precious", "to/y", "to/extra"]);
    let said = pair.sync(&plain());
    assert!(said.len() == 2 && said.iter().all(|line| line.contains("--delete")), "{said:?}");
    assert_eq!(pair.names("to"), ["extra", "x", "x/precious", "y"]);
    pair.sync(&mirror());
    pair.assert_same();
}

#[test]
fn a_failure_withholds_every_deletion() {
    let pair = Pair::with(&["from/1", "from/2", "to/old name"]);
    let vanish = |_| _ = fs::remove_file(pair.at("from/2"));
    let options = Options { threads: 1.try_into().unwrap(), ..mirror() };
    let summary =
        pair.run(&options, &Watcher { on_read: Some(&vanish), ..Watcher::default() }).unwrap();
    assert_eq!((summary.copied, summary.failed, summary.withheld), (1, 1, 1));
    assert_eq!(pair.names("to"), ["1", "old name"]);
}

#[test]
fn an_empty_source_or_overlapping_ends_are_refused() {
    let pair = Pair::with(&["from/", "to/precious"]);
    assert!(matches!(pair.run(&mirror(), &Watcher::default()), Err(Error::EmptySource)));
    symlink("to", pair.at("alias")).unwrap();
    for (from, to) in [("to", "alias"), ("to", "alias/new/deeper"), ("from", ""), ("from/..", "to")]
    {
        let ends = [from, to].map(|path| End::Local(pair.at(path)));
        let refusal =
            crate::run((&ends[0], &ends[1]), &mirror(), &Watcher::default(), &Arc::default());
        assert!(matches!(refusal, Err(Error::Overlap)), "{from} to {to}: {refusal:?}");
    }
    assert_eq!(pair.names("to"), ["precious"]);
}

#[test]
fn patterns_choose_what_is_copied_and_what_may_be_deleted() {
    let source = [
        "from/a.pt",
        "from/a.log",
        "from/run/b.pt",
        "from/run/tmp/c.pt",
        "from/tmp",
        "from/logs/d.log",
    ];
    let weights = &["a.pt", "run", "run/b.pt", "run/tmp", "run/tmp/c.pt"][..];
    let cases: [(&[&str], &[&str], &[&str]); 7] = [
        (&["*.pt"], &[], weights),
        (&["*.pt"], &["*"], weights),
        (&["*/", "*.pt"], &["*"], weights),
        (&["/*.pt", "./logs"], &[], &["a.pt", "logs", "logs/d.log"]),
        (&["run/**/*.pt"], &["tmp"], &["run", "run/b.pt"]),
        (&[], &["tmp/", "*.log"], &["a.pt", "logs", "run", "run/b.pt", "tmp"]),
        (&[], &["*"], &[]),
    ];
    for (includes, excludes, expected) in cases {
        let pair = Pair::with(&source);
        pair.sync(&Options { filter: filter(includes, excludes), ..plain() });
        assert_eq!(pair.names("to"), expected, "{includes:?} but {excludes:?}");
    }
    for (includes, excludes) in [(&["*.pt"][..], &[][..]), (&[], &["*.log"])] {
        let pair = Pair::with(&["from/new.log", "to/old/x.pt", "to/old/x.log", "to/y.pt"]);
        let options = Options { filter: filter(includes, excludes), ..mirror() };
        assert_eq!(pair.sync(&options), ["delete old/x.pt", "delete y.pt"]);
        assert_eq!(pair.sync(&options), [""; 0]);
    }
}

#[test]
fn only_a_comparison_of_bytes_finds_a_change_that_kept_the_size_and_time() {
    let pair = Pair::with(&["from/small", "from/sparse", "from/whole"]);
    File::options().write(true).open(pair.at("from/sparse")).unwrap().set_len(64 * MIB).unwrap();
    pair.sync(&plain());
    assert!(pair.at("to/sparse").metadata().unwrap().blocks() * 512 < MIB);
    for (name, offset) in [("to/small", 3), ("to/sparse", 40 * MIB)] {
        let file = File::options().write(true).open(pair.at(name)).unwrap();
        let time = file.metadata().unwrap().modified().unwrap();
        file.write_all_at(b"!", offset).and_then(|()| file.set_modified(time)).unwrap();
    }
    assert_eq!(pair.sync(&plain()), [""; 0]);
    assert_eq!(
        pair.sync(&Options { compares_bytes: true, ..plain() }),
        ["copy small", "copy sparse"]
    );
    pair.assert_same();
}

/// Leaves the old file and a draft with 3 MiB of the new one's 8.
fn interrupted() -> Pair {
    let (pair, interrupt) =
        (Pair::with(&["from/large", "to/large"]), Arc::new(AtomicBool::new(false)));
    let mut bytes = vec![0; 8 << 20];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    fs::write(pair.at("from/large"), bytes).unwrap();
    let stop = |total| interrupt.store(total >= 3 * MIB, Ordering::Relaxed);
    let watcher =
        Watcher { on_read: Some(&stop), interrupt: Some(&interrupt), ..Watcher::default() };
    assert!(matches!(pair.run(&plain(), &watcher), Err(Error::Interrupted)));
    assert_eq!(
        (fs::read(pair.at("to/large")).unwrap(), pair.names("to").len()),
        (b"to/large".into(), 2)
    );
    pair
}

#[test]
fn a_draft_is_resumed_only_if_it_and_its_original_are_as_they_were_left() {
    let draft = |pair: &Pair| pair.at("to").join(&pair.names("to")[0]);
    type Tamper<'a> = &'a dyn Fn(&Pair);
    let cases: [(Tamper, u64); 4] = [
        (&|_| {}, 5),
        (&|pair| fs::write(pair.at("from/large"), vec![1; 7 << 20]).unwrap(), 7),
        (&|pair| fs::hard_link(draft(pair), pair.at("elsewhere")).unwrap(), 8),
        (&|pair| File::options().write(true).open(draft(pair)).unwrap().set_len(MIB).unwrap(), 8),
    ];
    for (tamper, copied_mib) in cases {
        let pair = interrupted();
        tamper(&pair);
        assert_eq!(pair.run(&plain(), &Watcher::default()).unwrap().copied_bytes, copied_mib * MIB);
        pair.assert_same();
    }
}

#[test]
fn a_file_that_changes_while_it_is_read_leaves_the_old_copy_and_no_draft() {
    let pair = interrupted();
    let file = File::options().write(true).open(pair.at("from/large")).unwrap();
    let change =
        |_| file.write_all_at(b"new", 0).and_then(|()| file.set_modified(UNIX_EPOCH)).unwrap();
    let watcher = Watcher { on_read: Some(&change), ..Watcher::default() };
    assert_eq!(pair.run(&plain(), &watcher).unwrap().failed, 1);
    assert_eq!(watcher.lines.into_inner(), ["can't copy large: it changed while it was read"]);
    assert_eq!(
        (fs::read(pair.at("to/large")).unwrap(), pair.names("to").len()),
        (b"to/large".into(), 1)
    );
}

#[test]
fn a_folder_that_becomes_a_link_midway_leads_nowhere() {
    let pair = Pair::with(&["from/a", "from/z/file", "to/z/", "outside/"]);
    let swap = |_| {
        _ = fs::remove_dir(pair.at("to/z")).and_then(|()| symlink("../outside", pair.at("to/z")))
    };
    let (options, before) = (
        Options { threads: 1.try_into().unwrap(), ..plain() },
        pair.at("outside").metadata().unwrap(),
    );
    let summary =
        pair.run(&options, &Watcher { on_read: Some(&swap), ..Watcher::default() }).unwrap();
    let after = pair.at("outside").metadata().unwrap();
    assert!(summary.failed > 0 && pair.names("outside").is_empty());
    assert_eq!((after.ctime(), after.ctime_nsec()), (before.ctime(), before.ctime_nsec()));
}
