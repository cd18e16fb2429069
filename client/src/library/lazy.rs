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

    /// Opening takes a large future. Boxed, it does not weigh on every call that finds it open.
    pub async fn get_or_open<F: Future<Output = Result<T>>>(
        &self,
        open: impl FnOnce() -> F,
    ) -> Result<Arc<T>> {
        let mut slot = self.0.get().lock().await;
        match &*slot {
            Some(opened) => Ok(Arc::clone(opened)),
            None => Ok(Arc::clone(slot.insert(Arc::new(Box::pin(open()).await?)))),
        }
    }

    pub async fn take(&self) -> Option<Arc<T>> {
        self.0.get().lock().await.take()
    }
}
