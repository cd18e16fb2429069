//! A client's own drive, for write-back. It outlives the client's process.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Weak};

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use sluicefs_client::{Buffer, Originals};
use sluicefs_proto::id::StripeId;

use super::World;

/// Each original's bytes, and whether they have been synced.
type Files = BTreeMap<StripeId, (Vec<u8>, bool)>;

pub struct LocalDrive {
    pub drainer: u64,
    pub files: Arc<Mutex<Files>>,
    world: Weak<World>,
}

impl LocalDrive {
    pub fn new(world: &Arc<World>) -> Arc<Self> {
        let drainer = world.pick(1..u64::MAX);
        Arc::new(Self { drainer, files: Arc::default(), world: Arc::downgrade(world) })
    }

    pub fn cut_power(&self) {
        let mut files = self.files.lock();
        files.values_mut().filter(|(_, is_synced)| !is_synced).for_each(|(bytes, _)| bytes.clear());
    }

    fn later<T>(
        &self,
        work: impl FnOnce(&mut Files) -> T + Send + 'static,
    ) -> BoxFuture<'static, T> {
        let (world, files) = (self.world.upgrade().expect("it is running"), self.files.clone());
        world.sleep(world.millis(0..4)).map(move |()| work(&mut files.lock())).boxed()
    }
}

impl Originals for LocalDrive {
    fn write(
        &self,
        stripe: StripeId,
        offset: u64,
        bytes: Buffer,
    ) -> BoxFuture<'static, (Buffer, io::Result<()>)> {
        let is_full =
            self.world.upgrade().is_some_and(|it| it.faults_ended().is_none() && it.chance(1));
        self.later(move |files| {
            if is_full {
                return (bytes, Err(io::ErrorKind::StorageFull.into()));
            }
            let ((file, is_synced), start) =
                (files.entry(stripe).or_default(), usize::try_from(offset).unwrap());
            file.resize(file.len().max(start + bytes.len()), 0);
            file[start..][..bytes.len()].copy_from_slice(&bytes);
            *is_synced = false;
            (bytes, Ok(()))
        })
    }

    fn sync(&self, stripe: StripeId) -> BoxFuture<'static, io::Result<()>> {
        self.later(move |files| {
            files.get_mut(&stripe).ok_or(io::ErrorKind::NotFound)?.1 = true;
            Ok(())
        })
    }

    fn read(
        &self,
        stripe: StripeId,
        offset: u64,
        mut into: Buffer,
    ) -> BoxFuture<'static, io::Result<Buffer>> {
        self.later(move |files| {
            let ((file, _), start) = (
                files.get(&stripe).ok_or(io::ErrorKind::NotFound)?,
                usize::try_from(offset).unwrap(),
            );
            let found = file.get(start..start + into.len()).ok_or(io::ErrorKind::UnexpectedEof)?;
            into.copy_from_slice(found);
            Ok(into)
        })
    }

    fn remove(&self, stripe: StripeId) -> BoxFuture<'static, ()> {
        self.later(move |files| drop(files.remove(&stripe)))
    }

    fn list(&self) -> BoxFuture<'static, Vec<StripeId>> {
        self.later(|files| files.keys().copied().collect())
    }
}
