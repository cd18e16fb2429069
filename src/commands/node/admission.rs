//! Keeping a node's gate up to date, and its target in step with the gate.

use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use sluicefs_keeper::Keeper;
use sluicefs_meta::Gate;
use sluicefs_target::{Admission, Target};

use super::devices::changed;
use crate::config::NodeConfig;

const ROUND: Duration = Duration::from_millis(200);

struct Follower {
    target: Weak<Target>,
    /// What the target was last given.
    given: Admission,
}

impl Follower {
    fn follow(&mut self, gate: &Gate, targets: u32) {
        let (networks, roster) = (gate.networks(), gate.trusted_roster().unwrap_or_default());
        if (&networks, roster.index, targets)
            != (&self.given.networks, self.given.roster.index, self.given.targets)
        {
            self.given = Admission { networks, roster, targets };
            self.target.upgrade().inspect(|target| target.admit(self.given.clone()));
        }
    }
}

/// It has a thread to itself, so that nothing else can hold a revocation up.
pub fn start(gate: Gate, keeper: Arc<Keeper>, target: Weak<Target>, config: PathBuf) -> Result<()> {
    let follower = Arc::new(Mutex::new(Follower { target, given: Admission::default() }));
    let listener = Arc::clone(&follower);
    gate.listen(move |gate| {
        let mut follower = listener.lock();
        let targets = follower.given.targets;
        follower.follow(gate, targets);
    });
    let (mut read_at, mut targets) = (None, 1);
    let mut round = move || {
        if let Some((cluster, age)) = keeper.last_heard() {
            Instant::now()
                .checked_sub(age)
                .inspect(|&asked| gate.confirm(asked, cluster.access_index));
            targets = cluster
                .nodes
                .iter()
                .filter(|node| node.is_up())
                .count()
                .try_into()
                .unwrap_or(u32::MAX);
        }
        let now = changed(&config);
        // The devices' round complains of one that can't be used.
        if std::mem::replace(&mut read_at, now) != now
            && let Ok(networks) = NodeConfig::load(&config).and_then(|config| config.networks())
        {
            gate.set_networks(networks);
        }
        follower.lock().follow(&gate, targets);
    };
    std::thread::Builder::new().name("admission".into()).spawn(move || {
        loop {
            round();
            std::thread::sleep(ROUND);
        }
    })?;
    Ok(())
}
