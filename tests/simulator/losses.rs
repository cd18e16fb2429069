//! What one node suffers for good in a seed, and what its operator does about it. Every write can
//! bear the loss of one shard, so none of this may lose a byte.

use std::sync::Arc;
use std::time::Duration;

use sluicefs_proto::id::{DeviceId, GroupId};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{ChangeDuty, Done, Duty, Join};

use crate::world::{Event, FILESYSTEM_GROUP, Life, Target, World, address_of, id_of};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    None,
    /// Bytes of its device flip, again and again.
    Rot,
    /// Its device fails, and is replaced.
    Device,
    /// It is destroyed, and another joins.
    Node,
    /// Another joins, and it is drained and removed.
    Drain,
}

impl Loss {
    pub const DRAWN: [Self; 7] =
        [Self::None, Self::None, Self::Rot, Self::Rot, Self::Device, Self::Node, Self::Drain];

    pub fn needs_spare(self) -> bool {
        matches!(self, Self::Node | Self::Drain)
    }
}

/// It may go on after the faults have ended.
pub async fn inflict(world: Arc<World>) {
    world.sleep(world.millis(2000..25_000)).await;
    let node = world.victim();
    match world.settings.loss {
        Loss::None => {}
        Loss::Rot => {
            world.begin_lasting_episode("rot in", node);
            while world.faults_ended().is_none() {
                (0..world.pick(1..30)).for_each(|_| world.nodes[node].target.lock().rot(&world));
                world.sleep(world.millis(0..4000)).await;
            }
        }
        Loss::Device => replace_device(&world, node).await,
        Loss::Node => {
            world.begin_lasting_episode("the destruction of", node);
            world.destroy(node);
            world.sleep(world.millis(0..15_000)).await;
            world.join_spare().await;
            world.sleep(world.millis(0..15_000)).await;
            world.set_duty(node, 0, Duty::Removed).await;
            world.count(Event::NodeReplaced);
        }
        Loss::Drain => drain(&world, node).await,
    }
}

async fn replace_device(world: &Arc<World>, node: usize) {
    world.begin_lasting_episode("the failure of the device of", node);
    let old = world.nodes[node].target.lock().usage.id;
    world.nodes[node].target.lock().fail();
    world.sleep(world.millis(0..15_000)).await;
    let (new, last_full) = (
        Target::format(DeviceId(world.pick(1..u64::MAX)), world.pick(0..u64::MAX)),
        world.nodes[node].target.lock().last_full,
    );
    *world.nodes[node].target.lock() = new;
    world.nodes[node].target.lock().last_full = last_full;
    world.sleep(world.millis(0..15_000)).await;
    world.set_duty(node, old.0, Duty::Removed).await;
    world.count(Event::DeviceReplaced);
}

async fn drain(world: &Arc<World>, node: usize) {
    world.join_spare().await;
    world.set_duty(node, 0, Duty::Draining).await;
    let (observer, device) = (world.observer(), world.nodes[node].target.lock().usage.id.0);
    loop {
        let (cluster, summary) = (
            observer.describe().await.unwrap(),
            observer.summarize(FILESYSTEM_GROUP).await.unwrap(),
        );
        let votes = cluster
            .voters
            .iter()
            .chain(&summary.voters)
            .chain([&cluster.leader, &summary.leader])
            .any(|&voter| voter == id_of(node).0);
        if !votes && summary.retired_devices.contains(&device) {
            // A node that has not heard of its demotion can still win an election, and is then not removed.
            match world.ask_duty(node, 0, Duty::Removed).await {
                Err(error) if error.to_string().contains("leads the cluster") => {}
                removed => break removed.unwrap(),
            }
        }
        world.sleep(Duration::from_secs(1)).await;
    }
    // Clients may take a while to hear that it is gone.
    world.begin_lasting_episode("the removal of", node);
    world.destroy(node);
    world.count(Event::NodeDrained);
}

impl World {
    pub fn destroy(&self, node: usize) {
        *self.nodes[node].life.lock() = Life::Gone;
        self.crash_node(node);
    }

    async fn join_spare(self: &Arc<Self>) {
        let node = self.settings.nodes;
        let join = Join {
            node: id_of(node).0,
            control_address: address_of(node).to_string(),
            is_exclusive: false,
        };
        self.observer().call::<Done>(GroupId::CLUSTER, Ask::Join(join)).await.unwrap();
        *self.nodes[node].life.lock() = Life::Member;
        self.start_node(node);
    }

    async fn set_duty(self: &Arc<Self>, node: usize, device: u64, duty: Duty) {
        self.ask_duty(node, device, duty).await.unwrap();
    }

    async fn ask_duty(
        self: &Arc<Self>,
        node: usize,
        device: u64,
        duty: Duty,
    ) -> sluicefs_client::Result<()> {
        let change = ChangeDuty {
            node: id_of(node).0,
            device,
            duty: Some(duty.into()),
            maintenance_until: None,
        };
        self.observer().call::<Done>(GroupId::CLUSTER, Ask::ChangeDuty(change)).await.map(drop)
    }
}
