//! A group's record of administrative changes. Each is stored by the log entry that makes it, so
//! neither is ever without the other.

use sluicefs_proto::message::{AuditEntries, AuditEntry, ListAudit};
use sluicefs_raft::{Result, Rows};

use crate::table::{Key, Table, Writer};

/// The newest this many are kept.
const KEPT: u64 = 100_000;
const PAGE: u32 = 1000;
const MAX_ACTION_CHARS: usize = 2048;

fn entries() -> Key<AuditEntry> {
    Key::new(b'A')
}

/// `count` is how many the group has ever recorded.
pub fn append(writer: &mut Writer, count: &mut u64, entry: AuditEntry) -> Result<()> {
    *count += 1;
    if *count > KEPT {
        writer.delete(&entries().number(*count - KEPT))?;
    }
    let action = entry.action.chars().take(MAX_ACTION_CHARS).collect();
    writer.put(&entries().number(*count), &AuditEntry { number: *count, action, ..entry })
}

pub fn list(rows: &dyn Rows, count: u64, ask: ListAudit) -> Result<AuditEntries> {
    let end = if ask.before == 0 { count + 1 } else { ask.before.min(count + 1) };
    let start = end.saturating_sub(ask.limit.clamp(1, PAGE).into());
    let mut entries = rows.list(&entries().within(start..end), usize::MAX)?;
    entries.reverse();
    Ok(AuditEntries { entries })
}

/// For a limit in an entry's text.
pub fn amount(limit: u64, unit: &str) -> String {
    if limit == 0 { format!("any number of {unit}") } else { format!("{limit} {unit}") }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::tests::MemoryRows;

    #[test]
    fn pages_run_from_the_newest_and_the_oldest_make_way() {
        let (mut rows, mut count) = (MemoryRows::default(), 0);
        for _ in 0..KEPT + 2 {
            append(&mut Writer::new(&mut rows, 1, 0), &mut count, AuditEntry::default()).unwrap();
        }
        let page = |before| {
            let entries = list(&rows, count, ListAudit { before, limit: 2 }).unwrap().entries;
            Vec::from_iter(entries.iter().map(|entry| entry.number))
        };
        assert_eq!(
            [0, KEPT + 1, 4, 3].map(page),
            [vec![KEPT + 2, KEPT + 1], vec![KEPT, KEPT - 1], vec![3], vec![]]
        );
    }
}
