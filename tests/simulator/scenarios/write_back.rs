//! A host is lost, restarts or can't drain, with a checkpoint's shard still on its own drive.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use futures::join;
use sluicefs_client::{Error, Filesystem};
use sluicefs_proto::limits::SESSION_TERM;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{Code, TakeSnapshot};

use super::{ROOT, UPKEEP, is_for_placement, play_with};
use crate::checks::write_back::{Reader, delete, save};
use crate::world::{Client, DRAIN_GRACE, FILESYSTEM_NAME, Machine, Settings, USER, World};

fn slow_drains(settings: Settings) -> Settings {
    Settings { writes_back: true, loses_hosts: true, drain_rate: Some(20_000), ..settings }
}

/// Leaves `version` published and the one before it deleted, though neither has landed.
async fn replace(world: &Arc<World>, [first, second]: &[Client; 2], version: u64) {
    save([first, second], version - 1).await.unwrap();
    world.sleep(Duration::from_secs(10)).await;
    save([first, second], version).await.unwrap();
    first.run(|fs| delete(fs, version - 1)).await.unwrap();
    assert!(world.originals(0) > 0 && world.originals(1) > 0);
}

async fn newest(world: &Arc<World>) -> u64 {
    let mut reader = Reader::new(world).await;
    reader.verify(&AtomicU64::new(3)).await.unwrap();
    reader.newest
}

#[test]
fn whichever_host_is_destroyed_the_last_checkpoint_stays_and_the_other_is_told() {
    for (version, lost) in [(2, 0), (2, 1), (3, 0), (3, 1)] {
        play_with(slow_drains, move |world, clients| async move {
            replace(&world, &clients, version).await;
            world.destroy_client(lost);
            assert_eq!(newest(&world).await, version - 1);
            world.sleep(Duration::from_secs(3)).await;
            let refusal = clients[1 - lost].run(|fs| delete(fs, version - 1)).await;
            assert_eq!(refusal, Err(Error::DrainCancelled { host: format!("client {lost}") }));
            // Nor can a mount that has never heard of it delete the last checkpoint.
            world.start_client(lost);
            let refusal = world.client(lost).await.run(|fs| delete(fs, version - 1)).await;
            assert_eq!(refusal.unwrap_err().code(), Some(Code::Lost));
        });
    }
}

#[test]
fn hosts_that_restart_in_time_lose_nothing() {
    play_with(slow_drains, |world, clients| async move {
        replace(&world, &clients, 2).await;
        (0..2).for_each(|side| world.crash_client(side));
        world.sleep(DRAIN_GRACE / 4).await;
        (0..2).for_each(|side| world.start_client(side));
        assert_eq!(newest(&world).await, 2);
    });
}

#[test]
fn a_dead_process_whose_request_for_a_session_comes_late_does_not_fence_its_successor() {
    play_with(slow_drains, |world, [_, reader]| async move {
        world.crash_client(0);
        world.start_client(0);
        let dead = world.link(0);
        // It has learnt which session it is to replace.
        dead.hold.lock().catches = Some(
            |ask| matches!(ask, Ask::OpenSession(open) if open.drainer.iter().any(|it| it.session != 0)),
        );
        dead.wait_for_catch("its request").await;
        let late = std::mem::take(&mut dead.hold.lock().caught);
        world.crash_client(0);
        world.start_client(0);
        let writer = world.client(0).await;
        late.into_iter().for_each(|deliver| deliver());
        world.sleep(Duration::from_secs(1)).await;
        writer.save("file", b"bytes").await.unwrap();
        assert_eq!(reader.load("file").await.unwrap(), b"bytes");
    });
}

#[test]
fn a_host_that_is_in_nobodys_way_may_take_its_time() {
    play_with(slow_drains, |world, [writer, reader]| async move {
        writer.save("file", &[7; 50_000]).await.unwrap();
        world.crash_client(0);
        world.sleep(DRAIN_GRACE * 20).await;
        world.start_client(0);
        world.sleep(Duration::from_secs(3)).await;
        assert_eq!(reader.load("file").await.unwrap(), [7; 50_000]);
    });
}

