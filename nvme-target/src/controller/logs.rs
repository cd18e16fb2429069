//! What the log pages say.

use std::sync::atomic::Ordering::Relaxed;

use sluicefs_proto::nvme::{
    DiscoveryEntry, DiscoveryHeader, HealthLog, Nqn, Status, admin_opcode, ascii_field, log_page,
    nvm_opcode,
};
use sluicefs_proto::volume::VOLUME_BLOCK_BYTES;
use zerocopy::{FromZeros, IntoBytes};

use super::shared::Controller;
use super::{Catalog, Subsystem};
use crate::volume::{Namespace, Tally};

/// The most that one command reads of a page. Anyone may ask a discovery controller.
pub(super) const MAX_LOG_BYTES: usize = 128 << 10;

const ERROR_ENTRY_BYTES: usize = 64;
const SUPPORTED: u32 = 1;
const CHANGES_BLOCKS: u32 = 1 << 1;

/// Up to `bytes` of the page from `offset`. What lies past its end is left out.
pub(super) fn read(
    catalog: &Catalog,
    controller: &Controller,
    page: u8,
    offset: u64,
    bytes: usize,
) -> Result<Vec<u8>, Status> {
    let offset = usize::try_from(offset).ok().filter(|offset| offset.is_multiple_of(4));
    let offset = offset.ok_or(Status::INVALID_FIELD)?;
    let whole = match (&controller.subsystem, page) {
        (Subsystem::Discovery, log_page::DISCOVERY) => {
            return discovery(catalog, &controller.host.nqn, offset, bytes);
        }
        // No failure has more to say than its status, so the one entry stays empty.
        (Subsystem::Volume(_), log_page::ERRORS) => vec![0; ERROR_ENTRY_BYTES],
        (Subsystem::Volume(export), log_page::HEALTH) => health(catalog, &export.namespace),
        (Subsystem::Volume(_), log_page::FIRMWARE) => firmware(),
        (Subsystem::Volume(_), log_page::EFFECTS) => effects(),
        _ => return Err(Status::INVALID_LOG_PAGE),
    };
    let rest = whole.get(offset..).ok_or(Status::INVALID_FIELD)?;
    Ok(rest[..rest.len().min(bytes)].to_vec())
}

/// Lists each volume that the host may use, at each port. Only the entries asked for are built.
fn discovery(
    catalog: &Catalog,
    host_nqn: &str,
    offset: usize,
    bytes: usize,
) -> Result<Vec<u8>, Status> {
    const ENTRY_BYTES: usize = size_of::<DiscoveryEntry>();
    let (generation, exports) = catalog.offered_to(host_nqn).ok_or(Status::NAMESPACE_NOT_READY)?;
    let count = exports.len() * catalog.ports.len();
    if offset > (count + 1) * ENTRY_BYTES {
        return Err(Status::INVALID_FIELD);
    }
    let mut header = DiscoveryHeader::new_zeroed();
    (header.generation, header.entries) = (generation.into(), (count as u64).into());
    let record = |place: usize| -> [u8; ENTRY_BYTES] {
        let Some(entry) = place.checked_sub(1) else { return zerocopy::transmute!(header) };
        let (export, port) = (entry / catalog.ports.len(), entry % catalog.ports.len());
        let nqn = Nqn::new(&exports[export].namespace.nqn).expect("a volume's name is short");
        let port_id = u16::try_from(port + 1).expect("a target has few ports");
        zerocopy::transmute!(DiscoveryEntry::new(nqn, port_id, catalog.ports[port]))
    };
    let records = (offset / ENTRY_BYTES..=count).flat_map(record);
    Ok(records.skip(offset % ENTRY_BYTES).take(bytes).collect())
}

/// The counts are since the target started. A volume has no temperature or wear of its own.
fn health(catalog: &Catalog, namespace: &Namespace) -> Vec<u8> {
    let units = |tally: &Tally| {
        let bytes = u128::from(tally.blocks.load(Relaxed)) * u128::from(VOLUME_BLOCK_BYTES);
        bytes.div_ceil(HealthLog::DATA_UNIT_BYTES.into()).into()
    };
    let mut log = HealthLog::new_zeroed();
    if catalog.devices.get(namespace.device).read().failed {
        log.critical_warning = HealthLog::DEGRADED;
    }
    log.available_spare = 100;
    (log.data_units_read, log.data_units_written) =
        (units(&namespace.reads), units(&namespace.writes));
    log.host_reads = u128::from(namespace.reads.commands.load(Relaxed)).into();
    log.host_writes = u128::from(namespace.writes.commands.load(Relaxed)).into();
    log.media_errors = u128::from(namespace.media_errors.load(Relaxed)).into();
    log.as_bytes().to_vec()
}

/// Slot one is active, and holds this release.
fn firmware() -> Vec<u8> {
    let mut page = vec![0; 512];
    page[0] = 1;
    page[8..16].copy_from_slice(&ascii_field::<8>(env!("CARGO_PKG_VERSION")));
    page
}

fn effects() -> Vec<u8> {
    use admin_opcode::{
        ABORT, ASYNC_EVENT_REQUEST, GET_FEATURES, GET_LOG_PAGE, IDENTIFY, KEEP_ALIVE, SET_FEATURES,
    };
    use nvm_opcode::{DATASET_MANAGEMENT, FLUSH, READ, WRITE, WRITE_ZEROES};

    let mut page = [[0; 256]; 4];
    let [admin, io, ..] = &mut page;
    for opcode in
        [GET_LOG_PAGE, IDENTIFY, ABORT, SET_FEATURES, GET_FEATURES, ASYNC_EVENT_REQUEST, KEEP_ALIVE]
    {
        admin[usize::from(opcode)] = SUPPORTED;
    }
    for opcode in [FLUSH, READ] {
        io[usize::from(opcode)] = SUPPORTED;
    }
    for opcode in [WRITE, WRITE_ZEROES, DATASET_MANAGEMENT] {
        io[usize::from(opcode)] = SUPPORTED | CHANGES_BLOCKS;
    }
    page.as_flattened().iter().flat_map(|dword| dword.to_le_bytes()).collect()
}
