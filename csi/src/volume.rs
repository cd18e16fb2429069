//! Which filesystem a volume is, and how it may be used.

use sluicefs_admin::filesystems;
use sluicefs_client::Cluster;
use sluicefs_proto::id::FilesystemId;
use sluicefs_proto::token::hash;
use sluicefs_proto::volume::check_label;
use tonic::Status;

use crate::schema::VolumeCapability;
use crate::schema::volume_capability::AccessType;
use crate::{failure, required};

/// From one node, and from many.
const READER_MODES: [i32; 2] = [2, 3];
const LAST_MODE: i32 = 7;

/// `NAME:ID` for one that the driver has made, so that a later filesystem of that name is never taken
/// for it. A volume that is written by hand has only the name.
pub struct VolumeId {
    pub name: String,
    id: Option<String>,
}

impl VolumeId {
    pub fn parse(text: &str) -> Result<Self, Status> {
        let (name, id) = required("volume_id", text)?
            .split_once(':')
            .map_or((text, None), |(name, id)| (name, Some(id.into())));
        Ok(Self { name: name.into(), id })
    }

    pub fn find(&self, cluster: &Cluster) -> Result<FilesystemId, Status> {
        let found = filesystems::find(cluster, &self.name).map_err(failure)?;
        let is_it = self.id.as_ref().is_none_or(|id| *id == found.to_string());
        is_it
            .then_some(found)
            .ok_or_else(|| Status::not_found("the volume's filesystem has been deleted"))
    }
}

/// A volume's name may be any text.
pub fn filesystem_name(volume: &str) -> String {
    let digest = || String::from_iter(hash(volume)[..16].iter().map(|byte| format!("{byte:02x}")));
    check_label("filesystem", volume)
        .map_or_else(|_| format!("csi-{}", digest()), |()| volume.into())
}

pub struct Use<'a> {
    pub is_read_only: bool,
    pub options: &'a [String],
}

/// The inner error says why a capability that is well formed is not supported.
pub fn use_of(
    capability: Option<&VolumeCapability>,
) -> Result<Result<Use<'_>, &'static str>, Status> {
    let parts = capability.and_then(|it| Some((it.access_type.as_ref()?, it.access_mode?.number)));
    let (kind, mode) = parts.ok_or_else(|| {
        Status::invalid_argument("a volume capability, or its type or mode, is missing")
    })?;
    Ok(match kind {
        AccessType::Block(_) => Err("a volume can only be mounted; use volumeMode Filesystem"),
        AccessType::Mount(mount) if !matches!(&*mount.fs_type, "" | "sluicefs") => {
            Err("fsType must be sluicefs, or empty")
        }
        _ if !(1..=LAST_MODE).contains(&mode) => Err("the access mode is unknown"),
        AccessType::Mount(mount) => Ok(Use {
            is_read_only: READER_MODES.contains(&mode)
                || mount.mount_flags.iter().any(|flag| flag == "ro"),
            options: &mount.mount_flags,
        }),
    })
}

/// Why one of them is not supported, if one is not.
pub fn objection(capabilities: &[VolumeCapability]) -> Result<Option<&'static str>, Status> {
    if capabilities.is_empty() {
        return Err(Status::invalid_argument("volume_capabilities is missing"));
    }
    let uses = capabilities.iter().map(|it| use_of(Some(it))).collect::<Result<Vec<_>, _>>()?;
    Ok(uses.into_iter().find_map(Result::err))
}
