//! A session ends when its client is silent for a term, and for no other reason.

use std::time::Duration;

use futures::join;
use sluicefs_client::{Error, Position};
use sluicefs_proto::id::GroupId;
use sluicefs_proto::limits::SESSION_TERM;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{Code, Done, Join, OpenSession, Tend, Upkeep};

use super::{UPKEEP, play};
use crate::world::{FILESYSTEM_GROUP, Machine};

/// A write has its stripe, from its session's range, after this long.
const MOMENT: Duration = Duration::from_millis(100);

#[test]
fn a_client_that_pauses_past_its_term_loses_its_unsaved_writes_and_is_told() {
    play(|world, [sleeper, other]| async move {
        let id = sleeper.save("shared", b"first").await.unwrap();
        let stale = sleeper.change(id, Position::At(0), b"stale").await;
        world.sleep(MOMENT).await;
        let take_over = async {
            world.sleep(SESSION_TERM + UPKEEP / 2).await;
            other.overwrite(id, b"newer").await;
        };
        join!(world.pause_client(sleeper.side, SESSION_TERM + UPKEEP), take_over);

        let error = sleeper.run(|_| stale.close()).await.unwrap_err();
        assert_eq!((error.errno(), error), (libc::EIO, Error::SessionLost));
        assert_eq!(sleeper.load("shared").await.unwrap(), b"newer");
        sleeper.save("afterwards", b"bytes").await.unwrap();
        assert_ne!(sleeper.link.session(), sleeper.session);
    });
}

#[test]
fn a_shorter_pause_loses_nothing() {
    play(|world, [sleeper, reader]| async move {
        let file = sleeper.begin("kept", b"bytes").await.unwrap();
        world.sleep(MOMENT).await;
        world.pause_client(sleeper.side, SESSION_TERM - Duration::from_secs(3)).await;
        sleeper.run(|_| file.close()).await.unwrap();
        assert_eq!(reader.load("kept").await.unwrap(), b"bytes");
    });
}

#[test]
fn time_without_a_leader_expires_no_session() {
    play(|world, [writer, reader]| async move {
        let file = writer.begin("kept", b"bytes").await.unwrap();
        world.sleep(MOMENT).await;
        // The writer is also silent for most of a term on each side of the outage.
        let (silence, outage) = (SESSION_TERM * 2 / 3, SESSION_TERM * 2);
        let fall_apart = async {
            world.sleep(silence).await;
            let apart = [(0, 1), (1, 2), (2, 0), (1, 0), (2, 1), (0, 2)];
            let apart = apart.map(|(from, to)| (Machine::Node(from), Machine::Node(to)));
            world.cut(&apart, outage).await;
            assert_eq!(world.leader(FILESYSTEM_GROUP), None);
        };
        let directions = world.directions_of(Machine::Client(writer.side));
        join!(world.cut(&directions, silence * 2 + outage), fall_apart);

        writer.run(|_| file.close()).await.unwrap();
        assert_eq!(reader.load("kept").await.unwrap(), b"bytes");
        assert!(!writer.has_lost_its_session().await && !reader.has_lost_its_session().await);
    });
}

#[test]
fn a_client_may_not_do_a_nodes_work() {
    play(|_, [client, _]| async move {
        for (group, ask) in [
            (FILESYSTEM_GROUP, Ask::Upkeep(Upkeep::default())),
            (FILESYSTEM_GROUP, Ask::Tend(Tend::default())),
            (
                FILESYSTEM_GROUP,
                Ask::OpenSession(OpenSession { shift: true, ..OpenSession::default() }),
            ),
            (GroupId::CLUSTER, Ask::Join(Join::default())),
        ] {
            let answer =
                client.run(|fs| async move { fs.cluster().call::<Done>(group, ask).await });
            assert_eq!(answer.await.unwrap_err().code(), Some(Code::NotPermitted));
        }
    });
}
