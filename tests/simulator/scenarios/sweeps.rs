//! A sweep deletes only what can never be live, and in the end all of it.

use sluicefs_proto::limits::SESSION_TERM;

use super::{UPKEEP, play};
use crate::checks::pattern;
use crate::world::{Client, Event};

#[test]
fn a_sweep_spares_shards_whose_commit_is_on_its_way() {
    play(|world, [writer, reader]| async move {
        let bytes = pattern(1, 30_000);
        let closing = writer.close_slowly(writer.begin("slow", &bytes).await.unwrap()).await;
        let stored = world.shard_count();
        // Each later batch tells the group which stripes the writer has given up.
        writer.save("other", &[]).await.unwrap();
        world.sleep(SESSION_TERM + UPKEEP).await;
        assert!(world.counted(Event::ShardSpared) > 0);
        assert_eq!(world.shard_count(), stored);

        writer.link.release();
        assert_eq!(closing.await, Some(Ok(())));
        assert!(reader.load("slow").await.unwrap() == bytes);
    });
}

/// Returns what delivers the commit.
async fn die_while_committing(writer: &Client, bytes: &[u8]) -> impl FnOnce() + use<> {
    let closing = writer.close_slowly(writer.begin("late", bytes).await.unwrap()).await;
    let commit = writer.link.hold.lock().caught.remove(0);
    writer.world.crash_client(writer.side);
    assert_eq!(closing.await, None);
    writer.world.start_client(writer.side);
    commit
}

#[test]
fn a_dead_clients_commit_finds_its_shards_while_its_session_lasts() {
    play(|world, [writer, reader]| async move {
        let bytes = pattern(2, 30_000);
        let deliver = die_while_committing(&writer, &bytes).await;
        world.sleep(UPKEEP).await;
        assert!(world.counted(Event::ShardSpared) > 0);
        deliver();
        world.sleep(SESSION_TERM + UPKEEP).await;
        assert!(reader.load("late").await.unwrap() == bytes);
    });
}

#[test]
fn a_commit_that_arrives_after_its_shards_were_swept_is_refused() {
    play(|world, [writer, reader]| async move {
        let deliver = die_while_committing(&writer, &pattern(3, 30_000)).await;
        world.wait_for_empty_devices(SESSION_TERM + UPKEEP).await;
        deliver();
        world.sleep(UPKEEP).await;
        assert_eq!(reader.load("late").await, Ok(Vec::new()));
    });
}

#[test]
fn a_put_that_lands_after_its_stripe_was_forgotten_is_swept() {
    play(|world, [writer, _]| async move {
        writer.link.hold.lock().catches_puts_to = Some(0);
        writer.save("brief", &pattern(4, 30_000)).await.unwrap();
        assert!(world.counted(Event::DegradedCommit) > 0);
        writer.unlink("brief").await;
        world.wait_for_empty_devices(UPKEEP).await;
        world.sleep(UPKEEP).await;

        writer.link.release();
        world.wait_for("the late puts", UPKEEP, || world.counted(Event::PutLandedLate) > 0).await;
        world.wait_for_empty_devices(UPKEEP).await;
    });
}
