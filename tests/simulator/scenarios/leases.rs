//! A cache answers without the cluster, and never after a change has returned elsewhere.

use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::{pending, try_join_all};
use futures::join;
use sluicefs_client::{Error, File, Filesystem, Lock, Position};
use sluicefs_proto::limits::SESSION_TERM;
use sluicefs_proto::message::Code;

use super::{ROOT, UPKEEP, play};
use crate::world::{Client, FILESYSTEM_GROUP, FILESYSTEM_NAME, Machine, USER};

const QUIET: Duration = Duration::from_secs(1);
pub const LOCK: Lock = Lock {
    session: 0,
    owner: 1,
    whole_file: true,
    exclusive: true,
    first: 0,
    last: u64::MAX,
    pid: 0,
    lingers: false,
};

impl Client {
    fn queries(&self) -> u64 {
        self.link.queries.load(Ordering::Relaxed)
    }

    /// Reads the file once it is leased.
    async fn cache(&self, name: &str) {
        self.world.sleep(QUIET).await;
        self.load(name).await.unwrap();
        let before = self.queries();
        self.load(name).await.unwrap();
        assert_eq!(self.queries(), before, "the second read asked the cluster");
    }
}

#[test]
fn a_paused_holder_delays_a_change_by_seconds_and_then_sees_it() {
    play(|world, [writer, holder]| async move {
        writer.save("file", b"old").await.unwrap();
        holder.cache("file").await;
        let change = async {
            let began = world.now();
            writer.rename("file", "moved").await.unwrap();
            assert!((QUIET..Duration::from_secs(5)).contains(&(world.now() - began)));
            // It is asked before it can have heard anything.
            holder.load("file").await
        };
        let ((), found) = join!(world.pause_client(holder.side, Duration::from_secs(10)), change);
        assert_eq!(found.unwrap_err().code(), Some(Code::NotFound));
    });
}

#[test]
fn a_new_leader_waits_out_the_leases_of_a_holder_that_it_cannot_reach() {
    play(|world, [writer, holder]| async move {
        writer.save("file", b"old").await.unwrap();
        holder.cache("file").await;
        let leader = world.leader(FILESYSTEM_GROUP).unwrap();
        let change = async {
            world.crash_node(leader);
            writer.unlink("file").await;
            world.start_node(leader);
            holder.run(|fs| async move { fs.resolve(&USER, b"file", true).await }).await
        };
        let directions = world.directions_of(Machine::Client(holder.side));
        let ((), found) = join!(world.cut(&directions, Duration::from_secs(10)), change);
        assert_eq!(found.unwrap_err().code(), Some(Code::NotFound));
    });
}

#[test]
fn a_directory_that_is_being_filled_is_not_leased_to_its_poller() {
    play(|world, [writer, poller]| async move {
        writer.save("first", b"").await.unwrap();
        poller.cache("first").await;
        for number in 0..10 {
            let (name, before) = (number.to_string(), poller.queries());
            writer.save(&name, b"").await.unwrap();
            assert_eq!(poller.load(&name).await.unwrap(), b"");
            assert!(poller.queries() > before);
        }
        // So if it stops now, it holds nobody up.
        let change = async {
            let began = world.now();
            writer.unlink("first").await;
            assert!(world.now() - began < QUIET);
        };
        join!(world.pause_client(poller.side, Duration::from_secs(5)), change);
    });
}

#[test]
fn a_lock_holder_that_pauses_past_its_term_loses_the_lock_and_can_write_no_more() {
    play(|world, [sleeper, other]| async move {
        let id = sleeper.save("file", b"first").await.unwrap();
        let lock = |file: File| async move { file.lock(LOCK, pending()).await.map(|()| file) };
        let (stale, fresh) = (sleeper.open(id).await.unwrap(), other.open(id).await.unwrap());
        let stale = sleeper.run(|_| lock(stale)).await.unwrap();
        let take_over = async {
            let began = world.now();
            let file = other.run(|_| lock(fresh)).await.unwrap();
            assert!(
                (SESSION_TERM - QUIET * 2..Duration::from_secs(35))
                    .contains(&(world.now() - began))
            );
            other
                .run(|_| async move {
                    file.write(Position::At(0), b"newer").await.and(file.close().await)
                })
                .await
                .unwrap();
            sleeper
                .run(|_| async move {
                    stale.write(Position::At(0), b"stale").await.and(stale.close().await)
                })
                .await
        };
        let ((), late) = join!(world.pause_client(sleeper.side, SESSION_TERM + UPKEEP), take_over);
        assert_eq!(late, Err(Error::SessionLost));
        assert_eq!(sleeper.load("file").await.unwrap(), b"newer");
    });
}

#[test]
fn many_reads_of_a_file_with_no_lease_check_it_once_between_them() {
    play(|world, [writer, reader]| async move {
        writer.save("file", b"some bytes").await.unwrap();
        let opening = reader.run(|fs| async move {
            let plain = Filesystem::open(fs.cluster(), FILESYSTEM_NAME).await.unwrap();
            (plain.open_entry(&USER, ROOT, b"file").await.unwrap().unwrap(), plain)
        });
        let (file, plain) = opening.await;
        world.sleep(Duration::from_secs(2)).await;
        let before = reader.queries();
        let reading = reader.run(|_| async move {
            try_join_all((0..10).map(|at| file.read(at, 1))).await.unwrap();
            plain.close().await.unwrap();
        });
        reading.await;
        assert_eq!(reader.queries(), before + 1);
    });
}
