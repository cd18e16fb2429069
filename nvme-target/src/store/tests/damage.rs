//! Bit rot, bad sectors, misdirected writes and failing devices.

use std::io::ErrorKind;

use super::*;
use crate::device::IoKind;

type Shards = BTreeMap<u128, Vec<u8>>;

/// A settled store that has been through checkpoints and deletes, and what it holds.
fn seasoned() -> (Bench, Shards) {
    let (mut bench, mut shards) = (Bench::new(tiny_geometry(), 1), Shards::new());
    for seed in 0..45_u32 {
        let (key, bytes) = (seed.into(), data(seed.into(), 1 + seed as usize * 300));
        bench.put(key, 1, &bytes).unwrap();
        shards.insert(key, bytes);
        if seed % 2 == 1 {
            bench.delete(key - 1, 1).unwrap();
            shards.remove(&(key - 1));
        }
    }
    bench.settle();
    assert!(bench.superblock().replay_from > 0);
    (bench, shards)
}

fn copy_of(device: &MemoryDevice) -> MemoryDevice {
    let copy = MemoryDevice::new(bytes_of(tiny_geometry()));
    copy.overwrite(0, &device.contents(0..bytes_of(tiny_geometry())));
    copy
}

/// How many shards read as corrupt. The others must read right.
fn count_corrupt(bench: &mut Bench, shards: &Shards) -> usize {
    assert!(bench.list().iter().map(|entry| &entry.0).eq(shards.keys()));
    let corrupt = shards.iter().filter(|&(&key, bytes)| match bench.get(key, 0, bytes.len()) {
        Err(ShardError::Corrupt) => true,
        read => {
            assert!(read.as_ref() == Ok(bytes), "wrong bytes for {key}");
            false
        }
    });
    corrupt.count()
}

#[test]
fn a_flipped_byte_anywhere_is_never_returned_and_costs_no_shard_but_its_own() {
    let (original, shards) = seasoned();
    let mut random = fastrand::Rng::with_seed(1);
    let (mut corrupt, mut mended) = (0, 0);
    for block in 0..tiny_geometry().blocks {
        let headers = if block == 0 { 0..104 } else { 0..1 };
        for at in headers.chain([random.usize(..64), random.usize(..512), random.usize(..4096)]) {
            let device = copy_of(&original.device);
            device.flip_byte(offset_of(block) + at);
            let mut bench = Bench::open(&device).unwrap();
            let hit = count_corrupt(&mut bench, &shards);
            assert!(hit <= usize::from(tiny_geometry().data().contains(&block)));
            (corrupt, mended) = (corrupt + hit, mended + bench.recovery.mended_blocks);
            assert_eq!(bench.after_power_cut().recovery, Recovery::default(), "block {block}");
        }
    }
    assert!(corrupt > 100 && mended > 100, "{corrupt} corrupt, {mended} mended");
}

#[test]
fn every_stored_byte_of_a_shard_is_guarded_and_only_covering_blocks_matter() {
    let (mut bench, bytes) = (Bench::new(tiny_geometry(), 1), data(1, 4096 + 4090));
    bench.put(1, 1, &bytes).unwrap();
    let start = offset_of(tiny_geometry().data().start);
    for at in 0..bytes.len() + 8 {
        bench.device.flip_byte(start + at);
        let block = if at < bytes.len() { at / 4096 } else { (at - bytes.len()) / 4 };
        assert_eq!(bench.get(1, block * 4096 + 9, 1), Err(ShardError::Corrupt), "byte {at}");
        let other = (1 - block) * 4096;
        assert_eq!(bench.get(1, other, 9).as_deref(), Ok(&bytes[other..other + 9]));
        bench.device.flip_byte(start + at);
    }
}

