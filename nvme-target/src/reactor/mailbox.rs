//! How reactors reach each other.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};
use std::sync::{Arc, mpsc};

use crossbeam::queue::ArrayQueue;
use mio::Waker;
use sluicefs_fabric::transport::Incoming;

use super::Attachment;
use crate::store::{Job, Store};

pub(super) const MAILBOX_MESSAGES: usize = 1024;

#[allow(clippy::large_enum_variant, reason = "a box would cost an allocation for each job")]
pub(super) enum Message {
    Job(Job),
    Connection(Incoming),
    /// For the owner of the device with this index.
    Inspect(u16, Box<dyn FnOnce(&Store) + Send>),
    /// The next device, and where to say that it has been taken.
    Attach(Box<Attachment>, mpsc::Sender<()>),
}

/// The part of a reactor that other threads touch.
pub(crate) struct Mailbox {
    messages: ArrayQueue<Message>,
    waker: Waker,
    asleep: AtomicBool,
    stopping: AtomicBool,
    /// Its connections, with those on their way to it.
    pub(super) connections: AtomicUsize,
    /// How many of them are admin queues, which are next to no load.
    pub(super) admin_queues: AtomicUsize,
}

/// One reactor's way to all mailboxes.
pub(super) struct Post {
    pub mailboxes: Arc<[Mailbox]>,
    /// What found each mailbox full. It is bounded by the commands that are outstanding.
    undelivered: Vec<VecDeque<Message>>,
}

impl Mailbox {
    pub(super) fn new(waker: Waker) -> Self {
        Self {
            messages: ArrayQueue::new(MAILBOX_MESSAGES),
            waker,
            asleep: false.into(),
            stopping: false.into(),
            connections: 0.into(),
            admin_queues: 0.into(),
        }
    }

    pub(super) fn take(&self) -> Option<Message> {
        self.messages.pop()
    }

    /// Announces a sleep. Returns false if a message or a stop came first.
    pub(super) fn may_sleep(&self) -> bool {
        self.asleep.store(true, Relaxed);
        // Pairs with the fence in `wake`: either this sees the news, or the sender sees the sleep.
        fence(SeqCst);
        self.messages.is_empty() && !self.is_stopping()
    }

    pub(super) fn woke(&self) {
        self.asleep.store(false, Relaxed);
    }

    pub fn stop(&self) {
        self.stopping.store(true, Relaxed);
        self.wake();
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }

    fn wake(&self) {
        fence(SeqCst);
        if self.asleep.load(Relaxed) && self.asleep.swap(false, Relaxed) {
            // Should this fail, the reactor still wakes for its next tick.
            let _ = self.waker.wake();
        }
    }
}

impl Post {
    pub fn new(mailboxes: Arc<[Mailbox]>) -> Self {
        Self { undelivered: mailboxes.iter().map(|_| VecDeque::new()).collect(), mailboxes }
    }

    pub fn send(&mut self, reactor: usize, message: Message) {
        self.undelivered[reactor].push_back(message);
    }

    /// Delivers, in order, what was sent. Returns whether some mailbox was too full.
    pub fn deliver(&mut self) -> bool {
        let mut blocked = false;
        for (mailbox, waiting) in self.mailboxes.iter().zip(&mut self.undelivered) {
            if waiting.is_empty() {
                continue;
            }
            while let Some(message) = waiting.pop_front() {
                if let Err(message) = mailbox.messages.push(message) {
                    waiting.push_front(message);
                    blocked = true;
                    break;
                }
            }
            mailbox.wake();
        }
        blocked
    }
}
