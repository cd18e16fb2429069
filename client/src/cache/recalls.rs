//! Hearing of recalls, carrying them out, and saying so.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::{Either, select};
use sluicefs_proto::limits::LEASE_TERM;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{Recall, Recalls, Watch};

use super::Cache;
use crate::filesystem::Client;
use crate::session::RENEW_INTERVAL;

pub(super) type Listener = Arc<dyn Fn(Recall, &Arc<Receipt>) + Send + Sync>;

#[derive(Default)]
pub(super) struct Progress {
    pub epoch: u64,
    seen: u64,
    undone: BTreeSet<u64>,
}

/// A recall counts as carried out, so that the change behind it can go ahead, once this is dropped.
pub struct Receipt {
    cache: Arc<Cache>,
    epoch: u64,
    number: u64,
}

impl Drop for Receipt {
    fn drop(&mut self) {
        let mut state = self.cache.state.lock();
        if state.progress.epoch == self.epoch {
            state.progress.undone.remove(&self.number);
            self.cache.recall_done.notify(usize::MAX);
        }
    }
}

impl Cache {
    /// `listener` is told of each recall, after the cache has dropped what it names.
    pub fn listen(&self, listener: impl Fn(Recall, &Arc<Receipt>) + Send + Sync + 'static) {
        self.listeners.lock().push(Arc::new(listener));
    }

    /// Takes a session's recalls. If they came with a renewal, `renewed` is when that was sent.
    pub fn receive(self: &Arc<Self>, recalls: Recalls, renewed: Option<Duration>) {
        let Recalls { epoch, mut recalls } = recalls;
        let mut state = self.state.lock();
        if epoch < state.progress.epoch {
            return;
        }
        if epoch > state.progress.epoch {
            state.clear();
            state.progress = Progress { epoch, ..Progress::default() };
        }
        recalls.retain(|recall| recall.number > state.progress.seen);
        for recall in &recalls {
            state.progress.seen = recall.number;
            state.progress.undone.insert(recall.number);
            if !recall.write {
                state.store.forget(recall.subject_or_file());
                state.disturbances.recall(recall.subject_or_file());
            }
        }
        state.valid_until =
            state.valid_until.max(renewed.map_or(Duration::ZERO, |at| at + LEASE_TERM));
        drop(state);

        let listeners = self.listeners.lock().clone();
        for recall in recalls {
            let receipt =
                Arc::new(Receipt { cache: Arc::clone(self), epoch, number: recall.number });
            listeners.iter().for_each(|listener| listener(recall, &receipt));
        }
    }

    fn report(&self, session: u64) -> Watch {
        let Progress { epoch, seen, undone } = &self.state.lock().progress;
        Watch {
            session,
            epoch: *epoch,
            seen: *seen,
            done: undone.first().map_or(*seen, |it| it - 1),
        }
    }
}

/// Keeps a request waiting at the leader, which answers it as soon as it has a recall.
pub async fn watch(client: Weak<Client>) {
    let parts = |client: Arc<Client>| {
        let session = client.current_session().ok()?.id();
        Some((client.cluster.clone(), client.group, Arc::clone(&client.cache), session))
    };
    while let Some((cluster, group, cache, session)) = client.upgrade().and_then(parts) {
        let done = cache.recall_done.listen();
        let call = pin!(cluster.call(group, Ask::Watch(cache.report(session))));
        match select(call, done).await {
            Either::Left((Ok(recalls), _)) => cache.receive(recalls, None),
            Either::Left((Err(_), _)) => cluster.environment().clock.sleep(RENEW_INTERVAL).await,
            Either::Right(_) => {}
        }
    }
}
