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
use sluicefs_proto::message::{Caller, Inode, Pack, PackedFile, ReturnWriteLeases};

use super::leases::{IDLE, Stage};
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

/// Files on their way, each with its bytes.
type Cargo = Vec<(PackedFile, Vec<u8>)>;

enum Step {
    Land(Cargo),
    Return(ReturnWriteLeases),
    Wait(Duration),
}

impl Bulk {
    fn pack_bytes(&self) -> u64 {
        self.reserve_bytes / 8 * 3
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

    /// `recorded` is as the group has them now.
    fn landed(&self, client: &Client, recorded: &[Inode], reserved_bytes: u64) {
        for inode in recorded {
            client.files.get(InodeId(inode.id)).inspect(|open| open.landed(inode));
        }
        let mut state = self.state.lock();
        for inode in recorded {
            let file = state.files.remove(&inode.id).expect("only this task removes a file");
            state.leases.entry(inode.parent).and_modify(|lease| _ = lease.names.remove(&file.name));
            state.pending_bytes -= inode.size;
        }
        state.settled += recorded.len() as u64;
        state.reserved_bytes = reserved_bytes;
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
            state.files.keys().copied().collect()
        };
        tracing::error!("{} {error}", lost.len());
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
        let (mut cargo, mut directories) = (Cargo::new(), BTreeSet::new());
        let (mut data_bytes, mut message_bytes) = (0, 0);
        while cargo.len() < MAX_PACK_FILES
            && directories.len() < MAX_PACK_DIRECTORIES
            && message_bytes < PACK_MESSAGE_BYTES
            && data_bytes < limit_bytes
            && let Some((id, _)) = self.queue.pop_front()
        {
            let file = self.files.get_mut(&id).expect("a queued file is pending");
            file.is_sealed = true;
            let packed = PackedFile {
                caller: Some(Caller::clone(&file.caller)),
                name: file.name.clone(),
                inode: Some(Inode { lease: 0, ..file.inode.clone() }),
                created_ns: file.created_ns,
                ..PackedFile::default()
            };
            directories.insert(file.inode.parent);
            data_bytes += file.inode.size;
            message_bytes += packed.encoded_len();
            cargo.push((packed, std::mem::take(&mut file.data)));
        }
        self.queued_bytes -= data_bytes;
        cargo
    }
}

/// Which files go into each stripe.
fn stow(cargo: &Cargo) -> Vec<Vec<usize>> {
    let mut by_directory = BTreeMap::<u64, Vec<usize>>::new();
    for (place, (file, _)) in cargo.iter().enumerate().filter(|(_, (_, data))| !data.is_empty()) {
        by_directory.entry(file.attributes().parent).or_default().push(place);
    }
    let bytes = |places: &Vec<usize>| places.iter().map(|&at| cargo[at].1.len()).sum::<usize>();
    let (mut stripes, few): (Vec<_>, Vec<_>) =
        by_directory.into_values().partition(|places| bytes(places) >= OWN_STRIPE_BYTES);
    stripes.extend((!few.is_empty()).then(|| few.concat()));
    stripes
}

/// Returns the files' inodes, and the session's reserve.
async fn land(client: &Client, session: &Arc<Session>, cargo: Cargo) -> Result<(Vec<Inode>, u64)> {
    let stripes = stow(&cargo);
    let (mut files, mut contents): (Vec<_>, Vec<_>) = cargo.into_iter().unzip();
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
    let mut inodes: Vec<Inode> = files.iter().map(|file| file.recorded(0).0).collect();
    let pack = Pack { stripes: records, files, reserve_bytes: client.bulk.reserve_bytes };
    let outcome = session.submit(&Caller::default(), Kind::Pack(pack)).await?;
    stored.iter_mut().for_each(|(stored, _)| stored.reservation.committed = true);
    let index = outcome.changed.first().ok_or_else(|| malformed("directory"))?.version;
    inodes.iter_mut().for_each(|inode| (inode.version, inode.data_version) = (index, index));
    Ok((inodes, outcome.reserved_bytes.unwrap_or(0)))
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
                    Ok((inodes, reserved_bytes)) => bulk.landed(&client, &inodes, reserved_bytes),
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
