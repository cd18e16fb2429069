//! A report's figures as tables of text, for a terminal and a page alike.

use bytesize::ByteSize;

use super::report::percent;
use super::{Cause, Report};

/// Its first row is its heading.
pub struct Table {
    /// What it shows.
    pub title: &'static str,
    /// Each has as many cells as the first.
    pub rows: Vec<Vec<String>>,
}

fn table<const N: usize>(
    title: &'static str,
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Table {
    Table {
        title,
        rows: [heading.map(String::from)].into_iter().chain(rows).map(Vec::from).collect(),
    }
}

fn megabytes(bytes: f64) -> String {
    format!("{:.1}", bytes / 1e6)
}

fn milliseconds(seconds: f64) -> String {
    format!("{:.2}", seconds * 1e3)
}

fn or_dash(cell: Option<String>) -> String {
    cell.unwrap_or_else(|| "-".into())
}

impl Report {
    /// What was read, and how, on a line each.
    pub fn setting(&self) -> [String; 2] {
        let Self { job, survey, .. } = self;
        let size = |bytes| ByteSize(bytes).display().iec();
        let (first, kind) =
            (if survey.is_whole { "" } else { "the first " }, &self.storage.file_system);
        let skipped = if survey.skipped > 0 {
            format!("; {} could not be looked at", survey.skipped)
        } else {
            String::new()
        };
        [
            format!(
                "{} on {kind}: {first}{} files of {}, with a median of {}{skipped}",
                self.path,
                survey.files,
                size(survey.bytes),
                size(survey.median_bytes)
            ),
            format!(
                "steps of {} ms, batches of {}, {} worker{}, {} ms to decode a sample; {:.1} steps a second on synthetic data",
                job.step_seconds * 1e3,
                job.batch,
                job.workers,
                if job.workers == 1 { "" } else { "s" },
                job.decode_seconds * 1e3,
                self.synthetic_steps_per_second
            ),
        ]
    }

    /// Those that have any rows.
    pub fn tables(&self) -> Vec<Table> {
        let epochs = self.named_epochs().map(|(name, it)| {
            let written =
                it.storage.written_bytes.map(|bytes| megabytes(bytes as f64 / it.seconds));
            [
                name,
                percent(it.ratio),
                it.waits_seconds.len().to_string(),
                milliseconds(it.mean_wait_seconds()),
                megabytes(it.bytes_per_second()),
                or_dash(it.cache_hit_ratio().map(percent)),
                or_dash(written),
                percent(it.cpu_busy),
            ]
        });
        let servers = self.servers.iter().map(|it| {
            [
                it.node.to_string(),
                format!("{:.2}", it.cores),
                megabytes(it.read_bytes_per_second),
                megabytes(it.written_bytes_per_second),
                milliseconds(it.get_seconds),
            ]
        });
        let drives = self.drives.iter().map(|it| {
            [
                it.mount_point.clone(),
                it.device.clone(),
                it.file_system.clone(),
                it.scheduler.clone(),
                format!("{} KiB", it.read_ahead_kib),
            ]
        });
        let fleet = self.fleet.iter().map(|it| {
            [
                it.host.clone(),
                percent(it.ratio),
                megabytes(it.bytes_per_second),
                or_dash(it.cause.map(Cause::name).map(String::from)),
            ]
        });
        let changes = self.comparison.iter().flat_map(|it| &it.changes).map(|it| {
            [
                it.what.clone(),
                format!("{:.1}", it.before),
                format!("{:.1}", it.now),
                if it.has_regressed { "REGRESSED" } else { "" }.into(),
            ]
        });
        let is_alike = self.comparison.as_ref().is_some_and(|it| it.is_alike);
        let mut tables = vec![
            table(
                "Epochs",
                [
                    "",
                    "of synthetic",
                    "steps",
                    "wait ms",
                    "read MB/s",
                    "cache hits",
                    "written MB/s",
                    "cores busy",
                ],
                epochs,
            ),
            table(
                "The nodes meanwhile",
                ["node", "cores", "read MB/s", "written MB/s", "ms a get"],
                servers,
            ),
            table(
                "Local drives",
                ["mounted on", "device", "file system", "scheduler", "read-ahead"],
                drives,
            ),
            table("Hosts", ["host", "of synthetic", "read MB/s", "cause"], fleet),
            table(
                if is_alike {
                    "Beside the baseline"
                } else {
                    "Beside a baseline with other settings"
                },
                ["", "before", "now", ""],
                changes,
            ),
        ];
        tables.retain(|table| table.rows.len() > 1);
        tables
    }

    /// What could be set better on the local drives.
    pub fn advice(&self) -> impl Iterator<Item = String> {
        self.drives.iter().flat_map(|drive| {
            drive.advice.iter().map(|advice| format!("{}: {advice}", drive.mount_point))
        })
    }
}
