//! Naming what is slow. Each link and drive is held to its like in the same run, so a cluster that
//! is slow all over has no finding.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{End, Row, outstanding_bytes};

/// Something is slow if it reaches less than this part of the others' median.
const SLOW: f64 = 0.5;

/// Something that is much slower than its like.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    /// `link`, `path` or `drive`.
    pub kind: &'static str,
    /// Whose link or drive it is, or where the path starts.
    pub at: End,
    /// One line for a person.
    pub text: String,
}

/// Bytes a second from a sender to a receiver.
type Flows<'a> = BTreeMap<(&'a End, &'a End), f64>;

/// Judges by the rows with the most bytes outstanding, which are bound by speed and not by latency.
pub fn findings(rows: &[Row]) -> Vec<Finding> {
    let size = |row: &Row| outstanding_bytes(&row.load);
    let largest = rows.iter().map(size).max();
    let (drives, links): (Vec<&Row>, _) =
        rows.iter().filter(|row| Some(size(row)) == largest).partition(|row| row.device.is_some());
    let transports: BTreeSet<&str> = links.iter().map(|row| row.transport.as_str()).collect();
    let mut found = Vec::new();
    for transport in transports {
        let mut flows = Flows::new();
        for row in links.iter().filter(|row| row.transport == transport) {
            let ends = if row.load.writes { (&row.from, &row.to) } else { (&row.to, &row.from) };
            let best = flows.entry(ends).or_default();
            *best = best.max(row.throughput());
        }
        found.extend(slow_links(&flows, transport));
    }
    found.extend(slow_drives(&drives));
    found
}

/// The upper one, since a slow thing's own figures may be among them.
fn median(speeds: impl Iterator<Item = f64>) -> Option<f64> {
    let mut speeds: Vec<f64> = speeds.collect();
    speeds.sort_by(f64::total_cmp);
    speeds.get(speeds.len() / 2).copied()
}

fn against(speed: f64, usual: f64) -> String {
    format!("{:.0} MB/s, where the others reach {:.0}", speed / 1e6, usual / 1e6)
}

/// A link is to blame if all that crosses it in one direction is slow. Other slow flows are paths.
fn slow_links(flows: &Flows, transport: &str) -> Vec<Finding> {
    let (mut found, mut unexplained) = (Vec::new(), flows.clone());
    for end in flows.keys().flat_map(|&(one, other)| [one, other]).collect::<BTreeSet<_>>() {
        let elsewhere = flows.iter().filter(|((one, other), _)| *one != end && *other != end);
        let Some(usual) = median(elsewhere.map(|(_, speed)| *speed)) else { continue };
        for (verb, sends) in [("sends", true), ("receives", false)] {
            let crosses = |ends: &(&End, &End)| end == if sends { ends.0 } else { ends.1 };
            let speeds = flows.iter().filter(|(ends, _)| crosses(ends)).map(|(_, speed)| *speed);
            if let Some(best) = speeds.reduce(f64::max).filter(|best| *best < usual * SLOW) {
                let text = format!("{end}'s link {verb} {} ({transport})", against(best, usual));
                found.push(Finding { kind: "link", at: end.clone(), text });
                unexplained.retain(|ends, _| !crosses(ends));
            }
        }
    }
    let usual = median(unexplained.values().copied()).unwrap_or(0.0);
    for ((from, to), speed) in unexplained.into_iter().filter(|(_, speed)| *speed < usual * SLOW) {
        let text =
            format!("the path from {from} to {to} carries {} ({transport})", against(speed, usual));
        found.push(Finding { kind: "path", at: from.clone(), text });
    }
    found
}

/// By what each node measured on its own drives, which no link can have slowed.
fn slow_drives(rows: &[&Row]) -> Vec<Finding> {
    let own = || rows.iter().filter(|row| row.from == row.to);
    let judge = |row: &&Row| {
        let alike = own().filter(|other| {
            (other.load.writes, &other.transport) == (row.load.writes, &row.transport)
                && other.device != row.device
        });
        let usual = median(alike.map(|other| other.throughput()))?;
        let verb = if row.load.writes { "writes" } else { "reads" };
        let text = format!(
            "{}'s drive {} {verb} {}",
            row.to,
            row.device?,
            against(row.throughput(), usual)
        );
        (row.throughput() < usual * SLOW).then(|| Finding {
            kind: "drive",
            at: row.to.clone(),
            text,
        })
    };
    own().filter_map(judge).collect()
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::id::DeviceId;
    use sluicefs_proto::message::{Load, Measurement};

    use super::*;

    fn read(from: u64, to: u64, megabytes: u64) -> Row {
        let end = |id| if id == 0 { End::Client } else { End::Node(id) };
        let load = Load { writes: false, block_bytes: 1_000_000, depth: 8, duration_ms: 1000 };
        let outcome = Ok(Measurement {
            commands: megabytes,
            elapsed_ns: 1_000_000_000,
            ..Default::default()
        });
        Row { from: end(from), to: end(to), device: None, transport: "tcp".into(), load, outcome }
    }

    /// Among a client and three nodes, given the speed from each sender to each receiver.
    fn said(speed: impl Fn(u64, u64) -> u64) -> Vec<String> {
        let pairs = (0..4).flat_map(|from| (0..4).map(move |to| (from, to)));
        let rows =
            pairs.filter(|(from, to)| from != to).map(|(from, to)| read(from, to, speed(to, from)));
        findings(&rows.collect::<Vec<_>>()).into_iter().map(|finding| finding.text).collect()
    }

    #[test]
    fn a_link_is_named_in_the_directions_in_which_it_is_slow_and_nothing_else_is() {
        assert_eq!(said(|from, to| 700 + 50 * from + 40 * to), [""; 0]);
        assert_eq!(
            said(|from, _| if from == 2 { 100 } else { 1000 }),
            ["node 2's link sends 100 MB/s, where the others reach 1000 (tcp)"]
        );
        let both = said(|from, to| if from == 3 || to == 3 { 0 } else { 1000 });
        assert!(
            both.len() == 2 && both.iter().all(|text| text.starts_with("node 3's link")),
            "{both:?}"
        );
    }

    #[test]
    fn one_slow_pair_blames_their_path_and_neither_link() {
        assert_eq!(
            said(|from, to| if (from, to) == (1, 3) { 90 } else { 1000 }),
            ["the path from node 1 to node 3 carries 90 MB/s, where the others reach 1000 (tcp)"]
        );
    }

    #[test]
    fn a_drive_is_judged_by_its_own_nodes_figure() {
        let drive = |from, to, speed| Row { device: Some(DeviceId(to)), ..read(from, to, speed) };
        let rows = [drive(1, 1, 900), drive(2, 2, 200), drive(3, 3, 1000), drive(0, 3, 10)];
        let text = "node 2's drive 0000000000000002 reads 200 MB/s, where the others reach 1000";
        assert_eq!(
            findings(&rows),
            [Finding { kind: "drive", at: End::Node(2), text: text.into() }]
        );
    }
}
