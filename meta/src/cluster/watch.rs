//! Following the lists of nodes, filesystems and tokens on one member.

use std::sync::Arc;

use sluicefs_proto::id::{GroupId, NodeId, TokenId};
use sluicefs_proto::message::Token;
use sluicefs_proto::token::{Listed, Roster};
use sluicefs_raft::{Result, Rows};

use super::{filesystems, header, nodes, tokens};
use crate::addresses::Addresses;
use crate::group::Output;
use crate::table::Table;

pub struct Watch {
    addresses: Addresses,
    seen_index: Option<u64>,
    access_index: Option<u64>,
    next_filesystem: u64,
}

impl Watch {
    pub fn new(addresses: Addresses) -> Self {
        Self { addresses, seen_index: None, access_index: None, next_filesystem: 0 }
    }

    /// Notes where new nodes listen, and returns the news that no earlier call has.
    pub fn look(&mut self, rows: &dyn Rows, index: u64) -> Result<Vec<Output>> {
        if self.seen_index.replace(index) == Some(index) {
            return Ok(Vec::new());
        }
        for node in rows.list(&nodes().all(), usize::MAX)? {
            if let Ok(address) = node.control_address.parse() {
                self.addresses.fill_in(NodeId(node.id), address);
            }
        }
        let (header, mut news) = (header(rows)?, Vec::new());
        if self.access_index.replace(header.access_index) != Some(header.access_index) {
            let all = rows.list(&filesystems().all(), usize::MAX)?;
            let listed = |token: Token| {
                let protection =
                    all.iter().find(|it| it.id == token.filesystem).and_then(|it| it.protection);
                (TokenId(token.id), Arc::new(Listed::new(token, protection.unwrap_or_default())))
            };
            let tokens = tokens::all(rows)?.into_iter().map(listed).collect();
            news.push(Output::Roster(Roster { index: header.access_index, tokens }));
            let living = all.iter().map(|filesystem| GroupId(filesystem.id.into())).collect();
            news.push(Output::Survivors { living, last: GroupId(header.last_filesystem.into()) });
        }
        let found = rows.list(&filesystems().from(self.next_filesystem), usize::MAX)?;
        if let Some(last) = found.last() {
            self.next_filesystem = u64::from(last.id) + 1;
        }
        news.extend(found.into_iter().map(Output::Filesystem));
        Ok(news)
    }
}
