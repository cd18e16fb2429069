//! What Identify says about the controller and its namespaces.

use sluicefs_proto::nvme::{
    DescriptorList, IDENTIFY_BYTES, Identify, IdentifyController, IdentifyNamespace,
    MAX_TRANSFER_BYTES, NamespaceList, Nqn, SHARD_SUBSYSTEM_NQN, Status, VERSION_1_3, ascii_field,
    device_uuid,
};
use zerocopy::{FromZeros, transmute};

use super::Subsystem;
use super::admin::EVENT_REQUESTS;
use crate::DeviceUsage;
use crate::device::BLOCK_BYTES;

const SEVERAL_CONTROLLERS: u8 = 1 << 1;
const LONG_HOST_IDS: u32 = 1;
const TRAFFIC_KEEPS_ALIVE: u32 = 1 << 6;
const IO_CONTROLLER: u8 = 1;
const ONE_READ_ONLY_FIRMWARE_SLOT: u8 = 1 | 1 << 1;
const SHARED_NAMESPACE: u8 = 1;

/// In units of 100 ms. Timers are checked four times a second.
const KEEP_ALIVE_GRANULARITY: u16 = 5;

pub(super) fn structure(
    subsystem: &Subsystem,
    controller_id: u16,
    what: Identify,
) -> Result<Box<[u8; IDENTIFY_BYTES]>, Status> {
    let device = |nsid| {
        let index = subsystem.device_index(nsid).ok_or(Status::INVALID_NAMESPACE)?;
        Ok::<_, Status>(subsystem.devices[usize::from(index)].read())
    };
    Ok(Box::new(match what {
        Identify::Controller => transmute!(controller(subsystem, controller_id)),
        Identify::Namespace { nsid } => transmute!(namespace(device(nsid)?)),
        Identify::ActiveNamespaces { after } => {
            transmute!(NamespaceList::new((1..=subsystem.namespaces()).filter(|&id| id > after)))
        }
        Identify::Descriptors { nsid } => {
            transmute!(DescriptorList::with_uuid(device_uuid(device(nsid)?.id)))
        }
    }))
}

fn exponent(power_of_two: usize) -> u8 {
    u8::try_from(power_of_two.ilog2()).expect("an exponent is below 64")
}

fn controller(subsystem: &Subsystem, id: u16) -> IdentifyController {
    let serial = subsystem.devices.first().map(|device| device.read().id).unwrap_or_default();
    let mut data = IdentifyController::new_zeroed();
    data.sn = ascii_field(&serial.to_string());
    data.mn = ascii_field("SluiceFS shards");
    data.fr = ascii_field(env!("CARGO_PKG_VERSION"));
    data.cmic = SEVERAL_CONTROLLERS;
    data.mdts = exponent(MAX_TRANSFER_BYTES.next_power_of_two() / BLOCK_BYTES);
    data.cntlid = id.into();
    data.ver = VERSION_1_3.into();
    data.ctratt = (LONG_HOST_IDS | TRAFFIC_KEEPS_ALIVE).into();
    data.cntrltype = IO_CONTROLLER;
    data.aerl = EVENT_REQUESTS - 1;
    data.frmw = ONE_READ_ONLY_FIRMWARE_SLOT;
    data.kas = KEEP_ALIVE_GRANULARITY.into();
    data.sqes = IdentifyController::SQES;
    data.cqes = IdentifyController::CQES;
    data.maxcmd = subsystem.queue.queue_entries.into();
    data.nn = subsystem.namespaces().into();
    data.sgls = IdentifyController::SGLS_TCP.into();
    data.subnqn = Nqn::new(SHARD_SUBSYSTEM_NQN).expect("the name is valid");
    data.set_in_capsule_bytes(subsystem.queue.in_capsule_bytes);
    data.iorcsz = 1.into();
    data.msdbd = 1;
    data
}

fn namespace(usage: DeviceUsage) -> IdentifyNamespace {
    let mut data = IdentifyNamespace::new_zeroed();
    data.nsze = (usage.capacity_bytes / BLOCK_BYTES as u64).into();
    data.ncap = data.nsze;
    data.nuse = (usage.used_bytes / BLOCK_BYTES as u64).into();
    data.nmic = SHARED_NAMESPACE;
    data.lbaf[0].lbads = exponent(BLOCK_BYTES);
    data
}
