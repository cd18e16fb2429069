//! Repair and compaction beside writers and readers, and nodes that are slow or out of reach.

use std::time::Duration;

use futures::join;
use sluicefs_client::{Position, Result};
use sluicefs_proto::id::GroupId;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{ChangeDuty, Done, Protection};

use super::{UPKEEP, has_operation, play, play_with};
use crate::checks::{pattern, read_all};
use crate::world::{Event, FILESYSTEM_GROUP, Machine, Settings, Weather, World, id_of};

const REPAIR_AFTER: Duration = Duration::from_secs(4);
/// The most that a job is held up by a node that has gone silent.
const STALL: Duration = Duration::from_secs(5);
const PROTECTIONS: [Protection; 2] = [Protection::copies(3), Protection::code(2, 1)];

fn on_four_nodes(protection: Protection) -> impl Fn(Settings) -> Settings {
    move |settings| Settings { nodes: 4, protection, repair_after: REPAIR_AFTER, ..settings }
}

#[test]
fn a_commit_that_names_a_set_which_repair_has_emptied_is_accepted_and_repaired() {
    for protection in PROTECTIONS {
        play_with(on_four_nodes(protection), |world, [writer, reader]| async move {
            let bytes = pattern(1, 600_000);
            let closing = writer.close_slowly(writer.begin("slow", &bytes).await.unwrap()).await;
            world.destroy(0);
            world.sleep(REPAIR_AFTER + UPKEEP).await;
            assert_eq!(world.counted(Event::ChunkRepaired), 0);
            writer.link.release();
            assert_eq!(closing.await, Some(Ok(())));
            world.sleep(UPKEEP).await;

            world.crash_node(1);
            assert!(reader.load("slow").await.unwrap() == bytes);
            world.start_node(1);
            assert!(world.counted(Event::ChunkRepaired) > 0);
        });
    }
}

#[test]
fn a_node_that_was_briefly_down_is_sent_only_what_it_missed() {
    play(|world, [writer, _]| async move {
        writer.save("before", &pattern(1, 300_000)).await.unwrap();
        let shards = world.shard_count();
        world.crash_node(2);
        writer.save("meanwhile", b"one chunk").await.unwrap();
        world.start_node(2);
        world.sleep(UPKEEP).await;
        assert_eq!((world.counted(Event::ChunkRepaired), world.shard_count()), (1, shards + 3));
    });
}

#[test]
fn a_sweep_spares_what_repair_has_put_and_not_yet_recorded() {
    play(|world, [writer, _]| async move {
        world.crash_node(2);
        writer.save("meanwhile", b"one chunk").await.unwrap();
        world.start_node(2);
        let keepers = || world.nodes.iter().filter_map(|node| node.keeper());
        let is_relocation = |ask: &_| has_operation(ask, |kind| matches!(kind, Kind::Relocate(_)));
        keepers().for_each(|keeper| keeper.hold.lock().catches = Some(is_relocation));
        world.wait_for("the third copy", UPKEEP, || world.shard_count() == 3).await;
        world.sleep(UPKEEP).await;
        assert_eq!((world.counted(Event::ChunkRepaired), world.shard_count()), (0, 3));
        keepers().for_each(|keeper| keeper.release());
    });
}

async fn wait_for_rewrite(world: &World) {
    world.wait_for("compaction", UPKEEP * 4, || world.counted(Event::StripeRewritten) > 0).await;
}

#[test]
fn compaction_keeps_an_overwrite_that_it_races_and_an_old_map_still_reads() {
    play(|world, [writer, reader]| async move {
        let mut bytes = pattern(1, 200_000);
        let id = writer.save("file", &bytes).await.unwrap();
        let file = writer.open(id).await.unwrap();
        let scatter = |_| async move {
            for offset in (0..200_000).step_by(4000) {
                file.write(Position::At(offset), b"scattered").await?;
            }
            file.close().await
        };
        writer.run(scatter).await.unwrap();
        bytes.chunks_mut(4000).for_each(|part| part[..9].copy_from_slice(b"scattered"));
        let early = reader.open(id).await.unwrap();

        // The copy is stored, and so has been read, before the overwrite commits.
        let (shards, late) =
            (world.shard_count(), writer.change(id, Position::At(4004), b"late").await);
        let closing = writer.close_slowly(late).await;
        let keepers = || world.nodes.iter().filter_map(|node| node.keeper());
        keepers().for_each(|keeper| keeper.hold.lock().catches = Some(super::is_rewrite));
        world
            .wait_for("a rewrite", UPKEEP * 4, || {
                keepers().any(|it| !it.hold.lock().caught.is_empty())
            })
            .await;
        assert!(world.shard_count() > shards + 3);
        writer.link.release();
        assert_eq!(closing.await, Some(Ok(())));
        keepers().for_each(|keeper| keeper.release());
        wait_for_rewrite(&world).await;
        world.sleep(UPKEEP * 2).await;

        bytes[4004..][..4].copy_from_slice(b"late");
        assert!(reader.run(|_| async move { read_all(&early).await }).await.unwrap() == bytes);
        assert!(world.counted(Event::ShardCollected) > 0);
    });
}

