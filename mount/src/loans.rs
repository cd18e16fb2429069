//! The names and attributes that the kernel may answer from its own cache, and taking them back.
//!
//! Each is lent under one of the client's leases, for a time that ends before the lease would. When
//! the lease is recalled they are expired. The kernel can hold that up behind a call of our own that
//! is waiting for another client, so the recall also counts as done once their time has run out.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use fuser::{INodeNo, Notifier};
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{Either, select};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use sluicefs_client::{Filesystem, Inode, InodeId, Recall, Receipt};

use crate::caller::wait_until_run;

const LONGEST_LOAN: Duration = Duration::from_secs(1);
/// The kernel starts a loan's time when the caller wakes, and rounds it up to a tick.
const SLACK: Duration = Duration::from_millis(100);
/// How long after it was made a loan is surely over.
pub const LOANS_END: Duration = LONGEST_LOAN.saturating_add(SLACK);
/// Each can be stuck behind one directory's lock.
const THREADS: usize = 4;

pub struct Loans {
    filesystem: Filesystem,
    /// Shared while an answer is decided and sent, so that a recall can wait for those under way.
    gate: RwLock<()>,
    book: Mutex<Book>,
    orders: mpsc::Sender<Order>,
}

/// By the lease's subject: what has been lent since `turned`, and in the period before.
struct Book {
    pages: [HashMap<u64, Lent>; 2],
    turned: Instant,
    until: Instant,
}

#[derive(Default)]
struct Lent {
    until: Option<Instant>,
    names: Vec<Box<[u8]>>,
    inodes: Vec<u64>,
    /// Those that were answered.
    threads: Vec<u32>,
}

struct Order {
    subject: u64,
    lent: Lent,
    done: oneshot::Sender<()>,
}

pub struct Orders(mpsc::Receiver<Order>);

/// One answer's loans. It must be kept until the answer has been sent.
pub struct Lender<'a> {
    loans: &'a Loans,
    thread: u32,
    /// Each with its subject.
    names: Vec<(u64, Box<[u8]>)>,
    inodes: Vec<(u64, u64)>,
    _gate: RwLockReadGuard<'a, ()>,
}

fn loan_time(lease_left: Duration) -> Duration {
    lease_left.saturating_sub(SLACK).min(LONGEST_LOAN)
}

impl Lender<'_> {
    /// For how long the kernel may keep these attributes.
    pub fn attributes(&mut self, inode: &Inode) -> Duration {
        let time = loan_time(self.loans.filesystem.lease_left(inode));
        self.inodes.extend((!time.is_zero()).then_some((inode.cover(), inode.id)));
        time
    }

    /// For how long it may keep this name.
    pub fn name(&mut self, parent: InodeId, name: &[u8], inode: &Inode) -> Duration {
        let time =
            loan_time(self.loans.filesystem.name_lease_left(parent, name, InodeId(inode.id)));
        self.names.extend((!time.is_zero()).then(|| (parent.0, name.into())));
        time
    }

    /// The kernel carries a name's loan over to its new place, where another lease must answer for
    /// it. If none can for so long, it is taken back at once.
    pub fn moved(&mut self, parent: InodeId, name: &[u8], inode: &Inode) {
        if self.name(parent, name, inode).min(self.attributes(inode)) < LONGEST_LOAN {
            let (names, inodes, threads) = (vec![name.into()], vec![inode.id], vec![self.thread]);
            let until = Some(Instant::now() + LOANS_END);
            drop(self.loans.order(parent.0, Lent { until, names, inodes, threads }));
        }
    }
}

impl Drop for Lender<'_> {
    fn drop(&mut self) {
        if self.names.is_empty() && self.inodes.is_empty() {
            return;
        }
        let mut book = self.loans.book.lock();
        book.open_at(Instant::now());
        for (subject, name) in self.names.drain(..) {
            book.entry(subject, self.thread).names.push(name);
        }
        for (subject, inode) in self.inodes.drain(..) {
            let inodes = &mut book.entry(subject, self.thread).inodes;
            inodes.extend((inodes.last() != Some(&inode)).then_some(inode));
        }
    }
}

impl Book {
    fn open_at(&mut self, now: Instant) {
        if now > self.turned + LOANS_END {
            self.pages[1] = std::mem::take(&mut self.pages[0]);
            self.turned = now;
        }
        self.until = now + LOANS_END;
    }

