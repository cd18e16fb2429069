//! Mounting volumes on this machine.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::fs::CWD;
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags};
use sluicefs_client::MountEntry;
use tonic::{Request, Response, Status};

use crate::schema::node_server::Node;
use crate::schema::statistics::Usage;
use crate::schema::{Capabilities, NodeInfo, Nothing, Place, Publication, Staging, Statistics};
use crate::volume::{self, VolumeId};
use crate::{Driver, Reply, Service, offer, required};

const STAGE_UNSTAGE_VOLUME: i32 = 1;
const GET_VOLUME_STATS: i32 = 2;
const BYTES: i32 = 1;
const INODES: i32 = 2;

#[tonic::async_trait]
impl Node for Service {
    async fn node_get_capabilities(&self, _: Request<Nothing>) -> Reply<Capabilities> {
        offer(&[STAGE_UNSTAGE_VOLUME, GET_VOLUME_STATS])
    }

    async fn node_get_info(&self, _: Request<Nothing>) -> Reply<NodeInfo> {
        Ok(Response::new(NodeInfo { node_id: self.0.driver.node_name.clone() }))
    }

    async fn node_stage_volume(&self, request: Request<Staging>) -> Reply<Nothing> {
        let staging = request.into_inner();
        self.run(staging.staging_target_path.clone(), move |driver| stage(driver, &staging)).await
    }

    async fn node_unstage_volume(&self, request: Request<Place>) -> Reply<Nothing> {
        let Place { volume_id, path } = request.into_inner();
        self.run(path.clone(), move |_| {
            unmount(&VolumeId::parse(&volume_id)?, &real("staging_target_path", &path)?)
        })
        .await
    }

    async fn node_publish_volume(&self, request: Request<Publication>) -> Reply<Nothing> {
        let publication = request.into_inner();
        self.run(publication.target_path.clone(), move |driver| publish(driver, &publication)).await
    }

    async fn node_unpublish_volume(&self, request: Request<Place>) -> Reply<Nothing> {
        let Place { volume_id, path } = request.into_inner();
        self.run(path.clone(), move |_| {
            let path = real("target_path", &path)?;
            unmount(&VolumeId::parse(&volume_id)?, &path)?;
            match std::fs::remove_dir(&path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    Err(internal("remove", &path, error))
                }
                _ => Ok(Nothing {}),
            }
        })
        .await
    }

    async fn node_get_volume_stats(&self, request: Request<Place>) -> Reply<Statistics> {
        let Place { volume_id, path } = request.into_inner();
        // It must not hold up an unmount of the same path.
        self.run(format!("statistics of {path}"), move |_| {
            measure(&VolumeId::parse(&volume_id)?, &path)
        })
        .await
    }
}

fn internal(action: &str, path: &Path, error: impl Into<io::Error>) -> Status {
    Status::internal(format!("can't {action} {}: {}", path.display(), error.into()))
}

/// As the table of mounts would have it. Its last name is not looked at, since a dead mount may be there.
fn real(field: &str, path: &str) -> Result<PathBuf, Status> {
    let path = Path::new(required(field, path)?);
    let parts = path.parent().zip(path.file_name()).filter(|_| path.is_absolute());
    let (parent, name) =
        parts.ok_or_else(|| Status::invalid_argument(format!("{field} is no absolute path")))?;
    Ok(parent.canonicalize().unwrap_or(parent.into()).join(name))
}

/// The mount at `path`, unless there is none or its daemon has died. A dead one is cleared away.
fn living(path: &Path) -> Result<Option<MountEntry>, Status> {
    let found = MountEntry::at(path);
    if found.is_some() && rustix::fs::statfs(path).err() == Some(Errno::NOTCONN) {
        rustix::mount::unmount(path, UnmountFlags::DETACH)
            .map_err(|error| internal("unmount", path, error))?;
        return living(path);
    }
    Ok(found)
}

/// Whether the volume is there already. Anything else there is an error.
fn is_mounted(volume: &VolumeId, path: &Path, is_read_only: bool) -> Result<bool, Status> {
    match living(path)? {
        None => Ok(false),
        Some(found) if found.is_of(&volume.name) && found.is_read_only == is_read_only => Ok(true),
        Some(_) => Err(Status::already_exists(format!(
            "{} has another mount, or this one in another mode",
            path.display()
        ))),
    }
}