#[test]
fn reads_and_writes_go_round_a_node_that_is_paused() {
    for protection in PROTECTIONS {
        play_with(on_four_nodes(protection), |world, [writer, reader]| async move {
            let bytes = pattern(1, 600_000);
            writer.save("before", &bytes).await.unwrap();
            let node = (0..4).find(|&node| world.leader(FILESYSTEM_GROUP) != Some(node)).unwrap();
            let work = async {
                let began = world.now();
                assert!(reader.load("before").await.unwrap() == bytes);
                writer.save("meanwhile", &bytes).await.unwrap();
                assert!(world.now() < began + STALL);
            };
            join!(world.executor.pause(world.nodes[node].process().unwrap(), STALL * 4), work);
        });
    }
}

#[test]
fn a_writer_that_has_waited_out_a_silent_leader_does_not_wait_for_its_device_too() {
    play(|world, [writer, _]| async move {
        writer.save("before", b"bytes").await.unwrap();
        let leader = &world.nodes[world.leader(FILESYSTEM_GROUP).unwrap()];
        let work = async {
            let file = writer.begin("meanwhile", b"bytes").await.unwrap();
            let created = world.now();
            writer.run(|_| file.close()).await.unwrap();
            assert!(world.now() < created + Duration::from_secs(1));
        };
        join!(world.executor.pause(leader.process().unwrap(), STALL * 2), work);
    });
}

#[test]
fn a_call_does_not_go_back_to_a_silent_leader_while_an_election_is_late() {
    play(|world, [reader, _]| async move {
        reader.save("file", b"bytes").await.unwrap();
        let old = world.leader(FILESYSTEM_GROUP).unwrap();
        let others = [1, 2].map(|step| (old + step) % 3);
        let [one, other] = others.map(Machine::Node);
        let elected = async {
            world.cut(&[(one, other), (other, one)], Duration::from_millis(3100)).await;
            let leads = |&node: &usize| {
                world.nodes[node].inspect(FILESYSTEM_GROUP, |it| it.is_leader()) == Some(true)
            };
            world.wait_for("a leader", STALL, || others.iter().any(leads)).await;
            world.now()
        };
        let answered = async {
            reader
                .run(|fs| async move { fs.cluster().summarize(FILESYSTEM_GROUP).await })
                .await
                .unwrap();
            world.now()
        };
        let pause = world.executor.pause(world.nodes[old].process().unwrap(), STALL * 2);
        let (_, elected, answered) = join!(pause, elected, answered);
        assert!(answered < elected + Duration::from_millis(300), "{elected:?}, {answered:?}");
    });
}

#[test]
fn maintenance_holds_repair_off_until_it_ends() {
    play_with(on_four_nodes(PROTECTIONS[0]), |world, [writer, _]| async move {
        writer.save("file", &pattern(1, 600_000)).await.unwrap();
        let maintain = async |until| {
            let change = ChangeDuty {
                node: id_of(3).0,
                maintenance_until: Some(until),
                ..ChangeDuty::default()
            };
            world.observer().call::<Done>(GroupId::CLUSTER, Ask::ChangeDuty(change)).await.unwrap();
        };
        maintain(u64::MAX).await;
        world.crash_node(3);
        world.sleep(REPAIR_AFTER + UPKEEP).await;
        assert_eq!(world.counted(Event::ChunkRepaired), 0);
        maintain(0).await;
        world.wait_for("repair", UPKEEP, || world.counted(Event::ChunkRepaired) > 0).await;
        world.start_node(3);
    });
}

#[test]
fn a_client_that_is_cut_off_from_the_leader_alone_goes_through_a_follower() {
    play(|world, [writer, reader]| async move {
        writer.save("before", b"bytes").await.unwrap();
        let (client, leader) =
            (Machine::Client(writer.side), Machine::Node(world.leader(FILESYSTEM_GROUP).unwrap()));
        let work = async {
            for round in 0..60 {
                let began = world.now();
                writer.save(&round.to_string(), b"bytes").await.unwrap();
                assert!(world.now() < began + STALL, "round {round}");
                world.sleep(Duration::from_secs(1)).await;
            }
        };
        let directions = [(client, leader), (leader, client)];
        join!(world.cut(&directions, Duration::from_secs(70)), work);
        assert_eq!(reader.load("59").await.unwrap(), b"bytes");
        assert!(!writer.has_lost_its_session().await);
    });
}

#[test]
fn a_read_of_many_pieces_with_one_copy_each_gets_through_a_lossy_link() {
    const PIECES: u64 = 300;
    let one_copy = |settings| Settings { protection: Protection::copies(1), ..settings };
    play_with(one_copy, |world, [writer, reader]| async move {
        let id = writer.save("file", b"").await.unwrap();
        let file = writer.open(id).await.unwrap();
        let scatter = |_| async move {
            for piece in 0..PIECES {
                file.write(Position::At(piece * 4), b"ab").await?;
            }
            file.close().await
        };
        writer.run(scatter).await.unwrap();
        let file = reader.open(id).await.unwrap();
        world.network.lock().weather = Weather { loss: 30, ..Weather::FAIR };
        let read = reader.run(|_| async move { Ok(file.read(0, 1 << 20).await?.bytes().to_vec()) });
        let bytes: Result<Vec<u8>> = read.await;
        world.network.lock().weather = Weather::FAIR;
        let written = (0..PIECES).map(|_| &b"ab"[..]).collect::<Vec<_>>().join(&[0, 0][..]);
        assert_eq!(bytes, Ok(written));
    });
}
