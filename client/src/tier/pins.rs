//! A drive's pins: a file for each, with a checksum and then the record.

use std::io::{self, Read, Write};

use prost::Message;
use rustix::fs::OFlags;
use sluicefs_proto::checksum::{crc32c, crc64};
use sluicefs_proto::message::Pin;

use super::folder::{Folder, unless_missing};
use super::ledger::Ledger;

const FOLDER: &str = "pins";

/// Staging the same again for the same job replaces its pin.
pub fn name_of(pin: &Pin) -> String {
    let Pin { filesystem, inode, uid, shard, shards, .. } = *pin;
    let identity =
        Pin { filesystem, inode, uid, shard, shards, job: pin.job.clone(), ..Pin::default() };
    format!("{:016x}", crc64(&identity.encode_to_vec()))
}

fn note_change(folder: &Folder) -> io::Result<()> {
    Ledger::change(folder, |ledger| {
        (ledger.pins, ledger.oldest_ms) = (ledger.pins.wrapping_add(1), 0)
    })
}

pub fn store(folder: &Folder, pin: &Pin) -> io::Result<()> {
    let (name, record) = (name_of(pin), pin.encode_to_vec());
    let draft = format!("{FOLDER}/.{name}-{:x}", getrandom::u64()?);
    folder.make(FOLDER)?;
    let (mut file, _) = folder.open_or_make(&draft)?;
    let written = file.write_all(&[&crc32c(&record).to_le_bytes(), &record[..]].concat());
    let placed = written
        .and_then(|()| file.sync_data())
        .and_then(|()| folder.rename(&draft, &format!("{FOLDER}/{name}")));
    placed.inspect_err(|_| drop(folder.remove(&draft)))?;
    note_change(folder)
}

pub fn remove(folder: &Folder, pin: &Pin) -> io::Result<()> {
    folder.remove(&format!("{FOLDER}/{}", name_of(pin)))?;
    note_change(folder)
}

/// Those that have expired or are damaged are removed, where that can be done.
pub fn load(folder: &Folder, now_ms: u64) -> io::Result<Vec<Pin>> {
    let mut pins = Vec::new();
    for path in folder.list(FOLDER)?.into_iter().map(|name| format!("{FOLDER}/{name}")) {
        let Some(mut file) = unless_missing(folder.open(&path, OFlags::RDONLY))? else { continue };
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let whole = bytes
            .split_first_chunk()
            .filter(|(sum, record)| u32::from_le_bytes(**sum) == crc32c(record));
        let pin = whole.and_then(|(_, record)| Pin::decode(record).ok());
        match pin.filter(|pin| pin.expires == 0 || pin.expires > now_ms / 1000) {
            Some(pin) => pins.push(pin),
            None => drop(folder.remove(&path)),
        }
    }
    Ok(pins)
}
