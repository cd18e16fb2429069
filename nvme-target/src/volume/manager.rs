//! Making, finding and deleting volumes. It runs on its caller's thread, and has the reactors do
//! each step, so a target serves on meanwhile.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use sluicefs_fabric::{BufferPool, Payload};
use sluicefs_proto::id::{DeviceId, Generation};
use sluicefs_proto::message::{Backing, Volume};
use sluicefs_proto::nvme::ShardCommand;
use sluicefs_proto::shard::ShardError;
use sluicefs_proto::volume::MAX_VOLUMES;

use super::keys::{Key, Kind, SEGMENT_BLOCKS};
use super::{Export, Namespace, VolumeInfo};
use crate::Error;
use crate::controller::Catalog;
use crate::device::BLOCK_BYTES;
use crate::reactor::Errands;
use crate::store::{Job, stored_bytes};

const LABEL_VERSION: u8 = 1;
/// How often a deletion looks whether the volume's hosts have gone.
const RELEASE_POLL: Duration = Duration::from_millis(5);

pub(crate) struct Manager {
    catalog: Arc<Catalog>,
    pub errands: Errands,
}

type Outcome<T> = Result<T, ShardError>;

impl Manager {
    /// Exports the volumes that the devices hold, and frees what a crash left half made.
    pub fn start(catalog: Arc<Catalog>, errands: Errands) -> Self {
        let mut manager = Self { catalog, errands };
        manager.devices().into_iter().for_each(|device| manager.adopt(device));
        manager.catalog.open_volumes();
        manager
    }

    /// The same for one device.
    pub fn adopt(&mut self, device: u16) {
        if let Err(error) = self.load(device) {
            let id = self.device_id(device);
            tracing::error!("can't go through the volumes on device {id}: {error}");
        }
    }

    /// Makes the volume on `device`, or gives the one there with its id the new access.
    pub fn put(&mut self, device: DeviceId, volume: &Volume) -> Result<(), Error> {
        volume.check().map_err(Error::Config)?;
        let refuse = |problem: String| Err(Error::Config(problem));
        let Some((index, _)) = self.catalog.devices.find(device) else {
            return refuse(format!("this target has no device {device}"));
        };
        let (name, served) = (&volume.name, self.catalog.volumes());
        match served.iter().find(|it| it.volume.id == volume.id || it.volume.name == *name) {
            Some(VolumeInfo { volume: old, .. }) if old.nqn() != volume.nqn() => {
                return refuse(format!("a volume named {} exists; delete it first", old.name));
            }
            Some(old) if (old.device, old.volume.blocks()) != (device, volume.blocks()) => {
                let size_bytes = old.volume.size_bytes;
                return refuse(format!(
                    "volume {name} has {size_bytes} bytes on device {}, and can't change in size or move",
                    old.device
                ));
            }
            Some(old)
                if old.volume.access.as_ref()
                    == Some(&volume.access.clone().unwrap_or_default()) =>
            {
                return Ok(());
            }
            None if served.len() >= MAX_VOLUMES => {
                return refuse(format!("a target serves at most {MAX_VOLUMES} volumes"));
            }
            _ => {}
        }
        self.store(index, volume).map_err(|cause| Error::Volume { name: name.clone(), cause })
    }

    /// Drops the volume's hosts, waits for their I/O to end, and frees it. It may be gone already.
    pub fn delete(&mut self, id: u64) -> Result<(), Error> {
        let mut name = format!("{id:016x}");
        if let Some(namespace) = self.catalog.withdraw(id) {
            name.clone_from(&namespace.name);
            while Arc::strong_count(&namespace) > 1 && self.errands.are_served() {
                std::thread::sleep(RELEASE_POLL);
            }
        }
        let freed = self.devices().into_iter().try_for_each(|device| self.free(device, id));
        freed.map_err(|cause| Error::Volume { name, cause })
    }

    fn devices(&self) -> Vec<u16> {
        self.catalog.devices.present().map(|(index, _)| index).collect()
    }

    fn device_id(&self, device: u16) -> DeviceId {
        self.catalog.devices.get(device).id
    }

    fn load(&mut self, device: u16) -> Outcome<()> {
        let labelled = self.volume_ids(device, Kind::Label)?;
        for &id in &labelled {
            if let Err(error) = self.read_label(device, id).and_then(|it| self.export(device, &it))
            {
                tracing::error!(
                    "volume {id:016x} on device {} is kept but not served: {error}",
                    self.device_id(device)
                );
            }
        }
        let unlabelled = &self.volume_ids(device, Kind::Segment)? - &labelled;
        unlabelled.into_iter().try_for_each(|id| self.remove_all(device, Kind::Segment, id))
    }

    fn store(&mut self, device: u16, volume: &Volume) -> Outcome<()> {
        let old_labels = self.keys(device, Kind::Label, volume.id)?;
        let has_blocks = !old_labels.is_empty() || self.catalog.export_of(volume.id).is_some();
        if !has_blocks
            && volume.backing() != Backing::Nothing
            && let Err(error) = self.reserve(device, volume)
        {
            return self.remove_all(device, Kind::Segment, volume.id).and(Err(error));
        }
        if volume.backing() != Backing::Stored {
            return self.export(device, volume);
        }
        let label = [&[LABEL_VERSION][..], &volume.encode_to_vec()].concat();
        let blocks = |bytes| stored_bytes(bytes) / BLOCK_BYTES;
        // A label that grew on a full device would keep the room in which labels are changed.
        if old_labels.last().is_some_and(|(_, old)| blocks(label.len()) > blocks(*old as usize))
            && self.free_blocks(device) == 0
        {
            return Err(ShardError::NoSpace);
        }
        // Two copies, since one bad block must not cost the whole volume.
        let first = old_labels.last().map_or(0, |(key, _)| key.number + 1);
        let keys =
            (first..first + 2).map(|number| Key { number, ..Key::first(Kind::Label, volume.id) });
        if let Err(error) = self.errands.run(device, keys.map(|key| put(key, &label))) {
            if old_labels.is_empty() {
                self.free(device, volume.id)?;
            }
            return Err(error);
        }
        self.export(device, volume)?;
        self.errands.run(device, old_labels.into_iter().map(|(key, _)| delete(key))).map(drop)
    }

