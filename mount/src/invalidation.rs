//! Dropping a file's pages from the kernel's cache while the file is open.
//!
//! The kernel waits for each page's read or write to be answered before it drops the page. So this
//! has a thread of its own, which answers no request.

use std::io;
use std::sync::mpsc;

use fuser::{INodeNo, Notifier};
use futures::channel::oneshot;

/// Each order comes from a request or an answer of the cluster, which bounds the queue.
#[derive(Clone)]
pub struct Invalidator(mpsc::Sender<Order>);

pub struct Orders(mpsc::Receiver<Order>);

struct Order {
    /// An inode and an offset.
    pages: Option<(INodeNo, u64)>,
    _done: oneshot::Sender<()>,
}

pub fn channel() -> (Invalidator, Orders) {
    let (sender, receiver) = mpsc::channel();
    (Invalidator(sender), Orders(receiver))
}

impl Invalidator {
    /// Starts to drop the pages from the one that holds `offset` on. The future ends when it has.
    pub fn drop_pages(&self, inode: INodeNo, offset: u64) -> impl Future<Output = ()> + use<> {
        self.order(Some((inode, offset)))
    }

    /// Ends when the drops that have been started have.
    pub fn catch_up(&self) -> impl Future<Output = ()> + use<> {
        self.order(None)
    }

    fn order(&self, pages: Option<(INodeNo, u64)>) -> impl Future<Output = ()> + use<> {
        let (_done, dropped) = oneshot::channel();
        // If the mount is gone, so are its pages.
        let _ = self.0.send(Order { pages, _done });
        async move { _ = dropped.await }
    }
}

impl Orders {
    pub fn carry_out(self, notifier: Notifier) -> io::Result<()> {
        let work = move || {
            for Order { pages, _done } in self.0 {
                let Some((inode, offset)) = pages else { continue };
                let to_the_end = 0;
                if let Err(error) = notifier.inval_inode(inode, offset.cast_signed(), to_the_end) {
                    tracing::debug!("the kernel kept the pages of inode {}: {error}", inode.0);
                }
            }
        };
        std::thread::Builder::new().name("invalidation".into()).spawn(work).map(drop)
    }
}
