//! Joins a node's target and its control port to the node's part in a survey.

use std::sync::{Weak, mpsc};

use anyhow::Result;
use sluicefs_client::Cluster;
use sluicefs_doctor::fabric::node::{self, Lender, Request};
use sluicefs_proto::id::{DeviceId, NodeId};
use sluicefs_proto::message::Volume;
use sluicefs_target::Target;

use crate::commands::node::hold;

struct Lent(Weak<Target>);

impl Lender for Lent {
    fn lend(&self, device: Option<DeviceId>, volume: &Volume) -> Result<(), String> {
        let target = hold(&self.0);
        let device = device.or_else(|| Some(target.usage().first()?.id)).unwrap_or_default();
        target.put_volume(device, volume).map_err(|error| error.to_string())
    }

    fn take_back(&self, id: u64) {
        if let Err(error) = hold(&self.0).delete_volume(id) {
            tracing::warn!("a scratch volume stays until the node restarts: {error}");
        }
    }
}

pub fn start(
    cluster: Cluster,
    id: NodeId,
    target: Weak<Target>,
    requests: mpsc::Receiver<Request>,
) -> Result<()> {
    let serve = move || node::serve(&cluster, id, &Lent(target), &requests);
    Ok(std::thread::Builder::new().name("bench".into()).spawn(serve).map(drop)?)
}