    fn free_blocks(&self, device: u16) -> u64 {
        let usage = self.catalog.devices.get(device).read();
        (usage.capacity_bytes - usage.used_bytes) / BLOCK_BYTES as u64
    }

    fn reserve(&mut self, device: u16, volume: &Volume) -> Outcome<()> {
        let blocks = volume.blocks();
        if blocks > self.free_blocks(device) {
            return Err(ShardError::NoSpace);
        }
        let segments = (0..blocks.div_ceil(SEGMENT_BLOCKS)).zip(0..).map(|(segment, number)| {
            let key = Key { kind: Kind::Segment, volume: volume.id, number };
            let blocks = SEGMENT_BLOCKS.min(blocks - segment * SEGMENT_BLOCKS);
            Job::reserve(key.id(), blocks.try_into().expect("a segment is short"))
        });
        self.errands.run(device, segments).map(drop)
    }

    fn export(&mut self, device: u16, volume: &Volume) -> Outcome<()> {
        let namespace = match self.catalog.export_of(volume.id) {
            Some(export) => Arc::clone(&export.namespace),
            None => {
                let (volume, first) = (volume.clone(), Key::first(Kind::Segment, volume.id));
                let mapped = self.errands.inspect(device, move |store| {
                    // A gap ends them, so that a lost segment can't shift the others.
                    let numbered = store.extents_from(first.id()).zip(0..);
                    let own = numbered.take_while(|((id, _), number)| {
                        *id == Key { number: *number, ..first }.id()
                    });
                    Namespace::new(&volume, device, own.flat_map(|((_, extents), _)| extents))
                })?;
                Arc::new(mapped.ok_or(ShardError::NotFound)?)
            }
        };
        let export = Export::new(namespace, volume.access.clone().unwrap_or_default());
        self.catalog.publish(export.map_err(|_| ShardError::Invalid)?);
        Ok(())
    }

    /// The newest that can be read.
    fn read_label(&mut self, device: u16, id: u64) -> Outcome<Volume> {
        let mut outcome = Err(ShardError::NotFound);
        for (key, length) in self.keys(device, Kind::Label, id)?.into_iter().rev() {
            let get = ShardCommand::Get { shard: key.id(), offset: 0, length };
            let buffer = BufferPool::new(0).take(Job::buffer_bytes(&get));
            outcome = self.errands.run(device, [Job::new(0, get, Some(buffer), None)]).and_then(
                |reply| {
                    match reply.buffer.as_deref().map(|bytes| &bytes[reply.data]) {
                        Some([LABEL_VERSION, label @ ..]) => Volume::decode(label).ok(),
                        _ => None,
                    }
                    .filter(|volume| volume.id == id && volume.check().is_ok())
                    .ok_or(ShardError::Invalid)
                },
            );
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// A volume's keys of one kind, each with the length of its data.
    fn keys(&mut self, device: u16, kind: Kind, volume: u64) -> Outcome<Vec<(Key, u32)>> {
        self.errands.inspect(device, move |store| {
            let entries = store.entries_from(Key::first(kind, volume).id());
            let keys = entries.map_while(|entry| Some((Key::of(entry.id)?, entry.data_bytes)));
            keys.take_while(|(key, _)| (key.kind, key.volume) == (kind, volume)).collect()
        })
    }

    fn volume_ids(&mut self, device: u16, kind: Kind) -> Outcome<BTreeSet<u64>> {
        self.errands.inspect(device, move |store| {
            let at_or_after = |volume| {
                let entry = store.entries_from(Key::first(kind, volume).id()).next()?;
                Key::of(entry.id).filter(|key| key.kind == kind).map(|key| key.volume)
            };
            std::iter::successors(at_or_after(0), |id| at_or_after(id.checked_add(1)?)).collect()
        })
    }

    /// Labels go first, so that a crash never leaves a volume that lacks segments.
    fn free(&mut self, device: u16, volume: u64) -> Outcome<()> {
        self.remove_all(device, Kind::Label, volume)?;
        self.remove_all(device, Kind::Segment, volume)
    }

    fn remove_all(&mut self, device: u16, kind: Kind, volume: u64) -> Outcome<()> {
        let keys = self.keys(device, kind, volume)?;
        self.errands.run(device, keys.into_iter().map(|(key, _)| delete(key))).map(drop)
    }
}

fn put(key: Key, bytes: &[u8]) -> Job {
    let data_bytes = bytes.len().try_into().expect("a label is short");
    let command = ShardCommand::Put { shard: key.id(), generation: Generation(0), data_bytes };
    let mut buffer = BufferPool::new(0).take(bytes.len());
    buffer.copy_from_slice(bytes);
    // Sealing leaves the trailer behind the data, where a put's job looks for it.
    Job::new(0, command, Some(Payload::seal(buffer).into_buffer()), None)
}

fn delete(key: Key) -> Job {
    Job::new(0, ShardCommand::Delete { shard: key.id(), generation: Generation(0) }, None, None)
}