#[test]
fn cached_checksums_save_a_read_and_hide_no_rot() {
    let (mut bench, bytes) = (Bench::new(tiny_geometry(), 1), data(1, 5 * 4096));
    bench.put(1, 1, &bytes).unwrap();
    let first = tiny_geometry().data().start;
    let page = |bench: &mut Bench, page: usize| {
        bench.get(1, page * 4096, 4096).map(|got| assert_eq!(got, bytes[page * 4096..][..4096]))
    };
    let (its_data, its_checksum) = (offset_of(first + 1), offset_of(first + 5) + 4);

    // The second page's checksum is cached while it is rotten, and is then put right.
    bench.device.flip_byte(its_checksum);
    assert_eq!([0, 1].map(|it| page(&mut bench, it)), [Ok(()), Err(ShardError::Corrupt)]);
    bench.device.flip_byte(its_checksum);
    assert_eq!(page(&mut bench, 1), Ok(()));

    bench.device.make_unreadable(first + 5..first + 6);
    assert_eq!([0, 1, 2].map(|it| page(&mut bench, it)), [Ok(()); 3]);
    bench.device.make_unreadable(0..0);

    bench.device.flip_byte(its_data);
    assert_eq!(page(&mut bench, 1), Err(ShardError::Corrupt));
    bench.device.flip_byte(its_data);
    bench.device.flip_byte(its_checksum);
    assert_eq!(bench.get(1, 0, bytes.len()), Err(ShardError::Corrupt));
}

#[test]
fn rot_in_the_very_last_commit_is_mended_or_reported() {
    let mut bench = Bench::new(tiny_geometry(), 1);
    bench.put(1, 1, b"acknowledged").unwrap();
    let device = copy_of(&bench.device);
    device.flip_byte(offset_of(tiny_geometry().journal_block(0, 0)) + 70);
    assert_eq!(Bench::open(&device).unwrap().get(1, 0, 3).unwrap(), b"ack");

    bench.device.flip_byte(offset_of(tiny_geometry().data().start));
    assert_eq!(bench.after_power_cut().recovery.dropped, [ShardId::from_key(1)]);
}

#[test]
fn a_hole_in_both_copies_of_the_journal_is_reported_and_the_device_is_left_untouched() {
    let (original, shards) = seasoned();
    let superblock = original.superblock();
    let end = Bench::open(&copy_of(&original.device)).unwrap().superblock().durable_until;
    for page in superblock.replay_from..end - 1 {
        let device = copy_of(&original.device);
        for copy in 0..2 {
            device.flip_byte(offset_of(tiny_geometry().journal_block(copy, page)) + 100);
        }
        let mut bench = Bench::open(&device).unwrap();
        assert!(bench.recovery.journal_damaged && bench.store.usage().failed, "page {page}");
        let readable =
            shards.iter().filter(|&(&key, bytes)| match bench.get(key, 0, bytes.len()) {
                Err(ShardError::DeviceFailed) => false,
                read => read.as_ref() == Ok(bytes) || panic!("wrong answer for {key}"),
            });
        assert!(readable.count() > 0);
        assert_eq!(bench.put(99, 1, b"new"), Err(ShardError::DeviceFailed));
        assert_eq!(device.changes(), 0);
    }
}

#[test]
fn an_unreadable_superblock_or_copy_of_the_journal_is_survived() {
    let (original, shards) = seasoned();
    let first_copy = tiny_geometry().journal_block(0, 0)..tiny_geometry().journal_block(1, 0);
    for blocks in [0..1, first_copy] {
        let device = copy_of(&original.device);
        device.make_unreadable(blocks);
        let mut bench = Bench::open(&device).unwrap();
        assert!(count_corrupt(&mut bench, &shards) == 0 && bench.recovery.mended_blocks > 0);
    }
}

#[test]
fn a_journal_that_cannot_be_read_does_not_pass_for_an_empty_one() {
    let mut bench = Bench::new(tiny_geometry(), 1);
    bench.put(1, 1, b"acknowledged").unwrap();
    let journal = tiny_geometry().journal_block(0, 0)..tiny_geometry().data().start;
    bench.device.make_unreadable(journal);
    assert!(bench.after_power_cut().recovery.journal_damaged);
}

