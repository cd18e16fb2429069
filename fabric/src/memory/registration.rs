//! What a NIC or an IOMMU knows about a block, kept with the block.
//!
//! A cache keyed by address would go wrong: a pool unmaps the blocks that it frees, and the kernel
//! gives the same address to other memory. So a registration is part of its block.

use std::any::Any;
use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock, Weak};

/// The identity under which something, such as a protection domain, registers buffers. Once it is
/// dropped, each of its registrations is dropped when that buffer next returns to its pool, or
/// when the pool frees it.
#[derive(Debug, Default)]
pub struct Registrar(Arc<()>);

/// A list that grows through a shared reference, and is read with no lock.
#[derive(Default)]
pub(super) struct Registrations(OnceLock<Box<Entry>>);

pub(super) struct Entry {
    /// It keeps the address from being given to another registrar.
    registrar: Weak<()>,
    value: Box<dyn Any + Send + Sync>,
    next: Registrations,
}

impl Registrations {
    pub(super) fn get_or_make<R: Any + Send + Sync, E>(
        &self,
        registrar: &Registrar,
        make: impl FnOnce() -> Result<R, E>,
    ) -> Result<&R, E> {
        let mut link = self;
        while let Some(entry) = link.0.get() {
            if let Some(value) = entry.value_for(registrar) {
                return Ok(value);
            }
            link = &entry.next;
        }
        let (weak, value) = (Arc::downgrade(&registrar.0), Box::new(make()?));
        let mut made = Some(Box::new(Entry { registrar: weak, value, next: Self::default() }));
        // Other threads may have added entries meanwhile, even for this registrar.
        loop {
            let entry = link.0.get_or_init(|| made.take().expect("it is added only once"));
            if let Some(value) = entry.value_for(registrar) {
                return Ok(value);
            }
            link = &entry.next;
        }
    }

    /// Drops those whose registrar is gone.
    pub(super) fn prune(&mut self) {
        while let Some(entry) = self.0.get_mut() {
            if entry.registrar.strong_count() > 0 {
                return entry.next.prune();
            }
            *self = std::mem::take(&mut entry.next);
        }
    }

    /// Null if there are none.
    pub(super) fn into_raw(self) -> *mut Entry {
        self.0.into_inner().map_or(ptr::null_mut(), Box::into_raw)
    }

    /// # Safety
    /// `first` came from [`Self::into_raw`], and is used only this once.
    pub(super) unsafe fn from_raw(first: *mut Entry) -> Self {
        // SAFETY: the caller's promise.
        let first = NonNull::new(first).map(|first| unsafe { Box::from_raw(first.as_ptr()) });
        Self(first.map_or_else(OnceLock::new, OnceLock::from))
    }
}

impl Entry {
    fn value_for<R: Any>(&self, registrar: &Registrar) -> Option<&R> {
        let is_theirs = ptr::eq(self.registrar.as_ptr(), Arc::as_ptr(&registrar.0));
        is_theirs.then(|| self.value.downcast_ref()).flatten()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;
    use crate::{Buffer, BufferPool};

    /// Registers a clone of `token`, so that its count of references counts the registrations.
    fn register(buffer: &Buffer, registrar: &Registrar, token: &Arc<u8>) -> u8 {
        **buffer.registration(registrar, |_| Ok::<_, ()>(Arc::clone(token))).unwrap()
    }

    #[test]
    fn each_registrar_registers_a_block_once_however_often_it_is_lent() {
        let (pool, registrars) = (BufferPool::new(1 << 20), <[Registrar; 2]>::default());
        let buffer = pool.take(100);
        assert_eq!(buffer.registration(&registrars[0], |_| Err::<Arc<u8>, _>("no")), Err("no"));
        assert_eq!(register(&buffer, &registrars[0], &Arc::new(1)), 1);
        assert_eq!(register(&buffer, &registrars[1], &Arc::new(2)), 2);
        drop(buffer);
        let (again, other) = (pool.take(200), pool.take(200));
        assert_eq!(registrars.each_ref().map(|it| register(&again, it, &Arc::new(9))), [1, 2]);
        assert_eq!(register(&other, &registrars[0], &Arc::new(9)), 9);
    }

    #[test]
    fn a_registration_covers_the_whole_block_and_ends_while_that_is_still_mapped() {
        struct Reader(NonNull<[u8]>, std::sync::mpsc::Sender<u8>);
        // SAFETY: the pointer is only read, when the buffer is gone.
        unsafe impl Send for Reader {}
        // SAFETY: nothing is done through a shared reference.
        unsafe impl Sync for Reader {}
        impl Drop for Reader {
            fn drop(&mut self) {
                // SAFETY: a block outlives its registrations, which is what this checks.
                self.1.send(unsafe { self.0.as_ref() }[0]).unwrap();
            }
        }

        let (registrar, (sender, seen)) = (Registrar::default(), std::sync::mpsc::channel());
        let mut buffer = BufferPool::new(0).take(1 << 20);
        buffer[0] = 7;
        let reader = buffer.registration(&registrar, |memory| Ok::<_, ()>(Reader(memory, sender)));
        let memory = reader.unwrap().0;
        assert_eq!(
            (memory.addr().get(), memory.len()),
            (buffer.as_ptr().addr(), buffer.capacity())
        );
        drop(buffer);
        assert_eq!(seen.try_recv(), Ok(7));
    }

    #[test]
    fn registrations_end_with_their_registrar_or_their_pool() {
        let (pool, token) = (BufferPool::new(1 << 20), Arc::new(0));
        let [first, kept, last] = <[Registrar; 3]>::default();
        let buffer = pool.take(100);
        for registrar in [&first, &kept, &last] {
            register(&buffer, registrar, &token);
        }
        drop((first, last, buffer));
        assert_eq!(Arc::strong_count(&token), 2);
        assert_eq!(register(&pool.take(100), &kept, &Arc::new(9)), 0);
        drop(pool);
        assert_eq!(Arc::strong_count(&token), 1);
    }

    #[test]
    fn threads_that_race_to_register_agree_on_one_registration() {
        let (buffer, registrar) = (BufferPool::new(0).take(100), Registrar::default());
        let both_making = Barrier::new(2);
        let race = |mark: u8| {
            let make = |_| {
                both_making.wait();
                Ok::<_, ()>(mark)
            };
            *buffer.registration(&registrar, make).unwrap()
        };
        std::thread::scope(|scope| {
            let other = scope.spawn(|| race(1));
            assert_eq!(race(2), other.join().unwrap());
        });
    }
}
