//! The control port. Whatever is wrong with a connection ends that connection alone.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use prost::Message;
use sluicefs_proto::id::{GroupId, NodeId};
use sluicefs_proto::limits::{MAX_FRAME_BYTES, MAX_HELLO_BYTES, MAX_REQUEST_BYTES};
use sluicefs_proto::message::call::Kind;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{Call, Code, Failure, Response};
use sluicefs_proto::tls::is_a_nodes;
use tokio::io::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

use super::host::Host;
use super::visitor::{self, Visitor};

const MAX_CONNECTIONS: usize = 16_384;
/// Past this many unanswered requests, a connection is not read.
const MAX_REQUESTS: usize = 1024;
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// The other end connects again when it has something to say.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

type Reader = FramedRead<ReadHalf<TlsStream<TcpStream>>, LengthDelimitedCodec>;
type Writer = FramedWrite<WriteHalf<TlsStream<TcpStream>>, LengthDelimitedCodec>;
type Queued = (Response, OwnedSemaphorePermit);

/// Where the answer to one request goes.
pub struct Responder {
    id: u64,
    responses: mpsc::UnboundedSender<Queued>,
    slot: OwnedSemaphorePermit,
}

impl Responder {
    pub fn respond(self, answer: Answer) {
        // If the connection has ended, the client asks again on another.
        let _ = self.responses.send((Response { id: self.id, answer: Some(answer) }, self.slot));
    }
}

pub async fn accept(listener: TcpListener, acceptor: TlsAcceptor, host: Arc<Host>) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let (socket, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("can't accept a control connection: {error}");
                sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };
        let address = peer.ip().to_canonical();
        if !host.gate.allows(address) {
            continue;
        }
        let Ok(slot) = Arc::clone(&slots).try_acquire_owned() else { continue };
        let (acceptor, host) = (acceptor.clone(), Arc::clone(&host));
        tokio::spawn(async move {
            if let Err(error) = serve(socket, address, &acceptor, &host).await {
                tracing::debug!("the control connection from {peer} ended: {error}");
            }
            drop(slot);
        });
    }
}

async fn serve(
    socket: TcpStream,
    address: IpAddr,
    tls: &TlsAcceptor,
    host: &Arc<Host>,
) -> io::Result<()> {
    sluicefs_fabric::tcp::tune(&socket)?;
    let stream = timeout(GREETING_TIMEOUT, tls.accept(socket)).await??;
    let certified = stream
        .get_ref()
        .1
        .peer_certificates()
        .is_some_and(|chain| chain.first().is_some_and(is_a_nodes));
    let (reader, writer) = tokio::io::split(stream);
    let mut reader = FramedRead::new(reader, super::frames());
    let writer = FramedWrite::new(writer, super::frames());

    reader.decoder_mut().set_max_frame_length(MAX_HELLO_BYTES);
    let Kind::Hello(hello) = timeout(GREETING_TIMEOUT, next_call(&mut reader)).await?? else {
        return Err(violation("the first call was no hello"));
    };
    let visitor = match Visitor::admit(&host.gate, &hello, certified, address).await {
        Ok(Some(visitor)) => visitor,
        Ok(None) => return Err(violation("this node can't tell yet whether its token is good")),
        Err(failure) => return timeout(GREETING_TIMEOUT, refuse(reader, writer, failure)).await?,
    };
    reader.decoder_mut().set_max_frame_length(if certified {
        MAX_FRAME_BYTES
    } else {
        MAX_REQUEST_BYTES
    });

    if certified && let Ok(address) = hello.control_address.parse() {
        host.addresses.set(NodeId(hello.node), address);
    }
    let (responses, queued) = mpsc::unbounded_channel();
    tokio::select! {
        ended = read_calls(reader, visitor, NodeId(hello.node), responses, host) => ended,
        ended = write_responses(writer, queued) => ended,
    }
}

async fn refuse(reader: Reader, mut writer: Writer, failure: Failure) -> io::Result<()> {
    let response = Response { id: 0, answer: Some(Answer::Failure(failure)) };
    writer.send(Bytes::from(response.encode_to_vec())).await?;
    // Closing with requests unread would reset the connection, and the reason could be lost.
    tokio::io::copy(&mut reader.into_inner(), &mut tokio::io::sink()).await.map(drop)
}

fn violation(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

async fn next_call(reader: &mut Reader) -> io::Result<Kind> {
    let frame = reader.next().await.ok_or(io::ErrorKind::UnexpectedEof)??;
    Call::decode(frame)?.kind.ok_or_else(|| violation("a call of an unknown kind"))
}

async fn read_calls(
    mut reader: Reader,
    mut visitor: Visitor,
    node: NodeId,
    responses: mpsc::UnboundedSender<Queued>,
    host: &Arc<Host>,
) -> io::Result<()> {
    let slots = Arc::new(Semaphore::new(MAX_REQUESTS));
    loop {
        match timeout(IDLE_TIMEOUT, next_call(&mut reader)).await?? {
            Kind::Request(request) => {
                let slot = Arc::clone(&slots).acquire_owned().await.expect("it is never closed");
                let responder = Responder { id: request.id, responses: responses.clone(), slot };
                // It hears why when it connects again.
                let sender = visitor.sender(&host.gate).map_err(violation)?;
                match sender.ok_or(Code::NotLeader).and_then(|it| visitor::unwrap(it, request.ask))
                {
                    Ok((sender, ask)) => {
                        host.request(GroupId(request.group), sender, ask, responder)
                    }
                    Err(code) => responder.respond(code.into()),
                }
            }
            // Only nodes may reach the parser of Raft's own messages.
            Kind::Raft(raft) if visitor.is_node() => {
                host.deliver(GroupId(raft.group), node, raft.message);
            }
            Kind::Raft(_) | Kind::Hello(_) => return Err(violation("a call out of place")),
        }
    }
}

async fn write_responses(
    mut writer: Writer,
    mut queued: mpsc::UnboundedReceiver<Queued>,
) -> io::Result<()> {
    while let Some((response, _slot)) = queued.recv().await {
        timeout(WRITE_TIMEOUT, writer.feed(Bytes::from(response.encode_to_vec()))).await??;
        if queued.is_empty() {
            timeout(WRITE_TIMEOUT, SinkExt::<Bytes>::flush(&mut writer)).await??;
        }
    }
    Ok(())
}
