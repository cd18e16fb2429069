//! Nothing publishes a folder whose small files are still pending, or were lost.

use std::time::Duration;

use futures::join;
use sluicefs_client::{Error, Filesystem, InodeId, Position};
use sluicefs_proto::limits::SESSION_TERM;
use sluicefs_proto::message::Code;

use super::{ROOT, UPKEEP, play, play_with};
use crate::checks::create;
use crate::world::{Client, Settings, USER};

const FILES: usize = 100;

impl Client {
    /// Fills `draft/files`, and returns with the last of them pending.
    async fn fill_draft(&self) -> InodeId {
        let fill = |fs: Filesystem| async move {
            let draft = InodeId(fs.make_directory(&USER, ROOT, b"draft", 0o755).await?.id);
            let folder = InodeId(fs.make_directory(&USER, draft, b"files", 0o755).await?.id);
            for number in 0..FILES {
                create(&fs, folder, number.to_string().as_bytes(), b"bytes").await?.close().await?;
            }
            Ok::<_, Error>(folder)
        };
        self.run(fill).await.unwrap()
    }

    async fn count(&self, folder: InodeId) -> usize {
        self.run(|fs| async move { fs.list_all(&USER, folder).await }).await.unwrap().len()
    }
}

#[test]
fn a_rename_above_by_either_client_lands_them_first() {
    for by_writer in [true, false] {
        play(move |world, [writer, other]| async move {
            let folder = writer.fill_draft().await;
            if by_writer { &writer } else { &other }.rename("draft", "final").await.unwrap();
            world.crash_client(writer.side);
            world.start_client(writer.side);
            assert_eq!(other.count(folder).await, FILES);
            assert_eq!(other.load("final/files/99").await.unwrap(), b"bytes");
        });
    }
}

#[test]
fn a_marker_that_is_closed_after_them_lands_after_them() {
    play(|world, [writer, other]| async move {
        let folder = writer.fill_draft().await;
        writer.save("marker", b"done").await.unwrap();
        other.load("marker").await.unwrap();
        world.crash_client(writer.side);
        world.start_client(writer.side);
        assert_eq!(other.count(folder).await, FILES);
    });
}

#[test]
fn idle_leases_go_back_so_a_later_death_costs_nothing() {
    play(|world, [writer, other]| async move {
        let folder = writer.fill_draft().await;
        world.sleep(Duration::from_secs(3)).await;
        world.crash_client(writer.side);
        world.start_client(writer.side);
        let began = world.now();
        other.rename("draft", "final").await.unwrap();
        assert!(world.now() - began < Duration::from_secs(5));
        assert_eq!(other.count(folder).await, FILES);
    });
}

#[test]
fn a_call_that_a_dead_writer_held_up_says_so_whatever_its_last_try_met() {
    const TIMEOUT: Duration = Duration::from_secs(20);
    let impatient = |settings| Settings { timeout: TIMEOUT, ..settings };
    play_with(impatient, |world, [writer, other]| async move {
        let folder = writer.fill_draft().await;
        world.crash_client(writer.side);
        world.start_client(writer.side);
        let outage = async {
            world.sleep(TIMEOUT * 3 / 4).await;
            (0..3).for_each(|node| world.crash_node(node));
        };
        let list = other.run(|fs| async move { fs.list_all(&USER, folder).await });
        let error = join!(list, outage).0.unwrap_err().to_string();
        assert!(
            error.contains("s of waiting for a busy leader or another client's lease"),
            "{error}"
        );
        (0..3).for_each(|node| world.start_node(node));
        world.sleep(SESSION_TERM + UPKEEP).await;
    });
}

#[test]
fn a_loss_fails_the_next_rename_above_and_whatever_the_writer_vouches_with() {
    play(|world, [writer, other]| async move {
        let latest = writer.save("latest", b"old").await.unwrap();
        let folder = writer.fill_draft().await;
        let latest = writer.change(latest, Position::At(0), b"new").await;
        let publish = async {
            let began = world.now();
            assert_eq!(other.rename("draft", "final").await.unwrap_err().code(), Some(Code::Lost));
            assert!(world.now() - began < Duration::from_secs(35));
        };
        join!(world.pause_client(writer.side, SESSION_TERM + UPKEEP), publish);
        let kept = other.count(folder).await;
        assert!(kept < FILES && writer.count(folder).await == kept);

        let lost = Err(Error::FilesLost(Box::new(Error::SessionLost)));
        assert_eq!(writer.run(|_| latest.close()).await, lost);
        assert_eq!(other.load("latest").await.unwrap(), b"old");
        // Several programs may be there to hear of it.
        for _ in 0..2 {
            assert_eq!(
                writer.run(move |fs| async move { fs.unlink(&USER, folder, b"0").await }).await,
                lost
            );
        }
        world.sleep(SESSION_TERM).await;
        assert_eq!(writer.save("marker", b"done").await.map(drop), lost);
        writer.save("marker", b"checked").await.unwrap();
        for expected in [lost, Ok(())] {
            let sync = |fs: Filesystem| async move {
                fs.sync(InodeId(fs.lookup(&USER, ROOT, b"draft").await?.id)).await
            };
            assert_eq!(writer.run(sync).await, expected);
        }
        other.rename("draft", "final").await.unwrap();
    });
}
