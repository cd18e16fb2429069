//! Our hosts over Soft-RoCE, against our target and Linux's. The suite sets up the links.

use std::alloc::{GlobalAlloc, Layout, System};
use std::net::SocketAddr;
use std::process::Command;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use sluicefs_fabric::TransportChoice::{self, Auto, Rdma, Tcp};
use sluicefs_fabric::rdma::RdmaHostQueue;
use sluicefs_fabric::{
    BlockHost, BufferPool, CallerMemory, DeviceAddress, Host, HostOptions, Payload, ShardOp,
    ShardOutput, Transfer,
};
use sluicefs_proto::id::Generation;
use sluicefs_proto::message::{Access, Volume};
use sluicefs_proto::nvme::rdma::Request;
use sluicefs_proto::nvme::{BlockCommand, Blocks, Transport};
use sluicefs_proto::shard::{ShardError, ShardId};
use sluicefs_proto::ticket::{Ticket, TicketKey};
use sluicefs_target::{Drive, Target, TargetConfig};

const MIB: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn options(transport: TransportChoice) -> HostOptions {
    HostOptions {
        transport,
        connect_timeout: PATIENCE,
        stall_timeout: PATIENCE,
        traffic_class: Some(104),
        ..HostOptions::default()
    }
}

fn noise(bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fastrand::fill(&mut data);
    data
}

fn link(number: u8, port: u16) -> SocketAddr {
    ([10, 77, number, 1], port).into()
}

/// With the name of its volume.
fn start(change: impl FnOnce(&mut TargetConfig)) -> (Target, String) {
    let mut config = TargetConfig::new(link(0, 0), TicketKey::derive(b"key"));
    (config.stall_timeout, config.traffic_class) = (PATIENCE, Some(104));
    change(&mut config);
    let target = Target::start(config, vec![Drive::memory(32 * MIB).unwrap()]).unwrap();
    let access = Some(Access { any_host: true, ..Access::default() });
    let volume =
        Volume { id: 1, name: "disk".into(), size_bytes: 4 << 20, access, ..Volume::default() };
    target.put_volume(target.usage()[0].id, &volume).unwrap();
    (target, volume.nqn())
}

/// Returns what is then at block 8.
fn write_and_read(disk: &mut BlockHost) -> Vec<u8> {
    let mut last = Vec::new();
    for bytes in [4096, 8192, 64 << 10, 2 * MIB] {
        let (data, mut found) = (noise(bytes), vec![0; bytes]);
        disk.write(8, &data).unwrap();
        disk.flush().unwrap();
        disk.read(8, &mut found).unwrap();
        assert!(found == data, "{bytes} bytes");
        last = data;
    }
    assert!(disk.read(disk.blocks(), &mut [0; 4096]).is_err());
    disk.flush().unwrap();
    last
}

fn run(command: &str) {
    let mut words = command.split(' ');
    assert!(Command::new(words.next().unwrap()).args(words).status().unwrap().success());
}

fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

struct Shards {
    poller: mio::Poll,
    host: Host<()>,
    to: DeviceAddress,
}

impl Shards {
    fn new(target: &Target, options: HostOptions) -> Self {
        let poller = mio::Poll::new().unwrap();
        let mut host = Host::new(poller.registry().try_clone().unwrap(), 0, options);
        let expires = SystemTime::UNIX_EPOCH.elapsed().unwrap() + 5 * PATIENCE;
        host.present(TicketKey::derive(b"key").sign(&Ticket::for_a_node(expires)));
        host.route(target.local_addr(), target.ports());
        Self {
            poller,
            host,
            to: DeviceAddress { target: target.local_addr(), device: target.usage()[0].id },
        }
    }

    fn call(&mut self, op: ShardOp) -> Result<ShardOutput, ShardError> {
        let mut events = mio::Events::with_capacity(16);
        self.host.submit(Instant::now(), self.to, op, ());
        loop {
            let now = Instant::now();
            let due = self.host.drive(now);
            if let Some(((), result)) = self.host.poll_completion() {
                return result;
            }
            self.poller.poll(&mut events, due.map(|due| due - now)).unwrap();
            events.iter().for_each(|event| self.host.handle_event(event));
        }
    }

