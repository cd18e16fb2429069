//! Measuring a whole cluster, one load at a time so that none disturbs another.

use std::net::SocketAddr;
use std::time::Duration;

use futures::executor::block_on;
use sluicefs_client::{Cluster, LinkError, Options};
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
/// In bytes a second. A term allows for filling a device's at this speed.
const SLOWEST_FILL: u64 = 50 << 20;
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

/// One row to be measured. With no host, it is the client's.
#[derive(Clone, Copy)]
struct Run<'a> {
    host: Option<&'a Node>,
    way: &'a (Port, String),
    load: &'a Load,
}

impl Survey<'_> {
    /// A node or a drive that fails gives rows that say so, and the survey goes on.
    fn measure(
        &mut self,
        node: &Node,
        device: Option<DeviceId>,
        size_bytes: u64,
        hosts: &[&Node],
    ) -> Result<(), Error> {
        let ways = ways(node, self.plan.transport)?;
        let runs = self.runs(&ways, device.is_some(), hosts);
        let Some(&first) = runs.first() else { return Ok(()) };
        let (cluster, spins, report) = (self.cluster, self.plan.spins, &mut self.report);
        let mut note = |Run { host, way, load }: Run, outcome: Result<Measurement, Error>| {
            let outcome = match outcome {
                Err(error @ (Error::Load(_) | Error::Cluster(_))) => return Err(error),
                outcome => outcome.map_err(|error| error.to_string()),
            };
            let (from, to) = (host.map_or(End::Client, |it| End::Node(it.id)), End::Node(node.id));
            report(Row { from, to, device, transport: way.1.clone(), load: *load, outcome });
            Ok(())
        };

        let busy: Duration =
            runs.iter().map(|run| Duration::from_millis(run.load.duration_ms.into())).sum();
        let filling = Duration::from_secs(device.map_or(0, |_| size_bytes / SLOWEST_FILL));
        let term_s = (2 * busy + filling + SPARE_TERM).as_secs().try_into().unwrap_or(u32::MAX);
        let lend = Step::Lend(Lend { device: device.unwrap_or_default().0, size_bytes, term_s });
        let scratch: Scratch = match ask(cluster, node, lend) {
            Ok(scratch) => scratch,
            Err(error) => return note(first, Err(error)),
        };
        let fill = |_| load::fill(&mut connect(cluster, first.way.0, &scratch, true)?);
        let outcome = match device.map_or(Ok(()), fill) {
            Ok(()) => {
                runs.iter().try_for_each(|&run| note(run, drive(cluster, run, &scratch, spins)))
            }
            // Blocks that were never written would read too fast.
            Err(error) => note(first, Err(error)),
        };
        // If this fails, the term ends.
        let _: Result<Done, _> = ask(cluster, node, Step::GiveBack(scratch.id));
        outcome
    }

    /// RAM is measured through every port, and a device through each host's best.
    fn runs<'a>(
        &self,
        ways: &'a [(Port, String)],
        is_device: bool,
        hosts: &[&'a Node],
    ) -> Vec<Run<'a>>
    where
        Self: 'a,
    {
        let loads = &self.plan.loads;
        let largest = loads.iter().map(outstanding_bytes).max();
        // Between nodes each direction is some node's read, so writes would only repeat them.
        let of_nodes = loads
            .iter()
            .filter(|it| Some(outstanding_bytes(it)) == largest && (is_device || !it.writes));
        let by_nodes = of_nodes.flat_map(|load| hosts.iter().map(move |host| (Some(*host), load)));
        let drivers = loads.iter().map(|load| (None, load)).chain(by_nodes);
        let choice = self.cluster.options().transport;
        let may_use = |host: Option<&Node>, port: Port| {
            host.is_some() || self.plan.transport.is_some() || choice.allows(port).unwrap_or(false)
        };
        let best = |host| {
            let usable = ways.iter().map(|way| way.0).filter(|&port| may_use(host, port));
            usable.min_by_key(|port| port.transport)
        };
        let all = ways
            .iter()
            .flat_map(|way| drivers.clone().map(move |(host, load)| Run { host, way, load }));
        all.filter(
            |&Run { host, way: &(port, _), .. }| {
                if is_device { best(host) == Some(port) } else { may_use(host, port) }
            },
        )
        .collect()
    }
}

fn drive(
    cluster: &Cluster,
    run: Run,
    scratch: &Scratch,
    spins: bool,
) -> Result<Measurement, Error> {
    let Run { host, way: &(port, _), load } = run;
    let Some(node) = host else {
        return load::run(&mut connect(cluster, port, scratch, true)?, load, spins);
    };
    let (scratch, port) = (Some(scratch.clone()), port.to_string());
    ask(cluster, node, Step::Drive(Drive { scratch, load: Some(*load), port }))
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

/// With the traffic class that jobs use, and their digests unless `crosses_a_link` is false.
pub(super) fn connect(
    cluster: &Cluster,
    port: Port,
    scratch: &Scratch,
    crosses_a_link: bool,
) -> Result<TimedHost, Error> {
    let transport = match port.transport {
        Transport::Rdma => TransportChoice::Rdma,
        Transport::Tcp => TransportChoice::Tcp,
    };
    let host_nqn = Nqn::new(&scratch.host_nqn);
    let Options { traffic_class, digests, .. } = *cluster.options();
    let digests = digests && crosses_a_link;
    let options =
        HostOptions { host_nqn, transport, traffic_class, digests, ..HostOptions::default() };
    Ok(TimedHost::connect(port.address, &scratch.nqn, 1, options)?)
}
