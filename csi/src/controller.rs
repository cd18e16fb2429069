//! Making, growing and deleting volumes.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use sluicefs_admin::filesystems::{self, FilesystemChange, NewFilesystem};
use sluicefs_admin::values::{Count, Name, Protection};
use sluicefs_client::{Caller, Cluster, InodeId, SetAttributes};
use sluicefs_proto::id::FilesystemId;
use sluicefs_proto::message::Code;
use tonic::{Request, Status};

use crate::schema::controller_server::Controller;
use crate::schema::{
    Capabilities, CapacityRange, Created, Creation, Deletion, Expanded, Expansion, Nothing,
    Validated, Validation, created, validated,
};
use crate::volume::{self, VolumeId};
use crate::{Reply, Service, failure, offer, required};

const CREATE_DELETE_VOLUME: i32 = 1;
const EXPAND_VOLUME: i32 = 9;
/// Pods run as any user. Who reaches a volume is for Kubernetes to say.
const ROOT_MODE: u32 = 0o777;

#[tonic::async_trait]
impl Controller for Service {
    async fn controller_get_capabilities(&self, _: Request<Nothing>) -> Reply<Capabilities> {
        offer(&[CREATE_DELETE_VOLUME, EXPAND_VOLUME])
    }

    async fn create_volume(&self, request: Request<Creation>) -> Reply<Created> {
        let creation = request.into_inner();
        let name = volume::filesystem_name(required("name", &creation.name)?);
        self.run(name.clone(), move |driver| create(&driver.cluster, name, &creation)).await
    }

    async fn delete_volume(&self, request: Request<Deletion>) -> Reply<Nothing> {
        let volume = VolumeId::parse(&request.get_ref().volume_id)?;
        self.run(volume.name.clone(), move |driver| {
            let found = volume.find(&driver.cluster);
            match found
                .and_then(|id| filesystems::delete(&driver.cluster, id, false).map_err(failure))
            {
                Err(status) if status.code() != tonic::Code::NotFound => Err(status),
                _ => Ok(Nothing {}),
            }
        })
        .await
    }

    async fn validate_volume_capabilities(&self, request: Request<Validation>) -> Reply<Validated> {
        let Validation { volume_id, volume_capabilities } = request.into_inner();
        let (volume, objection) =
            (VolumeId::parse(&volume_id)?, volume::objection(&volume_capabilities)?);
        self.run(volume.name.clone(), move |driver| {
            volume.find(&driver.cluster)?;
            let confirmed =
                objection.is_none().then_some(validated::Confirmed { volume_capabilities });
            Ok(Validated { confirmed, message: objection.unwrap_or_default().into() })
        })
        .await
    }

    async fn controller_expand_volume(&self, request: Request<Expansion>) -> Reply<Expanded> {
        let Expansion { volume_id, capacity_range, volume_capability } = request.into_inner();
        let volume = VolumeId::parse(&volume_id)?;
        let sizes = Sizes::new(
            capacity_range.ok_or_else(|| Status::invalid_argument("capacity_range is missing"))?,
        )?;
        if volume_capability.is_some() {
            volume::use_of(volume_capability.as_ref())?.map_err(Status::invalid_argument)?;
        }
        self.run(volume.name.clone(), move |driver| {
            expand(&driver.cluster, volume.find(&driver.cluster)?, &sizes)
        })
        .await
    }
}

struct Sizes {
    /// Zero: no quota.
    wanted: u64,
    allowed: RangeInclusive<u64>,
}

impl Sizes {
    fn new(CapacityRange { required_bytes, limit_bytes }: CapacityRange) -> Result<Self, Status> {
        let (least, most) = u64::try_from(required_bytes)
            .and_then(|least| Ok((least, u64::try_from(limit_bytes)?)))
            .map_err(|_| Status::invalid_argument("a size is negative"))?;
        if (1..least).contains(&most) {
            return Err(Status::out_of_range("limit_bytes is below required_bytes"));
        }
        Ok(Self {
            wanted: if least > 0 { least } else { most },
            allowed: least..=if most > 0 { most } else { u64::MAX },
        })
    }

