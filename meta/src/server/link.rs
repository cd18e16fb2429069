//! The connections that carry this node's Raft messages, one to each peer.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use parking_lot::Mutex;
use prost::Message;
use sluicefs_proto::id::{GroupId, NodeId};
use sluicefs_proto::limits::PROTOCOL_VERSION;
use sluicefs_proto::message::call::Kind;
use sluicefs_proto::message::{Call, Hello, RaftMessage};
use sluicefs_proto::tls;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

const QUEUE_BYTES: usize = 32 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RECONNECT_DELAY: Duration = Duration::from_millis(50);
/// Where TCP's back-off can't be capped, it would keep a link silent long after a partition.
const UNACKNOWLEDGED_TIMEOUT: Duration = Duration::from_secs(5);

type Stream = Framed<TlsStream<TcpStream>, LengthDelimitedCodec>;
type Queued = (Bytes, OwnedSemaphorePermit);

pub struct Links {
    hello: Hello,
    connector: TlsConnector,
    runtime: Handle,
    open: Mutex<BTreeMap<NodeId, Arc<Link>>>,
}

impl Links {
    pub fn new(node: NodeId, listen: SocketAddr, connector: TlsConnector, runtime: Handle) -> Self {
        let (node, control_address) = (node.0, listen.to_string());
        let hello =
            Hello { protocol_version: PROTOCOL_VERSION, node, control_address, ..Hello::default() };
        Self { hello, connector, runtime, open: Mutex::default() }
    }

    /// Dropping the link to a peer's old address ends its task.
    pub fn to(&self, peer: NodeId, address: SocketAddr) -> Arc<Link> {
        let mut links = self.open.lock();
        if let Some(link) = links.get(&peer).filter(|link| link.address == address) {
            return Arc::clone(link);
        }
        let (link, task) = open(self.hello.clone(), peer, address, self.connector.clone());
        self.runtime.spawn(task);
        Arc::clone(links.entry(peer).insert_entry(Arc::new(link)).get())
    }
}

pub struct Link {
    address: SocketAddr,
    queue: mpsc::UnboundedSender<Queued>,
    room: Arc<Semaphore>,
    broken: Arc<AtomicBool>,
}

impl Link {
    /// Returns false if the message is lost, or likely to be.
    pub fn send(&self, group: GroupId, message: Vec<u8>) -> bool {
        let frame = encode(Kind::Raft(RaftMessage { group: group.0, message }));
        let bytes = u32::try_from(frame.len()).unwrap_or(u32::MAX);
        let Ok(room) = Arc::clone(&self.room).try_acquire_many_owned(bytes) else { return false };
        self.queue.send((frame, room)).is_ok() && !self.broken.load(Ordering::Relaxed)
    }
}

fn encode(kind: Kind) -> Bytes {
    Call { kind: Some(kind) }.encode_to_vec().into()
}

/// Returns the link and the task that serves it, which connects when there is something to send.
fn open(
    hello: Hello,
    peer: NodeId,
    address: SocketAddr,
    connector: TlsConnector,
) -> (Link, impl Future<Output = ()>) {
    let (queue, mut queued) = mpsc::unbounded_channel();
    let broken = Arc::new(AtomicBool::new(false));
    let link = Link {
        address,
        queue,
        room: Arc::new(Semaphore::new(QUEUE_BYTES)),
        broken: Arc::clone(&broken),
    };
    let task = async move {
        while let Some(first) = queued.recv().await {
            let connected =
                timeout(CONNECT_TIMEOUT, connect(hello.clone(), address, &connector)).await;
            match connected.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(stream) => {
                    if broken.swap(false, Ordering::Relaxed) {
                        tracing::info!("node {peer} at {address} is reachable");
                    }
                    if let Err(error) = forward(stream, first, &mut queued).await {
                        tracing::debug!("the link to node {peer} ended: {error}");
                    }
                }
                Err(error) => {
                    if !broken.swap(true, Ordering::Relaxed) {
                        tracing::warn!("can't reach node {peer} at {address}: {error}");
                    }
                    while queued.try_recv().is_ok() {}
                }
            }
            sleep(RECONNECT_DELAY).await;
        }
    };
    (link, task)
}

async fn connect(
    hello: Hello,
    address: SocketAddr,
    connector: &TlsConnector,
) -> io::Result<Stream> {
    let socket = TcpStream::connect(address).await?;
    sluicefs_fabric::tcp::tune(&socket)?;
    socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(UNACKNOWLEDGED_TIMEOUT))?;
    let mut stream =
        Framed::new(connector.connect(tls::node_name(), socket).await?, super::frames());
    stream.feed(encode(Kind::Hello(hello))).await?;
    Ok(stream)
}

async fn forward(
    mut stream: Stream,
    first: Queued,
    queued: &mut mpsc::UnboundedReceiver<Queued>,
) -> io::Result<()> {
    let mut next = Some(first);
    while let Some((frame, _room)) = next {
        stream.feed(frame).await?;
        if queued.is_empty() {
            SinkExt::<Bytes>::flush(&mut stream).await?;
        }
        next = tokio::select! {
            next = queued.recv() => next,
            // The peer says nothing on this connection unless it is ending it.
            _ = stream.next() => return Err(io::ErrorKind::ConnectionReset.into()),
        };
    }
    Ok(())
}
