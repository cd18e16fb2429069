//! Carries messages between machines, or doesn't.

use std::time::Duration;

use super::World;

/// The longest that a message can be on its way.
pub const MAX_LATENESS_MS: u64 = 8000;
const BASE_DELAY_US: u64 = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    Node(usize),
    Client(usize),
    /// Where the checks look from. The weather never touches it.
    Observer,
}

/// The chances are in thousandths.
#[derive(Clone, Copy, Debug)]
pub struct Weather {
    pub loss: u64,
    pub duplication: u64,
    /// A straggler takes up to [`MAX_LATENESS_MS`].
    pub stragglers: u64,
    pub max_delay_us: u64,
}

impl Weather {
    pub const FAIR: Self = Self { loss: 0, duplication: 0, stragglers: 0, max_delay_us: 500 };
}

pub struct Network {
    pub weather: Weather,
    /// The directions in which nothing passes. One may be listed more than once.
    cuts: Vec<(Machine, Machine)>,
}

impl Default for Network {
    fn default() -> Self {
        Self { weather: Weather::FAIR, cuts: Vec::new() }
    }
}

impl World {
    /// Runs `deliver` at the other end any number of times. Returns whether it is more than none.
    pub fn send(
        &self,
        from: Machine,
        to: Machine,
        deliver: impl FnOnce() + Clone + Send + 'static,
    ) -> bool {
        let weather = self.weather_between(from, to);
        if self.network.lock().cuts.contains(&(from, to)) || self.pick(0..1000) < weather.loss {
            return false;
        }
        if self.pick(0..1000) < weather.duplication {
            let lateness = self.pick(1..MAX_LATENESS_MS);
            self.executor.after(self.millis(0..lateness), deliver.clone());
        }
        let delay = if self.pick(0..1000) < weather.stragglers {
            self.millis(0..MAX_LATENESS_MS)
        } else {
            Duration::from_micros(self.pick(BASE_DELAY_US..weather.max_delay_us))
        };
        self.executor.after(delay, deliver);
        true
    }

    pub fn weather_between(&self, from: Machine, to: Machine) -> Weather {
        let is_sheltered = from == to || [from, to].contains(&Machine::Observer);
        if is_sheltered { Weather::FAIR } else { self.network.lock().weather }
    }

    /// Blocks each direction, given as sender and receiver, for `duration`.
    pub async fn cut(&self, directions: &[(Machine, Machine)], duration: Duration) {
        self.network.lock().cuts.extend(directions);
        self.sleep(duration).await;
        let cuts = &mut self.network.lock().cuts;
        for direction in directions {
            cuts.remove(cuts.iter().position(|cut| cut == direction).expect("it was added"));
        }
    }

    /// Every direction to and from `machine`.
    pub fn directions_of(&self, machine: Machine) -> Vec<(Machine, Machine)> {
        let others = self.machines().into_iter().filter(|other| *other != machine);
        others.flat_map(|other| [(machine, other), (other, machine)]).collect()
    }

    pub fn machines(&self) -> Vec<Machine> {
        (0..self.nodes.len()).map(Machine::Node).chain([0, 1].map(Machine::Client)).collect()
    }
}
