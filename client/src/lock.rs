//! The client's mutex. It is `std`'s, which shares nothing with other mutexes. Those of
//! `parking_lot` share a table, which a forked child may find locked for ever.

use std::sync::{self, MutexGuard, PoisonError};

#[derive(Default)]
pub struct Mutex<T>(sync::Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
