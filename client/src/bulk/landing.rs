//! The task that packs pending files into stripes, and commits them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::{select, try_join_all};
use prost::Message;
use sluicefs_proto::id::InodeId;
use sluicefs_proto::limits::{
    MAX_PACK_DIRECTORIES, MAX_PACK_FILES, MAX_REQUEST_BYTES, MAX_STRIPE_CHUNKS, SMALL_FILE_BYTES,
};
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{Caller, Inode, Pack, PackedFile, PackedRemoval, ReturnWriteLeases};

use super::leases::Stage;
use super::pace::IDLE;
use super::{Bulk, State};
use crate::error::{Error, Result, malformed};
use crate::file::{Chunker, store_stripe};
use crate::filesystem::Client;
use crate::session::Session;

/// A closed file waits this long for company, and an open one this long to be closed.
const LINGER: Duration = Duration::from_millis(500);
/// A directory with this many bytes in a pack gets a stripe of its own. The rest share one.
const OWN_STRIPE_BYTES: usize = 256 << 10;
const PACK_MESSAGE_BYTES: usize = MAX_REQUEST_BYTES / 2;

/// What one pack is made from.
#[derive(Default)]
struct Cargo {
    files: Vec<PackedFile>,
    /// Each file's bytes.
    contents: Vec<Vec<u8>>,
    removals: Vec<PackedRemoval>,
}

/// What a pack has done.
struct Landed {
    created: Vec<Inode>,
    removed: Vec<u64>,
    reserved_bytes: u64,
    is_near_quota: bool,
}

enum Step {
    Land(Cargo),
    Return(ReturnWriteLeases),
    Wait(Duration),
}

impl Bulk {
    fn pack_bytes(&self) -> u64 {
        self.window_bytes() / 8 * 3
    }

    fn is_full(&self, state: &State) -> bool {
        state.queue.len() >= MAX_PACK_FILES || state.queued_bytes >= self.pack_bytes()
    }

    /// Wakes the task if it must not sleep on.
    pub(super) fn prompt(&self, state: &State) {
        if self.is_full(state) {
            self.work.notify(1);
        }
    }

    fn next_step(&self, state: &mut State, stripe_bytes: u64) -> Step {
        let now = self.clock.now();
        while let Some((&id, _)) =
            state.open.first_key_value().filter(|(_, at)| **at + LINGER <= now)
        {
            state.enqueue(id, now.saturating_sub(LINGER));
        }
        if let Some(leases) = state.leaving(now) {
            return Step::Return(leases);
        }
        let due = state.queue.front().map(|(_, since)| *since + LINGER);
        if due.is_some_and(|due| due <= now || state.awaited > state.settled || self.is_full(state))
        {
            return Step::Land(state.cut(self.pack_bytes().min(stripe_bytes)));
        }
        let pause = if state.leases.is_empty() { IDLE } else { LINGER / 2 };
        Step::Wait(due.map_or(pause, |due| due - now))
    }

    fn landed(
        &self,
        client: &Client,
        Landed { created, removed, reserved_bytes, is_near_quota }: Landed,
    ) {
        for inode in &created {
            client.files.get(InodeId(inode.id)).inspect(|open| open.landed(inode));
        }
        let mut state = self.state.lock();
        for id in created.iter().map(|inode| inode.id).chain(removed) {
            let file = state.files.remove(&id).expect("only this task removes a file");
            state.leases.entry(file.inode.parent).and_modify(|it| _ = it.names.remove(&file.name));
            state.pending_bytes -= file.inode.size;
            state.settled += 1;
        }
        state.reserved_bytes = reserved_bytes;
        if is_near_quota {
            state.leave_all();
        }
    }

    /// The files behind those that were lost must not land without them.
    fn lose_all(&self, client: &Client, error: Error) {
        let lost: Vec<u64> = {
            let mut state = self.state.lock();
            for lease in state.leases.values_mut().filter(|lease| lease.stage != Stage::Refused) {
                let was_lost = lease.stage == Stage::Leaving { lost: true };
                lease.stage = Stage::Leaving { lost: was_lost || !lease.names.is_empty() };
            }
            state.files.values_mut().for_each(|file| file.is_sealed = true);
            state.files.iter().filter(|(_, file)| !file.is_removal).map(|(&id, _)| id).collect()
        };
        tracing::error!("{error} ({} new files)", lost.len());
        for id in lost {
            client.files.get(InodeId(id)).inspect(|open| open.lose(error.clone()));
        }
        let mut state = self.state.lock();
        state.enqueue_all(self.clock.now());
        let directories: Vec<u64> = state.files.values().map(|file| file.inode.parent).collect();
        state.losses.record(self.clock.now(), error, directories);
        state.leases.values_mut().for_each(|lease| lease.names.clear());
        (state.files, state.queue) = Default::default();
        (state.pending_bytes, state.queued_bytes, state.settled) = (0, 0, state.queued);
    }
}

