//! Where the nodes listen, as far as this one knows.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::RwLock;
use sluicefs_proto::id::NodeId;

/// The control addresses that a node's groups share. Clones are one.
#[derive(Clone, Default)]
pub struct Addresses(Arc<RwLock<BTreeMap<NodeId, SocketAddr>>>);

impl Addresses {
    /// Where that node listens.
    pub fn get(&self, node: NodeId) -> Option<SocketAddr> {
        self.0.read().get(&node).copied()
    }

    /// Takes the word of the node itself, or of the operator.
    pub fn set(&self, node: NodeId, address: SocketAddr) {
        self.0.write().insert(node, address);
    }

    /// Takes a record's word, which may be older than anyone's.
    pub(crate) fn fill_in(&self, node: NodeId, address: SocketAddr) {
        self.0.write().entry(node).or_insert(address);
    }
}
