//! A CSI driver. Each volume is a filesystem, whose quota is the volume's size.
//!
//! One process serves all three of the specification's services on a Unix socket. The `controller`'s
//! calls are an administrator's operations on the cluster. The `node` stages a volume as a mount of
//! its own, and publishes that to each pod by a bind mount. Nothing is stored: a call that comes again
//! finds its work done in the cluster, or in the table of mounts.

mod controller;
mod identity;
mod node;
mod volume;

#[expect(clippy::pedantic, reason = "generated from the schema")]
mod schema {
    include!(concat!(env!("OUT_DIR"), "/csi.v1.rs"));
}

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use sluicefs_client::{Cluster, Error};
use sluicefs_proto::message::Code;
use tokio::net::UnixListener;
use tonic::{Response, Status};

use self::schema::controller_server::ControllerServer;
use self::schema::identity_server::IdentityServer;
use self::schema::node_server::NodeServer;
use self::schema::{Capabilities, Kind, capabilities};

/// What a driver needs.
pub struct Driver {
    /// A client, whose token must be an administrator's for volumes to be made.
    pub cluster: Cluster,
    /// The config that mounts use.
    pub config: PathBuf,
    /// The `sluicefs` command.
    pub program: PathBuf,
    /// What Kubernetes calls this machine.
    pub node_name: String,
}

#[derive(Clone)]
struct Service(Arc<Shared>);

struct Shared {
    driver: Driver,
    /// The filesystems and paths that a call is working on.
    busy: Mutex<BTreeSet<String>>,
}

type Reply<T> = Result<Response<T>, Status>;

impl Driver {
    /// Serves until `wait_for_stop` returns. Mounts outlive it.
    pub fn serve(
        self,
        socket: &Path,
        wait_for_stop: impl FnOnce() + Send + 'static,
    ) -> io::Result<()> {
        if socket.symlink_metadata().is_ok_and(|it| it.file_type().is_socket()) {
            if std::os::unix::net::UnixStream::connect(socket).is_ok() {
                return Err(io::ErrorKind::AddrInUse.into());
            }
            std::fs::remove_file(socket)?;
        }
        let service = Service(Arc::new(Shared { driver: self, busy: Mutex::default() }));
        let (stopping, stop) = futures::channel::oneshot::channel::<()>();
        std::thread::spawn(move || (wait_for_stop(), stopping));
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let listener = UnixListener::bind(socket)?;
            std::fs::set_permissions(socket, PermissionsExt::from_mode(0o600))?;
            let incoming = futures::stream::poll_fn(|context| {
                listener.poll_accept(context).map_ok(|it| it.0).map(Some)
            });
            tracing::info!("serving CSI on {}", socket.display());
            let served = tonic::transport::Server::builder()
                .add_service(IdentityServer::new(service.clone()))
                .add_service(ControllerServer::new(service.clone()))
                .add_service(NodeServer::new(service))
                .serve_with_incoming_shutdown(incoming, async { _ = stop.await });
            served.await.map_err(io::Error::other)?;
            std::fs::remove_file(socket)
        })
    }
}

impl Service {
    /// Runs `work` on a thread, to its end even if its caller gives up. Meanwhile another call on `subject` is refused.
    async fn run<T: Send + 'static>(
        &self,
        subject: String,
        work: impl FnOnce(&Driver) -> Result<T, Status> + Send + 'static,
    ) -> Reply<T> {
        if !self.0.busy.lock().insert(subject.clone()) {
            return Err(Status::aborted("another call on it is under way"));
        }
        let shared = Arc::clone(&self.0);
        let running = tokio::task::spawn_blocking(move || {
            let result = work(&shared.driver);
            shared.busy.lock().remove(&subject);
            result.inspect_err(|status| tracing::warn!(subject, "{}", status.message()))
        });
        running.await.expect("a panic aborts").map(Response::new)
    }
}

fn offer(numbers: &[i32]) -> Reply<Capabilities> {
    let capabilities =
        numbers.iter().map(|&number| capabilities::Capability { rpc: Some(Kind { number }) });
    Ok(Response::new(Capabilities { capabilities: capabilities.collect() }))
}

fn required<'a>(field: &str, value: &'a str) -> Result<&'a str, Status> {
    Some(value)
        .filter(|it| !it.is_empty())
        .ok_or_else(|| Status::invalid_argument(format!("{field} is missing")))
}

fn failure(error: Error) -> Status {
    let code = match error.code() {
        Some(Code::NotFound | Code::Stale) => tonic::Code::NotFound,
        Some(Code::Exists) => tonic::Code::AlreadyExists,
        Some(Code::Invalid) => tonic::Code::InvalidArgument,
        Some(Code::Unauthenticated) => tonic::Code::Unauthenticated,
        Some(Code::NotPermitted | Code::AccessDenied | Code::ReadOnly) => {
            tonic::Code::PermissionDenied
        }
        Some(_) => tonic::Code::FailedPrecondition,
        None => tonic::Code::Unavailable,
    };
    Status::new(code, error.to_string())
}
