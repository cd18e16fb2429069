//! A node's metrics: of itself, and of the cluster as it finds it.

use sluicefs_proto::id::DeviceId;
use sluicefs_proto::message::NodeReport;

use super::Sheet;
use crate::status::Status;

/// `status` is absent if the cluster gave no answer.
pub fn describe(report: &NodeReport, status: Option<&Status>) -> Sheet {
    let (mut sheet, node) = (Sheet::default(), report.node.clone().unwrap_or_default());
    let (own, vitals) = (vec![("node", node.id.to_string())], report.vitals.unwrap_or_default());
    let version = report.program.as_ref().map(|it| it.version.clone()).unwrap_or_default();
    sheet.gauge(
        "node_version",
        "One, with the version as a label",
        &[own.clone(), vec![("version", version)]].concat(),
        1,
    );
    sheet.gauge(
        "node_has_quorum",
        "Whether the cluster's group answers this node",
        &own,
        u64::from(status.is_some()),
    );
    sheet.gauge(
        "node_metadata_full",
        "Whether its metadata disk is down to its reserve",
        &own,
        u64::from(vitals.metadata_full),
    );
    sheet.gauge(
        "node_led_filesystems",
        "The filesystems that it leads",
        &own,
        report.led.len() as u64,
    );
    sheet.seconds("node_cpu_seconds", "Its time on cores", &own, vitals.cpu_ns);
    sheet.counter("node_repaired_bytes", "What its repairs have put", &own, vitals.repaired_bytes);
    sheet.counter("node_scrubbed_bytes", "What its scrub has read", &own, vitals.scrubbed_bytes);
    sheet.counter(
        "node_compacted_bytes",
        "What its compaction has copied",
        &own,
        vitals.compacted_bytes,
    );
    sheet.counter(
        "node_mended_shards",
        "The bad shards that it has put again",
        &own,
        vitals.mended_shards,
    );
    for (device, load) in node.devices.iter().zip(&report.loads) {
        let names =
            vec![("device", DeviceId(device.id).to_string()), ("path", device.path.clone())];
        let (labels, traffic) = ([own.clone(), names].concat(), load.traffic.unwrap_or_default());
        sheet.gauge("device_capacity_bytes", "Its size", &labels, device.capacity_bytes);
        sheet.gauge(
            "device_used_bytes",
            "What its shards and volumes take",
            &labels,
            load.used_bytes,
        );
        sheet.gauge(
            "device_free_bytes",
            "What clients may yet put there",
            &labels,
            load.free_bytes,
        );
        sheet.gauge("device_failed", "Whether it has failed", &labels, u64::from(load.failed));
        sheet.counter(
            "device_reads",
            "The reads of shards that it has served",
            &labels,
            traffic.gets,
        );
        sheet.seconds("device_read_seconds", "The time that those took", &labels, traffic.get_ns);
        sheet.counter("device_read_bytes", "Their bytes", &labels, traffic.read_bytes);
        sheet.counter(
            "device_written_bytes",
            "The bytes of shards put there",
            &labels,
            traffic.written_bytes,
        );
        let health = load.drive.as_ref().and_then(|drive| drive.health.as_ref());
        sheet.gauge(
            "device_wear_percent",
            "Under the userspace driver only",
            &labels,
            health.map(|it| it.wear_percent.into()),
        );
        sheet.gauge(
            "device_media_errors",
            "Under the userspace driver only",
            &labels,
            health.map(|it| it.media_errors),
        );
    }
    status.inspect(|status| add_cluster(&mut sheet, status));
    sheet
}

fn add_cluster(sheet: &mut Sheet, status: &Status) {
    for node in &status.nodes {
        let labels = vec![("member", node.id.to_string())];
        sheet.gauge(
            "member_up",
            "Whether the cluster's leader hears from that node",
            &labels,
            u64::from(node.up),
        );
        sheet.gauge(
            "member_in_maintenance",
            "Whether it may be down",
            &labels,
            u64::from(node.maintenance_until.is_some()),
        );
    }
    for it in &status.filesystems {
        let labels = vec![("filesystem", it.name.clone())];
        sheet.gauge(
            "filesystem_has_quorum",
            "Whether its group answers",
            &labels,
            u64::from(it.leader.is_some()),
        );
        for (name, help, value) in [
            ("filesystem_bytes", "Its file data", it.bytes),
            ("filesystem_files", "Its files, folders and links", it.files),
            ("filesystem_quota_bytes", "Absent if it has none", it.quota_bytes),
            ("filesystem_quota_files", "Absent if it has none", it.quota_files),
            (
                "filesystem_undrained_bytes",
                "What is only on hosts that write back",
                it.undrained_bytes,
            ),
            (
                "filesystem_degraded_chunks",
                "Those with a shard that is missing or on a node that is down",
                it.degraded_chunks,
            ),
            (
                "filesystem_unreadable_chunks",
                "Those with too few shards to be read",
                it.unreadable_chunks,
            ),
            ("filesystem_misplaced_chunks", "Those that have yet to move", it.misplaced_chunks),
            (
                "filesystem_spare_failures",
                "How many more nodes it can lose",
                it.spare_failures.map(u64::from),
            ),
        ] {
            sheet.gauge(name, help, &labels, value);
        }
    }
}