    fn put(&mut self, key: u128, data: &[u8]) -> ShardId {
        let (shard, mut buffer) = (ShardId::from_key(key), BufferPool::new(0).take(data.len()));
        buffer.copy_from_slice(data);
        let payload = Arc::new(Payload::seal(buffer));
        self.call(ShardOp::Put { shard, generation: Generation(0), payload }).unwrap();
        shard
    }

    fn put_and_get(&mut self, key: u128) {
        let data = noise(100_001);
        let (shard, into) = (self.put(key, &data), BufferPool::new(0).take(data.len()));
        let got = self.call(ShardOp::Get { shard, offset: 0, into });
        assert!(matches!(got, Ok(ShardOutput::Data(found)) if *found == *data));
    }
}

#[test]
fn linuxs_target_is_read_and_written_on_both_transports() {
    for (choice, transport) in
        [(Tcp, Transport::Tcp), (Rdma, Transport::Rdma), (Auto, Transport::Rdma)]
    {
        let mut disk =
            BlockHost::connect(link(0, 4430), "nqn.2026-01.org.example:linux", 1, options(choice))
                .unwrap();
        assert_eq!(disk.port().transport, transport);
        let last = write_and_read(&mut disk);
        // The file behind Linux's namespace, so that a fault which reads undo would show.
        assert!(std::fs::read("disk").unwrap()[8 * disk.block_bytes()..].starts_with(&last));
    }
}

#[test]
fn auto_falls_back_to_tcp_and_rdma_does_not() {
    let (target, nqn) = start(|config| config.transport = Tcp);
    let disk: BlockHost = BlockHost::connect(target.local_addr(), &nqn, 1, options(Auto)).unwrap();
    assert_eq!(disk.port().transport, Transport::Tcp);
    assert!(BlockHost::<()>::connect(target.local_addr(), &nqn, 1, options(Rdma)).is_err());
}

#[test]
fn a_full_target_says_so_and_keeps_serving() {
    let (target, nqn) = start(|config| config.max_connections = 2);
    let connect = || BlockHost::connect(target.local_addr(), &nqn, 1, options(Rdma));
    let mut first = connect().unwrap();
    let refusal = connect().map(drop).unwrap_err().to_string();
    assert!(refusal.contains("lack of resources"), "{refusal}");
    write_and_read(&mut first);
}

/// It also uses every window's keys and every shared receive more than once.
#[test]
fn warm_reads_allocate_nothing_at_either_end() {
    let (target, nqn) = start(|_| {});
    let mut disk: BlockHost =
        BlockHost::connect(target.local_addr(), &nqn, 1, options(Rdma)).unwrap();
    let read = BlockCommand::Read { blocks: Blocks { first: 0, count: 1 }, durable: false };
    // Even one command at a time can need two of the target's buffers, since a capsule may overtake
    // the last response's completion. Bursts have the target make and register several.
    for _ in 0..4 {
        (0..32).for_each(|_| disk.submit(read, Transfer::Read(BufferPool::new(0).take(4096)), ()));
        (0..32).for_each(|_| while disk.poll(true).unwrap().is_none() {});
    }
    let mut transfer = Transfer::Read(BufferPool::new(0).take(4096));
    let mut warm = 0;
    for round in 0..700 {
        if round == 100 {
            warm = ALLOCATIONS.load(Relaxed);
        }
        transfer = disk.call(read, transfer).unwrap();
    }
    assert_eq!(ALLOCATIONS.load(Relaxed), warm);
}

