//! Measuring a whole cluster, one load at a time so that none disturbs another.

use std::net::SocketAddr;
use std::time::Duration;

use futures::executor::block_on;
use sluicefs_client::{Cluster, LinkError};
use sluicefs_fabric::{HostOptions, TransportChoice};
use sluicefs_proto::id::{DeviceId, GroupId};
use sluicefs_proto::message::bench::{Drive, Lend, Step};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{Bench, Done, Failure, Load, Measurement, Node, Scratch};
use sluicefs_proto::nvme::{Nqn, Port, Transport};

use super::load::{self, TimedHost};
use super::{End, Error, Row, outstanding_bytes};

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
    /// Only this one, if given. Otherwise every port of each node is measured.
    pub transport: Option<Transport>,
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
        let largest = loads.iter().map(outstanding_bytes).max();
        // Between nodes each direction is some node's read, so writes would only repeat them.
        let of_nodes = loads.iter().filter(|it| {
            Some(outstanding_bytes(it)) == largest && (device.is_some() || !it.writes)
        });
        let by_nodes = of_nodes.flat_map(|load| hosts.iter().map(move |host| (Some(*host), load)));
        let drivers = loads.iter().map(|load| (None, load)).chain(by_nodes);
        let mut ways = ways(node, self.plan.transport)?;
        // A drive is as fast through any port.
        ways.truncate(if device.is_some() { 1 } else { usize::MAX });
        let runs: Vec<_> = ways
            .iter()
            .flat_map(|way| drivers.clone().map(move |(host, load)| (way, host, load)))
            .collect();

        let busy: Duration =
            runs.iter().map(|(.., it)| Duration::from_millis(it.duration_ms.into())).sum();
        let term_s = (2 * busy + SPARE_TERM).as_secs().try_into().unwrap_or(u32::MAX);
        let lend = Step::Lend(Lend { device: device.unwrap_or_default().0, size_bytes, term_s });
        let scratch: Scratch = ask(self.cluster, node, lend)?;
        let filled = match device {
            Some(_) => connect(ways[0].0, &scratch).and_then(|mut host| load::fill(&mut host)),
            None => Ok(()),
        };
        let outcome = filled.and_then(|()| {
            runs.into_iter().try_for_each(|((port, name), host, load)| {
                let outcome = match self.drive(host, *port, &scratch, load) {
                    Err(error @ Error::Load(_)) => return Err(error),
                    outcome => outcome.map_err(|error| error.to_string()),
                };
                let (from, to) =
                    (host.map_or(End::Client, |it| End::Node(it.id)), End::Node(node.id));
                (self.report)(Row {
                    from,
                    to,
                    device,
                    transport: name.clone(),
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
        port: Port,
        scratch: &Scratch,
        load: &Load,
    ) -> Result<Measurement, Error> {
        match host {
            None => load::run(&mut connect(port, scratch)?, load, self.plan.spins),
            Some(node) => {
                let drive = Drive {
                    scratch: Some(scratch.clone()),
                    load: Some(*load),
                    port: port.to_string(),
                };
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

/// The node's ports, each named by its transport and, from the second NIC on, its NIC's number.
fn ways(node: &Node, only: Option<Transport>) -> Result<Vec<(Port, String)>, Error> {
    let ports = node.ports.iter().filter_map(|port| Port::parse(port));
    let mut ways = Vec::<(Port, String)>::new();
    for port in ports.filter(|port| only.is_none_or(|only| only == port.transport)) {
        let name = match ways.iter().filter(|(other, _)| other.transport == port.transport).count()
        {
            0 => port.transport.to_string(),
            earlier => format!("{}/{}", port.transport, earlier + 1),
        };
        ways.push((port, name));
    }
    let none = || Error::Node { node: node.id, why: "it has no port for that --transport".into() };
    Some(ways).filter(|ways| !ways.is_empty()).ok_or_else(none)
}

pub(super) fn connect(port: Port, scratch: &Scratch) -> Result<TimedHost, Error> {
    let transport = match port.transport {
        Transport::Rdma => TransportChoice::Rdma,
        Transport::Tcp => TransportChoice::Tcp,
    };
    let host_nqn = Nqn::new(&scratch.host_nqn);
    let options = HostOptions { host_nqn, transport, ..HostOptions::default() };
    Ok(TimedHost::connect(port.address, &scratch.nqn, 1, options)?)
}