    fn entry(&mut self, subject: u64, thread: u32) -> &mut Lent {
        let lent = self.pages[0].entry(subject).or_default();
        lent.until = Some(self.until);
        lent.threads.extend((lent.threads.last() != Some(&thread)).then_some(thread));
        lent
    }

    /// What the recall ends.
    fn take(&mut self, recall: Recall) -> Lent {
        let mut all = Lent::default();
        for page in &mut self.pages {
            let Some(lent) = page.get_mut(&recall.subject) else { continue };
            if recall.file == 0 {
                all.names.append(&mut lent.names);
                all.inodes.append(&mut lent.inodes);
            } else if lent.inodes.contains(&recall.file) {
                all.inodes.push(recall.file);
            } else {
                continue;
            }
            all.until = all.until.max(lent.until);
            all.threads.extend(&lent.threads);
        }
        all
    }
}

impl Loans {
    pub fn new(filesystem: &Filesystem) -> (Arc<Self>, Orders) {
        let ((orders, received), now) = (mpsc::channel(), Instant::now());
        let book = Mutex::new(Book { pages: Default::default(), turned: now, until: now });
        let loans =
            Arc::new(Self { filesystem: filesystem.clone(), gate: RwLock::new(()), book, orders });
        let weak = Arc::downgrade(&loans);
        filesystem.watch_recalls(move |recall, receipt| {
            weak.upgrade().inspect(|loans| loans.recall(recall, receipt));
        });
        (loans, Orders(received))
    }

    /// For an answer to that thread.
    pub fn lender(&self, thread: u32) -> Lender<'_> {
        Lender {
            loans: self,
            thread,
            names: Vec::new(),
            inodes: Vec::new(),
            _gate: self.gate.read(),
        }
    }

    fn order(&self, subject: u64, lent: Lent) -> oneshot::Receiver<()> {
        let (done, expired) = oneshot::channel();
        // If the mount is gone, so are its loans.
        let _ = self.orders.send(Order { subject, lent, done });
        expired
    }

    fn recall(&self, recall: Recall, receipt: Arc<Receipt>) {
        drop(self.gate.write());
        let (lent, last) = {
            let mut book = self.book.lock();
            (book.take(recall), book.until)
        };
        let until = if recall.subject == 0 { Some(last) } else { lent.until };
        let Some(left) = until.and_then(|until| until.checked_duration_since(Instant::now()))
        else {
            return;
        };
        let clock = &self.filesystem.cluster().environment().clock;
        let (expired, run_out) =
            ((recall.subject != 0).then(|| self.order(recall.subject, lent)), clock.sleep(left));
        let wait = async move {
            match expired {
                Some(expired) => {
                    if let Either::Left((Err(_), run_out)) = select(expired, run_out).await {
                        run_out.await;
                    }
                }
                None => run_out.await,
            }
            drop(receipt);
        };
        clock.spawn(wait.boxed());
    }
}

impl Orders {
    pub fn carry_out(self, notifier: &Notifier) -> io::Result<()> {
        let orders = Arc::new(Mutex::new(self.0));
        for _ in 0..THREADS {
            let (orders, notifier) = (Arc::clone(&orders), notifier.clone());
            let next = move || orders.lock().recv().ok();
            let work = move || {
                while let Some(Order { subject, lent, done }) = next() {
                    match expire(&notifier, subject, lent) {
                        Ok(()) => _ = done.send(()),
                        Err(error) => {
                            tracing::debug!("loans of inode {subject} must run out: {error}")
                        }
                    }
                }
            };
            std::thread::Builder::new().name("recall".into()).spawn(work)?;
        }
        Ok(())
    }
}

fn expire(notifier: &Notifier, subject: u64, lent: Lent) -> io::Result<()> {
    let Lent { until: Some(until), mut names, mut inodes, threads } = lent else { return Ok(()) };
    // A thread puts its answer in the cache when it wakes, which would undo an expiry before that.
    wait_until_run(threads, until);
    names.sort_unstable();
    names.dedup();
    inodes.sort_unstable();
    inodes.dedup();
    let is_due = || Instant::now() < until;
    for name in names.iter().take_while(|_| is_due()) {
        notifier.expire_entry(INodeNo(subject), OsStr::from_bytes(name))?;
    }
    let no_pages = -1;
    inodes
        .iter()
        .take_while(|_| is_due())
        .try_for_each(|&id| notifier.inval_inode(INodeNo(id), no_pages, 0))
}
