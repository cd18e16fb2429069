//! A mount's metrics. They hold no name but the mount's own, and are served with no token.

use std::io;
use std::net::SocketAddr;

use axum::Router;
use axum::routing::get;
use prometheus_client::metrics::MetricType;
use sluicefs_client::{Caller, Filesystem};
use sluicefs_proto::message::Statistics;

use super::{Labels, Sheet, Value};
use crate::http;

/// Serves `/metrics` and `/healthz` until the process ends.
pub fn serve(
    address: SocketAddr,
    filesystem: Filesystem,
    name: &str,
    path: &str,
) -> io::Result<()> {
    let labels = vec![("filesystem", name.to_owned()), ("path", path.to_owned())];
    let scrape =
        move || std::future::ready(describe(&filesystem.statistics(&Caller::default()), &labels));
    http::serve(
        address,
        None,
        Router::new().route("/metrics", get(scrape)).route("/healthz", get(async || "ok\n")),
        |_| true,
    )
}

fn describe(counts: &Statistics, labels: &Labels) -> Sheet {
    let (mut sheet, traffic) = (Sheet::default(), counts.traffic.unwrap_or_default());
    for (name, help, count) in [
        ("mount_read_bytes", "What the kernel has read", counts.read_bytes),
        ("mount_written_bytes", "What programs have written", counts.written_bytes),
        ("mount_cache_read_bytes", "What the local tier has served", counts.local_bytes),
        ("mount_node_read_bytes", "What the nodes have served", traffic.read_bytes),
        ("mount_node_written_bytes", "The file data that they have stored", traffic.written_bytes),
        ("mount_queries", "Questions to the metadata's leader", counts.queries),
    ] {
        sheet.counter(name, help, labels, count);
    }
    sheet.seconds("mount_query_seconds", "The time that those took", labels, counts.query_ns);
    // A class holds the reads that took from one power of two of microseconds to the next.
    let bounds = (1..counts.read_times.len())
        .map(|class| (1_u64 << class) as f64 / 1e6)
        .chain([f64::INFINITY]);
    let times = Value::Histogram {
        sum: counts.read_ns as f64 / 1e9,
        buckets: bounds.zip(counts.read_times.iter().copied()).collect(),
    };
    sheet.add(
        ("mount_read_seconds", "The time that each read took", MetricType::Histogram),
        labels,
        times,
    );
    if let Some(backlog) = &counts.backlog {
        sheet.gauge("mount_undrained_bytes", "What is only on this host", labels, backlog.bytes);
        sheet.gauge(
            "mount_undrained_limit_bytes",
            "Writers wait at this much",
            labels,
            backlog.limit_bytes,
        );
        sheet.gauge(
            "mount_drain_failing",
            "Whether the last try to drain failed",
            labels,
            u64::from(!backlog.fault.is_empty()),
        );
        sheet.counter("mount_drained_bytes", "What has drained", labels, backlog.drained_bytes);
    }
    sheet
}
