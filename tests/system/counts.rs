//! What the nodes count. `status` gives their last reports, which may be from before a test's last step.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::rig::Rig;

pub fn nodes(status: &Value) -> impl Iterator<Item = &Value> {
    status["nodes"].as_array().unwrap().iter()
}

pub fn used(status: &Value) -> u64 {
    status["used_bytes"].as_u64().unwrap()
}

impl Rig {
    /// A status whose counts were all read after this call began. Every node must be running.
    pub fn fresh_status(&self) -> Value {
        let mut uptimes = BTreeMap::<_, BTreeSet<_>>::new();
        self.wait_for_status("new reports", |status| {
            // One that is not up may have zeros in place of a report.
            let has_reported = |node: &&Value| {
                let seen = uptimes.entry(node["id"].as_u64()).or_default();
                seen.insert(node["uptime_ms"].as_u64());
                // The second may have been on its way already. The third is made once that arrives.
                seen.len() >= 3
            };
            let up = nodes(status).filter(|node| node["up"] == true);
            up.filter(has_reported).count() == nodes(status).count()
        })
    }

    /// With every copy of what has been written, even one that repair had yet to add.
    pub fn used_bytes(&self) -> u64 {
        self.wait_for_status("every copy", |status| status["healthy"] == true);
        used(&self.fresh_status())
    }
}