    fn allow(&self, quota_bytes: u64) -> bool {
        self.allowed.contains(&if quota_bytes == 0 { u64::MAX } else { quota_bytes })
    }
}

fn protection_in(parameters: &HashMap<String, String>) -> Result<Option<Protection>, Status> {
    if let Some(key) = parameters
        .keys()
        .find(|key| *key != "protection" && !key.starts_with("csi.storage.k8s.io/"))
    {
        return Err(Status::invalid_argument(format!(
            "there is no parameter {key:?}; the only one is protection"
        )));
    }
    parameters
        .get("protection")
        .cloned()
        .map(Protection::try_from)
        .transpose()
        .map_err(Status::invalid_argument)
}

fn quota_bytes(cluster: &Cluster, id: FilesystemId) -> Result<u64, Status> {
    Ok(futures::executor::block_on(cluster.summarize(id.into())).map_err(failure)?.quota_bytes)
}

fn signed(bytes: u64) -> i64 {
    bytes.try_into().unwrap_or(i64::MAX)
}

fn create(cluster: &Cluster, name: String, creation: &Creation) -> Result<Created, Status> {
    let copies = creation
        .volume_content_source
        .map(|_| "a volume can't be made from another, or from a snapshot");
    let mutable =
        creation.mutable_parameters.keys().next().map(|_| "there are no mutable parameters");
    if let Some(why) = volume::objection(&creation.volume_capabilities)?.or(copies).or(mutable) {
        return Err(Status::invalid_argument(why));
    }
    let (sizes, protection) = (
        Sizes::new(creation.capacity_range.unwrap_or_default())?,
        protection_in(&creation.parameters)?,
    );
    let quota = Some(Count(sizes.wanted));
    let new = NewFilesystem {
        name: Name(name.clone()),
        protection,
        quota_bytes: quota,
        quota_files: None,
        uid: None,
        gid: None,
    };
    let found = match filesystems::create(cluster, new) {
        Err(error) if error.code() == Some(Code::Exists) => filesystems::get(cluster, &name),
        made => made.map(|made| made.record),
    };
    let found = found.map_err(failure)?;
    let (id, capacity_bytes) =
        (FilesystemId(found.id), quota_bytes(cluster, FilesystemId(found.id))?);
    if !sizes.allow(capacity_bytes)
        || protection.is_some_and(|asked| asked.0.to_string() != found.protection)
    {
        return Err(Status::already_exists("it exists with another size or protection"));
    }
    if found.files == Some(0) {
        let open = SetAttributes {
            inode: InodeId::ROOT.0,
            mode: Some(ROOT_MODE),
            ..SetAttributes::default()
        };
        filesystems::visit(cluster, id, async |it| {
            it.set_attributes(&Caller::default(), open).await
        })
        .map_err(failure)?;
    }
    Ok(Created {
        volume: Some(created::Volume {
            capacity_bytes: signed(capacity_bytes),
            volume_id: format!("{name}:{id}"),
        }),
    })
}

/// It never shrinks one. Mounts see the new quota at once, so their nodes have nothing to do.
fn expand(cluster: &Cluster, id: FilesystemId, sizes: &Sizes) -> Result<Expanded, Status> {
    let old_bytes = quota_bytes(cluster, id)?;
    if old_bytes == 0 || old_bytes >= sizes.wanted {
        return Ok(Expanded { capacity_bytes: signed(old_bytes.max(sizes.wanted)) });
    }
    let change = FilesystemChange { quota_bytes: Some(Count(sizes.wanted)), quota_files: None };
    filesystems::set_quota(cluster, id, change).map_err(failure)?;
    Ok(Expanded { capacity_bytes: signed(sizes.wanted) })
}
