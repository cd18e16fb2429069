//! A node's part in a survey: it lends scratch volumes, and puts loads on other nodes'.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use futures::executor::block_on;
use sluicefs_client::Cluster;
use sluicefs_proto::id::{DeviceId, NodeId};
use sluicefs_proto::message::bench::{Drive, Lend, Step};
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{Access, Backing, Bench, Code, Done, Failure, Scratch, Volume};
use sluicefs_proto::nvme::Port;
use sluicefs_proto::volume::SCRATCH_NQN_PREFIX;

use super::{load, survey};

/// A client gives a node up after 10 s without an answer.
pub const MAX_DURATION: Duration = Duration::from_secs(5);
const MAX_TERM: Duration = Duration::from_secs(3600);
const MAX_LENT: usize = 16;

/// The node's target.
pub trait Lender {
    /// Serves a volume that is not stored, on that device or in RAM.
    fn lend(&self, device: Option<DeviceId>, volume: &Volume) -> Result<(), String>;
    /// Frees it.
    fn take_back(&self, id: u64);
}

/// A request, and where its answer goes.
pub type Request = (Bench, Box<dyn FnOnce(Answer) + Send>);

/// Answers one request at a time, until their sender is dropped.
pub fn serve(cluster: &Cluster, node: NodeId, lender: &impl Lender, requests: &Receiver<Request>) {
    let mut lent = BTreeMap::<u64, Instant>::new();
    loop {
        let due =
            lent.values().min().map_or(Duration::MAX, |end| end.duration_since(Instant::now()));
        let request = requests.recv_timeout(due);
        lent.extract_if(.., |_, end| *end <= Instant::now())
            .for_each(|(id, _)| lender.take_back(id));
        let (bench, reply) = match request {
            Ok(request) => request,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        let answer = match bench.step {
            Some(Step::Lend(_)) if lent.len() >= MAX_LENT => {
                Err("it has lent all the scratch volumes that it may; try again later".into())
            }
            Some(Step::Lend(ask)) => lend(lender, node, &ask).map(|scratch| {
                let term = MAX_TERM.min(Duration::from_secs(ask.term_s.into()));
                lent.insert(scratch.id, Instant::now() + term);
                Answer::Scratch(scratch)
            }),
            Some(Step::GiveBack(id)) => {
                // Only what was lent is taken, so no id can name a stored volume.
                lent.remove(&id).inspect(|_| lender.take_back(id));
                Ok(Answer::Done(Done {}))
            }
            Some(Step::Drive(ask)) => drive(cluster, node, ask),
            None => Ok(Code::Unsupported.into()),
        };
        reply(answer.unwrap_or_else(|why| Answer::Failure(Failure::new(Code::Invalid, why))));
    }
}

fn lend(lender: &impl Lender, node: NodeId, ask: &Lend) -> Result<Scratch, String> {
    let random = || getrandom::u64().map_err(|error| error.to_string());
    let (id, host_nqn) = (random()?, format!("{SCRATCH_NQN_PREFIX}{:x}{:x}", random()?, random()?));
    let device = Some(DeviceId(ask.device)).filter(|_| ask.device != 0);
    let volume = Volume {
        id,
        name: format!("{id:x}"),
        size_bytes: ask.size_bytes,
        access: Some(Access { hosts: vec![host_nqn.clone()], ..Access::default() }),
        backing: if device.is_some() { Backing::Scratch } else { Backing::Nothing }.into(),
    };
    lender.lend(device, &volume)?;
    Ok(Scratch { id, node: node.0, nqn: volume.nqn(), host_nqn })
}

/// It takes only a scratch volume at a node's port, so nobody can aim a node at anything else.
fn drive(
    cluster: &Cluster,
    own: NodeId,
    Drive { scratch, load, port }: Drive,
) -> Result<Answer, String> {
    let (scratch, load) = scratch.zip(load).ok_or("it names no volume or no load")?;
    if !scratch.nqn.starts_with(SCRATCH_NQN_PREFIX) {
        return Err("a node measures only scratch volumes".into());
    } else if Duration::from_millis(load.duration_ms.into()) > MAX_DURATION {
        return Err(format!("a node measures for at most {MAX_DURATION:?} at a time"));
    }
    let nodes = block_on(cluster.describe()).map_err(|error| error.to_string())?.nodes;
    let is_known =
        nodes.iter().flat_map(|status| &status.node).any(|node| node.ports.contains(&port));
    let port = Port::parse(&port).filter(|_| is_known).ok_or("no node has that port")?;
    let measured = survey::connect(cluster, port, &scratch, scratch.node != own.0)
        .and_then(|mut host| load::run(&mut host, &load, false));
    measured.map(Answer::Measurement).map_err(|error| error.to_string())
}
