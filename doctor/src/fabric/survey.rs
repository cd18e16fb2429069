//! Measuring a whole cluster, one load at a time so that none disturbs another.

use std::net::SocketAddr;
use std::time::Duration;

use futures::executor::block_on;
use sluicefs_client::{Cluster, LinkError};
use sluicefs_fabric::{BlockError, HostOptions};
use sluicefs_proto::id::{DeviceId, GroupId};
use sluicefs_proto::message::bench::{Drive, Lend, Step};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{Bench, Done, Failure, Load, Measurement, Node, Scratch};
use sluicefs_proto::nvme::Nqn;

use super::load::{self, TimedHost};
use super::{End, Error, Row};

/// How long a scratch volume is borrowed for, besides the loads that it is to take.
const SPARE_TERM: Duration = Duration::from_secs(120);
/// RAM's is only a range of addresses.
const RAM_BYTES: u64 = 1 << 30;

/// What to measure.
pub struct Plan {
    /// Each is run from the client. Those with the most bytes outstanding run from nodes too.
    pub loads: Vec<Load>,
    /// If given, every device is measured too, on a scratch volume of this size.
    pub device_bytes: Option<u64>,
    /// Whether the client spins.
    pub spins: bool,
}

struct Survey<'a> {
    cluster: &'a Cluster,
    plan: &'a Plan,
    report: &'a mut dyn FnMut(Row),
}

/// Measures the links among the client and `nodes`, and perhaps their drives. `report` gets each row.
pub fn run(
    cluster: &Cluster,
    nodes: &[Node],
    plan: &Plan,
    report: &mut dyn FnMut(Row),
) -> Result<(), Error> {
    let mut survey = Survey { cluster, plan, report };
    for node in nodes {
        let others: Vec<&Node> = nodes.iter().filter(|other| other.id != node.id).collect();
        survey.measure(node, None, RAM_BYTES, &others)?;
        for device in node.devices.iter().filter(|_| plan.device_bytes.is_some()) {
            let size_bytes = plan.device_bytes.unwrap_or_default();
            survey.measure(node, Some(DeviceId(device.id)), size_bytes, &[node])?;
        }
    }
    Ok(())
}

impl Survey<'_> {
    fn measure(
        &mut self,
        node: &Node,
        device: Option<DeviceId>,
        size_bytes: u64,
        hosts: &[&Node],
    ) -> Result<(), Error> {
        let loads = &self.plan.loads;
        let size = |load: &Load| u64::from(load.block_bytes) * u64::from(load.depth);
        let largest = loads.iter().map(size).max();
        // Between nodes each direction is some node's read, so writes would only repeat them.
        let of_nodes =
            loads.iter().filter(|it| Some(size(it)) == largest && (device.is_some() || !it.writes));
        let by_nodes = of_nodes.flat_map(|load| hosts.iter().map(move |host| (Some(*host), load)));
        let runs: Vec<_> = loads.iter().map(|load| (None, load)).chain(by_nodes).collect();

        let busy: Duration =
            runs.iter().map(|(_, it)| Duration::from_millis(it.duration_ms.into())).sum();
        let term_s = (2 * busy + SPARE_TERM).as_secs().try_into().unwrap_or(u32::MAX);
        let lend = Step::Lend(Lend { device: device.unwrap_or_default().0, size_bytes, term_s });
        let scratch: Scratch = ask(self.cluster, node, lend)?;
        let filled = match device {
            Some(_) => connect(self.cluster, &scratch).and_then(|mut host| load::fill(&mut host)),
            None => Ok(()),
        };
        let outcome = filled.and_then(|()| {
            runs.into_iter().try_for_each(|(host, load)| {
                let outcome = match self.drive(host, &scratch, load) {
                    Err(error @ Error::Load(_)) => return Err(error),
                    outcome => outcome.map_err(|error| error.to_string()),
                };
                let (from, to) =
                    (host.map_or(End::Client, |it| End::Node(it.id)), End::Node(node.id));
                (self.report)(Row {
                    from,
                    to,
                    device,
                    transport: "tcp".into(),
                    load: *load,
                    outcome,
                });
                Ok(())
            })
        });
        // If this fails, the term ends.
        let _: Result<Done, _> = ask(self.cluster, node, Step::GiveBack(scratch.id));
        outcome
    }

    fn drive(
        &self,
        host: Option<&Node>,
        scratch: &Scratch,
        load: &Load,
    ) -> Result<Measurement, Error> {
        match host {
            None => load::run(&mut connect(self.cluster, scratch)?, load, self.plan.spins),
            Some(node) => {
                let drive = Drive { scratch: Some(scratch.clone()), load: Some(*load) };
                ask(self.cluster, node, Step::Drive(drive))
            }
        }
    }
}

fn ask<T: TryFrom<Answer, Error = Failure>>(
    cluster: &Cluster,
    node: &Node,
    step: Step,
) -> Result<T, Error> {
    let failed = |why: &dyn std::fmt::Display| Error::Node { node: node.id, why: why.to_string() };
    let address: SocketAddr = node.control_address.parse().map_err(|error| failed(&error))?;
    let ask = Ask::Bench(Bench { step: Some(step) });
    match block_on(cluster.environment().metadata.call(address, GroupId::CLUSTER, ask)) {
        Ok(answer) => {
            T::try_from(answer).map_err(|failure| failed(&sluicefs_client::Error::from(failure)))
        }
        Err(LinkError::Refused(failure)) => Err(Error::Cluster(failure.into())),
        Err(LinkError::Broken(why)) => Err(failed(&why)),
    }
}

pub(super) fn connect(cluster: &Cluster, scratch: &Scratch) -> Result<TimedHost, Error> {
    let described = block_on(cluster.describe())?;
    let node =
        described.nodes.into_iter().filter_map(|it| it.node).find(|it| it.id == scratch.node);
    let address = node.and_then(|node| node.fabric_address.parse().ok());
    let address = address.ok_or(BlockError::Invalid("the cluster has no such node"))?;
    let options = HostOptions { host_nqn: Nqn::new(&scratch.host_nqn), ..HostOptions::default() };
    Ok(TimedHost::connect(address, &scratch.nqn, 1, options)?)
}