#[test]
fn a_journal_page_with_nonsense_under_a_good_checksum_never_panics_or_gives_wrong_bytes() {
    let (original, shards) = seasoned();
    let superblock = original.superblock();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1500 {
        let (device, page) = (copy_of(&original.device), superblock.replay_from + random.u64(..6));
        let at = [0, 1].map(|copy| offset_of(tiny_geometry().journal_block(copy, page)));
        let mut bytes = device.contents(at[0]..at[0] + BLOCK_BYTES);
        (0..random.usize(1..4)).for_each(|_| bytes[random.usize(4..160)] = random.u8(..));
        let checksum = crc32c(&bytes[4..]);
        bytes[..4].copy_from_slice(&checksum.to_le_bytes());
        at.iter().for_each(|&at| device.overwrite(at, &bytes));
        let mut bench = Bench::open(&device).unwrap();
        let _ = bench.put(99, 1, b"new");
        for (&key, bytes) in &shards {
            assert!(bench.get(key, 0, bytes.len()).ok().is_none_or(|read| read == *bytes));
        }
    }
}

#[test]
fn a_lost_or_misdirected_write_does_not_pass_as_the_shard() {
    let mut bench = Bench::new(tiny_geometry(), 1);
    let start = offset_of(tiny_geometry().data().start);
    bench.put(1, 1, &data(1, 5000)).unwrap();
    let whole_and_valid = bench.device.contents(start..start + 2 * BLOCK_BYTES);
    bench.delete(1, 1).unwrap();
    for key in [2, 1] {
        bench.put(key, 1, &data(2, 5000)).unwrap();
        bench.device.overwrite(start, &whole_and_valid);
        assert_eq!(bench.get(key, 0, 5000), Err(ShardError::Corrupt));
        bench.delete(key, 1).unwrap();
    }
}

#[test]
fn putting_a_rotten_shard_again_mends_it_durably() {
    let (mut bench, bytes) = (Bench::new(tiny_geometry(), 1), data(1, 20_000));
    bench.put(1, 1, &bytes).unwrap();
    for at in (0..20_020).step_by(1001).chain([20_019]) {
        bench.device.flip_byte(offset_of(tiny_geometry().data().start) + at);
        assert_eq!(bench.put(1, 1, &data(2, 20_000)), Err(ShardError::Conflict));
        bench.put(1, 1, &bytes).unwrap();
        bench = bench.after_power_cut();
        assert!(bench.get(1, 0, 20_000).as_ref() == Ok(&bytes));
    }
}

#[test]
fn a_failed_write_or_flush_ends_all_writing_but_not_reading() {
    for (kind, by_delete) in [(IoKind::Write, false), (IoKind::Write, true), (IoKind::Flush, false)]
    {
        let mut bench = Bench::new(tiny_geometry(), 1);
        (1..=2).for_each(|key| bench.put(key, 1, b"safe").unwrap());
        bench.device.fail(kind, Some(ErrorKind::Other));
        let doomed = if by_delete { bench.delete(2, 1) } else { bench.put(3, 1, b"doomed") };
        assert_eq!(doomed, Err(ShardError::DeviceFailed));
        bench.device.fail(kind, None);

        let changes = bench.device.changes();
        assert_eq!(bench.put(3, 1, b"doomed"), Err(ShardError::DeviceFailed));
        assert_eq!(bench.delete(2, 1), Err(ShardError::DeviceFailed));
        assert_eq!(bench.get(1, 0, 4).unwrap(), b"safe");
        bench.settle();
        assert!(bench.store.usage().failed && bench.device.changes() == changes);
        bench.after_power_cut().put(4, 1, b"works again").unwrap();
    }
}

#[test]
fn a_failed_read_or_a_full_disk_fails_only_its_command() {
    let mut bench = Bench::new(tiny_geometry(), 1);
    bench.put(1, 1, b"safe").unwrap();
    bench.device.fail(IoKind::Read, Some(ErrorKind::Other));
    bench.device.fail(IoKind::Write, Some(ErrorKind::StorageFull));
    assert_eq!(bench.get(1, 0, 4), Err(ShardError::DeviceFailed));
    assert_eq!(bench.put(2, 1, b"later"), Err(ShardError::NoSpace));
    [IoKind::Read, IoKind::Write].into_iter().for_each(|kind| bench.device.fail(kind, None));
    assert_eq!((bench.put(2, 1, b"later"), bench.get(1, 0, 4)), (Ok(()), Ok(b"safe".to_vec())));
    assert_eq!(bench.store.usage().used_bytes, 2 * 4096);
}
