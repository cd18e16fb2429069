//! Power cuts at every write and flush of a mixed workload, and of the recovery that follows.

use super::*;
use crate::device::IoKind;

const KEYS: u128 = 48;
const MOST_IN_FLIGHT: usize = 8;

/// A shard as the workload knows it. Each put of a missing key has new bytes, so that an entry
/// that comes back from the dead can't pass for the current one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Known {
    seed: u64,
    bytes: usize,
    generation: u32,
}

/// The workload and its oracle. It has one command in flight per key, so after a crash a key holds
/// what was last acknowledged, or what that one command would make of it.
struct Workload {
    random: fastrand::Rng,
    acknowledged: BTreeMap<u128, Known>,
    in_flight: BTreeMap<u128, (ShardCommand, Option<Known>)>,
}

impl Workload {
    fn new(seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { random, acknowledged: BTreeMap::new(), in_flight: BTreeMap::new() }
    }

    fn submit(&mut self, store: &mut InlineStore, key: u128) {
        let (now, generation) = (self.acknowledged.get(&key).copied(), self.random.u32(1..5));
        let put = |shard: Known| put_of(key, generation, &data(shard.seed, shard.bytes));
        let ((command, sent), then) = match (now, self.random.u8(..8)) {
            (None, _) => {
                let most = [100, 9000, 9000, 60_000][self.random.usize(..4)];
                let new = Known {
                    seed: self.random.u64(..),
                    bytes: self.random.usize(1..most),
                    generation,
                };
                (put(new), Some(new))
            }
            (Some(old), 0) => ((get_of(key, 0, old.bytes), Vec::new()), now),
            (Some(old), 1 | 2) => {
                (put(old), Some(Known { generation: generation.max(old.generation), ..old }))
            }
            (Some(old), _) => {
                let generation = generation + 1;
                (
                    (delete_of(key, generation), Vec::new()),
                    now.filter(|_| old.generation > generation),
                )
            }
        };
        store.submit(u64::try_from(key).unwrap(), command, &sent);
        self.in_flight.insert(key, (command, then));
    }

    /// Runs `commands` more, or until the power fails.
    fn run(&mut self, bench: &mut Bench, mut commands: usize) {
        for _ in 0..MAX_POLLS {
            if !bench.device.is_powered() || (commands == 0 && bench.store.is_idle()) {
                return;
            }
            let key = self.random.u128(..KEYS);
            if commands > 0
                && self.in_flight.len() < MOST_IN_FLIGHT
                && !self.in_flight.contains_key(&key)
            {
                self.submit(&mut bench.store, key);
                commands -= 1;
            }
            if self.random.u8(..50) == 0 {
                bench.store.settle();
            }
            if let Some((tag, result)) = bench.store.poll() {
                self.answered(tag.into(), result, bench.device.is_powered());
            }
        }
        panic!("the workload never finished");
    }

    fn answered(&mut self, key: u128, result: Result<Reply, ShardError>, powered: bool) {
        match (result, self.in_flight[&key]) {
            (Ok(reply), (ShardCommand::Get { .. }, Some(shard))) => {
                assert!(bytes_in(reply) == data(shard.seed, shard.bytes), "wrong bytes for {key}");
            }
            (Ok(_), (_, Some(shard))) => drop(self.acknowledged.insert(key, shard)),
            (Ok(_), (_, None)) => drop(self.acknowledged.remove(&key)),
            (Err(ShardError::NoSpace), _) => assert!(!self.acknowledged.contains_key(&key)),
            (Err(ShardError::DeviceFailed), _) if !powered => return,
            (Err(error), (command, _)) => panic!("{command:?} gave {error:?}"),
        }
        self.in_flight.remove(&key);
    }

    /// Checks a recovered store, and adopts what it made of the commands that were in flight.
    /// `others` are the shards that it held before the workload began.
    fn check(&mut self, bench: &mut Bench, others: &[(u128, u32, usize)], context: &str) {
        assert!(!bench.recovery.journal_damaged, "{context}: a torn tail was taken for damage");
        let listed = bench.list();
        let mut used_bytes: u64 =
            others.iter().map(|other| shard::stored_bytes(other.2) as u64).sum();
        for key in 0..KEYS {
            let found =
                listed.iter().find(|entry| entry.0 == key).map(|&(_, generation, bytes)| {
                    used_bytes += shard::stored_bytes(bytes) as u64;
                    let stored = bench.get(key, 0, bytes);
                    (
                        generation,
                        stored.unwrap_or_else(|e| panic!("{context}: key {key} gave {e:?}")),
                    )
                });
            let before = self.acknowledged.remove(&key);
            let after = self.in_flight.remove(&key).map_or(before, |(_, then)| then);
            let matching = [before, after].into_iter().find(|known| {
                known.map(|known| (known.generation, data(known.seed, known.bytes))) == found
            });
            let Some(known) = matching else {
                panic!("{context}: key {key} is neither {before:?} nor {after:?}");
            };
            self.acknowledged.extend(known.map(|known| (key, known)));
        }
        assert_eq!(&listed[self.acknowledged.len()..], others, "{context}");
        assert_eq!(bench.store.usage().used_bytes, used_bytes, "{context}: space leaked");
    }
}

/// Recovers, with the power cut at the first write or flush, then the second, and so on.
fn recover_through_cuts(device: &MemoryDevice) -> Bench {
    for changes in 0..100 {
        device.power_cycle();
        device.cut_power_after(changes);
        match Bench::open(device) {
            Ok(bench) if device.is_powered() => {
                device.cut_power_after(1 << 40);
                return bench;
            }
            other => assert!(!device.is_powered(), "{:?}", other.err()),
        }
    }
    panic!("recovery never finished");
}

