//! Draining and removing a node or a device.

use std::collections::BTreeSet;
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::executor::block_on;
use sluicefs_client::{Cluster, Error};
use sluicefs_proto::id::{DeviceId, FilesystemId, GroupId};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{self, ChangeDuty, Code, Done, Duty};
use sluicefs_proto::standing::Standings;

use super::status::{PRESENCE_WAIT, describe_settled};
use crate::config;
use crate::text::{notice, say, size};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const POLLS_PER_NOTICE: u32 = 20;

#[derive(clap::Args)]
pub struct DrainFlags {
    /// Put it back in service
    #[arg(long)]
    cancel: bool,
    /// Return at once. `sluicefs status` shows the progress
    #[arg(long, conflicts_with = "cancel")]
    no_wait: bool,
}

#[derive(clap::Args)]
pub struct RemoveFlags {
    /// For one that is down or has failed: don't drain it. Its volumes, and data with no other shard, are lost
    #[arg(long)]
    force: bool,
}

#[derive(Clone, Copy)]
pub enum Part {
    Node(u64),
    Device(DeviceId),
}

/// A part, and where it is in the cluster.
struct Found {
    part: Part,
    node: u64,
    devices: Vec<u64>,
    is_working: bool,
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(id) => write!(f, "node {id}"),
            Self::Device(id) => write!(f, "device {id}"),
        }
    }
}

pub fn change(cluster: &Cluster, change: ChangeDuty) -> Result<()> {
    block_on(cluster.call::<Done>(GroupId::CLUSTER, Ask::ChangeDuty(change)))?;
    Ok(())
}

pub fn drain(config: &config::Flag, part: Part, flags: &DrainFlags) -> Result<()> {
    let cluster = config.client()?.connect_briefly()?;
    let described = describe_settled(&cluster)?;
    let found = Found::new(part, &described)?;
    if flags.cancel {
        found.set(&cluster, Duty::Serving)?;
        return say(format_args!("{part} is in service"));
    }
    found.check_can_go(&described)?;
    found.set(&cluster, Duty::Draining)?;
    if flags.no_wait {
        return say(format_args!("{part} is draining"));
    }
    found.wait_until_drained(&cluster)?;
    say(format_args!("{part} is drained"))
}

pub fn remove(config: &config::Flag, part: Part, flags: &RemoveFlags) -> Result<()> {
    let cluster = config.client()?.connect_briefly()?;
    let described = describe_settled(&cluster)?;
    let found = Found::new(part, &described)?;
    if flags.force {
        // A node that is removed never votes again.
        for filesystem in described.filesystems.iter().filter(|_| matches!(part, Part::Node(_))) {
            let answers =
                || block_on(cluster.summarize(FilesystemId(filesystem.id).into())).is_ok();
            ensure!(
                !filesystem.voters.contains(&found.node) || answers(),
                "{} has no quorum without {part}; bring a voter back, or see `sluicefs node recover`",
                filesystem.name
            );
        }
        // One that has only just died still counts as up.
        let deadline = Instant::now() + PRESENCE_WAIT;
        while Found::new(part, &describe_settled(&cluster)?)?.is_working {
            ensure!(
                Instant::now() < deadline,
                "{part} is working; leave out --force, so that it is drained first"
            );
            std::thread::sleep(POLL_INTERVAL);
        }
        found.set(&cluster, Duty::Removed)?;
    } else {
        let volumes = block_on(cluster.volumes())?;
        if let Some(volume) = volumes.iter().find(|volume| found.devices.contains(&volume.device)) {
            bail!(
                "volume {} is on {part}, and can't be moved; delete it first",
                volume.spec().name
            );
        }
        found.check_can_go(&described)?;
        found.set(&cluster, Duty::Draining)?;
        found.remove_once_drained(&cluster)?;
    }
    say(format_args!("{part} is removed"))
}

impl Found {
    fn new(part: Part, described: &message::Cluster) -> Result<Self> {
        let standings = Standings::new(&described.nodes);
        let found = match part {
            Part::Node(node) => {
                described.nodes.iter().find(|it| it.record().id == node).map(|status| {
                    let devices = status.record().devices.iter().map(|device| device.id).collect();
                    Self { part, node, devices, is_working: status.is_up() }
                })
            }
            Part::Device(DeviceId(id)) => standings.0.get(&id).map(|it| Self {
                part,
                node: it.node,
                devices: vec![id],
                is_working: it.is_working,
            }),
        };
        found.with_context(|| format!("the cluster has no {part}; see `sluicefs status`"))
    }

