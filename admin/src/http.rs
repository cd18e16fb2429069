//! Serving HTTP on a thread of its own, with a bound on all that a stranger can hold.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

const MAX_CONNECTIONS: usize = 512;
const MAX_HEAD_BYTES: usize = 16 << 10;
/// For the handshake, and for each request's head. So it also ends a connection that is idle.
const HEAD_TIMEOUT: Duration = Duration::from_secs(20);
/// A connection then takes no more requests, and is dropped if its last is not done in as long again.
const LIFE: Duration = Duration::from_secs(300);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Where a request came from.
#[derive(Clone, Copy)]
pub struct Peer(pub IpAddr);

/// Serves until the process ends. A connection from an address that `allows` refuses is closed unread.
pub fn serve(
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
    router: Router,
    allows: impl Fn(IpAddr) -> bool + Send + 'static,
) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .thread_name("api-call")
        .enable_all()
        .build()?;
    let listener = runtime.block_on(TcpListener::bind(address))?;
    let accept = async move {
        let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let Ok((socket, peer)) = listener.accept().await else {
                sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            let peer = peer.ip().to_canonical();
            let Some(slot) = Arc::clone(&slots).try_acquire_owned().ok().filter(|_| allows(peer))
            else {
                continue;
            };
            let (tls, router) = (tls.clone(), router.clone().layer(Extension(Peer(peer))));
            _ = socket.set_nodelay(true);
            tokio::spawn(async move {
                match tls {
                    None => converse(socket, router).await,
                    Some(tls) => {
                        if let Ok(Ok(stream)) = timeout(HEAD_TIMEOUT, tls.accept(socket)).await {
                            converse(stream, router).await;
                        }
                    }
                }
                drop(slot);
            });
        }
    };
    std::thread::Builder::new()
        .name("http".into())
        .spawn(move || runtime.block_on(accept))
        .map(drop)
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, router: Router) {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
    let mut connection = std::pin::pin!(
        builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))
    );
    if timeout(LIFE, connection.as_mut()).await.is_err() {
        connection.as_mut().graceful_shutdown();
        _ = timeout(LIFE, connection).await;
    }
}