fn stage(driver: &Driver, staging: &Staging) -> Result<Nothing, Status> {
    let (volume, path) = (
        VolumeId::parse(&staging.volume_id)?,
        real("staging_target_path", &staging.staging_target_path)?,
    );
    let wanted =
        volume::use_of(staging.volume_capability.as_ref())?.map_err(Status::failed_precondition)?;
    if is_mounted(&volume, &path, wanted.is_read_only)? {
        return Ok(Nothing {});
    }
    volume.find(&driver.cluster)?;
    let options = wanted.options.iter().map(String::as_str).filter(|option| *option != "ro");
    let options = Vec::from_iter(options.chain(wanted.is_read_only.then_some("ro"))).join(",");
    let mut helper = Command::new(&driver.program);
    helper.arg0("mount.sluicefs").arg(&volume.name).arg(&path).arg(format!("-o{options},"));
    let helper = helper.env(sluicefs_client::config::VARIABLE, &driver.config).stdin(Stdio::null());
    let ran = helper.output().map_err(|error| internal("run", &driver.program, error))?;
    let why = String::from_utf8_lossy(&ran.stderr);
    match ran.status.code() {
        Some(0) => Ok(Nothing {}),
        Some(2) => {
            Err(Status::invalid_argument(format!("a mount option is refused: {}", why.trim())))
        }
        _ => Err(Status::internal(why.trim())),
    }
}

fn publish(driver: &Driver, publication: &Publication) -> Result<Nothing, Status> {
    let Publication { volume_id, staging_target_path, target_path, volume_capability, readonly } =
        publication;
    let (volume, target) = (VolumeId::parse(volume_id)?, real("target_path", target_path)?);
    let wanted =
        volume::use_of(volume_capability.as_ref())?.map_err(Status::failed_precondition)?;
    let staged = real("staging_target_path", staging_target_path)
        .map_err(|it| Status::failed_precondition(it.message()))?;
    // A kubelet does not stage again after the driver's pod has been replaced, and its mounts have died.
    if MountEntry::at(&staged).is_some() && living(&staged)?.is_none() {
        let (volume_id, staging_target_path) = (volume_id.clone(), staging_target_path.clone());
        stage(
            driver,
            &Staging {
                volume_id,
                staging_target_path,
                volume_capability: volume_capability.clone(),
            },
        )?;
    }
    let Some(source) = MountEntry::at(&staged).filter(|found| found.is_of(&volume.name)) else {
        volume.find(&driver.cluster)?;
        return Err(Status::failed_precondition(format!(
            "the volume is not staged at {}",
            staged.display()
        )));
    };
    let is_read_only = *readonly || wanted.is_read_only || source.is_read_only;
    if is_mounted(&volume, &target, is_read_only)? {
        return Ok(Nothing {});
    }
    std::fs::create_dir_all(&target).map_err(|error| internal("make", &target, error))?;
    bind(&staged, &target, is_read_only).map_err(|error| internal("mount on", &target, error))?;
    Ok(Nothing {})
}

/// A bind mount that is made read-only afterwards would have reached the kubelet's namespace writable. So
/// this one is finished before it is attached.
fn bind(source: &Path, target: &Path, is_read_only: bool) -> io::Result<()> {
    let tree = rustix::mount::open_tree(
        CWD,
        source,
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
    )?;
    if is_read_only {
        let change = libc::mount_attr {
            attr_set: libc::MOUNT_ATTR_RDONLY,
            attr_clr: 0,
            propagation: 0,
            userns_fd: 0,
        };
        // SAFETY: the descriptor is open, and the path and the structure outlive the call.
        let result = unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                tree.as_raw_fd(),
                c"".as_ptr(),
                libc::AT_EMPTY_PATH,
                &raw const change,
                size_of_val(&change),
            )
        };
        if result != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(rustix::mount::move_mount(&tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// It asks the cluster nothing, so that a pod can end while that is down.
fn unmount(volume: &VolumeId, path: &Path) -> Result<Nothing, Status> {
    while let Some(found) = MountEntry::at(path) {
        if !found.is_of(&volume.name) {
            return Err(Status::failed_precondition(format!(
                "{} has another mount",
                path.display()
            )));
        }
        rustix::mount::unmount(path, UnmountFlags::DETACH)
            .map_err(|error| internal("unmount", path, error))?;
    }
    Ok(Nothing {})
}

fn measure(volume: &VolumeId, path: &str) -> Result<Statistics, Status> {
    let path = real("volume_path", required("volume_path", path)?).ok();
    let path =
        path.filter(|path| MountEntry::at(path).is_some_and(|found| found.is_of(&volume.name)));
    let path = path.ok_or_else(|| Status::not_found("the volume is not mounted there"))?;
    let disk = rustix::fs::statvfs(&path).map_err(|error| internal("measure", &path, error))?;
    let usage = |unit, total: u64, free: u64| {
        let [available, total, used] =
            [free, total, total.saturating_sub(free)].map(|it| it.try_into().unwrap_or(i64::MAX));
        Usage { available, total, used, unit }
    };
    let bytes = usage(BYTES, disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize);
    Ok(Statistics { usage: vec![bytes, usage(INODES, disk.f_files, disk.f_ffree)] })
}
