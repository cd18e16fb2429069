//! What the audit log says of each change to the cluster. No secret is in it.

use sluicefs_proto::id::DeviceId;
use sluicefs_proto::message::cluster_command::Change;
use sluicefs_proto::message::{ChangeDuty, ChangeVolume, Duty, Token, change_token, change_volume};
use sluicefs_raft::{Result, Rows};

use super::{filesystems, nodes, tokens};
use crate::audit_log::amount;
use crate::table::Table;

/// `None` for what nodes do all the time, and for a change that has nothing left to do.
pub fn describe(rows: &dyn Rows, change: &Change) -> Result<Option<String>> {
    Ok(match change {
        Change::RegisterNode(node) => {
            let known = rows.read(&nodes().number(node.id))?.unwrap_or_default().devices;
            let new =
                node.devices.iter().filter(|device| known.iter().all(|it| it.id != device.id));
            let new =
                join(new.map(|device| Some(format!("{} at {}", DeviceId(device.id), device.path))));
            (!new.is_empty()).then(|| format!("added devices to node {}: {new}", node.id))
        }
        Change::Join(join) => {
            Some(format!("joined node {} at {}", join.node, join.control_address))
        }
        Change::ChangeDuty(change) => Some(of_duty(change)),
        Change::CreateFilesystem(create) => Some(format!("created filesystem {}", create.name)),
        Change::DeleteFilesystem(delete) => {
            filesystem_name(rows, delete.id)?.map(|name| format!("deleted filesystem {name}"))
        }
        Change::ChangeVolume(change) => of_volume(change),
        Change::ChangeToken(it) => {
            it.change.as_ref().map(|it| of_token(rows, it)).transpose()?.flatten()
        }
        Change::Finalize(it) => Some(format!("finalized feature level {}", it.feature_level)),
    })
}

fn filesystem_name(rows: &dyn Rows, id: u32) -> Result<Option<String>> {
    Ok(rows.read(&filesystems().number(id.into()))?.map(|filesystem| filesystem.name))
}

fn of_duty(change: &ChangeDuty) -> String {
    let part = match change.device {
        0 => format!("node {}", change.node),
        device => format!("device {} of node {}", DeviceId(device), change.node),
    };
    match (change.duty.map(|_| change.duty()), change.maintenance_until) {
        (Some(Duty::Serving), _) => format!("put {part} in service"),
        (Some(Duty::Draining), _) => format!("began to drain {part}"),
        (Some(Duty::Removed), _) => format!("removed {part}"),
        (None, Some(until @ 1..)) => format!("put {part} in maintenance until Unix time {until}"),
        (None, _) => format!("ended the maintenance of {part}"),
    }
}

fn of_volume(change: &ChangeVolume) -> Option<String> {
    let volume = change.volume.as_ref()?;
    let access = volume.access.clone().unwrap_or_default();
    let hosts = if access.any_host {
        "any host".into()
    } else {
        format!("hosts [{}]", access.hosts.join(", "))
    };
    let guard = if access.host_secret.is_some() { "with a secret" } else { "with no secret" };
    Some(match change.change.as_ref()? {
        change_volume::Change::Create(_) => format!(
            "created volume {} of {} bytes for {hosts}, {guard}",
            volume.name, volume.size_bytes
        ),
        change_volume::Change::Update(_) => {
            format!("opened volume {} to {hosts}, {guard}", volume.name)
        }
        change_volume::Change::Delete(_) => format!("deleted volume {}", volume.name),
        change_volume::Change::Settle(_) => return None,
    })
}

fn of_token(rows: &dyn Rows, change: &change_token::Change) -> Result<Option<String>> {
    let expiry = |expires| {
        if expires == 0 { "no expiry".into() } else { format!("expiry at Unix time {expires}") }
    };
    let sources = |networks: &[String]| {
        format!("from {}", if networks.is_empty() { "anywhere".into() } else { networks.join(" ") })
    };
    let rate = |bytes| amount(bytes, "bytes a second");
    Ok(match change {
        change_token::Change::Create(token) => {
            let Token { name, uid, groups, path, networks, .. } = token;
            let reach = filesystem_name(rows, token.filesystem)?
                .map_or("the cluster".into(), |it| {
                    format!("{it}:{}", if path.is_empty() { "/" } else { path })
                });
            let traits = [
                Some(if token.read_only { "read-only" } else { "read-write" }.into()),
                uid.map(|uid| format!("as uid {uid}")),
                (!groups.is_empty()).then(|| format!("with groups {groups:?}")),
                token.root_squash.then(|| "root squashed".into()),
                Some(expiry(token.expires)),
                Some(sources(networks)),
                (token.bytes_per_second > 0).then(|| rate(token.bytes_per_second)),
            ];
            Some(format!("created token {name} for {reach}: {}", join(traits)))
        }
        change_token::Change::Update(update) => tokens::with_id(rows, update.id)?.map(|token| {
            let networks = update.networks.as_ref().map(|list| sources(&list.networks));
            let traits = [update.expires.map(expiry), networks, update.bytes_per_second.map(rate)];
            format!("changed token {}: {}", token.name, join(traits))
        }),
        change_token::Change::Revoke(id) => {
            tokens::with_id(rows, *id)?.map(|token| format!("revoked token {}", token.name))
        }
    })
}

fn join(parts: impl IntoIterator<Item = Option<String>>) -> String {
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}