#[test]
fn reads_and_gets_land_in_memory_that_the_process_cannot_touch() {
    let (target, nqn) = start(|_| {});
    let (blocks, bytes) = (noise(MIB), noise(300_003));
    let mut disk = BlockHost::connect(target.local_addr(), &nqn, 1, options(Rdma)).unwrap();
    disk.write(0, &blocks).unwrap();
    let mut shards = Shards::new(&target, options(Auto));
    let shard = shards.put(1, &bytes);

    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new and never unmapped. Its two loans are apart, are used only over
    // RDMA, and have ended before it is read.
    let found = unsafe {
        let start =
            mm::mmap_anonymous(ptr::null_mut(), 2 * MIB, access, MapFlags::PRIVATE).unwrap();
        let whole =
            NonNull::slice_from_raw_parts(NonNull::new(start.cast::<u8>()).unwrap(), 2 * MIB);
        let memory = CallerMemory::new(whole, ());
        memory.register().unwrap();
        mm::mprotect(start, 2 * MIB, MprotectFlags::empty()).unwrap();
        let read = BlockCommand::Read { blocks: Blocks { first: 0, count: 256 }, durable: false };
        disk.call(read, Transfer::Read(memory.lend(0..MIB, ()))).unwrap();
        shards
            .call(ShardOp::Get { shard, offset: 3, into: memory.lend(MIB + 1..MIB + 300_001, ()) })
            .unwrap();
        mm::mprotect(start, 2 * MIB, MprotectFlags::READ).unwrap();
        whole.as_ref()
    };
    assert!(found[..MIB] == blocks && found[MIB + 1..MIB + 300_001] == bytes[3..]);
    assert_eq!((found[MIB], found[MIB + 300_001]), (0, 0));
}

#[test]
fn operations_use_both_links_and_survive_the_loss_of_one() {
    let change_address = |verb| run(&format!("ip address {verb} 10.77.1.1/24 dev d1"));
    let packets = |device: &str| -> u64 {
        let path = format!("/sys/class/infiniband/{device}/ports/1/hw_counters");
        std::fs::write(format!("{path}/lifespan"), "0").unwrap();
        std::fs::read_to_string(format!("{path}/rdma_recvs")).unwrap().trim().parse().unwrap()
    };
    for transport in [Rdma, Tcp] {
        let (target, _) = start(|config| config.also_listen = vec![link(1, 0)]);
        let brief = Duration::from_secs(5);
        let mut shards = Shards::new(
            &target,
            HostOptions { connect_timeout: brief, stall_timeout: brief, ..options(transport) },
        );
        let before = ["r0", "r1"].map(packets);
        (0..4).for_each(|key| shards.put_and_get(key));
        if transport == Rdma {
            assert!(packets("r0") > before[0] && packets("r1") > before[1]);
        }
        change_address("del");
        (4..8).for_each(|key| shards.put_and_get(key));
        change_address("add");
    }
}

#[test]
fn a_port_is_served_again_once_its_link_is_back() {
    let (target, nqn) = start(|config| config.also_listen = vec![link(1, 0)]);
    let ports = target.ports();
    let second = ports.iter().find(|port| port.address.ip() == link(1, 0).ip()).unwrap().address;
    let hasty = HostOptions { connect_timeout: Duration::from_secs(5), ..options(Rdma) };
    let connect = |address| BlockHost::connect(address, &nqn, 1, hasty.clone());
    let data = write_and_read(&mut connect(second).unwrap());
    run("ip address del 10.77.1.1/24 dev d1");
    assert!(connect(second).is_err());
    connect(target.local_addr()).unwrap().flush().unwrap();
    run("ip address add 10.77.1.1/24 dev d1");
    let mut found = vec![0; data.len()];
    wait_until("it serves", || connect(second).and_then(|mut it| it.read(8, &mut found)).is_ok());
    assert!(found == data);
}

#[test]
fn several_reactors_serve_hosts_at_once() {
    let (target, _) = start(|config| config.reactors = 3);
    std::thread::scope(|scope| {
        for host in 0..4 {
            let mut shards = Shards::new(&target, options(Rdma));
            scope.spawn(move || (0..4).for_each(|key| shards.put_and_get(4 * host + key)));
        }
    });
    assert_eq!(target.usage()[0].shards, 16 + 3, "a volume is two labels and a segment");
}

#[test]
fn a_host_that_connects_and_stalls_is_dropped() {
    let (target, _) = start(|config| config.stall_timeout = Duration::from_secs(2));
    let (poller, request) = (mio::Poll::new().unwrap(), Request::new(0, 4, 0));
    let (registry, address) = (poller.registry(), target.local_addr());
    let mut host =
        RdmaHostQueue::<()>::connect(registry, mio::Token(0), address, request, None).unwrap();
    wait_until("it is dropped", || {
        host.assume_ready();
        host.poll().is_err()
    });
    assert!(host.has_room(), "it never connected");
}
