//! Random calls through two mounts. The reference is a local folder that gets the same calls: each
//! must end in the same way there.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use fastrand::Rng;
use rustix::fs::{CWD, FallocateFlags, RenameFlags, XattrFlags};

use crate::rig::{MIB, mounted, pattern};

const SEEDS_VARIABLE: &str = "SLUICEFS_MODEL_SEEDS";
const DEFAULT_SEEDS: u64 = 3;
const STEPS: usize = 1000;
const FOLDERS: [&[u8]; 3] = [b"d", b"e", b"line\nbreak"];
const FILES: [&[u8]; 4] = [b"f", b"g", b"0", b"\xff\xfe"];

fn draw_path(rng: &mut Rng, is_folder: bool) -> PathBuf {
    let mut names: Vec<_> =
        (0..rng.choice([0, 0, 1, 1, 2]).unwrap()).map(|_| FOLDERS[rng.usize(..3)]).collect();
    names.push(if is_folder { FOLDERS[rng.usize(..3)] } else { FILES[rng.usize(..4)] });
    names.into_iter().map(OsStr::from_bytes).collect()
}

fn summarize(bytes: &[u8]) -> String {
    format!("{} bytes, {:08x}", bytes.len(), sluicefs_proto::checksum::crc32c(bytes))
}

/// All that the two filesystems must agree on. Times agree only where they have been set.
fn describe(found: &fs::Metadata) -> String {
    let size = if found.is_dir() { 0 } else { found.len() };
    let links = if found.is_dir() { 0 } else { found.nlink() };
    format!("{:o} {links} {size} {}", found.mode(), found.mtime().min(1_000_000))
}

fn list(folder: &Path, deep: bool) -> io::Result<String> {
    let mut lines = Vec::new();
    for entry in fs::read_dir(folder)? {
        let (entry, mut inside) = (entry?, String::new());
        let found = entry.metadata()?;
        if deep && found.is_dir() {
            inside = list(&entry.path(), deep)?;
        } else if deep && found.is_file() {
            inside = summarize(&fs::read(entry.path())?);
        }
        lines.push(format!("{:?} {} [{inside}]", entry.file_name(), describe(&found)));
    }
    lines.sort();
    Ok(lines.join("\n"))
}

/// One tree, with the files that are held open in it.
#[derive(Default)]
struct Tree {
    held: Vec<File>,
}

impl Tree {
    /// Draws a call, makes it beneath `root`, and says what it gave.
    fn step(&mut self, root: &Path, rng: &mut Rng) -> io::Result<String> {
        let is_folder = rng.u8(..4) == 0;
        let [path, other] = [0, 1].map(|_| root.join(draw_path(rng, is_folder)));
        let (file, folder) = (root.join(draw_path(rng, false)), root.join(draw_path(rng, true)));
        let longest = rng.choice([10, 10, 9000, 9000, 2 * MIB]).unwrap();
        let (offset, bytes) =
            (rng.u64(..longest as u64), pattern(rng.u64(..), rng.usize(1..longest)));
        let update = || File::options().read(true).write(true).open(&file);
        match rng.u8(..36) {
            0..=2 => fs::write(&file, bytes)?,
            3 => File::create_new(&file)?.write_all(&bytes)?,
            4 => File::options().append(true).open(&file)?.write_all(&bytes)?,
            5 => update()?.write_all_at(&bytes, offset)?,
            6 => update()?.set_len(offset)?,
            7 => {
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let (mode, file) =
                    (if rng.bool() { punch } else { FallocateFlags::empty() }, update()?);
                rustix::fs::fallocate(&file, mode, offset, bytes.len() as u64)?;
                file.set_modified(UNIX_EPOCH)?;
            }
            8 => {
                let (source, target, mut at) = (File::open(&path)?, update()?, offset);
                if source.metadata()?.ino() != target.metadata()?.ino() {
                    while rustix::fs::copy_file_range(&source, None, &target, Some(&mut at), MIB)?
                        > 0
                    {}
                }
            }
            9..=11 => fs::create_dir(folder)?,
            12 => fs::remove_dir(folder)?,
            13 => fs::remove_file(file)?,
            14 | 15 => {
                let kinds = [RenameFlags::empty(), RenameFlags::NOREPLACE, RenameFlags::EXCHANGE];
                rustix::fs::renameat_with(CWD, path, CWD, other, rng.choice(kinds).unwrap())?;
            }
            16 => fs::hard_link(path, other)?,
            17 if rng.u8(..3) == 0 => symlink(draw_path(rng, false), file)?,
            17 => fs::set_permissions(path, fs::Permissions::from_mode(0o700 | rng.u32(..0o100)))?,
            18 => {
                File::open(path)?.set_modified(UNIX_EPOCH + Duration::from_secs(rng.u64(..1000)))?
            }
            19 => {
                let flags = [XattrFlags::empty(), XattrFlags::CREATE, XattrFlags::REPLACE];
                rustix::fs::setxattr(path, "user.x", &bytes[..1], rng.choice(flags).unwrap())?;
            }
            20 => rustix::fs::removexattr(path, "user.x")?,
            21 => {
                let mut value = [0];
                return Ok(format!(
                    "{} {value:?}",
                    rustix::fs::getxattr(path, "user.x", &mut value)?
                ));
            }
            22 => {
                self.held.insert(0, File::open(file)?);
                self.held.truncate(4);
            }
            23 => return self.held.iter().map(|file| Ok(describe(&file.metadata()?))).collect(),
            24 if rng.u8(..3) == 0 => burst(folder.parent().unwrap(), rng)?,
            24..=26 => return list(folder.parent().unwrap(), false),
            27..=30 => return Ok(summarize(&fs::read(file)?)),
            _ => return Ok(describe(&fs::symlink_metadata(path)?)),
        }
        Ok(String::new())
    }
}

