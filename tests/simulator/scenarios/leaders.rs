//! Nothing is answered without a quorum, and nothing waits for one for ever.

use std::time::Duration;

use futures::future::{join_all, try_join_all};
use futures::join;
use sluicefs_client::{Error, Metadata};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{Code, Lookup, Query, RenewSession, SetXattr, query};

use super::{ROOT, play};
use crate::checks::{create, pattern};
use crate::world::{FILESYSTEM_GROUP, Machine, USER, address_of};

const PAUSE: Duration = Duration::from_secs(15);

#[test]
fn a_deposed_leader_answers_no_lookup_and_renews_no_session() {
    play(|world, [asker, other]| async move {
        other.save("old", b"bytes").await.unwrap();
        let deposed = world.leader(FILESYSTEM_GROUP).unwrap();
        let node = &world.nodes[deposed];
        let mut directions = world.directions_of(Machine::Node(deposed));
        directions.retain(|&(from, to)| ![from, to].contains(&Machine::Client(asker.side)));
        let ask_too_late = async {
            other.rename("old", "new").await.unwrap();
            assert_eq!(node.inspect(FILESYSTEM_GROUP, |replica| replica.is_leader()), Some(true));
            let lookup = query::Kind::Lookup(Lookup { parent: ROOT.0, name: b"old".into() });
            let asks = [
                Ask::Query(Query {
                    caller: Some(USER.clone()),
                    kind: Some(lookup),
                    ..Query::default()
                }),
                Ask::RenewSession(RenewSession {
                    session: asker.session,
                    want_tickets: true,
                    ..RenewSession::default()
                }),
            ];
            join_all(asks.map(|ask| asker.link.call(address_of(deposed), FILESYSTEM_GROUP, ask)))
                .await
        };
        // It wakes with the requests waiting, and no news of the election.
        let pause = world.executor.pause(node.process().unwrap(), PAUSE);
        let ((), (), answers) = join!(pause, world.cut(&directions, PAUSE * 2), ask_too_late);

        for answer in answers {
            let is_refused =
                matches!(&answer, Ok(Answer::Failure(it)) if it.code() == Code::NotLeader);
            assert!(is_refused, "a deposed leader answered {answer:?}");
        }
        assert_eq!(asker.load("new").await.unwrap(), b"bytes");
    });
}

#[test]
fn reads_and_writes_go_on_within_five_seconds_of_the_leaders_crash() {
    play(|world, [writer, reader]| async move {
        writer.save("before", b"old").await.unwrap();
        let (leader, crashed) = (world.leader(FILESYSTEM_GROUP).unwrap(), world.now());
        world.crash_node(leader);
        writer.save("after", b"new").await.unwrap();
        assert_eq!(reader.load("before").await.unwrap(), b"old");
        assert_eq!(reader.load("after").await.unwrap(), b"new");
        assert!(world.now() - crashed < Duration::from_secs(5));
        world.start_node(leader);
    });
}

#[test]
fn calls_to_a_silent_leader_all_move_on_once_one_has_found_the_next() {
    play(|world, [client, _]| async move {
        client.save("file", b"bytes").await.unwrap();
        let (silent, began) = (world.leader(FILESYSTEM_GROUP).unwrap(), world.now());
        let (world, client) = (&world, &client);
        let calls = [0, 600, 1200].map(|delay_ms| async move {
            world.sleep(Duration::from_millis(delay_ms)).await;
            client
                .run(|fs| async move { fs.cluster().summarize(FILESYSTEM_GROUP).await })
                .await
                .unwrap();
            world.now() - began
        });
        let directions = world.directions_of(Machine::Node(silent));
        let ((), mut ends) = join!(world.cut(&directions, PAUSE), join_all(calls));
        ends.sort();
        assert!(ends[2] < Duration::from_secs(5), "{ends:?}");
        assert!(ends[2] - ends[0] < Duration::from_millis(200), "{ends:?}");
    });
}

#[test]
fn without_a_quorum_a_call_fails_once_its_timeout_has_passed() {
    play(|world, [client, _]| async move {
        client.save("file", b"bytes").await.unwrap();
        let (timeout, began) = (world.settings.timeout, world.now());
        (0..2).for_each(|node| world.crash_node(node));
        let (read, renamed) = join!(client.load("file"), client.rename("file", "file"));
        assert!(matches!(
            [read.map(drop), renamed],
            [Err(Error::NoAnswer { .. }), Err(Error::NoAnswer { .. })]
        ));
        assert!((timeout..timeout + Duration::from_secs(5)).contains(&(world.now() - began)));

        (0..2).for_each(|node| world.start_node(node));
        assert_eq!(client.load("file").await.unwrap(), b"bytes");
    });
}

#[test]
fn a_flood_of_large_changes_and_answers_waits_its_turn_and_all_get_through() {
    play(|world, clients| async move {
        world.nodes.iter().for_each(|node| *node.slowdowns.lock() = 1);
        let flood = |number: u64| {
            clients[usize::from(number.is_multiple_of(2))].run(move |fs| async move {
                let (name, value) = (b"user.large", pattern(number, 60_000));
                let file = create(&fs, ROOT, number.to_string().as_bytes(), &[]).await?;
                let set = SetXattr {
                    inode: file.id().0,
                    name: name.into(),
                    value: Some(value.clone()),
                    ..SetXattr::default()
                };
                fs.set_xattr(&USER, set).await?;
                let reads = try_join_all((0..10).map(|_| fs.get_xattr(&USER, file.id(), name)));
                Ok::<_, Error>(reads.await?.iter().all(|read| *read == value))
            })
        };
        assert_eq!(try_join_all((0..30).map(flood)).await, Ok(vec![true; 30]));
        world.nodes.iter().for_each(|node| *node.slowdowns.lock() = 0);
    });
}
