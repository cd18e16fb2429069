//! Changes of a file's attributes and looks at them, cached or not, have one order that agrees with
//! when each began and ended. The file's time of change serves as a register.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use futures::future::join_all;
use porcupine_rs::{Model, Operation};
use sluicefs_client::{Filesystem, InodeId, NewTime, SetAttributes};

use super::{create_empty, next_round};
use crate::world::{Event, USER, World};

#[derive(Clone)]
struct Register;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Access {
    Write(i64),
    Read(i64),
}

impl Model for Register {
    /// `None` until it is first seen.
    type State = Option<i64>;
    type Op = Access;
    type Metadata = ();

    fn init() -> Self::State {
        None
    }

    fn step(state: &Self::State, access: &Access) -> (bool, Self::State) {
        match *access {
            Access::Write(value) => (true, Some(value)),
            // What is written is negative, and the time at which the file was made is not.
            Access::Read(value) => (state.map_or(value >= 0, |held| held == value), Some(value)),
        }
    }
}

pub async fn check(world: Arc<World>) {
    let (id, moments) = (create_empty(&world, "register").await, AtomicI64::new(1));
    let mut history =
        join_all([0, 0, 1, 1].map(|side| use_it(&world, side, id, &moments))).await.concat();
    // A write of unknown fate that nobody saw may as well not have happened.
    let accesses: Vec<Access> = history.iter().map(|it| it.op).collect();
    history
        .retain(|it| it.return_time < i64::MAX || accesses.contains(&Access::Read(-it.call_time)));
    let is_sound = porcupine_rs::check_operations(&history);
    let shown = || Vec::from_iter(history.iter().map(|it| (it.call_time, it.return_time, it.op)));
    assert!(is_sound, "inode {id}'s history has no order: {:?}", shown());
    world.count(Event::HistoryVerified);
}

async fn use_it(
    world: &Arc<World>,
    side: usize,
    id: InodeId,
    moments: &AtomicI64,
) -> Vec<Operation<Register>> {
    let (mut history, moment) = (Vec::new(), || moments.fetch_add(1, Ordering::Relaxed));
    while next_round(world).await {
        let (client, call_time) = (world.client(side).await, moment());
        let done = if world.chance(15) {
            let set = SetAttributes {
                inode: id.0,
                mtime: Some(NewTime { unix_ns: Some(-call_time) }),
                ..SetAttributes::default()
            };
            let outcome = client
                .call(
                    "set a time",
                    |fs: Filesystem| async move { fs.set_attributes(&USER, set).await },
                )
                .await;
            Some((Access::Write(-call_time), outcome.map_or(i64::MAX, |_| moment())))
        } else {
            let found =
                client.call("stat", |fs: Filesystem| async move { fs.stat(id).await }).await;
            found.map(|inode| (Access::Read(inode.mtime_ns), moment()))
        };
        history.extend(done.map(|(op, return_time)| Operation {
            client_id: None,
            call_time,
            return_time,
            op,
            metadata: None,
        }));
    }
    history
}