/// Enough new files for them to be made in bulk, some of them changed before they can have landed.
fn burst(folder: &Path, rng: &mut Rng) -> io::Result<()> {
    let prefix = rng.u32(..);
    for number in 0..50 {
        let mut file = File::create_new(folder.join(format!("{prefix}-{number}")))?;
        file.write_all(&pattern(number, rng.usize(..3000)))?;
        match rng.u8(..12) {
            0 => file.set_len(rng.u64(..5000))?,
            1 => file.write_all_at(b"patch", rng.u64(..2 * MIB as u64))?,
            2 => file.set_permissions(fs::Permissions::from_mode(0o600))?,
            3 => file.set_modified(UNIX_EPOCH)?,
            _ => {}
        }
    }
    // Sometimes enough of them go again to be removed in bulk.
    let removed = if rng.bool() { rng.u64(35..50) } else { 0 };
    (0..removed).try_for_each(|number| fs::remove_file(folder.join(format!("{prefix}-{number}"))))
}

#[test]
fn random_calls_through_two_mounts_end_as_they_do_in_a_local_folder() {
    let Some(rig) = mounted() else { return };
    let seeds = std::env::var(SEEDS_VARIABLE).map_or(DEFAULT_SEEDS, |count| count.parse().unwrap());
    fs::create_dir(rig.path("local")).unwrap();
    for seed in 0..seeds {
        let [local, a, b] = ["local", "a", "b"].map(|top| rig.path(top).join(seed.to_string()));
        fs::create_dir(&local).and_then(|()| fs::create_dir(&a)).unwrap();
        let (mut rng, mut mount) = (Rng::with_seed(seed), &a);
        let (mut reference, mut tested) = (Tree::default(), Tree::default());
        for step in 0..STEPS {
            // Long enough on one mount, or at rest, for the other to have been given leases.
            if rng.u8(..5) == 0 {
                mount = if *mount == a { &b } else { &a };
            }
            if rng.u8(..100) == 0 {
                std::thread::sleep(Duration::from_millis(700));
                [&a, &b].iter().for_each(|mount| drop(list(mount, true).unwrap()));
            }
            let call = rng.fork();
            let end = |tree: &mut Tree, root| {
                tree.step(root, &mut call.clone()).map_err(|it| it.raw_os_error())
            };
            assert_eq!(
                end(&mut tested, mount),
                end(&mut reference, &local),
                "seed {seed}, step {step}"
            );
        }
        let whole = list(&local, true).unwrap();
        assert!([a, b].iter().all(|mount| list(mount, true).unwrap() == whole), "seed {seed}");
    }
}
