//! A benchmark's rows, as a table that grows while it runs, or as JSON at its end.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use serde::Serialize;
use sluicefs_doctor::fabric::{End, Finding, Row, findings};

use crate::config::Size;
use crate::text::{print_json, printable};

pub struct Report {
    is_json: bool,
    /// Each with its share of the baseline's speed, if it has one.
    rows: Vec<(Row, Option<f64>)>,
}

#[derive(Serialize)]
struct Json<'a> {
    rows: Vec<JsonRow<'a>>,
    slow: Vec<Finding>,
}

#[derive(Serialize)]
struct JsonRow<'a> {
    from: &'a End,
    to: &'a End,
    device: Option<String>,
    transport: &'a str,
    operation: &'static str,
    block_bytes: u32,
    depth: u32,
    iops: f64,
    bytes_per_second: f64,
    latency_us: Option<Latency>,
    of_baseline: Option<f64>,
    error: Option<&'a String>,
}

#[derive(Serialize)]
struct Latency {
    p50: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

impl Report {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, rows: Vec::new() }
    }

    pub fn add(&mut self, row: Row) {
        self.push(row, None);
    }

    pub fn add_beside(&mut self, row: Row, baseline: Row) {
        let share = row.iops() / baseline.iops();
        self.push(baseline, None);
        self.push(row, Some(share));
    }

    fn push(&mut self, row: Row, share: Option<f64>) {
        // The measuring goes on unheard, since it has scratch volumes to give back.
        if !self.is_json {
            let _ = print(&describe(&row, share), self.rows.is_empty());
        }
        self.rows.push((row, share));
    }

    pub fn finish(self) -> Result<()> {
        let rows: Vec<Row> = self.rows.iter().map(|(row, _)| row.clone()).collect();
        let is_cluster = rows.iter().any(|row| matches!(row.to, End::Node(_)));
        let slow = if is_cluster { findings(&rows) } else { Vec::new() };
        if self.is_json {
            let rows = self.rows.iter().map(|(row, share)| describe(row, *share)).collect();
            print_json(&Json { rows, slow })?;
        } else if is_cluster {
            let mut out = io::stdout().lock();
            writeln!(out)?;
            slow.iter().try_for_each(|finding| writeln!(out, "SLOW: {}", finding.text))?;
            if slow.is_empty() {
                writeln!(out, "nothing is less than half as fast as its like")?;
            }
        }
        let failed = rows.iter().filter(|row| row.outcome.is_err()).count();
        ensure!(failed == 0, "{failed} of the {} rows failed", rows.len());
        Ok(())
    }
}

fn describe(row: &Row, of_baseline: Option<f64>) -> JsonRow<'_> {
    let micros = |nanoseconds: u64| nanoseconds as f64 / 1e3;
    JsonRow {
        from: &row.from,
        to: &row.to,
        device: row.device.map(|device| device.to_string()),
        transport: &row.transport,
        operation: if row.load.writes { "write" } else { "read" },
        block_bytes: row.load.block_bytes,
        depth: row.load.depth,
        iops: row.iops(),
        bytes_per_second: row.throughput(),
        latency_us: row.outcome.as_ref().ok().map(|it| Latency {
            p50: micros(it.p50_ns),
            p99: micros(it.p99_ns),
            p999: micros(it.p999_ns),
            max: micros(it.max_ns),
        }),
        of_baseline,
        error: row.outcome.as_ref().err(),
    }
}

fn print(row: &JsonRow, with_heading: bool) -> io::Result<()> {
    let line = |[from, to, via, operation, block, depth]: [&str; 6], figures: &str| {
        writeln!(
            io::stdout(),
            "{from:8} {to:26} {via:6} {operation:5} {block:>6} {depth:>5} {figures}"
        )
    };
    if with_heading {
        let figures = "    MB/s      IOPS   p50 µs   p99 µs p99.9 µs";
        line(["FROM", "TO", "VIA", "OP", "BLOCK", "DEPTH"], figures)?;
    }
    let mut figures = match (&row.latency_us, row.error) {
        (Some(Latency { p50, p99, p999, .. }), _) => {
            format!(
                "{:8.1} {:9.0} {p50:8.1} {p99:8.1} {p999:8.1}",
                row.bytes_per_second / 1e6,
                row.iops
            )
        }
        (None, error) => {
            format!("failed: {}", printable(error.map_or(&[], |text| text.as_bytes())))
        }
    };
    figures
        .extend(row.of_baseline.map(|share| format!("  {:.0}% of the bare socket", share * 100.0)));
    let to = match (&row.device, row.to) {
        (Some(device), to) => format!("{to} {device}"),
        (None, to @ End::Node(_)) => format!("{to} RAM"),
        (None, to) => to.to_string(),
    };
    let (block, depth) = (Size(row.block_bytes.into()).to_string(), row.depth.to_string());
    line([&row.from.to_string(), &to, row.transport, row.operation, &block, &depth], &figures)
}
