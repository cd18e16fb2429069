//! One drive's files, with no client.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::time::{Duration, SystemTime};

use sluicefs_fabric::BufferPool;
use sluicefs_proto::message::{Chunk, Form, Pin, Protection, Stripe};
use tempfile::TempDir;

use super::copy::{Found, Place, path_of};
use super::folder::Folder;
use super::ghosts::Ghost;
use super::ledger::Ledger;
use super::pins;
use super::room::{ANY_TIME, Room, now_ms};
use crate::stripe::Span;

fn folder() -> (TempDir, Folder) {
    let top = TempDir::new().unwrap();
    let folder = Folder::top(top.path(), false).unwrap();
    (top, folder)
}

fn stripe(id: u64, length: u32, chunk_bytes: u32, protection: Protection, form: Form) -> Stripe {
    let chunk = Chunk { form: form.into(), ..Chunk::default() };
    let chunks = vec![chunk; length.div_ceil(chunk_bytes) as usize];
    Stripe { id, length, chunk_bytes, protection: Some(protection), chunks, ..Stripe::default() }
}

fn bytes_of<'a>(all: &'a [u8], span: &Span) -> &'a [u8] {
    &all[(u32::from(span.index) * span.chunk_bytes + span.offset) as usize..]
        [..span.length as usize]
}

fn write(folder: &Folder, pages: &Span, all: &[u8]) {
    let mut buffer = BufferPool::new(0).take(pages.length as usize);
    buffer.copy_from_slice(bytes_of(all, pages));
    Place::of(1, pages).write(folder, &buffer).unwrap();
}

/// Whatever it finds must be right.
fn has(folder: &Folder, pages: &Span, all: &[u8]) -> bool {
    let mut buffer = BufferPool::new(0).take(pages.length as usize);
    let is_whole = matches!(Place::of(1, pages).read(folder, &mut buffer).unwrap(), Found::Whole);
    assert!(!is_whole || *buffer == *bytes_of(all, pages));
    is_whole
}

fn pieces(stripe: &Stripe, start: u32, length: u32) -> Vec<Span> {
    Span::cut(stripe, start, length).map(|(span, _)| span.pages()).collect()
}

#[test]
fn what_was_stored_is_found_in_any_shape_and_nothing_else_is_even_if_the_form_changes() {
    for seed in 0..40 {
        let (mut rng, (_top, folder)) = (fastrand::Rng::with_seed(seed), folder());
        let (length, chunk_bytes) =
            (rng.u32(1..700_000), rng.choice([4096, 5000, 300_001]).unwrap());
        let protection = Protection::code(rng.u32(2..=16), 1);
        let all: Vec<u8> = (0..length).map(|_| rng.u8(..)).collect();
        let forms = [Form::Stopgap, Form::Coded]
            .map(|form| stripe(7, length, chunk_bytes, protection, form));
        for stripe in &forms {
            let start = rng.u32(..length);
            let some = pieces(stripe, start, rng.u32(1..=length - start));
            some.iter().for_each(|pages| _ = has(&folder, pages, &all));
            some.iter().for_each(|pages| write(&folder, pages, &all));
            assert!(some.iter().all(|pages| has(&folder, pages, &all)), "seed {seed}");
            assert!(has(&folder, &pieces(stripe, start, 1)[0], &all), "seed {seed}");
            pieces(stripe, 0, length).iter().for_each(|pages| write(&folder, pages, &all));
            assert!(
                pieces(stripe, 0, length).iter().all(|pages| has(&folder, pages, &all)),
                "seed {seed}"
            );
        }
        let twin = Stripe { written_ns: 1, ..forms[1].clone() };
        assert!(!has(&folder, &pieces(&twin, 0, 1)[0], &all));
    }
}

#[test]
fn any_damage_to_a_copy_is_a_miss() {
    let (top, folder) = folder();
    let (all, stripe) = (vec![0; 8192], stripe(7, 8192, 8192, Protection::copies(1), Form::Copied));
    let pages = pieces(&stripe, 0, 8192)[0];
    let path = top.path().join(path_of(Place::of(1, &pages).name));
    let damages: [fn(&fs::File); 4] = [
        |file| file.write_all_at(&[1], 4096 + 8191).unwrap(),
        |file| file.write_all_at(&[1, 2], 5).unwrap(),
        |file| file.set_len(4096 + 5000).unwrap(),
        |file| file.set_len(3).unwrap(),
    ];
    for damage in damages {
        write(&folder, &pages, &all);
        assert!(has(&folder, &pages, &all));
        damage(&fs::File::options().write(true).open(&path).unwrap());
        assert!(!has(&folder, &pages, &all));
    }
}

