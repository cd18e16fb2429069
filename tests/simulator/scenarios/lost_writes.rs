//! A write that was accepted and then lost is reported, and a rename does not publish what is left.

use std::time::Duration;

use sluicefs_client::{Error, File, Filesystem, InodeId, OpenOptions, Position};
use sluicefs_proto::message::Code;

use super::{ROOT, play_with_capacity};
use crate::checks::{create, pattern, read_all};
use crate::world::{Client, USER};

const CAPACITY_BYTES: u64 = 64 << 10;
/// A put has given up waiting for space after this long.
const GIVE_UP: Duration = Duration::from_secs(10);

/// Makes a file with a saved beginning, and an accepted write that the devices have no room for.
async fn overfill(writer: &Client, parent: InodeId, name: &'static str) -> File {
    let work = |fs: Filesystem| async move {
        let file = create(&fs, parent, name.as_bytes(), b"beginning").await?;
        file.sync().await?;
        file.start_write(Position::End, &pattern(1, 100 << 10)).map(|()| file)
    };
    writer.run(work).await.unwrap()
}

#[test]
fn every_later_call_on_the_handle_reports_it() {
    play_with_capacity(CAPACITY_BYTES, |world, [writer, reader]| async move {
        let file = overfill(&writer, ROOT, "file").await;
        world.sleep(GIVE_UP).await;
        let results = writer.run(|_| async move {
            let written = file.write(Position::At(0), b"later").await;
            [written, read_all(&file).await.map(drop), file.sync().await, file.close().await]
        });
        assert_eq!(results.await, [const { Err(Error::NoSpace) }; 4]);
        assert_eq!(reader.load("file").await.unwrap(), b"beginning");
    });
}

#[derive(Clone, Copy)]
enum Handle {
    Open,
    Closed,
    JustDropped,
    LongDropped,
}

impl Handle {
    const ALL: [Self; 4] = [Self::Open, Self::Closed, Self::JustDropped, Self::LongDropped];

    async fn leave(self, writer: &Client, file: File) -> Option<File> {
        match self {
            Self::Open => return Some(file),
            Self::Closed => assert_eq!(writer.run(|_| file.close()).await, Err(Error::NoSpace)),
            Self::JustDropped => drop(file),
            Self::LongDropped => {
                drop(file);
                writer.world.sleep(GIVE_UP).await;
            }
        }
        None
    }
}

#[test]
fn the_next_rename_of_the_file_fails_and_the_old_checkpoint_stays() {
    for handle in Handle::ALL {
        play_with_capacity(CAPACITY_BYTES, move |_, [writer, reader]| async move {
            writer.save("latest", b"old").await.unwrap();
            let open = handle.leave(&writer, overfill(&writer, ROOT, "draft").await).await;
            assert_eq!(writer.rename("draft", "latest").await, Err(Error::NoSpace));
            assert_eq!(reader.load("latest").await.unwrap(), b"old");
            // Once the loss is reported and the handle is gone, the remains are a file like any other.
            assert_eq!(writer.rename("draft", "remains").await.is_err(), open.is_some());
        });
    }
}

#[test]
fn the_next_rename_of_a_directory_above_it_fails_and_of_no_other() {
    for handle in Handle::ALL {
        play_with_capacity(CAPACITY_BYTES, move |_, [writer, reader]| async move {
            let make = |fs: Filesystem| async move {
                fs.make_directory(&USER, ROOT, b"other", 0o755).await?;
                let draft = fs.make_directory(&USER, ROOT, b"draft", 0o755).await?;
                fs.make_directory(&USER, InodeId(draft.id), b"model", 0o755).await
            };
            let folder = InodeId(writer.run(make).await.unwrap().id);
            let _open = handle.leave(&writer, overfill(&writer, folder, "shard").await).await;
            assert_eq!(writer.rename("other", "another").await, Ok(()));
            assert_eq!(writer.rename("draft", "step").await, Err(Error::NoSpace));
            let missing = reader.load("step/model/shard").await.unwrap_err();
            assert_eq!(missing.code(), Some(Code::NotFound));
        });
    }
}

#[test]
fn a_file_that_is_written_again_from_empty_can_be_published() {
    play_with_capacity(CAPACITY_BYTES, |_, [writer, reader]| async move {
        Handle::Closed.leave(&writer, overfill(&writer, ROOT, "draft").await).await;
        let retry = |fs: Filesystem| async move {
            let file = fs.create_file(&USER, ROOT, b"draft", 0o644, OpenOptions::OVERWRITE).await?;
            file.write(Position::At(0), b"smaller").await?;
            file.close().await
        };
        writer.run(retry).await.unwrap();
        assert_eq!(writer.rename("draft", "latest").await, Ok(()));
        assert_eq!(reader.load("latest").await.unwrap(), b"smaller");
    });
}
