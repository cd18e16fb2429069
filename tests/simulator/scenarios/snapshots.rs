//! Snapshots beside compaction, repair, write leases and schedules.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use sluicefs_client::{InodeId, Position, SetAttributes};
use sluicefs_proto::message::policy::Rule;
use sluicefs_proto::message::{Policy, Schedule, Snapshot, TakeSnapshot};

use super::{ROOT, UPKEEP, play, play_with};
use crate::checks::{create, pattern};
use crate::world::{Client, Event, FILESYSTEM_GROUP, Settings, USER};

impl Client {
    async fn freeze(&self, name: &str) -> Snapshot {
        let take = TakeSnapshot { name: name.into(), policy: String::new() };
        self.run(|fs| async move { fs.take_snapshot(&USER, take).await }).await.unwrap()
    }
}

#[test]
fn a_snapshot_stays_exact_through_compaction_and_repair_and_its_deletion_frees_all() {
    let on_four_nodes =
        |settings| Settings { nodes: 4, repair_after: Duration::from_secs(4), ..settings };
    play_with(on_four_nodes, |world, [writer, reader]| async move {
        let bytes = pattern(1, 400_000);
        let id = writer.save("file", &bytes).await.unwrap();
        let whole = world.shard_count();
        let long = writer.freeze("long").await;
        let cut = SetAttributes { inode: id.0, size: Some(100_000), ..SetAttributes::default() };
        writer.run(|fs| async move { fs.set_attributes(&USER, cut).await }).await.unwrap();
        let short = writer.freeze("short").await;
        let changed = writer.change(id, Position::At(50_000), b"changed").await;
        writer.run(|_| changed.close()).await.unwrap();
        world.sleep(UPKEEP).await;
        assert!(reader.load(".snapshots/long/file").await.unwrap() == bytes);

        writer.run(|fs| async move { fs.delete_snapshot(&USER, &long).await }).await.unwrap();
        world.wait_for("compaction", UPKEEP * 4, || world.shard_count() < whole * 2 / 3).await;
        assert!(world.counted(Event::PreservedExtentRewritten) > 0);
        writer.unlink("file").await;
        world.destroy(0);
        world.sleep(UPKEEP * 2).await;
        world.crash_node(1);
        assert!(reader.load(".snapshots/short/file").await.unwrap() == bytes[..100_000]);
        world.start_node(1);

        writer.run(|fs| async move { fs.delete_snapshot(&USER, &short).await }).await.unwrap();
        world.wait_for_empty_devices(UPKEEP * 2).await;
    });
}

#[test]
fn a_snapshot_has_every_file_that_was_closed_in_bulk_and_their_writer_cannot_starve_it() {
    play(|world, [writer, taker]| async move {
        let closed = Arc::new(AtomicU64::new(0));
        let (pace, counted) = (Arc::clone(&world), Arc::clone(&closed));
        let writing = writer.run(|fs| async move {
            for folder in 0..150 {
                let name = format!("{folder}").into_bytes();
                let folder = InodeId(fs.make_directory(&USER, ROOT, &name, 0o755).await?.id);
                for file in b'a'..=b'h' {
                    create(&fs, folder, &[file], b"bytes").await?.close().await?;
                    counted.fetch_add(1, Ordering::Relaxed);
                }
                pace.sleep(Duration::from_millis(30)).await;
            }
            fs.sync(ROOT).await
        });
        world.wait_for("work in bulk", UPKEEP * 2, || closed.load(Ordering::Relaxed) > 400).await;
        let before = closed.load(Ordering::Relaxed);
        let files = taker.freeze("busy").await.usage.unwrap().files;
        assert!((before + before / 8..1000).contains(&files), "{files} of {before}");
        writing.await.unwrap();
    });
}

#[test]
fn a_schedule_keeps_its_newest_snapshots_across_a_change_of_leader_and_spares_others() {
    play(|world, [owner, _]| async move {
        owner.freeze("often-by-hand").await;
        let set = |rule| {
            let policy = Policy { name: "often".into(), rule, ..Policy::default() };
            owner.run(|fs| async move { fs.set_policy(&USER, policy).await })
        };
        set(Some(Rule::Snapshots(Schedule { every_s: 30, keep: 2 }))).await.unwrap();
        world.sleep(Duration::from_secs(70)).await;
        let leader = world.leader(FILESYSTEM_GROUP).unwrap();
        world.crash_node(leader);
        world.sleep(Duration::from_secs(70)).await;
        world.start_node(leader);
        set(None).await.unwrap();
        world.sleep(UPKEEP).await;
        let kept = owner.run(|fs| async move { fs.snapshots().await }).await.unwrap();
        let [by_hand, older, newer] = &kept[..] else { panic!("{kept:?}") };
        assert_eq!(by_hand.name, "often-by-hand");
        assert!(
            older.name < newer.name && newer.epoch >= 6 && older.epoch + 1 == newer.epoch,
            "{kept:?}"
        );
    });
}