    fn set(&self, cluster: &Cluster, duty: Duty) -> Result<()> {
        let device = if let Part::Device(id) = self.part { id.0 } else { 0 };
        change(
            cluster,
            ChangeDuty {
                node: self.node,
                device,
                duty: Some(duty.into()),
                maintenance_until: None,
            },
        )
    }

    /// A drain with nowhere to go would never end.
    fn check_can_go(&self, described: &message::Cluster) -> Result<()> {
        let (part, standings) = (self.part, Standings::new(&described.nodes));
        let staying =
            standings.0.iter().filter(|(id, it)| it.is_staying() && !self.devices.contains(id));
        let nodes = staying.map(|(_, it)| it.node).collect::<BTreeSet<_>>().len();
        for filesystem in &described.filesystems {
            let (name, protection) = (&filesystem.name, filesystem.protection.unwrap_or_default());
            ensure!(
                nodes >= protection.total_shards as usize,
                "without {part}, {nodes} nodes are too few for {name}'s protection {protection}; add another first"
            );
        }
        let loads = || described.nodes.iter().filter(|it| it.is_up()).flat_map(|it| &it.loads);
        let stays = |id: u64| {
            !self.devices.contains(&id) && standings.is(id, |it| it.is_working && !it.is_draining)
        };
        let moving: u64 = loads().filter(|it| !stays(it.id)).map(|it| it.used_bytes).sum();
        let room: u64 = loads().filter(|it| stays(it.id)).map(|it| it.free_bytes).sum();
        ensure!(
            moving <= room,
            "{} would have to move, and the others have room for {}; add a device first",
            size(moving),
            size(room)
        );
        let others =
            described.nodes.iter().filter(|it| !it.lost && it.record().duty() == Duty::Serving);
        let others = others.filter(|it| it.record().id != self.node).count();
        ensure!(
            matches!(part, Part::Device(_)) || others >= described.voters.len().min(3),
            "without {part}, {others} nodes are too few to keep the metadata safe; add another first"
        );
        Ok(())
    }

    /// A node that has not heard of its demotion can still win an election, and a leader is not removed.
    fn remove_once_drained(&self, cluster: &Cluster) -> Result<()> {
        loop {
            self.wait_until_drained(cluster)?;
            match self.set(cluster, Duty::Removed) {
                Err(error) if error.downcast_ref().and_then(Error::code) == Some(Code::Invalid) => {
                    notice(format_args!("{} leads again; waiting for it to step down", self.part));
                    std::thread::sleep(POLL_INTERVAL);
                }
                removed => return removed,
            }
        }
    }

    fn wait_until_drained(&self, cluster: &Cluster) -> Result<()> {
        for poll in 1.. {
            match self.left(cluster) {
                Ok(None) => break,
                Ok(Some(left)) if poll % POLLS_PER_NOTICE == 0 => {
                    notice(format_args!("{} still has {left}", self.part))
                }
                // Leaders change during a drain.
                Ok(Some(_)) => {}
                Err(error) if matches!(error.downcast_ref(), Some(Error::NoAnswer { .. })) => {
                    notice(error)
                }
                Err(error) => return Err(error),
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    /// What it still has, if anything.
    fn left(&self, cluster: &Cluster) -> Result<Option<String>> {
        let described = block_on(cluster.describe())?;
        let standings = Standings::new(&described.nodes);
        let is_cancelled =
            self.devices.iter().any(|&device| standings.is(device, |it| !it.is_draining));
        ensure!(!is_cancelled, "the drain of {} has been cancelled", self.part);
        let votes =
            |voters: &[u64]| matches!(self.part, Part::Node(node) if voters.contains(&node));
        let (mut shards, mut has_vote, mut is_retired) =
            (0, votes(&described.voters) || votes(&[described.leader]), true);
        for filesystem in &described.filesystems {
            let summary = block_on(cluster.summarize(FilesystemId(filesystem.id).into()))?;
            for set in &summary.sets {
                let is_here = |chunk: message::Chunk| {
                    chunk.holders(set.devices()).any(|it| self.devices.contains(&it.1))
                };
                shards += set
                    .shapes()
                    .filter(|(chunk, _)| is_here(*chunk))
                    .map(|(_, count)| count)
                    .sum::<u64>();
            }
            has_vote |= votes(&summary.voters) || votes(&[summary.leader]);
            is_retired &=
                self.devices.iter().all(|device| summary.retired_devices.contains(device));
        }
        Ok(match (is_retired, has_vote) {
            (false, _) => Some(format!("{shards} shards")),
            (true, true) => Some("a vote".into()),
            (true, false) => None,
        })
    }
}
