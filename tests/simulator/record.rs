//! The hashes of seeds' runs, in a file, so that a seed's replay can be another process's.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

pub struct Record {
    file: File,
    earlier: BTreeMap<u64, String>,
}

impl Record {
    pub fn open(path: &Path) -> Self {
        let mut text = String::new();
        let file = File::options().read(true).append(true).create(true).open(path);
        let file = file.and_then(|mut file| file.read_to_string(&mut text).map(|_| file));
        let file = file.unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        let parse = |line: &str| {
            let row =
                line.split_once(' ').and_then(|(seed, hash)| Some((seed.parse().ok()?, hash)));
            let (seed, hash) = row.unwrap_or_else(|| panic!("{} holds no record", path.display()));
            (seed, hash.to_owned())
        };
        Self { file, earlier: text.lines().map(parse).collect() }
    }

    /// Adds the seed, unless an earlier process has. Returns whether the record agrees.
    pub fn agrees(&self, seed: u64, hash: u64) -> bool {
        let hash = format!("{hash:016x}");
        let Some(earlier) = self.earlier.get(&seed) else {
            (&self.file).write_all(format!("{seed} {hash}\n").as_bytes()).unwrap();
            return true;
        };
        *earlier == hash
    }
}

#[test]
fn a_later_process_must_find_the_same_hash() {
    let file = tempfile::NamedTempFile::new().unwrap();
    assert!(Record::open(file.path()).agrees(7, 1));
    let later = Record::open(file.path());
    assert!(later.agrees(7, 1) && !later.agrees(7, 2) && later.agrees(8, 2));
}
