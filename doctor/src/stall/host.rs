//! This host's name, memory and cores.

use std::fs;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// What the page cache could grow to, within this process's control group if that has a limit.
pub fn available_memory_bytes() -> u64 {
    let text = |path: &str| fs::read_to_string(path).unwrap_or_default();
    let available = text("/proc/meminfo").lines().find_map(|line| {
        line.strip_prefix("MemAvailable:")?.split_whitespace().next()?.parse::<u64>().ok()
    });
    let groups = text("/proc/self/cgroup");
    let own = groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    let limit = |group: &std::path::Path| {
        text(&format!("/sys/fs/cgroup{}/memory.max", group.display())).trim().parse().ok()
    };
    std::path::Path::new(own)
        .ancestors()
        .filter_map(limit)
        .chain(available.map(|kib| kib << 10))
        .min()
        .unwrap_or(0)
}

fn thread_cpu() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// How long this thread has been on a core, or in line for one.
pub fn thread_cpu_and_wait() -> Duration {
    let times = fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    thread_cpu()
        + Duration::from_nanos(times.split(' ').nth(1).and_then(|ns| ns.parse().ok()).unwrap_or(0))
}

/// Uses a core for this long.
pub fn spin(time: Duration) {
    if !time.is_zero() {
        let until = thread_cpu() + time;
        while thread_cpu() < until {}
    }
}

/// The ticks of the cores that this process may use.
#[derive(Clone, Copy, Default)]
pub struct CpuTimes {
    all: u64,
    idle: u64,
}

impl CpuTimes {
    pub fn now() -> Self {
        let (allowed, mut times) = (rustix::thread::sched_getaffinity(None).ok(), Self::default());
        for line in fs::read_to_string("/proc/stat").unwrap_or_default().lines() {
            let mut fields = line.split(' ');
            let core = fields.next().and_then(|name| name.strip_prefix("cpu")?.parse().ok());
            if core.is_some_and(|core| {
                allowed
                    .as_ref()
                    .is_none_or(|set| core < rustix::thread::CpuSet::MAX_CPU && set.is_set(core))
            }) {
                // The fourth and fifth are idle, and those after the eighth are counted twice.
                let ticks: Vec<u64> =
                    fields.take(8).filter_map(|ticks| ticks.parse().ok()).collect();
                times.all += ticks.iter().sum::<u64>();
                times.idle += ticks.iter().skip(3).take(2).sum::<u64>();
            }
        }
        times
    }

    pub fn busy_since(self, earlier: Self) -> f64 {
        let (all, idle) =
            (self.all.saturating_sub(earlier.all), self.idle.saturating_sub(earlier.idle));
        all.saturating_sub(idle) as f64 / all.max(1) as f64
    }
}