#[test]
fn a_snapshot_waits_for_a_silent_host_and_does_not_have_it_given_up() {
    play_with(slow_drains, |world, [writer, reader]| async move {
        writer.save("file", &[7; 50_000]).await.unwrap();
        world.crash_client(0);
        let fs = Filesystem::open(&world.observer(), FILESYSTEM_NAME).await.unwrap();
        let take = TakeSnapshot { name: "one".into(), policy: String::new() };
        let taking =
            fs.cluster().environment().within(DRAIN_GRACE * 3, fs.take_snapshot(&USER, take));
        assert!(taking.await.is_none());
        assert!(fs.snapshot("one").await.unwrap().is_pending);
        world.start_client(0);
        world.sleep(Duration::from_secs(3)).await;
        assert_eq!(reader.load("file").await.unwrap(), [7; 50_000]);
        assert!(!fs.snapshot("one").await.unwrap().is_pending);
        fs.close().await.unwrap();
    });
}

#[test]
fn a_host_that_comes_back_too_late_drains_under_a_recovery_name() {
    play_with(slow_drains, |world, [writer, reader]| async move {
        writer.save("file", &[7; 50_000]).await.unwrap();
        world.begin_episode("a long crash of", vec![Machine::Client(0)], DRAIN_GRACE);
        world.crash_client(0);
        assert_eq!(reader.load("file").await.unwrap_err().errno(), libc::ENOENT);
        world.start_client(0);
        world.wait_for("the drain", Duration::from_secs(10), || world.originals(0) == 0).await;
        assert_eq!(reader.load(".file.recovered-1").await.unwrap(), [7; 50_000]);
    });
}

#[test]
fn a_drain_that_has_failed_goes_on_while_its_own_mount_waits_for_a_turn_behind_it() {
    play_with(slow_drains, |world, [first, second]| async move {
        first.save("first", &[1; 50_000]).await.unwrap();
        second.save("second", &[2; 100]).await.unwrap();
        let room_bytes = std::mem::take(&mut *world.capacity_bytes.lock());
        let waiting = first.run(|fs| async move { fs.unlink(&USER, ROOT, b"second").await });
        world.sleep(Duration::from_secs(20)).await;
        assert!(first.lacks_room_to_drain().await);
        *world.capacity_bytes.lock() = room_bytes;
        world.wait_for("the drain", Duration::from_secs(10), || world.originals(0) == 0).await;
        waiting.await.unwrap();
        assert_eq!(second.load("first").await.unwrap(), [1; 50_000]);
    });
}

#[test]
fn a_commit_that_is_retried_after_its_session_has_ended_does_not_wait_for_its_own_drain() {
    play_with(slow_drains, |world, [writer, reader]| async move {
        let closing = writer.close_slowly(writer.begin("file", b"bytes").await.unwrap()).await;
        // Only its first try is delivered, and only once it has stopped waiting for that one.
        world.sleep(Duration::from_secs(3)).await;
        writer.link.hold.lock().caught.truncate(1);
        writer.link.release();
        world.pause_client(0, SESSION_TERM + Duration::from_secs(5)).await;
        world.wait_for("the drain", Duration::from_secs(10), || world.originals(0) == 0).await;
        assert_eq!(closing.await, Some(Err(Error::SessionLost)));
        assert_eq!(reader.load("file").await.unwrap(), b"bytes");
    });
}

#[test]
fn a_read_that_is_paused_past_its_timeout_outlives_two_old_maps() {
    play_with(slow_drains, |world, [reader, writer]| async move {
        let id = reader.save("file", &[1; 50_000]).await.unwrap();
        let file = reader.open(id).await.unwrap();
        let file = reader.run(|_| async move { file.read(40_000, 1).await.map(|_| file) }).await;
        let file = file.unwrap();
        // Its first map names the original, and its second the drained stripe. Both failures count
        // against one shard only at the start of the file.
        world.wait_for("the drain", Duration::from_secs(10), || world.originals(0) == 0).await;
        reader.link.hold.lock().catches = Some(is_for_placement);
        let read = reader.run(|_| async move { Ok(file.read(0, 1).await?.bytes().to_vec()) });
        reader.link.wait_for_catch("its second map").await;
        let overwrite = async {
            reader.link.release();
            writer.overwrite(id, &[2; 50_000]).await;
        };
        join!(world.pause_client(0, world.settings.timeout + UPKEEP), overwrite);
        assert_eq!(read.await, Ok::<_, Error>(vec![2]));
    });
}