#[test]
fn a_power_cut_at_any_write_loses_nothing_acknowledged_and_leaks_nothing() {
    const COMMANDS: usize = 550;
    let (mut cuts, mut torn_puts) = (0, 0);
    for seed in 0..3 {
        let mut uncut = Bench::new(tiny_geometry(), seed);
        let formatting = uncut.device.changes();
        Workload::new(seed).run(&mut uncut, COMMANDS);
        let laps = uncut.superblock().replay_from / tiny_geometry().journal_pages;
        assert!(laps >= 2, "the journal wrapped {laps} times");

        for cut in 0..uncut.device.changes() - formatting {
            let (mut bench, mut workload) =
                (Bench::new(tiny_geometry(), seed), Workload::new(seed));
            bench.device.cut_power_after(cut);
            workload.run(&mut bench, COMMANDS);
            assert!(!bench.device.is_powered(), "the same seed must give the same writes");
            // Later crashes come soon, while the last one's debris lies just past the journal's end.
            for crash in 0..3 {
                bench = if (cut + crash) % 2 == 0 {
                    recover_through_cuts(&bench.device)
                } else {
                    bench.after_power_cut()
                };
                torn_puts += bench.recovery.dropped.len();
                workload.check(&mut bench, &[], &format!("seed {seed}, cut {cut}, crash {crash}"));
                bench.device.cut_power_after(workload.random.u64(..25));
                workload.run(&mut bench, 40);
            }
            cuts += 1;
        }
    }
    assert!(cuts > 1000 && torn_puts > 100, "{cuts} cuts tore {torn_puts} puts");
}

#[test]
fn a_long_life_of_kills_and_power_cuts_with_commits_of_several_pages_loses_nothing() {
    // Half of this device is one-block holes, so shards lie in many pieces, and with the filler a
    // checkpoint takes several commits of two or three pages.
    let geometry = Geometry::new(1100, 900, 40, 260);
    for seed in 0..4 {
        let (mut bench, mut workload) = (Bench::new(geometry, seed), Workload::new(seed));
        let mut filler = 1000;
        while bench.put(filler, 1, b"filler").is_ok() {
            filler += 1;
        }
        (1000..filler).step_by(2).for_each(|key| bench.delete(key, 1).unwrap());
        let fillers = bench.list();
        for crash in 0..150 {
            bench.device.cut_power_after(workload.random.u64(..120));
            let commands = workload.random.usize(..60);
            workload.run(&mut bench, commands);
            if bench.device.is_powered() {
                // The process dies with writes in the drive's cache, and the power fails later.
                bench.device.cut_power_after(1 << 40);
                let mut keys: Vec<_> = (0..KEYS).collect();
                workload.random.shuffle(&mut keys);
                keys[..6].iter().for_each(|&key| workload.submit(&mut bench.store, key));
                for _ in 0..workload.random.usize(..30) {
                    if let Some((tag, result)) = bench.store.poll() {
                        workload.answered(tag.into(), result, true);
                    }
                }
                bench = Bench::open(&bench.device).unwrap();
                workload.check(&mut bench, &fillers, &format!("seed {seed}, kill {crash}"));
            }
            bench = bench.after_power_cut();
            workload.check(&mut bench, &fillers, &format!("seed {seed}, crash {crash}"));
        }
    }
}

#[test]
fn a_power_cut_while_recovering_from_a_kill_does_not_trust_the_drives_cache() {
    for seed in 0..400 {
        let (mut bench, mut workload) = (Bench::new(tiny_geometry(), seed), Workload::new(seed));
        workload.run(&mut bench, 20);
        // The process ends with a commit written and not flushed.
        bench.device.fail(IoKind::Flush, Some(std::io::ErrorKind::Other));
        (0..4).for_each(|key| workload.submit(&mut bench.store, key));
        bench.drain();
        bench.device.fail(IoKind::Flush, None);
        bench.device.cut_power_after(seed % 8);
        drop(Bench::open(&bench.device));
        workload.check(&mut bench.after_power_cut(), &[], &format!("seed {seed}"));
    }
}

#[test]
fn an_earlier_formats_journal_is_never_replayed() {
    let mut bench = Bench::new(tiny_geometry(), 1);
    (0..5).for_each(|key| bench.put(key, 1, b"old").unwrap());
    let mut bench = Bench::format(bench.device, tiny_geometry(), 2);
    bench.put(9, 1, b"new").unwrap();
    let mut bench = bench.after_power_cut();
    assert_eq!((bench.list(), bench.recovery), (vec![(9, 1, 3)], Recovery::default()));
}

#[test]
fn a_commit_that_recovery_passed_over_is_not_replayed_when_it_turns_up_later() {
    let mut bench = Bench::new(tiny_geometry(), 1);
    bench.put(1, 1, b"kept").unwrap();
    bench.settle();
    bench.delete(1, 1).unwrap();
    let at = [0, 1].map(|copy| offset_of(tiny_geometry().journal_block(copy, 2)));
    let page = bench.device.contents(at[0]..at[0] + BLOCK_BYTES);
    at.iter().for_each(|&at| bench.device.overwrite(at, &[0; 512]));
    let mut bench = bench.after_power_cut();
    assert_eq!(bench.list(), [(1, 1, 4)]);

    at.iter().for_each(|&at| bench.device.overwrite(at, &page));
    assert_eq!(bench.after_power_cut().list(), [(1, 1, 4)]);
}
