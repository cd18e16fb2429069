//! Work that the target's own program asks of the stores, from a thread that is no reactor.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use sluicefs_proto::shard::ShardError;

use super::Tag;
use super::mailbox::{Mailbox, Message, Post};
use super::parts::Attachment;
use crate::controller::Catalog;
use crate::store::{Job, Reply, Store};

/// In a tag: the job belongs to no connection.
pub(super) const NO_CONNECTION: u16 = u16::MAX;
/// Jobs under way at once. Hosts' commands queue behind no more than these.
const WINDOW: usize = 64;
/// How often a wait looks whether a mailbox has room, and whether the reactors have stopped.
const PATIENCE: Duration = Duration::from_millis(10);

pub(crate) struct Errands {
    post: Post,
    catalog: Arc<Catalog>,
    answers: Receiver<Result<Reply, ShardError>>,
}

impl Errands {
    pub fn new(
        mailboxes: Arc<[Mailbox]>,
        catalog: Arc<Catalog>,
        answers: Receiver<Result<Reply, ShardError>>,
    ) -> Self {
        Self { post: Post::new(mailboxes), catalog, answers }
    }

    /// False once a reactor has stopped.
    pub fn are_served(&self) -> bool {
        !self.post.mailboxes.iter().any(Mailbox::is_stopping)
    }

    /// Runs `jobs` side by side and returns the last reply. After a failure it starts no more, but
    /// still waits for those under way.
    pub fn run(
        &mut self,
        device: u16,
        jobs: impl IntoIterator<Item = Job>,
    ) -> Result<Reply, ShardError> {
        let reactor = self.catalog.devices.get(device).owner;
        let tag = Tag { reactor, connection: NO_CONNECTION, request: 0, device };
        let (mut jobs, mut running, mut outcome) =
            (jobs.into_iter().fuse(), 0, Ok(Reply::default()));
        loop {
            for mut job in jobs.by_ref().take(if outcome.is_ok() { WINDOW - running } else { 0 }) {
                job.tag = tag.into();
                self.post.send(reactor.into(), Message::Job(job));
                running += 1;
            }
            if running == 0 {
                return outcome;
            }
            outcome = outcome.and(wait(&mut self.post, &self.answers)?);
            running -= 1;
        }
    }

    /// Gives each reactor its hold on a new device, and waits until all have it.
    pub fn attach(&mut self, holds: Vec<Attachment>) -> Result<(), ShardError> {
        let (done, answers) = mpsc::channel();
        let count = holds.len();
        for (reactor, hold) in holds.into_iter().enumerate() {
            self.post.send(reactor, Message::Attach(Box::new(hold), done.clone()));
        }
        (0..count).try_for_each(|_| wait(&mut self.post, &answers))
    }

    /// What `look` finds in the device's store. Its reactor does nothing else meanwhile.
    pub fn inspect<T: Send + 'static>(
        &mut self,
        device: u16,
        look: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> Result<T, ShardError> {
        let (found, answer) = mpsc::channel();
        let message =
            Message::Inspect(device, Box::new(move |store| drop(found.send(look(store)))));
        self.post.send(self.catalog.devices.get(device).owner.into(), message);
        wait(&mut self.post, &answer)
    }
}

fn wait<T>(post: &mut Post, answers: &Receiver<T>) -> Result<T, ShardError> {
    loop {
        post.deliver();
        match answers.recv_timeout(PATIENCE) {
            Ok(answer) => return Ok(answer),
            Err(RecvTimeoutError::Timeout) if !post.mailboxes.iter().any(Mailbox::is_stopping) => {}
            Err(_) => return Err(ShardError::DeviceFailed),
        }
    }
}
