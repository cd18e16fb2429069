//! A check of a filesystem that changes under it.

use std::sync::Arc;
use std::time::Duration;

use sluicefs_keeper::fsck::{self, Depth, Fault};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{Protection, Query, query};
use sluicefs_proto::nvme::ShardCommand;

use super::{ROOT, UPKEEP, is_for_placement, play_with};
use crate::world::{Client, FILESYSTEM, Reply, Settings, World};

const BYTES: &[u8] = b"bytes";
/// Enough for an election, or to hear that a node is down or back.
const SETTLING: Duration = Duration::from_secs(10);

fn unprotected(settings: Settings) -> Settings {
    Settings { protection: Protection::copies(1), ..settings }
}

fn holder(world: &World) -> usize {
    world.nodes.iter().position(|node| node.target.lock().usage.shards > 0).unwrap()
}

/// Checks while the only shard's node is down. The check then fetches the file's map to read the
/// bytes for itself, and is held between the two for as long as `meanwhile` takes.
async fn faults_around(
    world: &Arc<World>,
    checker: &Client,
    meanwhile: impl Future<Output = ()>,
) -> Vec<Fault> {
    assert_eq!(checker.load("file").await.unwrap(), BYTES);
    world.crash_node(holder(world));
    world.sleep(SETTLING).await;
    checker.link.hold.lock().catches =
        Some(|ask| matches!(ask, Ask::Query(Query { kind: Some(query::Kind::Examine(_)), .. })));
    let checking = checker.run(|fs| async move {
        let mut faults = Vec::new();
        let found = |_: &[u8], fault| faults.push(fault);
        fsck::check(fs.cluster(), (FILESYSTEM, ROOT), Depth::Full, found).await.unwrap();
        faults
    });
    checker.link.wait_for_catch("its listing").await;
    checker.link.release();
    checker.link.hold.lock().catches = Some(is_for_placement);
    checker.link.wait_for_catch("its second map").await;
    meanwhile.await;
    checker.link.release();
    checking.await
}

#[test]
fn a_file_that_is_deleted_as_it_is_checked_is_not_called_lost() {
    play_with(unprotected, |world, [writer, checker]| async move {
        writer.save("file", BYTES).await.unwrap();
        let node = holder(&world);
        let delete = async {
            world.start_node(node);
            writer.unlink("file").await;
            world.wait_for_empty_devices(UPKEEP * 2).await;
        };
        assert_eq!(faults_around(&world, &checker, delete).await, []);
    });
}

#[test]
fn a_file_that_is_overwritten_as_it_is_checked_is_not_called_lost() {
    play_with(unprotected, |world, [writer, checker]| async move {
        let id = writer.save("file", BYTES).await.unwrap();
        let node = holder(&world);
        let overwrite = async {
            world.start_node(node);
            writer.overwrite(id, b"newer").await;
            world.wait_for("the old shard to go", UPKEEP * 2, || world.shard_count() == 1).await;
        };
        assert_eq!(faults_around(&world, &checker, overwrite).await, []);
    });
}

#[test]
fn only_the_bytes_that_a_file_still_has_are_out_of_reach() {
    play_with(unprotected, |world, [writer, checker]| async move {
        let id = writer.save("file", BYTES).await.unwrap();
        let node = holder(&world);
        let overwrite = writer.overwrite(id, b"ne");
        assert_eq!(faults_around(&world, &checker, overwrite).await, [Fault::OutOfReach(3)]);
        world.start_node(node);
    });
}

#[test]
fn a_file_that_changes_as_it_is_checked_still_has_its_loss_reported() {
    play_with(unprotected, |world, [writer, checker]| async move {
        let id = writer.save("file", BYTES).await.unwrap();
        let node = holder(&world);
        let lose_and_overwrite = async {
            world.start_node(node);
            let execute = |command| world.nodes[node].target.lock().execute(command).unwrap();
            let Reply::Entries(all) = execute(ShardCommand::List { from: Default::default() })
            else {
                panic!("a list gives entries")
            };
            execute(ShardCommand::Delete { shard: all[0].id, generation: all[0].generation });
            writer.overwrite(id, b"ne").await;
            world.sleep(SETTLING).await;
        };
        assert_eq!(faults_around(&world, &checker, lose_and_overwrite).await, [Fault::Lost(3)]);
        writer.unlink("file").await;
    });
}
