//! Which devices are down, stalled or slow, going by this client's own commands.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use sluicefs_proto::id::DeviceId;
use sluicefs_proto::message::Traffic;

/// A device that has commands and ends none for this long is worked around.
pub const STALL: Duration = Duration::from_secs(2);
/// A get is hedged when it has taken this many times as long as is usual, within these bounds.
const HEDGE_RATIO: u32 = 8;
const HEDGE_DELAYS: RangeInclusive<Duration> = Duration::from_millis(50)..=Duration::from_secs(1);
/// How long reads prefer others to a device that had to be hedged.
const AVOID_FOR: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Health {
    devices: BTreeMap<DeviceId, Record>,
    /// A moving average.
    usual_get: Duration,
    pub traffic: Traffic,
}

#[derive(Default)]
struct Record {
    /// A probe, not a caller, finds out when it is back.
    is_down: bool,
    commands: usize,
    /// When it last ended a command, or was given one while it had none.
    progressed: Duration,
    avoided_until: Duration,
}

impl Health {
    pub fn begin(&mut self, now: Duration, device: DeviceId) {
        let record = self.devices.entry(device).or_default();
        if record.commands == 0 {
            record.progressed = now;
        }
        record.commands += 1;
    }

    /// `answered` is absent if the caller stopped waiting.
    pub fn end(&mut self, answered: Option<Duration>, device: DeviceId) {
        let record = self.devices.get_mut(&device).expect("the command has begun");
        record.commands -= 1;
        record.progressed = answered.unwrap_or(record.progressed);
    }

    /// Returns whether that is news.
    pub fn set_down(&mut self, device: DeviceId, is_down: bool) -> bool {
        std::mem::replace(&mut self.devices.entry(device).or_default().is_down, is_down) != is_down
    }

    pub fn is_down(&self, device: DeviceId) -> bool {
        self.devices.get(&device).is_some_and(|record| record.is_down)
    }

    /// Whether it is down or stalled.
    pub fn is_silent(&self, now: Duration, device: DeviceId) -> bool {
        self.devices
            .get(&device)
            .is_some_and(|it| it.is_down || it.commands > 0 && now >= it.progressed + STALL)
    }

    /// Zero for a device that reads have no reason to avoid, and more the stronger the reason.
    pub fn aversion(&self, now: Duration, device: DeviceId) -> u8 {
        let is_slow = self.devices.get(&device).is_some_and(|it| now < it.avoided_until);
        2 * u8::from(self.is_silent(now, device)) + u8::from(is_slow)
    }

    pub fn note_slow(&mut self, now: Duration, device: DeviceId) {
        self.devices.entry(device).or_default().avoided_until = now + AVOID_FOR;
    }

    pub fn note_get(&mut self, took: Duration, bytes: usize) {
        let (read_bytes, get_ns) = (bytes as u64, took.as_nanos().try_into().unwrap_or(0));
        self.traffic = self.traffic.and(Traffic { gets: 1, read_bytes, get_ns, written_bytes: 0 });
        self.usual_get = (self.usual_get * 15 + took.min(*HEDGE_DELAYS.end())) / 16;
    }

    pub fn hedge_delay(&self) -> Duration {
        (self.usual_get * HEDGE_RATIO).clamp(*HEDGE_DELAYS.start(), *HEDGE_DELAYS.end())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_stalled_only_while_it_has_commands_and_ends_none() {
        let (mut health, device, at) = (Health::default(), DeviceId(1), Duration::from_secs);
        health.begin(at(10), device);
        health.begin(at(11), device);
        assert_eq!([11, 12].map(|now| health.is_silent(at(now), device)), [false, true]);
        health.end(Some(at(13)), device);
        assert_eq!([14, 15].map(|now| health.is_silent(at(now), device)), [false, true]);
        health.end(None, device);
        assert!(!health.is_silent(at(99), device));
    }

    #[test]
    fn when_every_get_is_slow_they_are_hedged_later() {
        let mut health = Health::default();
        assert_eq!(health.hedge_delay(), *HEDGE_DELAYS.start());
        (0..100).for_each(|_| health.note_get(Duration::from_millis(60), 1));
        assert!(health.hedge_delay() > Duration::from_millis(400));
    }
}