impl State {
    /// Takes as many files from the front of the queue as one pack holds.
    fn cut(&mut self, limit_bytes: u64) -> Cargo {
        let (mut cargo, mut directories) = (Cargo::default(), BTreeSet::new());
        let (mut data_bytes, mut message_bytes) = (0, 0);
        while cargo.files.len() + cargo.removals.len() < MAX_PACK_FILES
            && directories.len() < MAX_PACK_DIRECTORIES
            && message_bytes < PACK_MESSAGE_BYTES
            && data_bytes < limit_bytes
            && let Some((id, _)) = self.queue.pop_front()
        {
            let file = self.files.get_mut(&id).expect("a queued file is pending");
            file.is_sealed = true;
            let (caller, name) = (Some(Caller::clone(&file.caller)), file.name.clone());
            let Inode { parent, size, .. } = file.inode;
            directories.insert(parent);
            if file.is_removal {
                let removal =
                    PackedRemoval { caller, parent, name, inode: id, removed_ns: file.named_ns };
                message_bytes += removal.encoded_len();
                cargo.removals.push(removal);
                continue;
            }
            let inode = Some(Inode { lease: 0, ..file.inode.clone() });
            let packed = PackedFile {
                caller,
                name,
                inode,
                created_ns: file.named_ns,
                ..PackedFile::default()
            };
            data_bytes += size;
            message_bytes += packed.encoded_len();
            cargo.files.push(packed);
            cargo.contents.push(std::mem::take(&mut file.data));
        }
        self.queued_bytes -= data_bytes;
        cargo
    }
}

/// Which files go into each stripe.
fn stow(cargo: &Cargo) -> Vec<Vec<usize>> {
    let mut by_directory = BTreeMap::<u64, Vec<usize>>::new();
    for (place, file) in cargo.files.iter().enumerate().filter(|(_, it)| it.attributes().size > 0) {
        by_directory.entry(file.attributes().parent).or_default().push(place);
    }
    let bytes =
        |places: &Vec<usize>| places.iter().map(|&at| cargo.contents[at].len()).sum::<usize>();
    let (mut stripes, few): (Vec<_>, Vec<_>) =
        by_directory.into_values().partition(|places| bytes(places) >= OWN_STRIPE_BYTES);
    stripes.extend((!few.is_empty()).then(|| few.concat()));
    stripes
}

async fn land(client: &Client, session: &Arc<Session>, cargo: Cargo) -> Result<Landed> {
    let stripes = stow(&cargo);
    let Cargo { mut files, mut contents, removals } = cargo;
    let mut storing = Vec::new();
    for places in &stripes {
        let (mut chunker, chunks) = Chunker::new(client);
        let mut length = 0;
        chunker.expect(places.iter().map(|&place| contents[place].len()).sum());
        for &place in places {
            let data = std::mem::take(&mut contents[place]);
            files[place].stripe_offset = length;
            length += u32::try_from(data.len()).expect("the file is small");
            chunker.push(&data);
        }
        storing.push(async move {
            store_stripe(client, Arc::clone(session), chunks).await.map(|stored| (stored, length))
        });
    }
    let mut stored = try_join_all(storing).await?;
    let records: Vec<_> =
        stored.iter().map(|(stored, length)| stored.record(client, *length)).collect();
    for (places, record) in stripes.iter().zip(&records) {
        places.iter().for_each(|&place| files[place].stripe = record.id);
    }
    let mut created: Vec<Inode> = files.iter().map(|file| file.recorded(0).0).collect();
    let removed = removals.iter().map(|removal| removal.inode).collect();
    let reserve_bytes = if files.is_empty() { 0 } else { client.bulk.reserve_bytes };
    let pack = Pack { stripes: records, files, reserve_bytes, removals };
    let outcome = session.submit(&Caller::default(), Kind::Pack(pack)).await?;
    stored.iter_mut().for_each(|(stored, _)| stored.reservation.committed = true);
    let index = outcome.changed.first().ok_or_else(|| malformed("directory"))?.version;
    created.iter_mut().for_each(|inode| (inode.version, inode.data_version) = (index, index));
    Ok(Landed {
        created,
        removed,
        reserved_bytes: outcome.reserved_bytes.unwrap_or(0),
        is_near_quota: outcome.is_near_quota,
    })
}

/// Runs for as long as the client does.
pub async fn land_packs(client: Weak<Client>) {
    while let Some(client) = client.upgrade() {
        let bulk = Arc::clone(&client.bulk);
        let work = bulk.work.listen();
        // The file that fills a pack goes past the limit.
        let stripe_bytes = (client.cluster.options().chunk_bytes * MAX_STRIPE_CHUNKS) as u64;
        let (step, session) = {
            let mut state = bulk.state.lock();
            (bulk.next_step(&mut state, stripe_bytes - SMALL_FILE_BYTES), state.session.clone())
        };
        match (step, session) {
            (Step::Land(cargo), Some(session)) => {
                match land(&client, &session, cargo).await {
                    Ok(landed) => bulk.landed(&client, landed),
                    Err(error) => bulk.lose_all(&client, Error::FilesLost(Box::new(error))),
                }
                bulk.settled.notify(usize::MAX);
            }
            (Step::Return(leases), Some(session)) => bulk.give_back(&session, leases).await,
            (Step::Wait(time), _) => {
                drop(client);
                select(work, bulk.clock.sleep(time)).await;
            }
            (_, None) => unreachable!("a lease has a session"),
        }
    }
}