#[test]
fn the_idlest_copy_with_no_pin_makes_way_and_only_for_one_who_may_have_its_place() {
    const BYTES: u32 = 1 << 20;
    let ((top, folder), room, all) = (folder(), Room::default(), vec![7; BYTES as usize]);
    let copies = [1, 2, 3].map(|id| {
        pieces(&stripe(id, BYTES, BYTES, Protection::copies(1), Form::Copied), 0, BYTES)[0]
    });
    for (pages, hours) in copies.iter().zip([3, 2, 1]) {
        write(&folder, pages, &all);
        let file = fs::File::open(top.path().join(path_of(Place::of(1, pages).name))).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(hours * 3600)).unwrap();
    }
    Ledger::change(&folder, |ledger| ledger.limit_bytes = u64::from(BYTES) * 7 / 2).unwrap();
    let pin = Pin { copies: vec![Place::of(1, &copies[0]).name], ..Pin::default() };
    pins::store(&folder, &pin).unwrap();
    let left =
        || copies.map(|pages| folder.stat(&path_of(Place::of(1, &pages).name)).unwrap().is_some());
    let take = |since_ms| (room.take(&folder, BYTES.into(), since_ms).unwrap(), left());

    assert_eq!(take(now_ms() - 9_000_000), (false, [true; 3]));
    assert_eq!(take(now_ms() - 60_000), (true, [true, false, true]));
    assert_eq!(take(ANY_TIME), (true, [true, false, false]));
    assert!(!room.take(&folder, 3 * u64::from(BYTES), ANY_TIME).unwrap());
    pins::store(&folder, &Pin { expires: 1, ..pin }).unwrap();
    assert!(room.take(&folder, 3 * u64::from(BYTES), ANY_TIME).unwrap());
    assert_eq!(left(), [false; 3]);
}

/// The share of hits in each epoch over 200 stripes, with room for 100. From `switch` on they are others.
fn hits(epoch_ms: u64, shuffles: bool, switch: usize) -> [u64; 7] {
    let (mut rng, mut now_ms) = (fastrand::Rng::with_seed(1), 1 << 40);
    let (mut ghosts, mut used) = ([Ghost::default(); 400], std::collections::BTreeMap::new());
    std::array::from_fn(|epoch| {
        let mut order: Vec<usize> = if epoch < switch { 0..200 } else { 200..400 }.collect();
        if shuffles {
            rng.shuffle(&mut order);
        }
        let is_hit = |&name: &usize| {
            now_ms += epoch_ms / 200;
            let is_hit = used.contains_key(&name);
            if !is_hit {
                let since_ms = ghosts[name].miss(name as u64, (1, 1), now_ms);
                let idlest = used
                    .iter()
                    .min_by_key(|it| *it.1)
                    .filter(|it| *it.1 < since_ms)
                    .map(|it| *it.0);
                idlest.filter(|_| used.len() == 100).map(|idlest| used.remove(&idlest));
            }
            if is_hit || used.len() < 100 {
                used.insert(name, now_ms);
            }
            is_hit
        };
        order.iter().map(is_hit).map(u64::from).sum::<u64>() / 2
    })
}

#[test]
fn half_of_a_dataset_twice_the_size_stays_in_any_order_and_at_any_pace_until_another_follows() {
    for shuffles in [false, true] {
        assert_eq!(hits(2_000, shuffles, 7), [0, 50, 50, 50, 50, 50, 50]);
        assert_eq!(hits(3 * 3_600_000, shuffles, 3), [0, 50, 50, 0, 50, 50, 50]);
        assert_eq!(hits(2_000, shuffles, 2), [0, 50, 0, 0, 0, 50, 50]);
    }
}

#[test]
fn only_a_group_that_has_every_right_shares_a_folder_and_the_world_never_does() {
    let top = TempDir::new().unwrap();
    let mode = |path: &str| top.path().join(path).metadata().unwrap().permissions().mode() & 0o7777;
    for (above, folder, file) in
        [(0o755, 0o700, 0o600), (0o1777, 0o700, 0o600), (0o770, 0o2770, 0o660)]
    {
        fs::set_permissions(top.path(), fs::Permissions::from_mode(above)).unwrap();
        let name = format!("{above:o}");
        Folder::top(top.path(), false)
            .unwrap()
            .enter(&name, true)
            .unwrap()
            .open_or_make("file")
            .unwrap();
        assert_eq!((mode(&name), mode(&format!("{name}/file"))), (folder, file));
    }
    fs::set_permissions(top.path().join("755"), fs::Permissions::from_mode(0o705)).unwrap();
    std::os::unix::fs::symlink("770", top.path().join("link")).unwrap();
    let top = Folder::top(top.path(), false).unwrap();
    assert!(top.enter("755", true).is_err() && top.enter("link", true).is_err());
}
