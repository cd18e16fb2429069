//! What each process opens for itself, when it first needs it.

use std::sync::Arc;

use futures::lock::Mutex;

use crate::error::Result;
use crate::fork::PerProcess;

pub struct Lazy<T>(PerProcess<Mutex<Option<Arc<T>>>>);

impl<T: Send + Sync> Lazy<T> {
    pub fn new(first: Option<T>) -> Self {
        let slot = PerProcess::<Mutex<_>>::new();
        *slot.get().try_lock().expect("nobody else has it") = first.map(Arc::new);
        Self(slot)
    }

    pub async fn get_or_open(&self, open: impl Future<Output = Result<T>>) -> Result<Arc<T>> {
        let mut slot = self.0.get().lock().await;
        match &*slot {
            Some(opened) => Ok(Arc::clone(opened)),
            None => Ok(Arc::clone(slot.insert(Arc::new(open.await?)))),
        }
    }

    pub async fn take(&self) -> Option<Arc<T>> {
        self.0.get().lock().await.take()
    }
}
